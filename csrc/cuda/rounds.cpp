#include "cuda/rounds.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

namespace torch_rnn::cuda {
namespace {

using Multiplication = Script::Multiplication;

// Calls visit(buffer, writes); adding counts as writing.
template <class Visit>
void for_each_buffer(const Orders::value_type& task, const Visit& visit) {
  if (const auto* product = std::get_if<Multiplication>(&task)) {
    visit(product->narrow.buffer, product->target == Target::kNarrow);
    visit(product->wide.buffer, product->target == Target::kWide);
    return;
  }
  for (const Order::Argument& argument : std::get<Order>(task).arguments) {
    if (argument.place.buffer >= 0) visit(argument.place.buffer, argument.writes);
  }
}

// What the tasks that have been noted allow of the next one's rank. `IsStricter` compares two bounds.
template <class IsStricter>
class Bounds {
 public:
  Bounds(size_t buffers, int loosest) : loosest_(loosest), written_(buffers, loosest), touched_(buffers, loosest) {}

  int bound_for(const Orders::value_type& task) const {
    int bound = loosest_;
    for_each_buffer(task, [&](int buffer, bool writes) { tighten(bound, (writes ? touched_ : written_)[buffer]); });
    return bound;
  }

  void note(const Orders::value_type& task, int rank) {
    for_each_buffer(task, [&](int buffer, bool writes) {
      tighten(touched_[buffer], rank);
      if (writes) tighten(written_[buffer], rank);
    });
  }

 private:
  static void tighten(int& bound, int other) { bound = std::min(bound, other, IsStricter()); }

  int loosest_;
  std::vector<int> written_, touched_;
};

bool may_be_joined(const Multiplication& product, const Script& script) {
  const Script::Buffer& wide = script.buffers[product.wide.buffer];
  return product.matrix.blocks == 1 && wide.parts == product.matrix.parts && wide.whole < 0;
}

Multiplication joined(const std::vector<Multiplication>& members, Script& script, int weights) {
  const int buffer = static_cast<int>(script.buffers.size());
  Script::Buffer whole{step::Home::kLocal, -1, 1, 0, members.front().target == Target::kNarrow};
  std::vector<int>& stack = script.stacks.emplace_back();
  for (const Multiplication& member : members) {
    Script::Buffer& wide = script.buffers[member.wide.buffer];
    wide.whole = buffer;
    wide.column = whole.units;
    whole.units += wide.parts * wide.units;
    whole.has_tokens |= wide.has_tokens;
    stack.push_back(member.matrix.weight);
  }
  script.buffers.push_back(whole);
  Multiplication product = members.front();
  product.wide = {buffer};
  product.matrix = {weights + static_cast<int>(script.stacks.size()) - 1, 0, 1, whole.units, product.matrix.depth};
  return product;
}

}  // namespace

// The orders of round r have the rank 2r, and its products 2r + 1.
void sort_into_rounds(Orders& orders, size_t buffers) {
  std::vector<int> ranks;
  Bounds<std::greater<>> earlier(buffers, 0);
  int after_products = 0;
  for (const auto& task : orders) {
    const int bound = earlier.bound_for(task), earliest = is_product(task) ? bound | 1 : (bound + 1) & ~1;
    earlier.note(task, earliest);
    ranks.push_back(is_product(task) ? earliest : std::max(earliest, after_products));
    if (is_product(task)) after_products = std::max(after_products, earliest + 1);
  }
  Bounds<std::less<>> later(buffers, std::numeric_limits<int>::max());
  for (size_t index = orders.size(); index-- > 0;) {
    if (!is_product(orders[index])) ranks[index] = std::min(ranks[index], later.bound_for(orders[index]) & ~1);
    later.note(orders[index], ranks[index]);
  }

  std::vector<size_t> indices(orders.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, {}, [&](size_t index) { return ranks[index]; });
  Orders sorted;
  for (const size_t index : indices) sorted.push_back(std::move(orders[index]));
  orders = std::move(sorted);
}

// A product reads nothing that another writes, and those that write the same place add to the first.
void join_products(Orders& orders, Script& script, int weights) {
  for (size_t first = 0; first < orders.size(); ++first) {
    const auto* product = std::get_if<Multiplication>(&orders[first]);
    if (product == nullptr || !may_be_joined(*product, script)) continue;
    std::vector members{*product};
    for (size_t index = first + 1; index < orders.size() && is_product(orders[index]);) {
      const auto& other = std::get<Multiplication>(orders[index]);
      const auto has_same_wide = [&](const Multiplication& each) { return each.wide.buffer == other.wide.buffer; };
      if (other.narrow != members.front().narrow || !may_be_joined(other, script) ||
          std::ranges::any_of(members, has_same_wide)) {
        ++index;
        continue;
      }
      members.push_back(other);
      orders.erase(orders.begin() + static_cast<ptrdiff_t>(index));
    }
    if (members.size() > 1) orders[first] = joined(members, script, weights);
  }
}

}  // namespace torch_rnn::cuda
