// The leaf kernels of the CPU engine, as a table of functions: one table per instruction set.
//
// Kernels see raw pointers only and are single-threaded. Buffers are laid out in *lines* of 64 bytes on every
// instruction set, so that packing and the split between threads do not depend on the vector width.
// Strides count elements.
#pragma once

#include <cstdint>

#include "step/inline.h"
#include "step/reductions.h"

namespace torch_rnn::cpu {

constexpr int64_t kLineBytes = 64;

template <class T>
constexpr int64_t kLine = kLineBytes / static_cast<int64_t>(sizeof(T));

// How values lie in memory: as the type that is computed in, or, if that is float, in 16 bits. Only `pack_row`
// reads bools, as 0 and 1, and only the kernels of packed_bfloat16.h read that format.
enum class Format : uint8_t { kNative, kFloat16, kBFloat16, kBool, kPackedBFloat16 };

template <class T>
TORCH_RNN_INLINE constexpr int64_t bytes_of(Format format) {
  return format == Format::kNative ? sizeof(T) : format == Format::kBool ? 1 : 2;
}

// A *panel* is the part of a matrix that is packed and multiplied while it stays in the second-level cache.
constexpr int64_t kPanelLines = 4;
constexpr int64_t kPanelDepth = 768;

template <class T>
constexpr int64_t kPanelValues = kPanelLines * (kPanelDepth + 1) * kLine<T>;

struct Bytes {
  const char *begin, *end;
};

// Memory that is needed soon. A product fetches it into the cache a few lines at a time, behind its arithmetic.
struct Lookahead {
  Bytes *next, *end;
};

// c[rows, columns] = addend + a[rows, depth] b[depth, columns]. b is readable in whole lines.
template <class T>
struct Product {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const void* b;
  int64_t b_line_stride, b_depth_stride;
  T* c;
  int64_t c_row_stride;
  const T* addend;  // null for zeros; a bias has row stride 0; may be c
  int64_t addend_row_stride;
  Lookahead* lookahead = nullptr;
  Format b_format = Format::kNative;
  bool b_is_far = false;  // packed, and too large to stay near the core
  // What lies `companion + row × companion_drift` from a row of c is needed right after it, and is fetched along with
  // it.
  int64_t companion = 0, companion_drift = 0;
};

// c[rows, columns] = bias + a[rows, depth] w[columns, depth]ᵀ for a contiguous w that has not been packed.
// c is written in whole lines.
template <class T>
struct UnpackedProduct {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_row_stride;
  const void* w;
  Format w_format;
  T* c;
  int64_t c_row_stride;
  const T* bias;  // or null
};

// A block of rows in a padded buffer.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  TORCH_RNN_INLINE T* operator[](int64_t row) const { return data + row * stride; }
  TORCH_RNN_INLINE Rows from(int64_t row) const { return {data + row * stride, stride}; }
};

// One part of a value, by row.
template <class T>
struct PartRows {
  Rows<T> rows;
  T* const* saved_rows;  // in place of `rows`, unless null
  int64_t offset;        // in a saved row

  TORCH_RNN_INLINE T* operator[](int64_t row) const {
    return saved_rows != nullptr ? saved_rows[row] + offset : rows[row];
  }
};

// The values of a scan lie side by side in the rows of a few areas.
enum class Area : uint8_t {
  kVectors,  // one row, of each thread's own
  kStep,     // a row for each run of a bundle
  kChunk,    // a row for each token of a chunk
  kSaved,    // a row for each token
  kBulk,     // like `kChunk`, for values that only products and copies touch
  kTensor,   // the caller's
};
constexpr int kPointwiseAreas = 4, kAreas = 6;

// A port of a pointwise kernel, or its gradient.
struct Operand {
  int64_t offset = 0;
  Area area = Area::kVectors;
  bool is_connected = false, adds = false;
};

template <class T>
struct PointwiseJob {
  const Operand* operands;  // each port's value, and then its gradient
  const T* constants;
  T* vectors;
  Rows<T> step, chunk;
  T* const* saved_rows;  // null if nothing is saved
};

struct Range {
  int64_t begin, end;
};

template <class T>
using PointwiseKernel = void (*)(const PointwiseJob<T>&, Range rows, Range units);

// cpu/bytecode.h has it.
template <class T>
struct BytecodeJob;

// Layer norm over rows of `parts` × `count` values, with `width` between the parts.
template <class T>
struct Norm {
  int64_t parts, count, width;
  double epsilon;
  PartRows<T> from;           // backward: the gradient of the result
  PartRows<T> to;             // backward: the gradient of the argument. May be `from`
  const T* gain;              // may be null
  const T* shift;             // forward only; may be null
  PartRows<T> normal, scale;  // written by forward unless null, read by backward
  T *gain_grad, *shift_grad;  // added to by backward; either may be null
};

// A `step::Reduction` over groups of `size` units in one part. All rows are padded to lines, and those of none are
// null.
template <class T>
struct Groups {
  step::Reducer kind;
  bool backward;
  int64_t count, size;
  double epsilon;
  PartRows<T> from, to, normal, scale;  // `to` may be `from` unless the kind collapses
  const T *gain, *shift;
  T *gain_grad, *shift_grad;
};

// A run of a `step::Gather`: dense[at + i] = spread[first + i × stride] for each i below `length`. Backward adds the
// other way.
template <class T>
struct GatherRun {
  PartRows<T> dense, spread;
  int64_t at, first, stride, length;
  bool backward;
};

template <class T>
struct Kernels {
  int64_t lanes;  // of a vector
  void (*multiply)(const Product<T>&);
  void (*dot_products)(const UnpackedProduct<T>&);
  // Gives the bits of `multiply` on a packed w. `panel` has room for kPanelValues.
  void (*multiply_by_panels)(const UnpackedProduct<T>&, T* panel);
  // to[depth, line] = from[rows, depth]ᵀ for at most one line of rows, padded with zeros.
  void (*pack_transposed)(T* to, const void* from, Format, int64_t rows, int64_t depth);
  // Cuts a row into lines that lie `line_stride` apart, padded with zeros.
  void (*pack_row)(T* to, int64_t line_stride, const void* from, Format, int64_t count);

  const PointwiseKernel<T> (*compiled)[2];  // by the kernel's number, forward and backward
  void (*normalize)(const Norm<T>&, Range rows);
  void (*normalize_backward)(const Norm<T>&, Range rows);
  void (*interpret)(const BytecodeJob<T>&, Range rows, Range units);
  void (*reduce_groups)(const Groups<T>&, Range rows);
  void (*gather_run)(const GatherRun<T>&, Range rows);

  // Rows of exactly `count` values.
  void (*write_row)(void* to, const T* from, Format, int64_t count);
  void (*add)(T* to, const T* left, const T* right, int64_t count);
};

struct KernelSet {
  Kernels<float> single_precision;
  Kernels<double> double_precision;
};

}  // namespace torch_rnn::cpu
