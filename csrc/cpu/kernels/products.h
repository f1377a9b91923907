// Register-tiled matrix products.
#pragma once

#include "cpu/kernels/formats.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

// Three quarters of the registers hold sums; the rest hold one row of b and one value of a.
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kTileLines = 4;

// The largest tiles whose sums fit in so many registers.
constexpr int rows_for(int accumulators) {
  return accumulators / kVectorsPerLine < 6 ? accumulators / kVectorsPerLine : 6;
}
constexpr int kTileRows = rows_for(kAccumulators);

// A block of a and a panel of b stay in the second-level cache together.
constexpr int64_t kBlockRows = 96;
constexpr int64_t kTransposedRows = 48;
constexpr int64_t kTransposedDepth = 256;

constexpr int lines_for(int rows, int accumulators = kAccumulators) {
  const int fitting = accumulators / (rows * kVectorsPerLine);
  return fitting < kTileLines ? fitting : kTileLines;
}

// Few enough lines at once that the loads of a and b still find room in the core's queue of misses.
constexpr int kLinesPerFetch = 12;
constexpr int64_t kLevelsPerFetch = 16;

// Returns whether there was anything to fetch.
TORCH_RNN_INLINE bool fetch_some(Lookahead* lookahead) {
  if (lookahead == nullptr || lookahead->next == lookahead->end) return false;
  Bytes* next = lookahead->next;
  for (int64_t left = kLinesPerFetch; left > 0 && next != lookahead->end;) {
    const char* line = next->begin;
    for (; left > 0 && line < next->end; --left, line += kLineBytes) __builtin_prefetch(line, 0, 2);
    next->begin = line;
    if (line >= next->end) ++next;
  }
  lookahead->next = next;
  return true;
}

template <class T, Format kFormat>
TORCH_RNN_INLINE const Stored<T, kFormat>* b_of(const Product<T>& product) {
  return static_cast<const Stored<T, kFormat>*>(product.b);
}

// Weights that come from far away would stall the first tile of each panel, and leave the memory idle during the
// others. So each tile fetches its share of the next panel: `bytes` of each of its lines for each level, or nothing for
// 0.
struct NextPanel {
  const char* first;
  int64_t bytes;
};

template <class T, Format kFormat, int kRows, int kLines>
TORCH_RNN_INLINE void multiply_tile(const Product<T>& tile, NextPanel next) {
  constexpr int kVectors = kLines * kVectorsPerLine;
  const T* a = tile.a;
  const auto* b = b_of<T, kFormat>(tile);
  const int64_t a_row_stride = tile.a_row_stride, a_depth_stride = tile.a_depth_stride;
  const int64_t b_line_stride = tile.b_line_stride, b_depth_stride = tile.b_depth_stride;

  Vector<T> sums[kRows][kVectors];
  unrolled<kRows>(TORCH_RNN_EACH(row) { unrolled<kVectors>(TORCH_RNN_EACH(column) { sums[row][column] = 0; }); });
  unrolled<kRows * kLines>(TORCH_RNN_EACH(line) {
    const T* place = tile.c + line / kLines * tile.c_row_stride + line % kLines * kLine<T>;
    __builtin_prefetch(place, 1);
    __builtin_prefetch(place + tile.companion + line / kLines * tile.companion_drift);
  });
  const auto accumulate = [&](int64_t levels, auto fetches_panel) __attribute__((always_inline)) {
#if TORCH_RNN_REGISTERS == 16  // a level of so small a tile is short beside the loop's own work
#pragma GCC unroll 2
#endif
    for (; levels > 0; --levels, a += a_depth_stride, b += b_depth_stride) {
      if constexpr (fetches_panel) {
        unrolled<kLines>(
            TORCH_RNN_EACH(line) { __builtin_prefetch(next.first + line * b_line_stride * sizeof(*b), 0, 2); });
        next.first += next.bytes;
      }
      Vector<T> factors[kVectors];
      unrolled<kVectors>(TORCH_RNN_EACH(column) {
        factors[column] =
            load_as<T, kFormat>(b + column / kVectorsPerLine * b_line_stride + column % kVectorsPerLine * kLanes<T>);
      });
      unrolled<kRows>(TORCH_RNN_EACH(row) {
        const Vector<T> value = a[row * a_row_stride];
        unrolled<kVectors>(TORCH_RNN_EACH(column) {
          sums[row][column] = add_product<kFormat>(sums[row][column], value, factors[column]);
        });
      });
    }
  };
  int64_t left = tile.depth;
  for (; left >= kLevelsPerFetch && fetch_some(tile.lookahead); left -= kLevelsPerFetch) {
    int64_t levels = kLevelsPerFetch;
    asm("" : "+r"(levels));  // or the compiler unrolls it, and runs out of registers
    accumulate(levels, std::false_type{});
  }
  if (kRows > 3 && next.bytes > 0) {
    accumulate(left, std::true_type{});
  } else {
    accumulate(left, std::false_type{});
  }

  // The addend comes last, so that a long sum built from many products rounds once for each.
  if (const T* addend = tile.addend) {
    unrolled<kRows>(TORCH_RNN_EACH(row) {
      unrolled<kVectors>(TORCH_RNN_EACH(column) {
        sums[row][column] = sums[row][column] + Vector<T>::load(addend + column * kLanes<T>);
      });
      addend += tile.addend_row_stride;
    });
  }
  T* c = tile.c;
  const int64_t c_row_stride = tile.c_row_stride;
  unrolled<kRows>(TORCH_RNN_EACH(row) {
    unrolled<kVectors>(
        TORCH_RNN_EACH(column) { sums[row][column].store(c + row * c_row_stride + column * kLanes<T>); });
  });
}

