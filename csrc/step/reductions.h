// What a reduction does to each group of units.
#pragma once

#include <cstdint>

#include "step/inline.h"

namespace torch_rnn::step {

// Backward finds these in `Reduction::normal` and `Reduction::scale`.
enum class Reducer : uint8_t {
  kLayerNorm,   // the normalised operand, and for each group the reciprocal of its deviation
  kSoftmax,     // the result
  kLogSoftmax,  // the result
  kCumsum,
  kSum,
  kAmax,  // the operand, and the result. Ties share the gradient
  kMax,   // nothing, and for each group the index of the first greatest, which takes the gradient
  kArgmax,
};

// Whether the result has one unit for each group, in place of the operand's sizes.
TORCH_RNN_INLINE constexpr bool collapses(Reducer kind) { return kind >= Reducer::kSum; }

}  // namespace torch_rnn::step
