// Values in a dtype that is known at run time. T is the type of sums that goes with it.
#pragma once

#include "cuda/kernels/launchers.h"
#include "hardware.h"

namespace torch_rnn::cuda {

template <class T>
TORCH_RNN_DEVICE bool is_narrow(Storage storage) {
  return sizeof(T) == sizeof(float) && storage != Storage::kFloat32;
}

TORCH_RNN_DEVICE float widened(Storage storage, uint16_t bits) {
  return storage == Storage::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

TORCH_RNN_DEVICE uint16_t narrowed(Storage storage, float value) {
  return storage == Storage::kFloat16 ? to_float16(value) : to_bfloat16(value);
}

template <class T>
TORCH_RNN_DEVICE T load_stored(Storage storage, const void* from, int64_t index) {
  return is_narrow<T>(storage) ? widened(storage, static_cast<const uint16_t*>(from)[index])
                               : static_cast<const T*>(from)[index];
}

template <class T>
TORCH_RNN_DEVICE void store_rounded(Storage storage, void* to, int64_t index, T value) {
  if (is_narrow<T>(storage)) {
    static_cast<uint16_t*>(to)[index] = narrowed(storage, static_cast<float>(value));
  } else {
    static_cast<T*>(to)[index] = value;
  }
}

}  // namespace torch_rnn::cuda
