// The statements of a kernel's body, with a name for each value.
#pragma once

#include <functional>
#include <set>

#include "cuda/codegen/graph.h"

namespace torch_rnn::cuda::codegen {

// Each value is an array of a thread's elements. Pointwise values that follow each other share a loop over these, and
// one that is used only there is a plain number.
class Statements {
 public:
  Statements(const Graph& graph, int heads) : graph_(graph), heads_(heads) {}

  // A name that is new in this kernel.
  std::string fresh_name(const std::string& stem) { return stem + "_" + std::to_string(counts_[stem]++); }

  // The type that has the layout of values so wide.
  std::string layout_of(int64_t units) const { return "Units" + std::to_string(units / heads_); }

  // Says which array holds a node.
  void name(int node, std::string array) { names_[node] = std::move(array); }
  bool has(int node) const { return names_.contains(node); }

  // For a line that takes the whole array.
  const std::string& array_of(int node);

  // A line that ends in a brace opens a block, and one that begins with one closes it.
  void line(std::string text);
  void comment(const std::string& text);

  // Its operands have names, or are one number for all.
  void compute(int expression);

  std::string text() const;

  // The numbers that the text takes from the kernel's arguments, so that others need no other kernel.
  const std::vector<float>& constants() const { return constants_; }

 private:
  struct Item {
    std::string line;
    std::vector<int> loop{};
  };

  std::string number(float value);
  std::string operand_text(int node, const std::vector<int>& loop) const;
  std::string expression_text(int node, const std::vector<int>& loop) const;
  void note_numbers(int node);
  void end_loops();

  const Graph& graph_;
  const int heads_;
  std::map<std::string, int> counts_;
  std::map<int, std::string> names_;
  std::set<int> arrays_;      // the expressions that are used outside their loops
  std::vector<int> waiting_;  // for their loops
  std::vector<Item> items_;
  std::vector<float> constants_;
};

}  // namespace torch_rnn::cuda::codegen
