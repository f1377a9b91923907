// The `Math` of step/operations.h for vectors. Unlike those of math.h, which built-in cells use, these functions hold
// on their whole domains.
#pragma once

#include "cpu/kernels/exact.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

template <class T, int kCount>
class Functions : public Exact<T, kCount> {
  using Base = Exact<T, kCount>;
  using P = Precision<T>;
  using Base::head, Base::kInfinity, Base::kMantissaBits, Base::kNan, Base::kWhole, Base::on_bits;
  using typename Base::Word;

 public:
  using Base::abs, Base::copysign, Base::round;
  using typename Base::V;

  TORCH_RNN_INLINE static V sigmoid(const V& x) { return TORCH_RNN_ISA::sigmoid(x); }
  TORCH_RNN_INLINE static V tanh(const V& x) { return copysign(TORCH_RNN_ISA::tanh(x), x); }

  TORCH_RNN_INLINE static V exp(const V& x) {
    const auto [power, r, series] = split_exp(x, kPastUnderflow, kPastOverflow);
    const V part = (series * r + 1) * r + 1;
    return where(x > 1, halved(power), lifted(power)) * part * where(x > 1, 2, 1 / kLift);
  }

  TORCH_RNN_INLINE static V expm1(const V& x) {
    const auto [power, r, series] = split_exp(x, P::kExpLow, kPastOverflow);
    const V part = series * (r * r) + r, half = halved(power);
    return copysign(where(x > 1, (half * part + (half - 0.5)) * 2, power * part + (power - 1)), x);
  }

  TORCH_RNN_INLINE static V log(const V& x) {
    const auto [exponent, mantissa] = split_log(x);
    const V f = mantissa - 1, s = f / (mantissa + 1);
    // 2s = f - s f, which leaves the rounding of s only in the smaller terms.
    const V near_one = f - s * (f - atanh_tail(s));
    return with_edges_of_log(x, exponent * P::kLn2High + (exponent * P::kLn2Low + near_one));
  }

  // What rounding takes from 1 + x comes back as the first term of a series.
  TORCH_RNN_INLINE static V log1p(const V& x) {
    const V sum = x + 1, plain = log(sum);
    return where(sum == 1, x, where(abs(plain) < kInfinity, plain + (x - (sum - 1)) / sum, plain));
  }

  TORCH_RNN_INLINE static V pow(const V& x, const V& y) {
    const V size = abs(x), half = y * 0.5;
    const V plain = where(size == 1, where(abs(y) <= kInfinity, 1, y), power_of_positive(size, y));
    const V of_integer = where(round(half) == half, plain, where(y == 1, x, copysign(plain, x)));
    const V of_fraction = where(x < 0, where(size < kInfinity, kNan, plain), plain);
    return where(y == 0, 1, where(x == 1, 1, where(round(y) == y, of_integer, of_fraction)));
  }

  TORCH_RNN_INLINE static V sin(const V& x) { return where(x == 0, x, wave<0>(x)); }
  TORCH_RNN_INLINE static V cos(const V& x) { return wave<1>(x); }

  // Chebyshev fits: of erf(x) / x in x² up to 1, and from there until erf is 1, of erfc(x) exp(x²) in 1 / (x + 2) -
  // 1/4.
  TORCH_RNN_INLINE static V erf(const V& x) {
    constexpr T kSaturated = P::kSingle ? 4 : 6;
    const V size = where(abs(x) > kSaturated, kSaturated, abs(x)), square = size * size, t = 1 / (size + 2) - 0.25;
    V near, far;
    if constexpr (P::kSingle) {
      near = horner(square, 7.875875e-05, -0.00080168643, 0.0051890872, -0.026854211, 0.11283594, -0.37612626,
                    1.1283791);  // NOLINT(modernize-use-std-numbers)
      far = horner(t, -7.0014634, 0.9197237, 5.054205, 3.8666244, 1.7087436, 0.25539565);
    } else {
      near = horner(square, -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
                    1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707, -0.0008548325975389692,
                    0.0052239776071164225, -0.02686617064323777, 0.11283791670945006, -0.37612638903183543,
                    2 * std::numbers::inv_sqrtpi);
      far = horner(t, -4875.8923220392635, -1366.4091223877417, 1076.8958459375435, -87.63462761324668,
                   -234.85223048530847, 115.60428413336149, 28.864335637095117, -45.70728995279381, 2.8544589408341077,
                   16.08871020304571, -3.4698987642550274, -7.165400818658896, 0.9556204555258454, 5.054629185005191,
                   3.8665311078794535, 1.708743389655834, 0.25539567631050575);
    }
    return copysign(where(size < 1, size * near, 1 - TORCH_RNN_ISA::exp(-square) * far), x);
  }

