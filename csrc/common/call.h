// The arguments of any of the operators, as one struct.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

#include "common/options.h"

namespace torch_rnn {

using at::Tensor;
using Tensors = std::vector<Tensor>;

inline std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline bool has_fused_dtype(const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
}

// The shapes given here are the ones that engines get. "..." stands for the input's *positions*: [T, B], or [N] if it
// is packed. An absent tensor is undefined.
//
// An engine returns the output [..., D·P], the final states, and with `return_states` each state's sequence
// [L·D, ..., ·]. The output and the sequences are zero at the positions that it skips.
struct Call {
  Tensor input;           // [..., I]
  Tensors hx;             // h [L·D, B, P], then c [L·D, B, H], in the caller's row order
  Tensors weights;        // for each layer and direction, those of `Options::roles`
  Tensor lengths;         // int64 [B]
  Tensor mask, reset;     // bool [...]
  Tensor batch_sizes;     // int64 [T] on the CPU; says that the input is packed
  Tensor sorted_indices;  // int64 [B]
  Tensor dropout_mask;    // [L - 1, ..., D·P] factors
  Tensor zoneout_mask;    // bool [L·D, ..., P]; true keeps the old value
  Tensor recurrent_mask;  // [L·D, B, P] factors
  Options options;

  bool is_packed() const { return batch_sizes.defined(); }

  // Input, states and weights: the order in which gradients are listed.
  Tensors differentiable() const {
    Tensors list{input};
    list.insert(list.end(), hx.begin(), hx.end());
    list.insert(list.end(), weights.begin(), weights.end());
    return list;
  }

  void set_differentiable(at::TensorList list) {
    input = list.front();
    std::ranges::copy(list.slice(1, hx.size()), hx.begin());
    std::ranges::copy(list.slice(1 + hx.size(), weights.size()), weights.begin());
  }
};

// What a fused forward pass keeps for its backward pass.
struct Saved {
  Tensor records;       // [L·D, ..., record size]; float32 for 16-bit input
  Tensor layer_inputs;  // [L - 1, ..., D·P] after dropout
};

}  // namespace torch_rnn
