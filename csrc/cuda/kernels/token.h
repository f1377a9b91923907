// One row at one time, as a thread of the stepwise backend sees it. It is the same for a whole block.
#pragma once

#include "cuda/kernels/round.h"
#include "cuda/kernels/storage.h"

namespace torch_rnn::cuda {

template <class T>
class Token {
 public:
  TORCH_RNN_DEVICE Token(const Tokens& tokens, int64_t row, int64_t time) : tokens_(tokens), row_(row) {
    move_to(time);
  }

  TORCH_RNN_DEVICE void move_to(int64_t time) {
    const int64_t token = time * tokens_.rows + row_;
    time_ = time;
    is_active_ = tokens_.active == nullptr || tokens_.active[token] != 0;
    record_ = tokens_.record_index != nullptr ? tokens_.record_index[token] : token;
  }

  TORCH_RNN_DEVICE bool is_active() const { return is_active_; }
  TORCH_RNN_DEVICE int64_t row() const { return row_; }
  TORCH_RNN_DEVICE Storage storage() const { return tokens_.storage; }

  TORCH_RNN_DEVICE T load(const Array& array, int part, int64_t unit) const {
    if (array.data == nullptr) return 0;
    const int64_t column = column_in(array, part, unit), index = start_of(array) + column;
    if (array.type == Array::kBool) return static_cast<const uint8_t*>(array.data)[index] != 0 ? 1 : 0;
    const T value = load_stored<T>(storage_of(array), array.data, index);
    return array.bias != nullptr ? value + load_stored<T>(storage(), array.bias, column) : value;
  }

  TORCH_RNN_DEVICE void store(const Array& array, bool adds, int part, int64_t unit, T value) const {
    if (array.data == nullptr) return;
    const int64_t index = start_of(array) + column_in(array, part, unit);
    if (adds) value += load_stored<T>(storage_of(array), array.data, index);
    store_rounded(storage_of(array), array.data, index, value);
  }

  TORCH_RNN_DEVICE Storage storage_of(const Array& array) const {
    return array.type == Array::kStored ? storage() : sizeof(T) == 4 ? Storage::kFloat32 : Storage::kFloat64;
  }

  TORCH_RNN_DEVICE int64_t start_of(const Array& array) const {
    const int64_t row = array.rows == Array::kByToken ? row_ : array.rows == Array::kByRecord ? record_ : block_x();
    return time_ * array.time_stride + row * array.row_stride;
  }

  TORCH_RNN_DEVICE static int64_t column_in(const Array& array, int part, int64_t unit) {
    return int64_t{part} * array.part_stride + unit * array.unit_stride;
  }

  // A thread owns these units of every array and every part: the first, and those at this distance.
  TORCH_RNN_DEVICE static int64_t first_unit() { return block_y() * block_threads() + thread_index(); }
  TORCH_RNN_DEVICE static int64_t unit_distance() { return grid_y() * block_threads(); }

 protected:
  TORCH_RNN_DEVICE const Tokens& tokens() const { return tokens_; }

 private:
  const Tokens& tokens_;
  const int64_t row_;
  int64_t time_ = 0, record_ = 0;
  bool is_active_ = false;
};

}  // namespace torch_rnn::cuda
