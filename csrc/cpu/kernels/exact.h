// Functions of vectors whose results are exact or correctly rounded: signs, roots, and rounding of all kinds.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "cpu/kernels/math.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

template <class T, int kCount>
struct Exact {
  using V = Interleaved<T, kCount>;
  using Native = typename Vector<T>::Native;
  using Bits = typename Vector<T>::UnsignedBits;
  using Word = std::make_unsigned_t<typename Vector<T>::Integer>;

  static constexpr int kMantissaBits = Precision<T>::kMantissaBits;
  static constexpr Word kSignBit = Word{1} << (8 * sizeof(T) - 1);
  static constexpr T kInfinity = std::numeric_limits<T>::infinity(), kNan = std::numeric_limits<T>::quiet_NaN();
  static constexpr T kWhole = static_cast<T>(Word{1} << kMantissaBits);  // from here on every number is an integer

  // Applies `operation` to the arguments' bits.
  template <class Operation, class... Arguments>
  TORCH_RNN_INLINE static V on_bits(const Operation& operation, const Arguments&... arguments) {
    return V::map([&](auto... each) __attribute__((always_inline)) { return Native(operation(Bits(each.lanes)...)); },
                  arguments...);
  }

  // x, as a value that the compiler cannot fuse with its next use.
  TORCH_RNN_INLINE static V rounded(V x) {  // NOLINT(performance-unnecessary-value-param): the asm writes it
    for (int part = 0; part < kCount; ++part) {
#if defined(__aarch64__)
      asm("" : "+w"(x.parts[part].lanes));
#elif defined(__AVX512F__) || (defined(__AVX2__) && TORCH_RNN_VECTOR_BYTES <= 32) || \
    (defined(__SSE2__) && TORCH_RNN_VECTOR_BYTES == 16)
      asm("" : "+v"(x.parts[part].lanes));
#else
      asm("" : "+m"(x.parts[part].lanes));
#endif
    }
    return x;
  }

  TORCH_RNN_INLINE static V abs(const V& x) {
    return on_bits(TORCH_RNN_EACH(bits) { return bits & ~kSignBit; }, x);
  }

  TORCH_RNN_INLINE static V copysign(const V& size, const V& sign) {
    return on_bits([](Bits a, Bits b) __attribute__((always_inline)) { return (a & ~kSignBit) | (b & kSignBit); }, size,
                   sign);
  }

  // The upper half of the digits, so that the product of two such is exact.
  TORCH_RNN_INLINE static V head(const V& x) {
    return on_bits(TORCH_RNN_EACH(bits) { return bits & (~Word{0} << (kMantissaBits + 2) / 2); }, x);
  }

  TORCH_RNN_INLINE static V sqrt(const V& x) {
    return V::map(TORCH_RNN_EACH(part) { return root_of(part.lanes); }, x);
  }

  // Ties go to even.
  TORCH_RNN_INLINE static V round(const V& x) {
    const V size = abs(x);
    return copysign(where(size < kWhole, (size + kWhole) - kWhole, size), x);
  }

  TORCH_RNN_INLINE static V floor(const V& x) {
    const V nearest = round(x);
    return where(nearest > x, nearest - 1, nearest);
  }

  TORCH_RNN_INLINE static V to_float32(const V& x) {
    // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias of a dependent type.
    typedef float Singles __attribute__((vector_size(kLanes<T> * sizeof(float))));
    return V::map(
        TORCH_RNN_EACH(part) { return __builtin_convertvector(__builtin_convertvector(part.lanes, Singles), Native); },
        x);
  }

  // Like torch, these two round float64 to float32 first.
  TORCH_RNN_INLINE static V to_float16(const V& x) {
    constexpr T kCoarse = kWhole * static_cast<T>(0x1p-24);  // its last place is that of float16's denormals
    const V size = abs(to_float32(x));
    return copysign(where(size < 0x1p-14, (size + kCoarse) - kCoarse, shortened<10>(size, 65504)), x);
  }

  TORCH_RNN_INLINE static V to_bfloat16(const V& x) {
    return copysign(shortened<7>(abs(to_float32(x)), static_cast<T>(0x1.fep127)), x);
  }

 private:
  // To so many bits after the point, ties to even.
  template <int kKept>
  TORCH_RNN_INLINE static V shortened(const V& size, T largest) {
    constexpr int kDropped = kMantissaBits - kKept;
    constexpr Word kBelow = (Word{1} << kDropped) - 1;
    const V nearest =
        on_bits(TORCH_RNN_EACH(bits) { return (bits + kBelow / 2 + (bits >> kDropped & 1)) & ~kBelow; }, size);
    return where(size < kInfinity, where(nearest > largest, kInfinity, nearest), size);
  }

  // Compilers take the lanes one by one.
  TORCH_RNN_INLINE static Native root_of(Native x) {
    constexpr bool kSingle = Precision<T>::kSingle;
#if TORCH_RNN_VECTOR_BYTES == 64 && defined(__AVX512F__)
    return kSingle ? Native(_mm512_maskz_sqrt_ps(0xFFFF, __m512(x))) : Native(_mm512_maskz_sqrt_pd(0xFF, __m512d(x)));
#elif TORCH_RNN_VECTOR_BYTES == 32 && defined(__AVX2__)
    return kSingle ? Native(_mm256_sqrt_ps(__m256(x))) : Native(_mm256_sqrt_pd(__m256d(x)));
#elif TORCH_RNN_VECTOR_BYTES == 16 && defined(__SSE2__)
    return kSingle ? Native(_mm_sqrt_ps(__m128(x))) : Native(_mm_sqrt_pd(__m128d(x)));
#elif defined(__aarch64__)
    return kSingle ? Native(vsqrtq_f32(float32x4_t(x))) : Native(vsqrtq_f64(float64x2_t(x)));
#else
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = kSingle ? __builtin_sqrtf(x[lane]) : __builtin_sqrt(x[lane]);
    return x;
#endif
  }
};

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
