#pragma once

#include "cuda/chores.h"
#include "cuda/pass.h"

namespace torch_rnn::cuda {

// What `stepwise` changes in place as it takes the steps: the states, and shares of the gradients of the vectors.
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
