// One launch for all the small copies, fills and sums before or after a layer's steps. Each block works on one of them.
#pragma once

#include "cuda/kernels/storage.h"

namespace torch_rnn::cuda {

constexpr int kChoreThreads = 256;
constexpr int kChoreElements = 4 * kChoreThreads;  // of a block that does not sum

struct ChoreGrid {
  ChoreList list;
  int64_t first_blocks[ChoreList::kMost + 1];
};

template <class T>
TORCH_RNN_DEVICE T chore_value(const Chore& chore, int64_t row, int64_t column) {
  if (chore.cleared != nullptr && chore.cleared[row] != 0) return 0;
  return load_stored<T>(chore.from_storage, chore.from, row * chore.row_stride + column * chore.column_stride);
}

template <class T>
TORCH_RNN_DEVICE void copy_elements(const Chore& chore, int64_t block) {
  for (int each = thread_index(); each < kChoreElements; each += kChoreThreads) {
    const int64_t index = block * kChoreElements + each;
    if (index >= chore.rows * chore.columns) return;
    const T value = chore.from != nullptr ? chore_value<T>(chore, index / chore.columns, index % chore.columns) : 0;
    store_rounded(chore.to_storage, chore.to, index, value);
  }
}

// A lane has a column, and the warps share its rows.
template <class T>
TORCH_RNN_DEVICE void sum_columns(const Chore& chore, int64_t block) {
  const int64_t column = block * kWarp + thread_index() % kWarp;
  T sum = 0;
  for (int64_t row = thread_index() / kWarp; row < chore.rows && column < chore.columns; row += kChoreThreads / kWarp)
    sum += chore_value<T>(chore, row, column);
  store_shared<T>(thread_index(), sum);
  sync_block();
  if (thread_index() >= kWarp || column >= chore.columns) return;
  for (int other = thread_index() + kWarp; other < kChoreThreads; other += kWarp) sum += load_shared<T>(other);
  store_rounded(chore.to_storage, chore.to, column, sum);
}

template <class T>
TORCH_RNN_KERNEL(kChoreThreads)
chores_kernel(TORCH_RNN_IN_PLACE const ChoreGrid grid) {
  int index = 0;
  while (block_x() >= grid.first_blocks[index + 1]) ++index;
  const Chore& chore = grid.list.chores[index];
  const int64_t block = block_x() - grid.first_blocks[index];
  chore.sums_rows ? sum_columns<T>(chore, block) : copy_elements<T>(chore, block);
}

template <class T>
void launch_chores_in(const ChoreList& list) {
  ChoreGrid grid{list, {}};
  for (int index = 0; index < list.count; ++index) {
    const Chore& chore = list.chores[index];
    grid.first_blocks[index + 1] =
        grid.first_blocks[index] +
        (chore.sums_rows ? divide_up(chore.columns, kWarp) : divide_up(chore.rows * chore.columns, kChoreElements));
  }
  launch(chores_kernel<T>, {grid.first_blocks[list.count], 1, kChoreThreads, kChoreThreads * sizeof(T)}, grid);
}

inline void launch_chores(const ChoreList& list) {
  list.chores[0].to_storage == Storage::kFloat64 ? launch_chores_in<double>(list) : launch_chores_in<float>(list);
}

}  // namespace torch_rnn::cuda
