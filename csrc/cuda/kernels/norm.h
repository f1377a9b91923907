// Layer norm of one group of units, for both kernels of the stepwise backend.
//
// A `Group` has `load`, `store` and `has` for the operands of `NormOperands`, `load_own` and `store_own` for an operand
// with one unit for each group, `for_each` over this thread's share, and `mean_of`, which all its threads must call.
#pragma once

#include <cmath>

#include "cuda/kernels/round.h"
#include "hardware.h"

namespace torch_rnn::cuda {

template <class T, class Group>
struct LayerNorm : NormOperands {
  TORCH_RNN_DEVICE static void forward(const Group& group, T epsilon) {
    const T mean = group.mean_of([&](int part, int64_t unit) { return group.load(kOperand, part, unit); });
    const T variance = group.mean_of([&](int part, int64_t unit) {
      const T centred = group.load(kOperand, part, unit) - mean;
      return centred * centred;
    });
    const T scale = 1 / std::sqrt(variance + epsilon);
    group.store_own(kScale, scale);
    group.for_each([&](int part, int64_t unit) {
      const T normal = (group.load(kOperand, part, unit) - mean) * scale;
      const T result = normal * gain(group, part, unit) + group.load(kShift, part, unit);
      group.store(kNormal, part, unit, normal);
      group.store(kResult, part, unit, result);
    });
  }

  // Every thread reads the scale, which the forward pass has saved.
  TORCH_RNN_DEVICE static void backward(const Group& group) {
    const auto gained = [&](int part, int64_t unit) {
      return group.load(kOperand, part, unit) * gain(group, part, unit);
    };
    const T scale = group.load_own(kScale), mean = group.mean_of(gained);
    const T slope =
        group.mean_of([&](int part, int64_t unit) { return gained(part, unit) * group.load(kNormal, part, unit); });
    group.for_each([&](int part, int64_t unit) {
      const T gradient = group.load(kOperand, part, unit), normal = group.load(kNormal, part, unit);
      group.store(kResult, part, unit, (gradient * gain(group, part, unit) - mean - normal * slope) * scale);
      group.store(kGainSum, part, unit, gradient * normal);
      group.store(kShiftSum, part, unit, gradient);
    });
  }

  TORCH_RNN_DEVICE static T gain(const Group& group, int part, int64_t unit) {
    return group.has(kGain) ? group.load(kGain, part, unit) : 1;
  }
};

}  // namespace torch_rnn::cuda
