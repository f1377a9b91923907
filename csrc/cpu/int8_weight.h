// A weight in int8, as plans store it and before they pack it. `int8.h` says what the numbers mean.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace torch_rnn::cpu {

// Both are contiguous and on the CPU, or undefined for a weight that stays float.
struct Int8Weight {
  at::Tensor values;  // int8 [rows, depth]
  at::Tensor scales;  // float32 [rows]

  explicit operator bool() const { return values.defined(); }
};

// One for each weight, or none at all.
using Int8Weights = std::vector<Int8Weight>;

// Whether a weight is a matrix so large that int8 pays, and not so deep that a sum could overflow.
bool suits_int8(at::IntArrayRef shape);

// `weight` is float32 and finite.
Int8Weight quantize(const at::Tensor& weight);

// Whether int8 values from anywhere make a matrix that the kernels multiply exactly.
bool keeps_int8_bounds(const at::Tensor& values);

}  // namespace torch_rnn::cpu
