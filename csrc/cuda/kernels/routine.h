// Interprets a routine: the pointwise work and the copies of a round, on one unit at a time.
//
// A step has few threads, so its time is the latency of one. The lanes of a warp therefore work out one address each
// and then pass them round, and several loads are under way at once.
#pragma once

#include <type_traits>

#include "cuda/kernels/operate.h"
#include "cuda/kernels/page.h"
#include "cuda/kernels/token.h"

namespace torch_rnn::cuda {

// An access for one token.
struct Located {
  enum Type : uint8_t { kNothing, kWide, kNarrow, kFlag };

  char* data;
  const void* bias;
  uint32_t unit_bytes;
  Type type;
  uint8_t slot;
  bool clears;  // a store writes zero

  template <class Element>
  TORCH_RNN_DEVICE Element* at(uint32_t unit) const {
    return reinterpret_cast<Element*>(data + size_t{unit * unit_bytes});
  }
};

// A load that has been started. A thread stalls when it first uses a register, or merges it after a branch. So there is
// an unconditional load for each type, from `anywhere` for all but one, and nothing looks at them before `value`.
template <class T, bool kIsNarrow>
class Fetch {
 public:
  Fetch() = default;

  TORCH_RNN_DEVICE Fetch(const Located& from, int unit, bool exists, const void* anywhere)
      : type_(exists ? from.type : Located::kNothing), has_bias_(exists && from.bias != nullptr) {
    wide_ = read<T>(type_ == Located::kWide ? from.at<char>(unit) : anywhere);
    flag_ = read<uint8_t>(type_ == Located::kFlag ? from.at<char>(unit) : anywhere);
    if (kIsNarrow) narrow_ = read<uint16_t>(type_ == Located::kNarrow ? from.at<char>(unit) : anywhere);
    bias_ = read<Stored>(has_bias_ ? static_cast<const Stored*>(from.bias) + unit : anywhere);
  }

  TORCH_RNN_DEVICE T value(Storage storage) const {
    T value = where<T>(type_ == Located::kWide, wide_, type_ == Located::kFlag && flag_ != 0 ? 1 : 0);
    if constexpr (kIsNarrow) {
      value = where<T>(type_ == Located::kNarrow, widened(storage, narrow_), value);
      return where<T>(has_bias_, value + widened(storage, bias_), value);
    } else {
      return where(has_bias_, value + bias_, value);
    }
  }

 private:
  using Stored = std::conditional_t<kIsNarrow, uint16_t, T>;

  template <class Element>
  TORCH_RNN_DEVICE static Element read(const void* from) {
    return *static_cast<const Element*>(from);
  }

  Located::Type type_ = Located::kNothing;
  bool has_bias_ = false;
  T wide_ = 0;
  Stored bias_ = 0;
  uint16_t narrow_ = 0;
  uint8_t flag_ = 0;
};

// `kIsNarrow` says whether the storage dtype has 16 bits.
template <class T, bool kIsNarrow>
class RoutineRunner {
 public:
  TORCH_RNN_DEVICE RoutineRunner(const Page& page, const Section& section, const Token<T>& token, bool is_reset)
      : section_(section),
        accesses_(page.accesses + section.first_access),
        operations_(page.operations + section.first),
        token_(token),
        is_reset_(is_reset) {}

  // A warp stays together. Its lanes past the last unit compute with zeros, and touch no global memory.
  TORCH_RNN_DEVICE void run() const {
    const auto distance = static_cast<int>(token_.unit_distance());
    for (int first = static_cast<int>(token_.first_unit()) - lane(); first < section_.size; first += distance) {
      const bool exists = first + lane() < section_.size;
      if (token_.is_active()) {
        load(first + lane(), exists);
        compute();
      }
      store(first + lane(), exists);
    }
  }

 private:
  static constexpr int kLoadsTogether = 8, kStoresTogether = 4;  // both divide a warp

  TORCH_RNN_DEVICE static int lane() { return thread_index() % kWarp; }
  TORCH_RNN_DEVICE static T get(int slot) { return load_shared<T>(slot * block_threads() + thread_index()); }
  TORCH_RNN_DEVICE static void set(int slot, T value) {
    store_shared<T>(slot * block_threads() + thread_index(), value);
  }

