// From the options' text to the rules that a cell follows.
#pragma once

#include <string_view>
#include <vector>

#include "cells/activations.h"
#include "torch_rnn/layer_options.h"

namespace torch_rnn {

struct FunctionInfo {
  std::string_view name;
  Function function;
  int parameters;  // 1 takes alpha, 2 takes alpha and beta
  double alpha, beta;
};

// Finds one of ONNX's activations by its name in any letter case, or raises an error that begins with `title`.
const FunctionInfo& find_function(std::string_view name, const char* title);

// Errors begin with `title`, or with the layer's if that is null.
CustomRules<double> rules_of(const LayerOptions& options, int64_t direction, const char* title = nullptr);

// Whether `StandardRules` say the same.
bool are_standard(const CustomRules<double>& rules);

// What `rules_from` reads.
std::vector<double> constants_of(const CustomRules<double>& rules);

}  // namespace torch_rnn
