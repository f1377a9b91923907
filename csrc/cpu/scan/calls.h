// A call of ATen on some rows: by the engine itself if it is a matrix product or a small convolution, and otherwise on
// copies of the rows.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "cpu/scan/convolution.h"
#include "cpu/scan/lines.h"

namespace torch_rnn::cpu {

template <class T>
struct CallJob {
  // Its sum, unless null, takes its gradient. A weight has one row for all.
  struct Operand {
    PartRows<T> value, sum;
  };

  const step::AtenCall& call;
  c10::SmallVector<Operand, 4> operands;
  PartRows<T> result;  // backward its gradient
  Range rows;
};

// It allocates nothing. `scratch` has the room that a `Convolver` takes.
template <class T>
void convolve(const CallJob<T>& job, const Kernels<T>& kernels, const step::Convolution& sizes, std::byte* scratch);

// Nor does this. `scratch` has `scratch_bytes`.
template <class T>
void multiply_matrices(const CallJob<T>& job, const Kernels<T>& kernels, const step::Matmul& sizes, std::byte* scratch);

// For the right-hand side of any of its three products, packed.
template <class T>
int64_t scratch_bytes(const step::Matmul& sizes) {
  return kLineBytes * std::max(lines_in<T>(sizes.columns) * std::max(sizes.rows, sizes.depth),
                               lines_in<T>(sizes.depth) * sizes.columns);
}

// It may throw.
template <class T>
void call_aten(const CallJob<T>& job);

}  // namespace torch_rnn::cpu
