// The leaf kernels of int8 products, as a table of functions: one table for each way of multiplying bytes, or *form*.
// All forms give the same bits.
//
// A weight stands for its integer times its row's scale. An activation stands for (byte − zero) × scale, with the zero
// and the scale of its token. CPUs without a dot product add each two adjacent products in 16 bits, which would
// saturate. So two adjacent weights never sum to more than `kMostPairSum` in size, on any CPU.
#pragma once

#include "cpu/kernels.h"

namespace torch_rnn::cpu {

constexpr int kMostWeight = 127, kMostPairSum = 128, kMostActivation = 255;
constexpr int64_t kMostInt8Depth = 1 << 16;
static_assert(kMostPairSum * kMostActivation <= INT16_MAX);
static_assert(kMostInt8Depth * kMostWeight * kMostActivation <= INT32_MAX);

// A *level* is one line of memory: so many consecutive weights for each column of a line of floats.
constexpr int64_t kLevelDepth = 4;

TORCH_RNN_INLINE constexpr int64_t levels_in(int64_t depth) { return (depth + kLevelDepth - 1) / kLevelDepth; }

// A packed line of columns is this, and then its levels. Padding is zero.
struct ColumnsHead {
  int32_t negated_sums[kLine<float>];
  float scales[kLine<float>];
};

TORCH_RNN_INLINE constexpr int64_t packed_line_bytes(int64_t depth) {
  return static_cast<int64_t>(sizeof(ColumnsHead)) + levels_in(depth) * kLineBytes;
}

// A quantized row is this, and then its bytes. The scale is NaN if any value is not finite.
struct alignas(16) RowHead {
  float scale;
  int32_t zero;
};

TORCH_RNN_INLINE constexpr int64_t quantized_row_bytes(int64_t depth) {
  return static_cast<int64_t>(sizeof(RowHead)) + (depth + kLine<float> - 1) / kLine<float> * kLine<float>;
}

// c[rows, columns] = bias + a[rows, depth] b[depth, columns], for consecutive quantized rows and packed lines.
struct Int8Product {
  int64_t rows, columns, depth;
  const char *a, *b;
  float* c;
  int64_t c_row_stride;
  const float* bias;  // or null
  Lookahead* lookahead = nullptr;
  int64_t companion = 0, companion_drift = 0;  // as in a `Product`
};

struct Int8Kernels {
  // Reads exactly `depth` values of each row. Only the same form can multiply the result.
  void (*quantize)(char* to, Rows<const float> from, int64_t rows, int64_t depth);
  void (*multiply)(const Int8Product&);
  int instructions;  // for one row and one vector of a level, where floats need `kLevelDepth`
};

}  // namespace torch_rnn::cpu
