// From the equations of a gated cell, as `unit.h` has them, to its kernels and its step.
#pragma once

#include <type_traits>

#include "cells/activations.h"
#include "cells/cell.h"

namespace torch_rnn {

// The ports of every gated stage. Each of these begins a run of as many as `Unit` has.
struct GatedPorts {
  static constexpr int kInput = 0, kRecurrent = kInput + kMaxGates, kPrevious = kRecurrent + kMaxGates;
  static constexpr int kFed = kPrevious + kMaxStates;  // connected only if it is not the previous h
  static constexpr int kWeight = kFed + 1, kMemo = kWeight + kMaxUnitWeights;
  static constexpr int kOldC = kMemo + kMaxMemos;  // saved like a memo, while it is in a register
  static constexpr int kHanded = kOldC + 1, kLinked = kHanded + 1, kNext = kLinked + 1, kCount = kNext + kMaxStates;

  // Whether a gate, or the memo of that index, belongs to a stage.
  TORCH_RNN_INLINE static constexpr bool owns(Stage stage, int gate, int opening_gates) {
    return stage == Stage::kWhole || (stage == Stage::kOpen) == (gate < opening_gates);
  }
};

// With `kIsCustom`, the constants are the rules, as `constants_of` lists them.
template <class AnyCell, Stage kAnyStage, bool kIsCustom>
class GatedStage : GatedPorts {
 public:
  using Cell = AnyCell;
  static constexpr Stage kStage = kAnyStage;
  static constexpr bool kIsHot = !kIsCustom;

  template <class Io>
  TORCH_RNN_INLINE static void forward(Io& io) {
    const auto rules = rules_in(io);
    Unit<typename Io::Value> unit{};
    for_each<kGates>(TORCH_RNN_LAMBDA(int gate) {
      if (!owns(gate)) return;
      unit.input[gate] = io.get(kInput + gate);
      unit.recurrent[gate] = io.get(kRecurrent + gate);
    });
    get_h_and_weights(io, unit, rules);
    if constexpr (kUpdatesC) unit.previous[1] = io.get(kPrevious + 1);
    if constexpr (kHasC && !kUpdatesC) unit.next[1] = io.get(kNext + 1);
    if constexpr (kReadsLinked) unit.linked = io.get(kLinked);

    forward_stage<Cell, kStage>(unit, rules);

    kStage == Stage::kOpen ? io.set(kHanded, unit.handed) : io.set(kNext, unit.next[0]);
    if constexpr (kUpdatesC) {
      io.set(kNext + 1, unit.next[1]);
      io.set(kOldC, unit.previous[1]);
    }
    for_each<kMemos>(TORCH_RNN_LAMBDA(int memo) {
      if (owns(memo)) io.set(kMemo + memo, unit.memo[memo]);
    });
  }

  template <class Io>
  TORCH_RNN_INLINE static void backward(Io& io) {
    const auto rules = rules_in(io);
    Unit<typename Io::Value> unit{}, grad{};
    get_h_and_weights(io, unit, rules);
    if constexpr (kHasC) unit.previous[1] = io.get(kOldC);
    for_each<kMemos>(TORCH_RNN_LAMBDA(int memo) { unit.memo[memo] = io.get(kMemo + memo); });
    if constexpr (kReadsLinked) unit.linked = io.get(kLinked);
    (kStage == Stage::kOpen ? grad.handed : grad.next[0]) = io.gradient(kStage == Stage::kOpen ? kHanded : kNext);
    if constexpr (kUpdatesC) grad.next[1] = io.gradient(kNext + 1);

    backward_stage<Cell, kStage>(unit, grad, rules);

    for_each<kGates>(TORCH_RNN_LAMBDA(int gate) {
      if (!owns(gate)) return;
      io.give(kInput + gate, grad.input[gate]);
      io.give(kRecurrent + gate, grad.recurrent[gate]);
    });
    if constexpr (kReadsH) {
      io.give(kPrevious, io.has(kFed) ? grad.previous[0] : grad.previous[0] + grad.fed);
      io.give(kFed, grad.fed);
    }
    if constexpr (kHasC) kUpdatesC ? io.give(kPrevious + 1, grad.previous[1]) : io.give(kNext + 1, grad.next[1]);
    if constexpr (kReadsLinked) io.give(kLinked, grad.linked);
    if (has_unit_weights(rules))
      for_each<kUnitWeights>(TORCH_RNN_LAMBDA(int weight) { io.give(kWeight + weight, grad.weight[weight]); });
  }

