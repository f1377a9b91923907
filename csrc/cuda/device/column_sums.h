// The kernel that adds the teams' sums into the gradients of the vectors. It needs the constant `kMath`.
#pragma once

#include "numbers.h"

namespace torch_rnn::device {

// The grid's y is the sum. A lane has a column, and the warps share its rows.
// NOLINTNEXTLINE(misc-definitions-in-headers): one source includes it
KERNEL(sum_columns, 32 * ColumnSums::kWarps, ColumnSums) {
  const ColumnSum& job = arguments.sums[block_y()];
  const int column = block_x() * 32 + thread_index() % 32, warp = thread_index() / 32;
  float sum = 0;
  PARTLY_UNROLLED for (int row = warp; row < job.rows; row += ColumnSums::kWarps) {
    if (column < job.columns) sum += load_fixed(job.from + row * job.row_stride + column);
  }
  store_shared(4 * thread_index(), sum);
  sync_block();
  if (warp > 0 || column >= job.columns) return;
  UNROLL for (int other = 1; other < ColumnSums::kWarps; ++other) sum +=
      load_shared<float>(4 * (32 * other + thread_index()));
  store_as(job.is_float32, job.to, column, sum);
}

}  // namespace torch_rnn::device
