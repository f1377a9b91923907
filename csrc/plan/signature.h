// The tensors that a plan takes and gives, and the checks of a call against them.
#pragma once

#include "ops/checks.h"
#include "plan/entries.h"

namespace torch_rnn {

// Has room for as many as a step may have, so that no call allocates for a list.
template <class Item>
using CallList = c10::SmallVector<Item, 256>;

// One tensor among the inputs, the states or the outputs.
struct Leaf {
  std::string path;            // after its argument's name in errors, such as "[1]"
  std::vector<int64_t> shape;  // of a row
  at::ScalarType dtype;
  int64_t words = 1;  // how many of the step's states or outputs hold it; see plan/words.h

  int64_t units() const { return c10::multiply_integers(shape); }
};

// The sizes of checked inputs, and where they lie.
struct InputLayout {
  int64_t steps, rows;
  int64_t step_axis, row_axis;  // both 0 for a frame

  bool is_frame() const { return step_axis == row_axis; }
  int64_t axes() const { return is_frame() ? 1 : 2; }

  // A view [steps, rows, ...] of a tensor that is laid out so. Undefined stays undefined.
  Tensor time_major(const Tensor& tensor) const {
    return !tensor.defined() ? tensor : is_frame() ? tensor.unsqueeze(0) : tensor.transpose(0, step_axis);
  }
};

// Engines read memory, so a tensor must have its own.
void check_real(const Checker& check, const Name& name, const Tensor& tensor);

// "name.0.path", "name.0.shape", "name.0.dtype" and so on. There is at least one.
std::vector<Leaf> read_leaves(EntryReader& reader, const std::string& name);

struct Signature {
  std::vector<Leaf> inputs, states, outputs;
  int64_t layers = 0;  // if not 0, each state has an axis of this size before the batch
  bool batch_first = false;
  bool is_of_layer = false;  // its states are h and c, and are not widened from other dtypes
  int64_t max_steps = 0, batch_size = 0;

  InputLayout check_inputs(const Checker& check, at::TensorList given) const;
  void check_states(const Checker& check, const char* name, at::TensorList given, int64_t rows) const;

  // Also tells autograd that they change.
  void check_out(const Checker& check, at::TensorList out, const InputLayout& layout, at::TensorList given_inputs,
                 at::TensorList hx) const;

  // Returns a mask or a reset as bools. Undefined stays undefined.
  static Tensor checked_flags(const Checker& check, const char* name, const Tensor& flags, const InputLayout& layout);

  static at::DimVector sequence_shape(const Leaf& leaf, const InputLayout& layout);
  at::DimVector state_shape(const Leaf& leaf, int64_t rows) const;
};

// 1 unless it is int32 or int64.
inline int64_t words_in(at::ScalarType dtype) { return dtype == at::kLong ? 4 : dtype == at::kInt ? 2 : 1; }

// That in which a stream shows a state: 16-bit floats would lose what it holds.
inline at::ScalarType widened(at::ScalarType dtype) { return c10::isReducedFloatingType(dtype) ? at::kFloat : dtype; }

}  // namespace torch_rnn