 private:
  // Scalars, because device code cannot use a constant of class type.
  static constexpr int kGates = Cell::kShape.gates, kOpeningGates = Cell::kShape.opening_gates;
  static constexpr int kMemos = Cell::kShape.memos, kUnitWeights = Cell::kShape.unit_weights;
  static constexpr bool kHasC = Cell::kShape.states > 1, kReadsH = Cell::kShape.reads_h;
  static constexpr bool kUpdatesC = kHasC && kStage != Stage::kClose, kMultiplies = Cell::kShape.recurrent_gates > 0;
  static constexpr bool kReadsLinked = kStage == Stage::kClose && Cell::kShape.link == Link::kNormalize;

  TORCH_RNN_INLINE static constexpr bool owns(int gate) { return GatedPorts::owns(kStage, gate, kOpeningGates); }

  // Unrolled, so that a unit stays in registers.
  template <int kCount, class Body>
  TORCH_RNN_INLINE static void for_each(const Body& body) {
    if constexpr (kCount > 0) {
      for_each<kCount - 1>(body);
      body(kCount - 1);
    }
  }

  template <class Io>
  TORCH_RNN_INLINE static auto rules_in(const Io& io) {
    if constexpr (kIsCustom) {
      return rules_from<typename Io::Real>(io);
    } else {
      return StandardRules{};
    }
  }

  // The LSTM's peepholes are the only ones that may be absent.
  template <class Rules>
  TORCH_RNN_INLINE static bool has_unit_weights(const Rules& rules) {
    return !kMultiplies || rules.peephole;
  }

  template <class Io, class Rules>
  TORCH_RNN_INLINE static void get_h_and_weights(Io& io, Unit<typename Io::Value>& unit, const Rules& rules) {
    if constexpr (kReadsH) {
      unit.previous[0] = io.get(kPrevious);
      unit.fed = io.has(kFed) ? io.get(kFed) : unit.previous[0];
    }
    if (has_unit_weights(rules))
      for_each<kUnitWeights>(TORCH_RNN_LAMBDA(int weight) { unit.weight[weight] = io.get(kWeight + weight); });
  }
};

template <class Cell, Stage... kStage>
using StagesOf = step::List<GatedStage<Cell, kStage, false>..., GatedStage<Cell, kStage, true>...>;

template <class Cell>
using GatedKernels = std::conditional_t<Cell::kShape.link == Link::kNone, StagesOf<Cell, Stage::kWhole>,
                                        StagesOf<Cell, Stage::kOpen, Stage::kClose>>;

template <class One, class Other>
using GatedKernelsOfBoth = decltype(GatedKernels<One>{} + GatedKernels<Other>{});

// `kernel_of` gives the number of a stage's kernel, with standard or with custom rules.
std::vector<step::Slice> describe_gated(CellBuilder& builder, const CellShape& shape,
                                        int (*kernel_of)(Stage, bool is_custom));

template <class Cell>
std::vector<step::Slice> describe_gated(CellBuilder& builder) {
  return describe_gated(builder, Cell::kShape, [](Stage stage, bool is_custom) {
    const auto number = [is_custom]<Stage kStage>() {
      return is_custom ? step::number_of<GatedStage<Cell, kStage, true>>()
                       : step::number_of<GatedStage<Cell, kStage, false>>();
    };
    if constexpr (Cell::kShape.link == Link::kNone) {
      return number.template operator()<Stage::kWhole>();
    } else {
      return stage == Stage::kOpen ? number.template operator()<Stage::kOpen>()
                                   : number.template operator()<Stage::kClose>();
    }
  });
}

constexpr double kLayerNormEpsilon = 1e-5;

}  // namespace torch_rnn
