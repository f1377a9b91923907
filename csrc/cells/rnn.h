// The Elman RNN, h = f(W x + R h + b), and the IndRNN, whose R is diagonal: h = f(W x + u ⊙ h + b).
#pragma once

#include "cells/gated.h"

namespace torch_rnn {

template <bool kDiagonal>
struct Rnn {
  static constexpr CellShape kShape{.gates = 1,
                                    .recurrent_gates = kDiagonal ? 0 : 1,
                                    .opening_gates = 0,
                                    .states = 1,
                                    .memos = 1,
                                    .unit_weights = kDiagonal ? 1 : 0,
                                    .link = Link::kNone,
                                    .additive = true,
                                    .reads_h = kDiagonal};

  template <class V, class Rules>
  TORCH_RNN_INLINE static void close(Unit<V>& unit, const Rules& rules) {
    unit.next[0] = rules.candidate(kDiagonal ? unit.gate(0) + unit.weight[0] * unit.fed : unit.gate(0), unit.memo[0]);
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void close_backward(const Unit<V>& unit, Unit<V>& grad, const Rules& rules) {
    grad.set_gate(0, grad.next[0] * rules.candidate.recall(unit.memo[0]).slope);
    if constexpr (kDiagonal) {
      grad.weight[0] = grad.input[0] * unit.fed;
      grad.fed = grad.input[0] * unit.weight[0];
    }
  }
};

struct RnnCell {
  using Kernels = GatedKernels<Rnn<false>>;
  static constexpr CellInfo kInfo{"rnn", "RNN", "RNNCell", 1, 1, describe_gated<Rnn<false>>};
};

struct IndRnnCell {
  using Kernels = GatedKernels<Rnn<true>>;
  static constexpr CellInfo kInfo{"indrnn", "IndRNN", "IndRNN", 1, 1, describe_gated<Rnn<true>>};
};

}  // namespace torch_rnn
