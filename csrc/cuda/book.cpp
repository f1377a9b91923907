#include "cuda/book.h"

#include <cstring>

namespace torch_rnn::cuda {
namespace {

template <class Item>
int64_t bytes_of(const std::vector<Item>& list) {
  return static_cast<int64_t>(list.size() * sizeof(Item));
}

int64_t bytes_of(const Script::Page& page) {
  const int64_t bytes = bytes_of(page.sections) + std::ssize(page.uses) * int64_t{sizeof(Access)} +
                        bytes_of(page.operations) + bytes_of(page.strips);
  return divide_up(bytes, Page::kAlignment) * Page::kAlignment;
}

Access access_for(const Script::Use& use, const std::vector<Array>& arrays, int64_t stored_bytes) {
  Array array = use.place ? arrays[use.place.buffer] : Array{};
  const int64_t offset = int64_t{use.place.part} * array.part_stride;  // no bool has several parts
  const int64_t bytes = array.type == Array::kStored ? stored_bytes : std::max<int64_t>(stored_bytes, sizeof(float));
  if (array.data != nullptr) array.data = static_cast<char*>(array.data) + offset * bytes;
  if (array.bias != nullptr) array.bias = static_cast<const char*>(array.bias) + offset * stored_bytes;
  return {array, use.mode, use.slot};
}

}  // namespace

Book::Book(const Script& script, const std::vector<Array>& arrays, const Tensor& like) : script_(script) {
  int64_t total = 0;
  for (const Script::Page& page : script.pages) total += bytes_of(page);
  if (total == 0) return;
  memory_ = like.new_empty({total}, at::kByte);
  std::vector<char> text(total);
  int64_t start = 0;
  for (const Script::Page& page : script.pages) {
    int64_t end = start;
    const auto put = [&]<class Item>(const std::vector<Item>& list) {
      if (!list.empty()) std::memcpy(&text[end], list.data(), bytes_of(list));
      return address<const Item>(memory_, std::exchange(end, end + bytes_of(list)));
    };
    std::vector<Access> accesses;
    accesses.reserve(page.uses.size());
    for (const Script::Use& use : page.uses) accesses.push_back(access_for(use, arrays, like.element_size()));
    pages_.push_back({put(page.sections), put(accesses), put(page.operations), put(page.strips),
                      static_cast<int>(page.sections.size()), bytes_of(page)});
    start += bytes_of(page);
  }
  launchers()->upload(text.data(), address(memory_), total);
}

Interpretation Book::open_at(const Script::Reading& reading) const {
  Interpretation job{};
  for (size_t side = 0; side < reading.pages.size() && reading.pages[side] >= 0; ++side) {
    const Script::Page& page = script_.pages[reading.pages[side]];
    job.pages[side] = pages_[reading.pages[side]];
    job.slots = std::max(job.slots, page.slots);
    job.widest = std::max(job.widest, page.widest);
    job.joins_units |= page.joins_units;
  }
  return job;
}

}  // namespace torch_rnn::cuda
