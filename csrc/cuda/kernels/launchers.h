// All that the operator library knows of the CUDA library: plain structs, and a table of functions that launch work on
// the current stream and do not wait for it. They throw if a launch fails. Strides count elements.
#pragma once

#include <cstdint>
#include <memory>

#include "cuda/kernels/tiling.h"

namespace torch_rnn::cuda {

// The dtype of inputs, weights and the operands of products. States and sums are float64 for the first, else float32.
enum class Storage : uint8_t { kFloat64, kFloat32, kFloat16, kBFloat16 };

// A row-major matrix.
struct Matrix {
  void* data;
  int64_t stride;
  bool transposed;
  int64_t batch_stride = 0;

  Matrix turned() const { return {data, stride, !transposed, batch_stride}; }
};

// c[rows, columns] = a[rows, depth] b[depth, columns], plus c if `adds`, for each of a batch. No size is zero.
struct Gemm {
  Storage storage, c_storage;  // c has the same dtype as a and b, or that of their sums
  int64_t rows, columns, depth;
  Matrix a, b, c;
  bool adds, allows_tf32;
  int64_t batch = 1;
};

// cuBLAS, set up once for many products on the current stream. ATen must not use it meanwhile.
struct Blas {
  virtual ~Blas() = default;
  virtual void run(const Gemm& product) const = 0;
};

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
struct Sequence;        // sequence.h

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
  std::unique_ptr<Blas> (*open_blas)(void* workspace, int64_t bytes);  // which must outlive it
  void (*chores)(const ChoreList&);
  void (*round)(const Round&);
  void (*interpret)(const Interpretation&);

  // From the host, in the parameters of launches, so that a CUDA graph records the bytes themselves. `from` has been
  // read on return. `to` and `bytes` are multiples of 16.
  void (*upload)(const void* from, void* to, int64_t bytes);

  void (*sequence)(const Sequence&);
  void (*copy)(const StridedCopy&);
  Device (*device)();
  bool (*is_capturing)();  // whether a CUDA graph records the current stream
  void (*wait)();          // for the current stream; the one function here that does
};

// The library's one symbol is a `const Launchers*()` function of this name.
constexpr const char* kLaunchersSymbol = "torch_rnn_launchers";

void launch_interpreter(const Interpretation& job);
void launch_upload(const void* from, void* to, int64_t bytes);
void launch_sequence(const Sequence& sequence);
Device current_device();

// Defined beside hardware.h, and replaced with it by the emulator.
std::unique_ptr<Blas> open_blas(void* workspace, int64_t bytes);
bool is_capturing();
void wait_for_stream();

}  // namespace torch_rnn::cuda
