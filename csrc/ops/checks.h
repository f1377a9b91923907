// Checks of shapes, dtypes and devices. They hold for fake tensors and symbolic sizes too.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include "common/call.h"

namespace torch_rnn {

using Shape = c10::SmallVector<c10::SymInt, 6>;

// An argument as errors call it: "mask", or "hx[1]".
struct Name {
  Name(const char* text, int64_t index = -1, const Options* weight_of = nullptr)
      : text(text), index(index), weight_of(weight_of) {}

  const char* text;
  int64_t index;
  const Options* weight_of;  // adds the parameter's name
};

std::ostream& operator<<(std::ostream& stream, const Name& name);

std::string dtype_name(at::ScalarType dtype);

// FSDP frees weights between their uses, by resizing their storage to nothing. Their shapes stay.
bool was_freed(const Tensor& tensor);

class Checker {
 public:
  // `like` has the dtype and the device of the call, and `like_name` says so in errors.
  Checker(const char* title, const Tensor& like, const char* like_name);

  // `meaning` names the axes.
  void shape(const Name& name, const Tensor& tensor, c10::SymIntArrayRef expected, const char* meaning) const;
  void device(const Name& name, const Tensor& tensor) const;
  void dtype(const Name& name, const Tensor& tensor, at::ScalarType expected) const;
  void dense(const Name& name, const Tensor& tensor) const;

  // All of the above, with the call's dtype.
  void values(const Name& name, const Tensor& tensor, c10::SymIntArrayRef expected, const char* meaning) const;

  // The same for bools.
  void flags(const Name& name, const Tensor& tensor, c10::SymIntArrayRef expected, const char* meaning) const;

  // Checks B integers on any device, and returns them as int64 on the CPU or on the call's device.
  Tensor lengths(const Name& name, const Tensor& tensor, const c10::SymInt& rows) const;

  const char* title() const { return title_; }

 private:
  const char* title_;
  const char* like_name_;
  at::ScalarType dtype_;
  at::Device device_;
};

Checker checker_for(const Call& call);

// Checks the options and the weights, and the second also all of the input but its rank. They return the sizes that the
// weights fix.
Units check_weights(const Call& call);
Units check_weights_and_input(const Call& call);

// Checks `hx` against a shape [rows..., units of each state].
void check_states(const Call& call, const Units& units, const Shape& rows, const char* meaning);

// Checks `batch_sizes` and `sorted_indices`, and that they do not come with `lengths`.
void check_packing(const Operands& call, const Checker& check);
inline void check_packing(const Call& call) { check_packing(call, checker_for(call)); }

// Checks `sorted_indices`, `lengths`, `mask` and `reset` in the form that engines get, after the input and its packing.
void check_sequences(const Operands& call, const Checker& check, const c10::SymInt& rows);

// Then checks the values of those that are real and on the CPU. Errors call the states `states_name`.
void check_sequence_values(const Operands& call, const char* title, const char* states_name);

// Checks a backward operator's Tensor?[] against the shapes of the results. Undefined stands for zeros.
Tensors checked_result_grads(const Checker& check, const std::vector<Shape>& shapes, c10::ArrayRef<c10::IValue> given);

// Checks all of a call in the form that engines get.
Units check_scan(const Call& call);

// leading + the input's positions + trailing
Shape around_positions(const Operands& call, c10::SymIntArrayRef leading, c10::SymIntArrayRef trailing);

}  // namespace torch_rnn
