// The LSTM. With `Link::kNormalize`, c is normalised on its way to the output; the carried c stays raw.
#pragma once

#include "cells/gated.h"

namespace torch_rnn {

template <Link kLink>
struct Lstm {
  static constexpr CellShape kShape{.gates = 4,
                                    .recurrent_gates = 4,
                                    .opening_gates = 3,
                                    .states = 2,
                                    .memos = 4,
                                    .unit_weights = 3,
                                    .link = kLink,
                                    .additive = true,
                                    .reads_h = false};
  static constexpr int kI = 0, kF = 1, kG = 2, kO = 3;
  static constexpr int kPeepI = 0, kPeepF = 1, kPeepO = 2;
  static constexpr int kH = 0, kC = 1;

  template <class V, class Rules>
  TORCH_RNN_INLINE static void open(Unit<V>& unit, const Rules& rules) {
    const V& c = unit.previous[kC];
    const V i = rules.gate(peeping(unit, kI, kPeepI, c, rules), unit.memo[kI]);
    const V f = rules.input_forget ? 1 - i : rules.gate(peeping(unit, kF, kPeepF, c, rules), unit.memo[kF]);
    const V g = rules.candidate(unit.gate(kG), unit.memo[kG]);
    unit.handed = unit.next[kC] = next_c(c, i, f, g);
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void close(Unit<V>& unit, const Rules& rules) {
    const V o = rules.gate(peeping(unit, kO, kPeepO, unit.next[kC], rules), unit.memo[kO]);
    V unused{};
    unit.next[kH] = o * rules.squash(unit.linked, unused);
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void close_backward(const Unit<V>& unit, Unit<V>& grad, const Rules& rules) {
    // Recomputing c and its squashed value is cheaper than a trip to memory for each.
    const V i = rules.gate.recall(unit.memo[kI]).value;
    const V f = rules.input_forget ? 1 - i : rules.gate.recall(unit.memo[kF]).value;
    const V c = next_c(unit.previous[kC], i, f, rules.candidate.recall(unit.memo[kG]).value);
    V memo{};
    rules.squash(kLink == Link::kNone ? c : unit.linked, memo);
    const auto squashed = rules.squash.recall(memo);
    const auto o = rules.gate.recall(unit.memo[kO]);

    grad.set_gate(kO, grad.next[kH] * squashed.value * o.slope);
    grad.linked = grad.next[kH] * o.value * squashed.slope;
    if (rules.peephole) {
      grad.weight[kPeepO] = grad.input[kO] * c;
      grad.next[kC] = grad.next[kC] + grad.input[kO] * unit.weight[kPeepO];
    }
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static void open_backward(const Unit<V>& unit, Unit<V>& grad, const Rules& rules) {
    const V& c = unit.previous[kC];
    const V dc = grad.next[kC] + grad.handed;
    const auto i = rules.gate.recall(unit.memo[kI]);
    const auto g = rules.candidate.recall(unit.memo[kG]);

    grad.set_gate(kG, dc * i.value * g.slope);
    if (rules.input_forget) {
      grad.set_gate(kI, dc * (g.value - c) * i.slope);
      grad.previous[kC] = dc * (1 - i.value);
    } else {
      const auto f = rules.gate.recall(unit.memo[kF]);
      grad.set_gate(kI, dc * g.value * i.slope);
      grad.set_gate(kF, dc * c * f.slope);
      grad.previous[kC] = dc * f.value;
    }
    if (rules.peephole) {
      grad.weight[kPeepI] = grad.input[kI] * c;
      grad.weight[kPeepF] = grad.input[kF] * c;
      grad.previous[kC] =
          grad.previous[kC] + grad.input[kI] * unit.weight[kPeepI] + grad.input[kF] * unit.weight[kPeepF];
    }
  }

 private:
  template <class V>
  TORCH_RNN_INLINE static V next_c(const V& c, const V& i, const V& f, const V& g) {
    return f * c + i * g;
  }

  template <class V, class Rules>
  TORCH_RNN_INLINE static V peeping(const Unit<V>& unit, int gate, int peephole, const V& c, const Rules& rules) {
    return rules.peephole ? unit.gate(gate) + unit.weight[peephole] * c : unit.gate(gate);
  }
};

struct LstmCell {
  using Kernels = GatedKernelsOfBoth<Lstm<Link::kNone>, Lstm<Link::kNormalize>>;

  static std::vector<step::Slice> describe(CellBuilder& builder) {
    return builder.options.layer_norm ? describe_gated<Lstm<Link::kNormalize>>(builder)
                                      : describe_gated<Lstm<Link::kNone>>(builder);
  }

  static constexpr CellInfo kInfo{"lstm", "LSTM", "LSTMCell", 4, 2, describe};
};

}  // namespace torch_rnn
