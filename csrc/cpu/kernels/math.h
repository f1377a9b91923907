// Inline transcendental functions of vectors, good to a few units in the last place. NaN passes through.
// at::vec's are calls into Sleef, which would spill every register around each of them.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/kernels/interleaved.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

template <class T>
struct Precision {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
  // At these limits the power of two below becomes exactly infinity and zero.
  static constexpr T kExpHigh = (kExponentBias + 1) * std::numbers::ln2_v<T>;
  static constexpr T kExpLow = -kExponentBias * std::numbers::ln2_v<T>;
  static constexpr T kTanhSaturated = kSingle ? 10 : 20;
  // ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
  static constexpr T kLn2High = 0x1.62e4p-1;  // NOLINT(modernize-use-std-numbers)
  static constexpr T kLn2Low = 0x1.7f7d1cf79abcap-20;
  // float32's own ln 2 happens to be good to 29 bits, which is enough where the product is fused.
#if defined(__FP_FAST_FMAF) && TORCH_RNN_VECTOR_BYTES <= __BIGGEST_ALIGNMENT__
  static constexpr bool kReducesAtOnce = kSingle;
#else
  static constexpr bool kReducesAtOnce = false;
#endif
  // Series lengths that leave a remainder below half a unit in the last place.
  static constexpr int kExpDegree = kSingle ? 6 : 13;
  static constexpr int kAtanhTerms = kSingle ? 8 : 17;
};

template <class T>
TORCH_RNN_INLINE Vector<T> clamp(Vector<T> x, T low, T high) {
  // min and max return their second operand for NaN; compilers do not find them by themselves.
#if TORCH_RNN_VECTOR_BYTES == 64 && defined(__AVX512F__)
  if constexpr (Precision<T>::kSingle) {
    // The masked forms avoid a false warning about an uninitialised value in GCC's header.
    const auto raised = _mm512_maskz_max_ps(0xFFFF, Vector<T>(low).lanes, x.lanes);
    return typename Vector<T>::Native(_mm512_maskz_min_ps(0xFFFF, Vector<T>(high).lanes, raised));
  }
#elif TORCH_RNN_VECTOR_BYTES == 32 && defined(__AVX2__)
  if constexpr (Precision<T>::kSingle) {
    return
        typename Vector<T>::Native(_mm256_min_ps(Vector<T>(high).lanes, _mm256_max_ps(Vector<T>(low).lanes, x.lanes)));
  }
#endif
  return where(x < low, low, where(x > high, high, x));
}

consteval double reciprocal_factorial(int n) { return n <= 1 ? 1 : reciprocal_factorial(n - 1) / n; }

// Of r^degree in the series of exp, from degree 2 on. For float32 they are a minimax fit of expm1's relative error over
// |r| ≤ ln 2 / 2, which is 0.11 units in the last place, and saves a term.
template <class T>
consteval double exp_coefficient(int degree) {
  constexpr double kFitted[]{0x1.fffffep-2, 0x1.5554bp-3, 0x1.555674p-5, 0x1.122784p-7, 0x1.6bec04p-10};
  return Precision<T>::kSingle ? kFitted[degree - 2] : reciprocal_factorial(degree);
}

// exp(x) = power (1 + r + r² series), where `power` is a power of two.
template <class T, int kCount>
struct SplitExp {
  Interleaved<T, kCount> power, r, series;
};

// Of x clamped to [low, high]. Outside [kExpLow, kExpHigh] the power's exponent wraps round.
template <class T, int kCount>
TORCH_RNN_INLINE SplitExp<T, kCount> split_exp(const Interleaved<T, kCount>& unbounded, T low, T high) {
  using P = Precision<T>;
  using V = Interleaved<T, kCount>;
  const V x = V::map(TORCH_RNN_EACH(part) { return clamp(part, low, high); }, unbounded);
  // Adding this rounds to an integer n, and leaves the biased exponent of 2ⁿ in the lowest bits.
  constexpr T kRounder = static_cast<T>((int64_t{3} << (P::kMantissaBits - 1)) + P::kExponentBias);
  const V rounded = x * std::numbers::log2e_v<T> + kRounder;
  const V n = rounded - kRounder;
  const V r = P::kReducesAtOnce ? x - n * std::numbers::ln2_v<T> : (x - n * P::kLn2High) - n * P::kLn2Low;

  V series = exp_coefficient<T>(P::kExpDegree);
  unrolled<P::kExpDegree - 2>(TORCH_RNN_EACH(term) {
    constexpr double kCoefficient = exp_coefficient<T>(P::kExpDegree - 1 - decltype(term)::value);
    series = series * r + kCoefficient;
  });
  const auto to_power = TORCH_RNN_EACH(part) {
    return typename Vector<T>::Native(typename Vector<T>::UnsignedBits(part.lanes) << P::kMantissaBits);
  };
  return {V::map(to_power, rounded), r, series};
}

template <class T, int kCount>
TORCH_RNN_INLINE Interleaved<T, kCount> exp(const Interleaved<T, kCount>& x) {
  const auto [power, r, series] = split_exp(x, Precision<T>::kExpLow, Precision<T>::kExpHigh);
  return power * ((series * r + 1) * r + 1);
}

// For x well below overflow.
template <class T, int kCount>
TORCH_RNN_INLINE Interleaved<T, kCount> expm1(const Interleaved<T, kCount>& x) {
  constexpr T kLimit = 2 * Precision<T>::kTanhSaturated;
  const auto [power, r, series] = split_exp(x, -kLimit, kLimit);
  return power * (series * (r * r) + r) + (power - 1);
}

template <class T, int kCount>
TORCH_RNN_INLINE Interleaved<T, kCount> sigmoid(const Interleaved<T, kCount>& x) {
  return 1 / (1 + exp(-x));
}

// Built on expm1, so that it keeps its relative accuracy near zero.
template <class T, int kCount>
TORCH_RNN_INLINE Interleaved<T, kCount> tanh(const Interleaved<T, kCount>& x) {
  const Interleaved<T, kCount> grown = expm1(x + x);
  return grown / (grown + 2);
}

// For x in [0, 1], as 2 atanh(x / (2 + x)).
template <class T, int kCount>
TORCH_RNN_INLINE Interleaved<T, kCount> log1p(const Interleaved<T, kCount>& x) {
  const Interleaved<T, kCount> s = x / (2 + x);
  Interleaved<T, kCount> series = 0;
  for (int term = Precision<T>::kAtanhTerms - 1; term >= 0; --term) series = series * (s * s) + T{2} / (2 * term + 1);
  return s * series;
}

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
