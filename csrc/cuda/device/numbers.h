// The dtypes in memory, and the activations. Values in registers are float32. It needs the constant `kMath`.
#pragma once

#include "hardware.h"

namespace torch_rnn::device {

constexpr bool kIsWide = kMath == Math::kTf32 || kMath == Math::kFloat32;

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};

template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

// The weights' dtype. A 16-bit value is held as its bits, and a bool as a byte.
using Stored = Either<kIsWide, float, unsigned short>::Type;
using Bool = unsigned char;

DEVICE float infinity() { return from_bits(0x7F800000); }
DEVICE float not_a_number() { return from_bits(0x7FFFFFFF); }
DEVICE bool is_nan(float x) { return x != x; }  // NOLINT(misc-redundant-expression)

DEVICE float rounded_to_float16(float x) { return from_float16(pack_float16(x, x)); }
DEVICE float rounded_to_bfloat16(float x) { return from_bits(pack_bfloat16(0, x)); }

DEVICE Word pack(float low, float high) {
  return kMath == Math::kFloat16 ? pack_float16(low, high) : pack_bfloat16(low, high);
}

DEVICE float widened(float value) { return value; }
DEVICE float widened(unsigned short bits) {
  return kMath == Math::kFloat16 ? from_float16(bits) : from_bits(Word{bits} << 16);
}
DEVICE float widened(Bool flag) { return flag != 0 ? 1 : 0; }

template <class T>
DEVICE T narrowed(float value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return pack(value, value);
  }
}

// In float32, or else in the weights' dtype.
DEVICE void store_as(bool is_float32, void* data, Index index, float value) {
  if (is_float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<Stored*>(data)[index] = narrowed<Stored>(value);
  }
}

// None of these has a branch, so that a step's activations overlap. IEEE division would have one.
constexpr float kLog2E = 1.44269504F;  // NOLINT(modernize-use-std-numbers)

// Rounding the exponent costs its tail a rounding for each unit of the argument.
DEVICE float fast_sigmoid(float x) { return approximate_reciprocal(1 + approximate_exp2(-kLog2E * x)); }

// That of a user's cell, which may go on to take its logarithm.
DEVICE float sigmoid(float x) { return kIsWide ? approximate_reciprocal(1 + expf(-x)) : fast_sigmoid(x); }

// That of a built-in cell, which only scales other values. So in 16 bits its tail needs no relative accuracy.
DEVICE float gate(float x) { return kIsWide ? fast_sigmoid(x) : fmaf(approximate_tanh(0.5F * x), 0.5F, 0.5F); }

// Near zero the first form cancels. The polynomial has the least largest relative error on [0, 0.55]: 4e-8.
DEVICE float fast_tanh(float x) {
  if (!kIsWide) return approximate_tanh(x);
  const float size = fabsf(x), square = x * x;
  const float far = fmaf(-2, approximate_reciprocal(1 + approximate_exp2(2 * kLog2E * size)), 1);
  const float series =
      fmaf(fmaf(fmaf(0.016437574F, square, -0.0526718097F), square, 0.13320725F), square, -0.333329466F);
  return copysignf(size < 0.55F ? fmaf(size * square, series, size) : far, x);
}

}  // namespace torch_rnn::device
