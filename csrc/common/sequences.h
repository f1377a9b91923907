// Lengths and packed batches: checks of their values, and their padded form.
#pragma once

#include "common/call.h"

namespace torch_rnn {

// These two read values, so only a kernel that has real CPU tensors may call them. Shapes have been checked.
void check_length_values(std::string_view title, std::string_view name, const Tensor& lengths, int64_t steps);
void check_packed_values(std::string_view title, const Tensor& batch_sizes, const Tensor& sorted_indices,
                         int64_t tokens, int64_t rows, const char* states_name = "hx");

// Returns `lengths`, checked by an operator, which also works on fake tensors and stays in a traced graph.
Tensor checked_lengths(const char* title, const char* name, const Tensor& lengths, const c10::SymInt& steps);

// Copies to a device. CUDA waits for earlier work only if the tensor is large, above about 64 KB. `fresh` is not
// pinned, so it has been read on return, and graph capture refuses the copy instead of freezing its values.
Tensor upload(const Tensor& fresh, at::Device device);

// Moves tensors between a packed call's layout and the padded one [T, B], in the caller's row order. For a call that
// is not packed both are the identity. Works on fake tensors, and checks the values of real ones when it is made.
class Padding {
 public:
  Padding(const Operands& call, const char* title);
  explicit Padding(const Call& call) : Padding(call, call.options.title()) {}

  // The positions start at `dim`. Undefined stays undefined.
  Tensor pack(const Tensor& padded, int64_t dim) const;
  Tensor unpack(const Tensor& packed, int64_t dim) const;

  // bool [T, B]: the steps that a call computes. Undefined if that is all of them.
  Tensor active_steps(const Operands& call) const;

 private:
  const char* title_;
  c10::SymInt steps_, rows_;
  Tensor places_;  // for each packed token, step · B + row
};

}  // namespace torch_rnn