// Those of one panel, below each other. A call for each would cost a tenth of the time where the sums are short.
template <class T, Format kFormat, int kRows, int kLines>
void multiply_tiles(const Product<T>& first, int64_t a_tile_stride, NextPanel next) {
  Product<T> tile = first;  // which the stores cannot alias
  for (int64_t left = tile.rows; left > 0; left -= kRows) {
    multiply_tile<T, kFormat, kRows, kLines>(tile, next);
    tile.a += a_tile_stride;
    tile.c += kRows * tile.c_row_stride;
    tile.companion += kRows * tile.companion_drift;
    if (tile.addend != nullptr) tile.addend += kRows * tile.addend_row_stride;
    next.first += next.bytes * tile.depth;
  }
}

// By its rows and its lines, the kernel of each tile that fits. `kernel_of` is a lambda with those two as its
// template's arguments.
template <class Kernel, int kSums>
struct TileTable {
  Kernel* kernels[rows_for(kSums)][kTileLines]{};

  consteval explicit TileTable(auto kernel_of) {
    const auto fill = [&]<int kRows, int kLines>() {
      if constexpr (kLines <= lines_for(kRows, kSums))
        kernels[kRows - 1][kLines - 1] = kernel_of.template operator()<kRows, kLines>();
    };
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      (fill.template operator()<kIndex / kTileLines + 1, kIndex % kTileLines + 1>(), ...);
    }(std::make_integer_sequence<int, rows_for(kSums) * kTileLines>{});
  }
};

template <class T, Format kFormat>
constexpr TileTable<void(const Product<T>&, int64_t, NextPanel), kAccumulators> kTiles{
    // NOLINTNEXTLINE(modernize-avoid-c-style-cast): clang sees one in the enum
    []<int kRows, int kLines>() { return &multiply_tiles<T, kFormat, kRows, kLines>; }};

// A tile whose last line c holds only in part.
template <class T, Format kFormat>
void multiply_ragged_tile(const Product<T>& tile, int64_t lines, NextPanel next) {
  alignas(kLineBytes) T sums[kTileRows][kTileLines * kLine<T>];
  Product<T> whole = tile;
  whole.c = sums[0];
  whole.c_row_stride = kTileLines * kLine<T>;
  whole.addend = nullptr;
  whole.companion = whole.companion_drift = 0;
  kTiles<T, kFormat>.kernels[tile.rows - 1][lines - 1](whole, 0, next);
  for (int64_t row = 0; row < tile.rows; ++row) {
    T* c = tile.c + row * tile.c_row_stride;
    if (tile.addend == nullptr) {
      for (int64_t column = 0; column < tile.columns; ++column) c[column] = sums[row][column];
    } else {
      const T* addend = tile.addend + row * tile.addend_row_stride;
      for (int64_t column = 0; column < tile.columns; ++column) c[column] = addend[column] + sums[row][column];
    }
  }
}

// Cuts a total into the fewest pieces of at most a given size, as equal as can be: a sliver would run far below
// the speed of a full tile.
class EvenPieces {
 public:
  TORCH_RNN_INLINE EvenPieces(int64_t total, int64_t largest) {
    if (total <= largest) {
      size_ = total;
      return;
    }
    count_ = divide_up(total, largest);
    size_ = total / count_;
    larger_ = total % count_;
    larger_end_ = larger_ * (size_ + 1);
  }

  TORCH_RNN_INLINE int64_t size_at(int64_t begin) const { return size_ + (begin < larger_end_ ? 1 : 0); }

  // How many pieces have the size of that one.
  TORCH_RNN_INLINE int64_t count_like(int64_t begin) const { return begin < larger_end_ ? larger_ : count_ - larger_; }

 private:
  int64_t size_;
  int64_t count_ = 1, larger_ = 0, larger_end_ = 0;
};

