// All that the operator library knows of the CUDA library: plain structs, and a table of functions that launch work on
// the current stream and do not wait for it. They throw if a launch fails. Strides count elements.
#pragma once

#include <cstdint>

#include "cuda/kernels/hardware_types.h"

namespace torch_rnn::cuda {

// The dtype of inputs, weights and the operands of products. States and sums are float64 for the first, else float32.
enum class Storage : uint8_t { kFloat64, kFloat32, kFloat16, kBFloat16 };

// to[row, column] = from[row, column], or zero in a cleared row or if `from` is null. With `sums_rows`, to[column] is
// the sum of those. `to` is contiguous.
struct Chore {
  void* to;
  const void* from;
  const uint8_t* cleared;  // [rows]; may be null
  int64_t rows, columns, row_stride, column_stride;
  Storage to_storage, from_storage;
  bool sums_rows;
};

// They run side by side, and have one dtype of sums. There is at least one, and no `to` is empty.
struct ChoreList {
  static constexpr int kMost = 24;

  int count;
  Chore chores[kMost];
};

struct Interpretation;  // page.h
struct Round;           // round.h

// A copy into a contiguous tensor. Axes have more than one element, the innermost comes first, and there is at least
// one.
struct StridedCopy {
  static constexpr int kMostAxes = 48;  // no GPU holds 2⁴⁸ elements

  const void* from;
  void* to;
  int element_bytes, axes;
  int64_t sizes[kMostAxes], from_strides[kMostAxes];
};

struct Launchers {
  void (*chores)(const ChoreList&);
  void (*round)(const Round&);
  void (*interpret)(const Interpretation&);

  // From the host, in the parameters of launches, so that a CUDA graph records the bytes themselves. `from` has been
  // read on return. `to` and `bytes` are multiples of 16.
  void (*upload)(const void* from, void* to, int64_t bytes);

  void (*copy)(const StridedCopy&);
  bool (*covers_device)();  // whether it has code for the current GPU
};

// The library's one symbol is a `const Launchers*()` function of this name.
constexpr const char* kLaunchersSymbol = "torch_rnn_launchers";

void launch_interpreter(const Interpretation& job);
void launch_upload(const void* from, void* to, int64_t bytes);

}  // namespace torch_rnn::cuda
