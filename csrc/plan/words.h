// A step holds an int32 or int64 exactly as its unsigned 16-bit words, the least first, each in a float.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>

namespace torch_rnn {

constexpr int kWordBits = 16;

inline at::Tensor word_of(const at::Tensor& whole, int64_t index) {
  return whole.to(at::kLong).bitwise_right_shift(kWordBits * index).bitwise_and((1 << kWordBits) - 1);
}

inline at::Tensor joined_words(at::TensorList words, at::ScalarType dtype) {
  at::Tensor whole = words.back().to(at::kLong);
  for (size_t index = words.size() - 1; index-- > 0;)
    whole = whole.bitwise_left_shift(kWordBits).bitwise_or(words[index].to(at::kLong));
  return whole.to(dtype);
}

// The same for one integer in little-endian memory.
inline uint16_t word_at(const char* whole, int64_t index) {
  uint16_t word = 0;
  std::memcpy(&word, whole + index * sizeof(word), sizeof(word));
  return word;
}

inline void set_word(char* whole, int64_t index, uint16_t word) {
  std::memcpy(whole + index * sizeof(word), &word, sizeof(word));
}

}  // namespace torch_rnn
