// One row of a round, as one thread sees it.
//
// A thread owns the same units in every array and every part, so it reads only what it has written itself or what an
// earlier launch has left. Threads meet only to sum a row. All but the units are the same for a whole block.
#pragma once

#include "cuda/kernels/token.h"
#include "cuda/kernels/warp.h"

namespace torch_rnn::cuda {

template <class T>
class RoundRow : public Token<T> {
  using Base = Token<T>;

 public:
  TORCH_RNN_DEVICE RoundRow(const Round& round, int64_t row, int64_t time) : Base(round, row, time) {}

  TORCH_RNN_DEVICE bool is_reset() const { return round().reset != nullptr && round().reset[Base::row()] != 0; }

  // Zero for an operand that is none.
  TORCH_RNN_DEVICE T load(Operand operand, int part, int64_t unit) const {
    return operand.array == Operand::kNone ? 0 : Base::load(round().arrays[operand.array], operand.part + part, unit);
  }

  TORCH_RNN_DEVICE void store(Operand operand, int part, int64_t unit, T value) const {
    if (operand.array != Operand::kNone)
      Base::store(round().arrays[operand.array], operand.adds, operand.part + part, unit, value);
  }

  // Calls body(part, unit) for this thread's share of an instruction.
  template <class Body>
  TORCH_RNN_DEVICE static void for_each(const Instruction& instruction, const Body& body) {
    const int parts = instruction.parts;
    const int64_t units = instruction.units;
    for (int part = 0; part < parts; ++part) {
      for (int64_t unit = Base::first_unit(); unit < units; unit += Base::unit_distance()) body(part, unit);
    }
  }

  // The mean of value(part, unit), in the same order for every thread and every run. The whole block must call it.
  template <class Value>
  TORCH_RNN_DEVICE static T mean_of(const Instruction& instruction, const Value& value) {
    T sum = 0;
    for_each(instruction, [&](int part, int64_t unit) { sum += value(part, unit); });
    sum = sum_over_warp(sum);
    if (thread_index() % kWarp == 0) store_shared<T>(thread_index() / kWarp, sum);
    sync_block();
    T total = 0;
    for (int warp = 0; warp < block_threads() / kWarp; ++warp) total += load_shared<T>(warp);
    sync_block();  // before the next mean overwrites them
    return total / static_cast<T>(int64_t{instruction.parts} * instruction.units);
  }

 private:
  TORCH_RNN_DEVICE const Round& round() const { return static_cast<const Round&>(Base::tokens()); }
};

}  // namespace torch_rnn::cuda
