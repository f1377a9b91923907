// The operations of step/operations.h in one thread, chosen at run time.
#pragma once

// clang-format off
#include "cuda/kernels/scalar.h"
#include "step/operations.h"
// clang-format on

namespace torch_rnn::cuda {

// The `Math` of step/operations.h. Unlike those of scalar.h, these functions hold on their whole domains.
template <class T>
struct Functions {
  TORCH_RNN_DEVICE static T abs(T x) { return std::fabs(x); }
  TORCH_RNN_DEVICE static T sqrt(T x) { return std::sqrt(x); }
  TORCH_RNN_DEVICE static T exp(T x) { return std::exp(x); }
  TORCH_RNN_DEVICE static T expm1(T x) { return std::expm1(x); }
  TORCH_RNN_DEVICE static T log(T x) { return std::log(x); }
  TORCH_RNN_DEVICE static T log1p(T x) { return std::log1p(x); }
  TORCH_RNN_DEVICE static T sin(T x) { return std::sin(x); }
  TORCH_RNN_DEVICE static T cos(T x) { return std::cos(x); }
  TORCH_RNN_DEVICE static T tanh(T x) { return std::tanh(x); }
  TORCH_RNN_DEVICE static T sigmoid(T x) { return 1 / (1 + std::exp(-x)); }
  TORCH_RNN_DEVICE static T erf(T x) { return std::erf(x); }
  TORCH_RNN_DEVICE static T floor(T x) { return std::floor(x); }
  TORCH_RNN_DEVICE static T round(T x) { return std::rint(x); }
  TORCH_RNN_DEVICE static T copysign(T x, T sign) { return std::copysign(x, sign); }
  TORCH_RNN_DEVICE static T pow(T x, T y) { return std::pow(x, y); }
  TORCH_RNN_DEVICE static T to_float32(T x) { return static_cast<float>(x); }
  TORCH_RNN_DEVICE static T to_float16(T x) { return from_float16(cuda::to_float16(static_cast<float>(x))); }
  TORCH_RNN_DEVICE static T to_bfloat16(T x) { return from_bfloat16(cuda::to_bfloat16(static_cast<float>(x))); }
  TORCH_RNN_DEVICE static T rounded(T x) { return unfused(x); }
};

// Their code is long, and would scatter the common operations over the instruction cache.
TORCH_RNN_INLINE constexpr bool is_long(step::Op op) {
  return step::is_rare(op) || (op >= step::Op::kExpm1 && op <= step::Op::kCos) || op == step::Op::kErf ||
         op == step::Op::kPow;
}

template <class T>
TORCH_RNN_CALLED T operate_at_length(step::Op op, T a, T b);

// `op` lies in [kBegin, kEnd). This halves that range, because nvcc makes a switch a chain of comparisons.
template <class T, bool kIsCalled = false, int kBegin = 0, int kEnd = step::kOps>
TORCH_RNN_DEVICE T operate(step::Op op, T a, T b, T c) {
  constexpr int kMiddle = (kBegin + kEnd) / 2;
  constexpr auto kOp = static_cast<step::Op>(kBegin);
  if constexpr (kMiddle > kBegin) {
    if (static_cast<int>(op) < kMiddle) return operate<T, kIsCalled, kBegin, kMiddle>(op, a, b, c);
    return operate<T, kIsCalled, kMiddle, kEnd>(op, a, b, c);
  } else if constexpr (is_long(kOp) != kIsCalled) {
    return kIsCalled ? 0 : operate_at_length(op, a, b);
  } else if constexpr (step::is_rare(kOp)) {
    return static_cast<T>(step::apply_rare<kOp>(a, b));
  } else {
    return step::apply<kOp, Functions<T>>(a, b, c);
  }
}

template <class T>
TORCH_RNN_CALLED T operate_at_length(step::Op op, T a, T b) {
  return operate<T, true>(op, a, b, b);
}

}  // namespace torch_rnn::cuda
