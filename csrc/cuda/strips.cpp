#include "cuda/strips.h"

#include <algorithm>
#include <map>
#include <span>

namespace torch_rnn::cuda {
namespace {

int32_t narrow(int64_t number) { return static_cast<int32_t>(number); }

// Adds a strip of one target, as part of the one before if it goes on in the same way.
void append(Strips& strips, Strip one) {
  one.first_target = strips.targets++;
  strips.most_terms = std::max(strips.most_terms, one.terms);
  if (!strips.list.empty()) {
    Strip& last = strips.list.back();
    const int64_t count = one.first_target - last.first_target;
    const int32_t to_distance = one.to_first - last.to_first, from_distance = one.from_first - last.from_first;
    if (one.to == last.to && one.terms == last.terms && one.term_step == last.term_step) {
      if (count == 1) std::tie(last.to_step, last.from_step) = std::pair(to_distance, from_distance);
      if (to_distance == count * last.to_step && from_distance == count * last.from_step) return;
    }
  }
  strips.list.push_back(one);
}

Strips forward_strips(const step::Gather& gather, const std::vector<uint16_t>& sources) {
  Strips strips;
  for (size_t index = 0; index < sources.size(); ++index) {
    const step::Gather::Run& run = gather.runs[index];
    strips.list.push_back(
        {strips.targets, 0, sources[index], strips.targets, 1, narrow(run.first), narrow(run.stride), 1, 0});
    strips.targets += narrow(run.length);
  }
  return strips;
}

std::vector<Strips> backward_strips(const step::Gather& gather, const std::vector<uint16_t>& sources) {
  std::map<std::pair<uint16_t, int32_t>, std::vector<int32_t>> takers;  // of each source's unit, the result's
  int32_t taker = 0;
  for (size_t index = 0; index < sources.size(); ++index) {
    const step::Gather::Run& run = gather.runs[index];
    for (int64_t at = 0; at < run.length; ++at, ++taker) {
      if (sources[index] != 0) takers[{sources[index], narrow(run.first + at * run.stride)}].push_back(taker);
    }
  }
  std::vector<Strips> sections;
  for (const auto& [target, all] : takers) {
    std::span left(all);
    for (size_t section = 0; !left.empty(); ++section) {
      const int32_t step = left.size() > 1 ? left[1] - left[0] : 0;
      size_t terms = 1;
      while (terms < left.size() && left[terms] - left[terms - 1] == step) ++terms;
      if (section == sections.size()) sections.emplace_back();
      append(sections[section], {0, target.first, 0, target.second, 0, left[0], 0, static_cast<int32_t>(terms), step});
      left = left.subspan(terms);
    }
  }
  return sections;
}

}  // namespace

std::vector<Strips> strips_of(const step::Gather& gather, const std::vector<uint16_t>& sources) {
  return gather.backward ? backward_strips(gather, sources) : std::vector{forward_strips(gather, sources)};
}

}  // namespace torch_rnn::cuda
