// Ranges of units, and of the 64-byte lines that hold them.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace torch_rnn::cpu {

inline int64_t length_of(Range range) { return range.end - range.begin; }

// The part `index` of `parts` nearly equal parts.
inline Range part_of(Range whole, int64_t index, int64_t parts) {
  return {whole.begin + length_of(whole) * index / parts, whole.begin + length_of(whole) * (index + 1) / parts};
}

template <class T>
int64_t lines_in(int64_t count) {
  return (count + kLine<T> - 1) / kLine<T>;
}

// The values that a range of lines covers in a row of `count`.
template <class T>
Range values_in(Range lines, int64_t count) {
  return {std::min(lines.begin * kLine<T>, count), std::min(lines.end * kLine<T>, count)};
}

// A stride of an odd number of lines spreads consecutive rows over all sets of the cache.
template <class T>
int64_t stride_of_lines(int64_t lines) {
  return (lines | 1) * kLine<T>;
}

inline Range overlap_of(Range one, Range other) {
  const int64_t begin = std::max(one.begin, other.begin);
  return {begin, std::max(begin, std::min(one.end, other.end))};
}

}  // namespace torch_rnn::cpu
