// The GRU. torch.nn's applies the reset gate after the recurrent product: r ⊙ (R h + b). The original applies it
// before, R (r ⊙ h) + b, which takes a second product in each step.
#pragma once

#include "cells/gated.h"

namespace torch_rnn {

template <bool kResetAfter>
struct Gru {
  static constexpr CellShape kShape{.gates = 3,
                                    .recurrent_gates = kResetAfter ? 3 : 2,
                                    .opening_gates = 1,
                                    .states = 1,
                                    .memos = kResetAfter ? 4 : 3,
                                    .unit_weights = 0,
                                    .link = kResetAfter ? Link::kNone : Link::kProduct,
                                    .additive = !kResetAfter,
                                    .reads_h = true};
  static constexpr int kR = 0, kZ = 1, kN = 2;
  static constexpr int kRecurrentN = 3;  // a memo

  template <class V, class Rules>
  TORCH_RNN_INLINE static void open(Unit<V>& unit, const Rules& rules) {
    const V r = rules.gate(unit.gate(kR), unit.memo[kR]);
    if constexpr (kResetAfter) unit.memo[kRecurrentN] = unit.recurrent[kN];
    unit.handed = r * (kResetAfter ? unit.recurrent[kN] : unit.fed);
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void close(Unit<V>& unit, const Rules& rules) {
    const V z = rules.gate(unit.gate(kZ), unit.memo[kZ]);
    const V n = rules.candidate(kResetAfter ? unit.input[kN] + unit.linked : unit.gate(kN), unit.memo[kN]);
    // Not n + z (h - n), which rounds h even where z is exactly 1.
    unit.next[0] = z * unit.previous[0] + (1 - z) * n;
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void close_backward(const Unit<V>& unit, Unit<V>& grad, const Rules& rules) {
    const auto z = rules.gate.recall(unit.memo[kZ]);
    const auto n = rules.candidate.recall(unit.memo[kN]);
    grad.set_gate(kZ, grad.next[0] * (unit.previous[0] - n.value) * z.slope);
    grad.set_gate(kN, grad.next[0] * (1 - z.value) * n.slope);
    grad.linked = grad.input[kN];
    grad.previous[0] = grad.next[0] * z.value;
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void open_backward(const Unit<V>& unit, Unit<V>& grad, const Rules& rules) {
    const auto r = rules.gate.recall(unit.memo[kR]);
    grad.set_gate(kR, grad.handed * (kResetAfter ? unit.memo[kRecurrentN] : unit.fed) * r.slope);
    (kResetAfter ? grad.recurrent[kN] : grad.fed) = grad.handed * r.value;
  }
};

struct GruCell {
  using Kernels = GatedKernelsOfBoth<Gru<true>, Gru<false>>;

  static std::vector<step::Slice> describe(CellBuilder& builder) {
    return builder.options.reset_after ? describe_gated<Gru<true>>(builder) : describe_gated<Gru<false>>(builder);
  }

  static constexpr CellInfo kInfo{"gru", "GRU", "GRUCell", 3, 1, describe};
};

}  // namespace torch_rnn