 private:
  // Here `split_exp` still gives the power 2^max_exponent, which has the bits of infinity and can be `halved`.
  static constexpr T kPastOverflow = P::kExpHigh + static_cast<T>(0.25);
  static constexpr Word kExponentOne = Word{1} << kMantissaBits;

  TORCH_RNN_INLINE static V halved(const V& power) {
    return on_bits(TORCH_RNN_EACH(bits) { return bits - kExponentOne; }, power);
  }

  // Times 2^kLiftBits, a denormal is a normal number. So is a power whose exponent has wrapped round below zero.
  static constexpr int kLiftBits = 60;
  static constexpr T kLift = static_cast<T>(int64_t{1} << kLiftBits);
  static constexpr T kPastUnderflow = P::kExpLow - (kMantissaBits + 2) * std::numbers::ln2_v<T>;

  TORCH_RNN_INLINE static V lifted(const V& power) {
    return on_bits(TORCH_RNN_EACH(bits) { return bits + kLiftBits * kExponentOne; }, power);
  }

  // The coefficients come from the highest degree down.
  template <class... Lower>
  TORCH_RNN_INLINE static V horner(const V& x, double highest, Lower... lower) {
    V sum = highest;
    ((sum = sum * x + lower), ...);
    return sum;
  }

  // x = 2^exponent × mantissa, with the mantissa within a factor √2 of 1.
  struct SplitLog {
    V exponent, mantissa;
  };

  TORCH_RNN_INLINE static SplitLog split_log(const V& any) {
    const auto is_denormal = any < std::numeric_limits<T>::min();
    const V x = any * where(is_denormal, kLift, 1);
    constexpr Word kOne = __builtin_bit_cast(Word, T{1}),
                   kLeast = __builtin_bit_cast(Word, std::numbers::sqrt2_v<T> / 2);
    constexpr Word kWholeBits = __builtin_bit_cast(Word, kWhole);
    const V biased =
        on_bits(TORCH_RNN_EACH(bits) { return (bits + (kOne - kLeast)) >> kMantissaBits | kWholeBits; }, x);
    return {biased - where(is_denormal, kWhole + P::kExponentBias + kLiftBits, kWhole + P::kExponentBias),
            on_bits(TORCH_RNN_EACH(bits) { return ((bits - kLeast) & (kExponentOne - 1)) + kLeast; }, x)};
  }

  // 2 atanh(s) / s - 2, for |s| ≤ 0.172. With s = (m - 1) / (m + 1), 2 atanh(s) is log m.
  TORCH_RNN_INLINE static V atanh_tail(const V& s) {
    constexpr int kTerms = P::kSingle ? 5 : 11;
    const V square = s * s;
    V series = 2.0 / (2 * kTerms + 1);
    unrolled<kTerms - 1>(TORCH_RNN_EACH(done) { series = series * square + 2.0 / (2 * (kTerms - done) - 1); });
    return series * square;
  }

  TORCH_RNN_INLINE static V with_edges_of_log(const V& x, const V& usual) {
    return where(x == 0, -kInfinity, where(x < 0, kNan, where(x < kInfinity, usual, x)));
  }

