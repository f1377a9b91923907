#include "cuda/codegen/graph.h"

#include <algorithm>
#include <bit>
#include <optional>

namespace torch_rnn::cuda::codegen {

int Graph::add(Node node) {
  constexpr int kMostNodes = 6000;
  const auto key_with = [&](std::string text, Place place = {}) {
    return std::optional<Key>(std::in_place, std::move(text), node.operands, node.units, place);
  };
  const std::optional<Key> key = std::visit(
      step::Overloaded{[&](const Constant& each) { return key_with(std::to_string(std::bit_cast<int>(each.value))); },
                       [&](const Expression& each) { return key_with(each.form); },
                       [&](const Load& each) { return key_with("load", each.place); },
                       [&](const Part& each) { return key_with("part " + std::to_string(each.index)); },
                       [](const auto& /*other*/) { return std::optional<Key>(); }},
      node.what);
  if (key) {
    if (const auto [entry, is_new] = known_.try_emplace(*key, size()); !is_new) return entry->second;
  }
  if (size() == kMostNodes) throw Unsupported("the step has too many operations for one kernel");
  nodes_.push_back(std::move(node));
  return size() - 1;
}

int Graph::expression(const char* name, std::string form, std::vector<int> operands) {
  int64_t units = 0;
  for (const int operand : operands) units = std::max(units, nodes_[operand].units);
  return add({Expression{std::move(form)}, std::move(operands), units, name});
}

int Graph::with_units(int node, int64_t units) {
  return nodes_[node].units > 0 ? node : add({Expression{"{0}"}, {node}, units, "filled"});
}

}  // namespace torch_rnn::cuda::codegen
