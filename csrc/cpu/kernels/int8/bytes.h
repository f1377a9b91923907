// All that differs between the forms of the int8 kernels. The build defines TORCH_RNN_DOT_PRODUCT as whether the form
// has one instruction that adds four products of bytes to each sum.
#pragma once

#include "cpu/int8.h"
#include "cpu/kernels/vector.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace torch_rnn::cpu::TORCH_RNN_ISA {

using Reals = Vector<float>;
using Words = Reals::Bits;  // each an int32, or four bytes
using UnsignedWords = Reals::UnsignedBits;

constexpr bool kHasDotProduct = TORCH_RNN_DOT_PRODUCT;

// What is taken from each activation and from its zero. NEON's dot product wants both sides signed.
#if defined(__aarch64__) && TORCH_RNN_DOT_PRODUCT
constexpr int kActivationOffset = 128;
#else
constexpr int kActivationOffset = 0;
#endif

TORCH_RNN_INLINE Words load_words(const void* from) {
  return Words(Reals::load(static_cast<const float*>(from)).lanes);
}

// Adds to each sum the products of its four activations and its four weights.
TORCH_RNN_INLINE Words add_products(Words sums, Words activations, Words weights) {
#if defined(__aarch64__) && TORCH_RNN_DOT_PRODUCT
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(activations), int8x16_t(weights)));
#elif TORCH_RNN_VECTOR_BYTES == 64 && TORCH_RNN_DOT_PRODUCT
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(activations), __m512i(weights)));
#elif TORCH_RNN_VECTOR_BYTES == 32 && TORCH_RNN_DOT_PRODUCT
  return Words(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(activations), __m256i(weights)));
#elif TORCH_RNN_VECTOR_BYTES == 64
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(activations), __m512i(weights));
  return sums + Words(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif TORCH_RNN_VECTOR_BYTES == 32
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(activations), __m256i(weights));
  return sums + Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  using Halves = int16_t __attribute__((vector_size(kVectorBytes)));
  using UnsignedHalves = uint16_t __attribute__((vector_size(kVectorBytes)));
  const Halves even = Halves(UnsignedHalves(activations) & 0xFF) * (Halves(UnsignedHalves(weights) << 8) >> 8);
  const Halves odd = Halves(UnsignedHalves(activations) >> 8) * (Halves(weights) >> 8);
  const auto pairs = Words(even + odd);
  return sums + (Words(UnsignedWords(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}

constexpr int kInstructionsToAddProducts = kHasDotProduct ? 1 : kVectorBytes > 16 ? 3 : 7;

TORCH_RNN_INLINE void store_lowest_bytes(char* to, Words words) {
#if TORCH_RNN_VECTOR_BYTES == 32  // compilers would narrow them one by one
  const __m256i halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
  using Narrow = uint8_t __attribute__((vector_size(kLanes<float>)));
  const Narrow narrow = __builtin_convertvector(words, Narrow);
  __builtin_memcpy(to, &narrow, sizeof(narrow));
#endif
}

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
