// A stream's resets, for a cell whose initial state is not zeros. The engines can reset to zeros only, so a call is cut
// before each step that has a reset.
#pragma once

#include "plan/core.h"

namespace torch_rnn {

class Restarts {
 public:
  // `core` outlives this.
  explicit Restarts(const Plan::Core& core);

  // Gives the initial state to the rows where `reset` is true, and `mask` too if it is defined. Both are bool [rows].
  void restart(at::TensorList states, const Tensor& reset, const Tensor& mask) const;

  // Runs a stream's job that has `reset`. If it fails, the state stays. A frame on the CPU allocates nothing.
  void run(const PlanJob& job, PlanWorkspace& workspace) const;

 private:
  void run_in_parts(const PlanJob& job, PlanWorkspace& workspace) const;

  const Plan::Core& core_;
  Tensors initial_, working_;  // like the stream's states
};

}  // namespace torch_rnn
