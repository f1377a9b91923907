// One row of a round, as one thread sees it.
//
// A thread owns the same units in every array and every part, so it reads only what it has written itself or what an
// earlier launch has left. Threads meet only to sum a row. All but the units are the same for a whole block.
#pragma once

#include "cuda/kernels/round.h"
#include "cuda/kernels/storage.h"
#include "cuda/kernels/warp.h"

namespace torch_rnn::cuda {

template <class T>
class RoundRow {
 public:
  TORCH_RNN_DEVICE RoundRow(const Round& round, int64_t row, int64_t time) : round_(round), row_(row) { move_to(time); }

  TORCH_RNN_DEVICE void move_to(int64_t time) {
    const int64_t token = time * round_.rows + row_;
    time_ = time;
    is_active_ = round_.active == nullptr || round_.active[token] != 0;
    record_ = round_.record_index != nullptr ? round_.record_index[token] : token;
  }

  TORCH_RNN_DEVICE bool is_active() const { return is_active_; }
  TORCH_RNN_DEVICE bool is_reset() const { return round_.reset != nullptr && round_.reset[row_] != 0; }

  // Zero for an operand that is none.
  TORCH_RNN_DEVICE T load(Operand operand, int part, int64_t unit) const {
    if (operand.array == Operand::kNone) return 0;
    const Array& array = round_.arrays[operand.array];
    if (array.data == nullptr) return 0;
    const int64_t column = column_in(array, operand.part + part, unit), index = start_of(array) + column;
    if (array.type == Array::kBool) return static_cast<const uint8_t*>(array.data)[index] != 0 ? 1 : 0;
    const T value = load_stored<T>(storage_of(array), array.data, index);
    return array.bias != nullptr ? value + load_stored<T>(round_.storage, array.bias, column) : value;
  }

  TORCH_RNN_DEVICE void store(Operand operand, int part, int64_t unit, T value) const {
    if (operand.array == Operand::kNone) return;
    const Array& array = round_.arrays[operand.array];
    if (array.data == nullptr) return;
    const int64_t index = start_of(array) + column_in(array, operand.part + part, unit);
    if (operand.adds) value += load_stored<T>(storage_of(array), array.data, index);
    store_rounded(storage_of(array), array.data, index, value);
  }

  // Calls body(part, unit) for this thread's share of an instruction.
  template <class Body>
  TORCH_RNN_DEVICE static void for_each(const Instruction& instruction, const Body& body) {
    for (int part = 0; part < instruction.parts; ++part) {
      for (int64_t unit = first_unit(); unit < instruction.units; unit += grid_y() * block_threads()) body(part, unit);
    }
  }

  TORCH_RNN_DEVICE static int64_t first_unit() { return block_y() * block_threads() + thread_index(); }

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
  TORCH_RNN_DEVICE Storage storage_of(const Array& array) const {
    return array.type == Array::kStored ? round_.storage : sizeof(T) == 4 ? Storage::kFloat32 : Storage::kFloat64;
  }

  TORCH_RNN_DEVICE int64_t start_of(const Array& array) const {
    const int64_t row = array.rows == Array::kByToken ? row_ : array.rows == Array::kByRecord ? record_ : block_x();
    return time_ * array.time_stride + row * array.row_stride;
  }

  TORCH_RNN_DEVICE static int64_t column_in(const Array& array, int part, int64_t unit) {
    return int64_t{part} * array.part_stride + unit * array.unit_stride;
  }

  const Round& round_;
  const int64_t row_;
  int64_t time_ = 0, record_ = 0;
  bool is_active_ = false;
};

}  // namespace torch_rnn::cuda
