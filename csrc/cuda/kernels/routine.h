// Interprets a routine: the pointwise work and the copies of a round, on one unit at a time.
#pragma once

// clang-format off
#include "cuda/kernels/scalar.h"
#include "cuda/kernels/page.h"
// clang-format on

#include <utility>

#include "cuda/kernels/token.h"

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

// Does nothing, and returns false, unless `op` is `kOp` and of that length.
template <bool kIsLong, step::Op kOp, class T>
TORCH_RNN_DEVICE bool try_operation(step::Op op, T a, T b, T c, T& result) {
  if constexpr (is_long(kOp) == kIsLong) {
    if (op != kOp) return false;
    if constexpr (step::is_rare(kOp)) {
      result = static_cast<T>(step::apply_rare<kOp>(a, b));
    } else {
      result = step::apply<kOp, Functions<T>>(a, b, c);
    }
  }
  return is_long(kOp) == kIsLong;
}

// The compiler makes a switch of it.
template <bool kIsLong, class T, int... kNumber>
TORCH_RNN_DEVICE bool try_operations(step::Op op, T a, T b, T c, T& result, std::integer_sequence<int, kNumber...>) {
  return (try_operation<kIsLong, static_cast<step::Op>(kNumber)>(op, a, b, c, result) || ...);
}

using OpNumbers = std::make_integer_sequence<int, step::kOps>;

template <class T>
TORCH_RNN_CALLED T apply_long(step::Op op, T a, T b) {
  T result = 0;
  try_operations<true>(op, a, b, b, result, OpNumbers{});
  return result;
}

// A load that has been started. A thread stalls at the first use of a register, so each type has one of its own, and
// nothing here looks at a value.
template <class T>
class Fetch {
 public:
  Fetch() = default;

  TORCH_RNN_DEVICE Fetch(const Token<T>& token, const Array& array, int64_t unit)
      : is_flag_(array.type == Array::kBool),
        is_narrow_(is_narrow<T>(token.storage_of(array))),
        has_bias_(array.bias != nullptr) {
    const int64_t index = token.start_of(array) + token.column_in(array, 0, unit);
    const bool exists = array.data != nullptr, is_bias_narrow = is_narrow<T>(token.storage());
    if (exists && !is_flag_ && !is_narrow_) wide_ = static_cast<const T*>(array.data)[index];
    if (exists && is_narrow_) narrow_ = static_cast<const uint16_t*>(array.data)[index];
    if (exists && is_flag_) flag_ = static_cast<const uint8_t*>(array.data)[index];
    if (has_bias_ && !is_bias_narrow) wide_bias_ = static_cast<const T*>(array.bias)[unit];
    if (has_bias_ && is_bias_narrow) narrow_bias_ = static_cast<const uint16_t*>(array.bias)[unit];
  }

  TORCH_RNN_DEVICE T value(Storage storage) const {
    const T value = is_flag_ ? static_cast<T>(flag_ != 0) : is_narrow_ ? widened(storage, narrow_) : wide_;
    return has_bias_ ? value + (is_narrow<T>(storage) ? widened(storage, narrow_bias_) : wide_bias_) : value;
  }

 private:
  bool is_flag_ = false, is_narrow_ = false, has_bias_ = false;
  T wide_ = 0, wide_bias_ = 0;
  uint32_t narrow_ = 0, narrow_bias_ = 0, flag_ = 0;
};

template <class T>
class RoutineRunner {
 public:
  TORCH_RNN_DEVICE RoutineRunner(const Page& page, const Section& section, const Token<T>& token, bool is_reset)
      : section_(section),
        loads_(page.accesses + section.first_access),
        operations_(page.operations + section.first),
        token_(token),
        is_reset_(is_reset) {}

  TORCH_RNN_DEVICE void run() const {
    for (int64_t unit = token_.first_unit(); unit < section_.size; unit += token_.unit_distance()) {
      if (token_.is_active()) {
        load(unit);
        operate();
      }
      store(unit);
    }
  }

 private:
  // So many are under way at once. The last batch is filled up with repeats of its last member.
  static constexpr int kLoadsTogether = 6, kStoresTogether = 4;

  TORCH_RNN_DEVICE static T get(int slot) { return load_shared<T>(slot * block_threads() + thread_index()); }
  TORCH_RNN_DEVICE static void set(int slot, T value) {
    store_shared<T>(slot * block_threads() + thread_index(), value);
  }
  TORCH_RNN_DEVICE static int within(int index, int count) { return index < count ? index : count - 1; }

  TORCH_RNN_DEVICE void load(int64_t unit) const {
    for (int first = 0; first < section_.loads; first += kLoadsTogether) {
      Fetch<T> fetches[kLoadsTogether];
      int slots[kLoadsTogether];
      TORCH_RNN_UNROLL(kLoadsTogether)
      for (int each = 0; each < kLoadsTogether; ++each) {
        const Access access = load_fixed(loads_ + within(first + each, section_.loads));
        fetches[each] = Fetch<T>(token_, access.array, unit);
        slots[each] = access.slot;
      }
      TORCH_RNN_UNROLL(kLoadsTogether)
      for (int each = 0; each < kLoadsTogether; ++each) set(slots[each], fetches[each].value(token_.storage()));
    }
  }

  // Each operation is fetched while the one before it runs.
  TORCH_RNN_DEVICE void operate() const {
    if (section_.count == 0) return;
    Operation next = load_fixed(operations_);
    for (int index = 1; index <= section_.count; ++index) {
      const Operation now = next;
      next = load_fixed(operations_ + within(index, section_.count));
      const auto constant = static_cast<T>(now.constant);
      const auto argument = [&](int slot) { return slot == Operation::kConstant ? constant : get(slot); };
      const T a = argument(now.arguments[0]), b = argument(now.arguments[1]), c = argument(now.arguments[2]);
      T result = 0;
      if (!try_operations<false>(now.op, a, b, c, result, OpNumbers{})) result = apply_long(now.op, a, b);
      set(now.result, result);
    }
  }

  TORCH_RNN_DEVICE void store(int64_t unit) const {
    for (int first = 0; first < section_.stores; first += kStoresTogether) {
      Access accesses[kStoresTogether];
      TORCH_RNN_UNROLL(kStoresTogether)
      for (int each = 0; each < kStoresTogether; ++each)
        accesses[each] = load_fixed(loads_ + section_.loads + within(first + each, section_.stores));
      TORCH_RNN_UNROLL(kStoresTogether)
      for (const Access& access : accesses) {
        const bool clears =
            access.mode == Access::kCarry ? is_reset_ : access.mode == Access::kHandOver && !token_.is_active();
        if (clears || token_.is_active()) token_.store(access.array, false, 0, unit, clears ? 0 : get(access.slot));
      }
    }
  }

  const Section& section_;
  const Access* const loads_;  // the stores follow them
  const Operation* const operations_;
  const Token<T>& token_;
  const bool is_reset_;
};

}  // namespace torch_rnn::cuda
