// The value type that cells run on: a few vectors whose instructions alternate.
//
// A cell is one long chain of dependent operations, longer than a core looks ahead. A single vector would run at the
// speed of that chain's latency, with most arithmetic units idle.
#pragma once

#include "cpu/kernels/vector.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

template <class T, int kCount>
struct Interleaved {
  struct Mask {
    typename Vector<T>::Mask parts[kCount];
  };

  Vector<T> parts[kCount];

  Interleaved() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  TORCH_RNN_INLINE Interleaved(Number value) {
    unrolled<kCount>(TORCH_RNN_EACH(part) { parts[part] = value; });
  }

  // By parts. GCC copies the whole through the stack in 16-byte pieces, and the next load then stalls.
  TORCH_RNN_INLINE Interleaved(const Interleaved& other) { *this = other; }
  TORCH_RNN_INLINE Interleaved& operator=(const Interleaved& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    unrolled<kCount>(TORCH_RNN_EACH(part) { parts[part].lanes = other.parts[part].lanes; });
    return *this;
  }

  // Applies `operation` to the same part of each argument.
  template <class Result = Interleaved, class Operation, class... Arguments>
  TORCH_RNN_INLINE static Result map(const Operation& operation, const Arguments&... arguments) {
    Result result;
    unrolled<kCount>(TORCH_RNN_EACH(part) { result.parts[part] = operation(arguments.parts[part]...); });
    return result;
  }

  // Part i lies at bases[i] + offset.
  TORCH_RNN_INLINE static Interleaved load(T* const (&bases)[kCount], int64_t offset) {
    Interleaved result;
    unrolled<kCount>(TORCH_RNN_EACH(part) { result.parts[part] = Vector<T>::load(bases[part] + offset); });
    return result;
  }

  TORCH_RNN_INLINE void store(T* const (&bases)[kCount], int64_t offset) const {
    unrolled<kCount>(TORCH_RNN_EACH(part) { parts[part].store(bases[part] + offset); });
  }

  // Parts may share their place.
  TORCH_RNN_INLINE void add_to(T* const (&bases)[kCount], int64_t offset) const {
    unrolled<kCount>(
        TORCH_RNN_EACH(part) { (Vector<T>::load(bases[part] + offset) + parts[part]).store(bases[part] + offset); });
  }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and an operator
#define TORCH_RNN_OPERATOR(Result, symbol)                                                                        \
  TORCH_RNN_INLINE friend Result operator symbol(const Interleaved& a, const Interleaved& b) {                    \
    return map<Result>([](Vector<T> x, Vector<T> y) __attribute__((always_inline)) { return x symbol y; }, a, b); \
  }
  TORCH_RNN_OPERATOR(Interleaved, +)
  TORCH_RNN_OPERATOR(Interleaved, -)
  TORCH_RNN_OPERATOR(Interleaved, *)
  TORCH_RNN_OPERATOR(Interleaved, /)
  TORCH_RNN_OPERATOR(Mask, <)
  TORCH_RNN_OPERATOR(Mask, >)
  TORCH_RNN_OPERATOR(Mask, <=)
  TORCH_RNN_OPERATOR(Mask, >=)
  TORCH_RNN_OPERATOR(Mask, ==)
  TORCH_RNN_OPERATOR(Mask, !=)
#undef TORCH_RNN_OPERATOR
  // NOLINTEND(bugprone-macro-parentheses)

  TORCH_RNN_INLINE friend Interleaved operator-(const Interleaved& a) {
    return map(TORCH_RNN_EACH(x) { return -x; }, a);
  }

  TORCH_RNN_INLINE friend Interleaved where(const Mask& mask, const Interleaved& a, const Interleaved& b) {
    return map([](auto... each) __attribute__((always_inline)) { return where(each...); }, mask, a, b);
  }
};

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
