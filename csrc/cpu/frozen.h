// A stack whose weights are packed once, for plans. It runs the same scan as the layers.
#pragma once

#include <memory>

#include "common/work.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"

namespace torch_rnn::cpu {

// All the memory that a run works in. Once it is large enough, a run without lengths allocates nothing.
struct Workspace {
  Schedule schedule;
  Scratch::Block scratch;
  std::array<Tensor, 2> layer_outputs;
};

// Checked tensors with dense rows. The states are contiguous, in the type of sums, and `final` may be `initial`.
struct Binding {
  const Tensor &input, &output;
  int64_t steps, rows;
  int64_t step_axis, row_axis;
  at::TensorList initial, final;  // `initial` is empty for zeros
  const int64_t* lengths;
};

class FrozenStack {
 public:
  // Matrices are stored as `dtype`, and the other weights in the type of sums.
  static std::unique_ptr<const FrozenStack> make(const std::shared_ptr<const Description>& stack,
                                                 at::TensorList weights, at::ScalarType dtype);
  virtual ~FrozenStack() = default;

  virtual int64_t weight_bytes() const = 0;

  // Of a workspace that is large enough for any run up to this size.
  virtual int64_t workspace_bytes(int64_t steps, int64_t rows) const = 0;
  virtual Workspace make_workspace(int64_t steps, int64_t rows) const = 0;

  virtual void run(const Binding& binding, Workspace& workspace) const = 0;
};

}  // namespace torch_rnn::cpu