  // exp(y log x). The exponential magnifies the error of its argument, so that is kept as the sum of two numbers.
  TORCH_RNN_INLINE static V power_of_positive(const V& x, const V& y) {
    const auto [exponent, mantissa] = split_log(x);
    const V f = mantissa - 1, sum = mantissa + 1, sum_head = head(sum), sum_rest = mantissa - (sum_head - 1);
    const V reciprocal = 1 / sum, s_head = head(f * reciprocal);
    const V s_rest = ((f - s_head * sum_head) - s_head * sum_rest) * reciprocal, s = s_head + s_rest;
    const V coarse = exponent * P::kLn2High, high = coarse + 2 * s_head;
    const V low = ((coarse - high) + 2 * s_head) + (2 * s_rest + s * atanh_tail(s) + exponent * P::kLn2Low);
    const V log_head = head(high + low), log_rest = (high - log_head) + low, y_head = head(y);
    const V exact = y_head * log_head, rest = (y - y_head) * log_head + y * log_rest, product = exact + rest;
    const V rough = y * with_edges_of_log(x, high + low);
    const auto is_in_range = abs(rough) < 2 * P::kExpHigh;
    return exp(where(is_in_range, product, rough)) * where(is_in_range, 1 + ((exact - product) + rest), 1);
  }

  // sin(x + kQuarters π/2)
  template <int kQuarters>
  TORCH_RNN_INLINE static V wave(const V& x) {
    // π/2 in four parts. Below the limit, the products of the first three with the number of quarter turns are exact.
    constexpr T kLimit = P::kSingle ? 0x1p13 : 0x1p20, kRounder = kWhole + kWhole / 2;
    constexpr double kQuarter[2][4]{{0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104},
                                    {0x1.92p0, 0x1.fb4p-12, 0x1.444p-24, 0x1.68c234p-39}};
    const V turns = x * (2 * std::numbers::inv_pi) + kRounder, n = turns - kRounder;
    V r = x;
    unrolled<4>(TORCH_RNN_EACH(part) { r = r - n * kQuarter[P::kSingle][part]; });
    const V square = r * r, sine = r + r * square * taylor<3>(square), cosine = 1 + square * taylor<2>(square);
    V result = on_bits(
        [](auto count, auto even, auto odd) __attribute__((always_inline)) {
          const auto quarters = count + kQuarters, is_odd = -(quarters & 1);
          return ((odd & is_odd) | (even & ~is_odd)) ^ (quarters >> 1) << (8 * sizeof(T) - 1);
        },
        turns, sine, cosine);
    const V is_far = where(abs(x) > kLimit, 1, 0);
    for (int part = 0; part < kCount; ++part) {
      if (is_far.parts[part].sum() > 0)
        result.parts[part] = with_far_lanes<kQuarters>(x.parts[part], result.parts[part], kLimit);
    }
    return result;
  }

  // -1/kFirst! + x²/(kFirst + 2)! - ..., for |x| ≤ π/4.
  template <int kFirst>
  TORCH_RNN_INLINE static V taylor(const V& square) {
    constexpr int kTerms = ((P::kSingle ? 10 : 17) - kFirst) / 2 + 1;
    V series = 0;
    unrolled<kTerms>(TORCH_RNN_EACH(done) {
      constexpr int kTerm = kTerms - 1 - decltype(done)::value;
      constexpr double kCoefficient = (kTerm % 2 == 0 ? -1 : 1) * reciprocal_factorial(kFirst + 2 * kTerm);
      series = done == 0 ? V(kCoefficient) : series * square + kCoefficient;
    });
    return series;
  }

  template <int kQuarters>
  TORCH_RNN_OUTLINE static Vector<T> with_far_lanes(Vector<T> x, Vector<T> result, T limit) {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (const double angle = x.lanes[lane]; __builtin_fabs(angle) > limit)
        result.lanes[lane] = static_cast<T>(kQuarters == 0 ? __builtin_sin(angle) : __builtin_cos(angle));
    }
    return result;
  }
};

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
