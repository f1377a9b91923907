// Brings a matrix into the form that products read: [lines, depth, line], in the type of sums.
#pragma once

#include "cpu/kernels/formats.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

// At most one line of rows, which lie `row_stride` apart.
template <class T, Format kFormat>
TORCH_RNN_OUTLINE void pack_transposed_rows(T* to, const Stored<T, kFormat>* from, int64_t row_stride, int64_t rows,
                                            int64_t depth) {
  // The next line of rows is fetched at the pace of this one, and in the order of memory if it has no gaps.
  const int64_t across = row_stride == depth ? kLine<T> : row_stride, along = row_stride == depth ? kLine<T> : 1;
  for (int64_t level = 0; level < depth; level += kLanes<T>) {
    const int64_t levels = depth - level, within = level % kLine<T>;
    const auto* next = from + kLine<T> * row_stride + (level - within) * along + within * across;
    unrolled<kLanes<T>>(TORCH_RNN_EACH(line) { __builtin_prefetch(next + line * across, 0, 2); });
    for (int64_t first = 0; first < kLine<T>; first += kLanes<T>) {
      Vector<T> square[kLanes<T>];
      const auto* source = from + first * row_stride + level;
      T* target = to + level * kLine<T> + first;
      if (levels >= kLanes<T> && first + kLanes<T> <= rows) {
        unrolled<kLanes<T>>(TORCH_RNN_EACH(row) { square[row] = load_as<T, kFormat>(source + row * row_stride); });
        transpose(square);
        unrolled<kLanes<T>>(TORCH_RNN_EACH(row) { square[row].store(target + row * kLine<T>); });
      } else {
        Vector<T> edge[kLanes<T>];
        for (int row = 0; row < kLanes<T>; ++row) {
          edge[row] = first + row < rows ? load_as<T, kFormat>(source + row * row_stride, levels) : 0;
        }
        transpose(edge);
        for (int row = 0; row < smaller(levels, kLanes<T>); ++row) edge[row].store(target + row * kLine<T>);
      }
    }
  }
}

template <class T>
void pack_transposed(T* to, const void* from, Format format, int64_t rows, int64_t depth) {
  with_format<T>(
      format, TORCH_RNN_EACH(constant) {
        constexpr Format kFormat = decltype(constant)::value;
        pack_transposed_rows<T, kFormat>(to, static_cast<const Stored<T, kFormat>*>(from), depth, rows, depth);
      });
}

template <class T, Format kFormat>
TORCH_RNN_INLINE void pack_stored_row(T* to, int64_t line_stride, const void* from, int64_t count) {
  const auto* source = static_cast<const Stored<T, kFormat>*>(from);
  const auto pack_line = [&](int64_t values) __attribute__((always_inline)) {
    unrolled<kVectorsPerLine>(TORCH_RNN_EACH(part) {
      load_as<T, kFormat>(source + part * kLanes<T>, values - part * kLanes<T>).store(to + part * kLanes<T>);
    });
  };
  for (; count >= kLine<T>; count -= kLine<T>, source += kLine<T>, to += line_stride) pack_line(kLine<T>);
  if (count > 0) pack_line(count);
}

template <class T>
void pack_row(T* to, int64_t line_stride, const void* from, Format format, int64_t count) {
  if (format == Format::kBool) {
    for (int64_t at = 0; at < count; at += kLine<T>, to += line_stride) {
      unrolled<kVectorsPerLine>(TORCH_RNN_EACH(part) {
        const int64_t first = at + part * kLanes<T>;
        const auto is_set = Vector<T>::flagged(static_cast<const uint8_t*>(from) + first, count - first);
        where(is_set, Vector<T>(1), Vector<T>(0)).store(to + part * kLanes<T>);
      });
    }
    return;
  }
  with_format<T>(
      format,
      TORCH_RNN_EACH(constant) { pack_stored_row<T, decltype(constant)::value>(to, line_stride, from, count); });
}

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
