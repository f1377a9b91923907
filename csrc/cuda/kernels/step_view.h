// What the persistent kernels do with a `ResidentStep`: the cell's sizes and rules, and values of the storage dtype.
#pragma once

// clang-format off
#include "cuda/kernels/scalar.h"
#include "cells/cells.h"
// clang-format on

#include <type_traits>

#include "cuda/kernels/sequence.h"
#include "cuda/kernels/storage.h"

namespace torch_rnn::cuda {

// A `kMath` other than `kAny` fixes the storage dtype at compile time.
template <class Cell, class Rules, Math kMath>
class StepView {
 protected:
  // Scalars, because device code cannot use a constant of class type.
  static constexpr int kGates = Cell::kShape.gates, kMemos = Cell::kShape.memos;
  static constexpr int kUnitWeights = Cell::kShape.unit_weights;
  static constexpr bool kHasC = Cell::kShape.states > 1, kReadsH = Cell::kShape.reads_h;
  static constexpr bool kAdditive = Cell::kShape.additive, kMultiplies = Cell::kShape.recurrent_gates > 0;
  static constexpr Link kLink = Cell::kShape.link;

  TORCH_RNN_DEVICE explicit StepView(const ResidentStep& step) : step_(step) {}

  TORCH_RNN_DEVICE Rules rules() const {
    if constexpr (std::is_same_v<Rules, StandardRules>) {
      return {};
    } else {
      return step_.rules;
    }
  }

  // Zero for a weight that the layer does not have.
  TORCH_RNN_DEVICE float vector(Role role, int segment, int64_t unit) const {
    return step_.vectors[role] != nullptr ? load(step_.vectors[role], segment * step_.hidden + unit) : 0;
  }

  // Zoneout. A side that has no share must not pass on its NaN.
  TORCH_RNN_DEVICE static float blend(float share, float old_h, float new_h) {
    return share == 0 ? new_h : share == 1 ? old_h : share * old_h + (1 - share) * new_h;
  }

  // A side's part of the gradient of `blend`.
  TORCH_RNN_DEVICE static float share_of(float share, float gradient) { return share == 0 ? 0 : share * gradient; }

  TORCH_RNN_DEVICE Storage storage() const {
    if constexpr (kMath == Math::kAny) return step_.storage;
    if constexpr (kMath == Math::kFloat16) return Storage::kFloat16;
    return kMath == Math::kBFloat16 ? Storage::kBFloat16 : Storage::kFloat32;
  }

  TORCH_RNN_DEVICE float load(const void* from, int64_t index) const {
    return load_stored<float>(storage(), from, index);
  }

  // Does nothing for an absent buffer.
  TORCH_RNN_DEVICE void store(void* to, int64_t index, float value) const {
    if (to != nullptr) store_rounded(storage(), to, index, value);
  }

  // In `output`, within one step.
  TORCH_RNN_DEVICE int64_t in_output(int64_t row, int64_t unit) const {
    return row * step_.output_strides[1] + unit * step_.output_strides[2];
  }

  const ResidentStep& step_;
};

}  // namespace torch_rnn::cuda
