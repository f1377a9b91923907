// One direction of one layer over padded tensors, as both backends get it.
#pragma once

#include "cuda/chores.h"
#include "step/step.h"

namespace torch_rnn::cuda {

// Inputs, outputs and states are those of the step's forward or backward program (step/program.h). Tensors are
// undefined if absent, and contiguous unless said otherwise.
struct Pass {
  std::shared_ptr<const step::Step> step;
  bool runs_backwards;
  bool backward;

  // [T, B, ·]. The step's own inputs are zero at the steps that are skipped, unless they are bool. The first output of
  // forward, and the gradients among the inputs of backward, may have any strides, but at most 1 between units.
  Tensors inputs, outputs;
  bool adds_to_first_output;
  Tensors contexts;                   // [B, ·]
  Tensors first_states, last_states;  // [B, ·]; the first have any strides, and are undefined for zeros
  Tensors weights, weight_grads;      // backward fills the gradients that are defined

  Tensor active, reset;          // bool [T, B]; a reset at step t lies between that step and step t - 1
  Tensor records, record_index;  // [positions..., size]; for packed input, each step's and row's position [T, B]

  const Tensor& input() const { return inputs.front(); }
  int64_t steps() const { return input().size(0); }
  int64_t rows() const { return input().size(1); }
  bool has_tokens() const { return steps() > 0 && rows() > 0; }

  // Uninitialised, in the dtype of states and sums, or in that of the input.
  Tensor sums(at::IntArrayRef sizes) const {
    return input().new_empty(sizes, input().scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  }
  Tensor stored(at::IntArrayRef sizes) const { return input().new_empty(sizes); }
};

// What a backend changes in place as it takes the steps: the states, and shares of the gradients of the vectors.
// The constructor's chores must run before the steps, and those of `finish` after them.
class Carried {
 public:
  // Each row has so many shares of each gradient.
  Carried(const Pass& pass, int64_t lanes, Chores& chores) : pass_(pass) {
    for (size_t state = 0; state < pass.first_states.size(); ++state) {
      states.push_back(pass.sums({pass.rows(), pass.step->units_of(pass.step->states[state].previous)}));
      copy_first_state(state, states.back(), chores);
    }
    for (size_t weight = 0; weight < pass.weight_grads.size(); ++weight) {
      const Tensor& grad = pass.weight_grads[weight];
      const bool is_summed = grad.defined() && pass.has_tokens() && pass.step->weights[weight].differentiable;
      shares.push_back(is_summed && grad.dim() == 1 ? pass.sums({lanes * pass.rows(), grad.numel()}) : Tensor());
      chores.zero(is_summed ? shares.back() : grad);
    }
  }

  void copy_first_state(size_t state, const Tensor& to, Chores& chores) const {
    chores.copy(pass_.first_states[state], to, pass_.backward ? Tensor() : dropped_rows());
  }

  void finish(Chores& chores) const {
    for (size_t state = 0; state < states.size(); ++state)
      chores.copy(states[state], pass_.last_states[state], pass_.backward ? dropped_rows() : Tensor());
    for (size_t weight = 0; weight < shares.size(); ++weight) {
      if (shares[weight].defined()) chores.sum_rows(shares[weight], pass_.weight_grads[weight]);
    }
  }

  Tensors states;  // [B, ·]
  Tensors shares;  // [lanes × B, ·] for each weight that is a vector and takes a gradient

 private:
  // A reset at step 0 drops a forward scan's initial state, and so its gradient.
  Tensor dropped_rows() const {
    return pass_.reset.defined() && pass_.steps() > 0 && !pass_.runs_backwards ? pass_.reset[0] : Tensor();
  }

  const Pass& pass_;
};

}  // namespace torch_rnn::cuda
