// The form in which the gated cells (LSTM, GRU, RNN) write their equations. `gated.h` makes steps of them.
//
// They are static templates over a value type V, and map values to values, one hidden unit at a time, in at most two
// pointwise stages:
//
//   open    optional; reads the gates [0, opening_gates), writes every state but h, and sets `handed`
//   (link)  a phase over whole rows: `handed` in, `linked` or the last recurrent gate out
//   close   reads the other gates and writes h
//
// `open_backward` and `close_backward` are their adjoints.
#pragma once

#include <cstdint>

#include "step/inline.h"

namespace torch_rnn {

constexpr int kMaxGates = 4;
constexpr int kMaxStates = 2;
constexpr int kMaxMemos = 4;
constexpr int kMaxUnitWeights = 3;

// What lies between `open` and `close`.
enum class Link : uint8_t {
  kNone,       // linked = handed, so both stages run as one
  kNormalize,  // linked = the layer norm of handed
  kProduct,    // the gates from `recurrent_gates` on take R handed in place of R h
};

struct CellShape {
  int gates;
  int recurrent_gates;  // the first gates, which take R h
  int opening_gates;    // the first gates, which belong to `open` along with their memos
  int states;           // h comes first
  int memos;
  int unit_weights;
  Link link;
  bool additive;  // every gate sees only input + recurrent, so the two have one gradient
  bool reads_h;   // the equations use `previous[0]` or `fed`
};

// One hidden unit during one step. A backward stage gets two of these. The first has `previous`, `fed`, `weight`,
// `memo` and `linked` as they were. The second holds gradients: `next` and `handed` are given, the rest start at zero.
template <class V>
struct Unit {
  V input[kMaxGates];      // W x + b
  V recurrent[kMaxGates];  // R h + b
  V previous[kMaxStates];
  V fed;  // the previous h as the recurrent weights see it, after recurrent dropout
  V weight[kMaxUnitWeights];
  V memo[kMaxMemos];  // kept for backward
  V handed;
  V linked;
  V next[kMaxStates];

  TORCH_RNN_INLINE V gate(int index) const { return input[index] + recurrent[index]; }

  // The adjoint of `gate`.
  TORCH_RNN_INLINE void set_gate(int index, const V& gradient) { input[index] = recurrent[index] = gradient; }
};

enum class Stage : uint8_t { kWhole, kOpen, kClose };

template <class Cell, Stage kStage, class V, class Rules>
TORCH_RNN_INLINE void forward_stage(Unit<V>& unit, const Rules& rules) {
  if constexpr (kStage != Stage::kClose && Cell::kShape.opening_gates > 0) Cell::open(unit, rules);
  if constexpr (kStage == Stage::kWhole) unit.linked = unit.handed;
  if constexpr (kStage != Stage::kOpen) Cell::close(unit, rules);
}

template <class Cell, Stage kStage, class V, class Rules>
TORCH_RNN_INLINE void backward_stage(const Unit<V>& unit, Unit<V>& grad, const Rules& rules) {
  if constexpr (kStage != Stage::kOpen) Cell::close_backward(unit, grad, rules);
  if constexpr (kStage == Stage::kWhole) grad.handed = grad.linked;
  if constexpr (kStage != Stage::kClose && Cell::kShape.opening_gates > 0) Cell::open_backward(unit, grad, rules);
}

}  // namespace torch_rnn