// Each panel of b meets all rows of the block before the next is read. If `a_tile_stride` is not 0, a has been packed
// into tiles that lie so far apart.
template <class T, Format kFormat>
void multiply_block(const Product<T>& block, int64_t a_tile_stride = 0) {
  const EvenPieces row_tiles(block.rows, kTileRows);
  const int64_t all_lines = divide_up(block.columns, kLine<T>);
  const EvenPieces panels(all_lines, lines_for(static_cast<int>(row_tiles.size_at(0))));
  const int64_t share =
      block.b_is_far ? divide_up(kLine<T> * sizeof(Stored<T, kFormat>), divide_up(block.rows, kTileRows)) : 0;
  Product<T> tile = block;
  for (int64_t line = 0; line < all_lines; line += panels.size_at(line)) {
    const int64_t lines = panels.size_at(line), column = line * kLine<T>;
    tile.b = b_of<T, kFormat>(block) + line * block.b_line_stride;
    tile.columns = smaller(lines * kLine<T>, block.columns - column);
    tile.a = block.a;
    NextPanel next{reinterpret_cast<const char*>(b_of<T, kFormat>(tile) + lines * block.b_line_stride), share};
    const bool is_ragged = tile.columns < lines * kLine<T>;
    for (int64_t row = 0; row < block.rows; row += tile.rows) {
      const int64_t rows = row_tiles.size_at(row),
                    a_stride = a_tile_stride != 0 ? a_tile_stride : rows * block.a_row_stride;
      const int64_t tiles = is_ragged ? 1 : row_tiles.count_like(row);
      tile.rows = tiles * rows;
      tile.c = block.c + row * block.c_row_stride + column;
      tile.companion = block.companion + row * block.companion_drift;
      if (block.addend != nullptr) tile.addend = block.addend + row * block.addend_row_stride + column;
      is_ragged ? multiply_ragged_tile<T, kFormat>(tile, lines, next)
                : kTiles<T, kFormat>.kernels[rows - 1][lines - 1](tile, a_stride, next);
      tile.a += tiles * a_stride;
      next.first += tiles * next.bytes * block.depth;
    }
  }
}

// In a weight's gradient a is transposed, and each step down the sum would touch another cache line.
template <class T, Format kFormat>
void multiply_transposed_block(Product<T> block) {
  constexpr int64_t kTileStride = kTransposedDepth * kTileRows;
  alignas(kLineBytes) T packed[kTransposedRows / kTileRows * kTileStride];
  const EvenPieces row_tiles(block.rows, kTileRows);
  for (int64_t level = 0; level < block.depth; ++level) {
    const T* from = block.a + level * block.a_depth_stride;
    T* to = packed + level * kTileRows;
    for (int64_t row = 0; row < block.rows; row += row_tiles.size_at(row), to += kTileStride) {
      if (row + kTileRows <= block.rows) {
        __builtin_memcpy(to, from + row, kTileRows * sizeof(T));
      } else {
        unrolled<kTileRows>(TORCH_RNN_EACH(index) { to[index] = from[smaller(row + index, block.rows - 1)]; });
      }
    }
  }
  block.a = packed;
  block.a_depth_stride = kTileRows;
  multiply_block<T, kFormat>(block, kTileStride);
}

// Moves a, c and the addend on to a row, and to a level of the sum. What the levels before it gave is in c.
template <class T>
TORCH_RNN_INLINE Product<T> rows_from(Product<T> product, int64_t row, int64_t level) {
  product.a += row * product.a_row_stride + level * product.a_depth_stride;
  product.c += row * product.c_row_stride;
  product.companion += row * product.companion_drift;
  if (level > 0) {
    product.addend = product.c;
    product.addend_row_stride = product.c_row_stride;
  } else if (product.addend != nullptr) {
    product.addend += row * product.addend_row_stride;
  }
  return product;
}

template <class T, Format kFormat>
void multiply_blocks(const Product<T>& product) {
  const bool packs_a = product.a_depth_stride > 1 && product.columns >= 4 * lines_for(kTileRows) * kLine<T>;
  const EvenPieces row_blocks(product.rows, packs_a ? kTransposedRows : kBlockRows);
  const EvenPieces depth_blocks(product.depth, packs_a ? kTransposedDepth : kPanelDepth);
  int64_t level = 0;
  do {  // once even at depth 0, which copies the addend
    for (int64_t row = 0; row < product.rows; row += row_blocks.size_at(row)) {
      Product<T> block = rows_from(product, row, level);
      block.rows = row_blocks.size_at(row);
      block.depth = depth_blocks.size_at(level);
      block.b = b_of<T, kFormat>(product) + level * product.b_depth_stride;
      packs_a ? multiply_transposed_block<T, kFormat>(block) : multiply_block<T, kFormat>(block);
    }
    level += depth_blocks.size_at(level);
  } while (level < product.depth);
}

template <class T>
void multiply(const Product<T>& product) {
  with_format<T>(product.b_format, TORCH_RNN_EACH(format) { multiply_blocks<T, decltype(format)::value>(product); });
}

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
