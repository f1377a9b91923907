// From rows of floats to bytes. Each row's range, widened to hold 0, is cut into equal steps, and 0 is exact.
#pragma once

#include "cpu/kernels/int8/bytes.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

// One fewer than bytes have, since both ends may be rounded outwards.
constexpr float kSteps = kMostActivation - 1;

// Adding this rounds a small number, and leaves the integer in the lowest bits.
constexpr float kRounder = 0x1.8p23F;

template <class Lanes>
TORCH_RNN_INLINE Lanes larger(Lanes a, Lanes b) {
  return a > b ? a : b;
}

template <int kBlock = kLanes<float> / 2>
TORCH_RNN_INLINE float largest_size(Words sizes) {
  sizes = larger(sizes, Words(Reals(Reals::Native(sizes)).swapped<kBlock>().lanes));
  if constexpr (kBlock > 1) return largest_size<kBlock / 2>(sizes);
  return Reals::Native(sizes)[0];
}

// Calls body(index, values) for each vector of a row. Zeros follow its end.
template <class Body>
TORCH_RNN_INLINE void for_each_vector(const float* row, int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes<float> <= count; index += kLanes<float>) body(index, Reals::load(row + index));
  if (index < count) body(index, Reals::load(row + index, count - index));
}

struct Grid {
  float step, steps_in_one;
  float rounded_zero;  // with `kRounder`
};

TORCH_RNN_INLINE Grid grid_for(const float* row, int64_t count) {
  // The largest bits are those of the highest value as signed, and of the lowest as unsigned. NaN wins in one of them.
  constexpr uint32_t kSign = 1U << 31;
  Words highest{};
  UnsignedWords lowest = UnsignedWords{} + kSign;
  for_each_vector(row, count, [&](int64_t /*index*/, Reals values) __attribute__((always_inline)) {
    highest = larger(highest, Words(values.lanes));
    lowest = larger(lowest, UnsignedWords(values.lanes));
  });
  const float above = largest_size(highest), below = largest_size(Words(lowest - kSign));
  const float step = above * (1 / kSteps) + below * (1 / kSteps);  // their sum could overflow
  if (!(step <= __FLT_MAX__)) return {__builtin_nanf(""), 0, kRounder};
  if (step < __FLT_MIN__) return {0, 0, kRounder};
  const float steps_in_one = 1 / step;
  return {step, steps_in_one, below * steps_in_one + kRounder};
}

// Finding a grid is one long chain of instructions, so several rows find theirs side by side.
inline void quantize(char* to, Rows<const float> from, int64_t rows, int64_t depth) {
  constexpr int64_t kTogether = 8;
  Grid grids[kTogether];
  for (int64_t first = 0; first < rows; first += kTogether) {
    const int64_t count = smaller(kTogether, rows - first);
    for (int64_t row = 0; row < count; ++row) grids[row] = grid_for(from[first + row], depth);
    for (int64_t row = 0; row < count; ++row, to += quantized_row_bytes(depth)) {
      const Grid grid = grids[row];
      *reinterpret_cast<RowHead*>(to) = {grid.step,
                                         static_cast<int32_t>(grid.rounded_zero - kRounder) - kActivationOffset};
      for_each_vector(from[first + row], depth, [&](int64_t index, Reals values) __attribute__((always_inline)) {
        const Reals rounded = values * grid.steps_in_one + grid.rounded_zero;
        store_lowest_bytes(to + sizeof(RowHead) + index, Words(rounded.lanes) ^ kActivationOffset);
      });
    }
  }
}

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