  // An index past the end gives nothing. In a skipped row, so does each store that does not clear.
  TORCH_RNN_DEVICE Located locate(int index, int end) const {
    if (index >= end) return {};
    const auto [array, mode, slot] = load_fixed(accesses_ + index);
    const bool clears = mode == Access::kCarry ? is_reset_ : mode == Access::kHandOver && !token_.is_active();
    if (array.data == nullptr || !(clears || token_.is_active())) return {nullptr, nullptr, 0, {}, slot, false};
    const Located::Type type = array.type == Array::kBool                  ? Located::kFlag
                               : kIsNarrow && array.type == Array::kStored ? Located::kNarrow
                                                                           : Located::kWide;
    const uint32_t bytes = type == Located::kFlag ? 1 : type == Located::kNarrow ? 2 : sizeof(T);
    char* const data = static_cast<char*>(array.data) + token_.start_of(array) * bytes;
    return {data, array.bias, array.unit_stride * bytes, type, slot, clears};
  }

  TORCH_RNN_DEVICE void load(int unit, bool exists) const {
    Located own{};
    for (int first = 0; first < section_.loads; first += kLoadsTogether) {
      if (first % kWarp == 0) own = locate(first + lane(), section_.loads);
      Fetch<T, kIsNarrow> fetches[kLoadsTogether];
      TORCH_RNN_UNROLL(kLoadsTogether)
      for (int each = 0; each < kLoadsTogether; ++each)
        fetches[each] = {shuffle_from(own, first % kWarp + each), unit, exists, accesses_};
      TORCH_RNN_UNROLL(kLoadsTogether)
      for (int each = 0; each < kLoadsTogether; ++each) {
        const T value = fetches[each].value(token_.storage());
        const int slot = shuffle_from<int>(own.slot, first % kWarp + each);  // again, which spares registers
        if (first + each < section_.loads) set(slot, value);
      }
    }
  }

  // Each operation is fetched while the one before it runs.
  TORCH_RNN_DEVICE void compute() const {
    if (section_.count == 0) return;
    Operation next = load_fixed(operations_);
    for (int done = 1; done <= section_.count; ++done) {
      const Operation now = next;
      next = load_fixed(operations_ + (done < section_.count ? done : 0));
      const auto constant = static_cast<T>(now.constant);
      const auto argument = [&](int slot) { return slot == int{Operation::kConstant} ? constant : get(slot); };
      const T a = argument(now.arguments[0]), b = argument(now.arguments[1]), c = argument(now.arguments[2]);
      set(now.result, operate(now.op, a, b, c));
    }
  }

  TORCH_RNN_DEVICE void store(int unit, bool exists) const {
    Located own{};
    for (int first = 0; first < section_.stores; first += kStoresTogether) {
      if (first % kWarp == 0) own = locate(section_.loads + first + lane(), section_.loads + section_.stores);
      Located targets[kStoresTogether];
      T values[kStoresTogether];
      TORCH_RNN_UNROLL(kStoresTogether)
      for (int each = 0; each < kStoresTogether; ++each) {
        const Located& to = targets[each] = shuffle_from(own, first % kWarp + each);
        values[each] = to.type == Located::kNothing || to.clears ? 0 : get(to.slot);
      }
      TORCH_RNN_UNROLL(kStoresTogether)
      for (int each = 0; each < kStoresTogether; ++each) {
        const Located& to = targets[each];
        if (exists && to.type == Located::kWide) *to.at<T>(unit) = values[each];
        if (kIsNarrow && exists && to.type == Located::kNarrow)
          *to.at<uint16_t>(unit) = narrowed(token_.storage(), static_cast<float>(values[each]));
      }
    }
  }

  const Section& section_;
  const Access* const accesses_;  // the loads, and then the stores
  const Operation* const operations_;
  const Token<T>& token_;
  const bool is_reset_;
};

template <class T>
TORCH_RNN_DEVICE void run_routine(const Page& page, const Section& section, const Token<T>& token, bool is_reset) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (is_narrow<T>(token.storage())) return RoutineRunner<T, true>(page, section, token, is_reset).run();
  }
  RoutineRunner<T, false>(page, section, token, is_reset).run();
}

}  // namespace torch_rnn::cuda
