#pragma once

#include "hardware.h"

namespace torch_rnn::cuda {

// All 32 lanes must call it, and each gets the same bits.
template <class T>
TORCH_RNN_DEVICE T sum_over_warp(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

}  // namespace torch_rnn::cuda
