// Weight matrices as the right-hand side of a product.
//
// Packed, a matrix is [lines, depth, line]: each line of columns runs contiguously down the whole sum. Any thread can
// take any range of lines, and a tile of any shape can read them. `reading.h` says when that pays.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/reading.h"
#include "cpu/scan/layer.h"
#include "cpu/scan/lines.h"

namespace torch_rnn::cpu {

// The columns of a product's result, which are the same for each part. A dense matrix is one block. Each block is
// packed in lines of its own, and only where those are the result's lines too can a thread take some of them.
template <class T>
struct Blocks {
  Blocks(int64_t count, int64_t columns)
      : count(count), columns(columns), lines(lines_in<T>(columns)), aligned(count == 1 || columns % kLine<T> == 0) {}

  // Calls body(block, its own lines that lie among `among`).
  template <class Body>
  void for_each(Range among, const Body& body) const {
    for (int64_t block = 0; block < count; ++block) {
      const Range own = overlap_of({among.begin - block * lines, among.end - block * lines}, {0, lines});
      if (length_of(own) > 0) body(block, own);
    }
  }

  // The packed lines that a product computes for these of the result.
  Range packed_for(Range result) const { return aligned ? result : Range{0, count * lines}; }

  // What a product may write of these lines of a block.
  int64_t columns_in(Range own) const { return aligned ? length_of(own) * kLine<T> : columns; }

  int64_t count, columns, lines;  // the last two of one block
  bool aligned;
};

// Those that multiply a matrix of bfloat16, or null. In a narrower one, rounding the operand costs what they save.
template <class T>
const BFloat16Kernels<T>* bfloat16_for(const step::Matrix& shape, const BFloat16Kernels<T>* available) {
  constexpr int64_t kLeast = 32;
  return available != nullptr && shape.depth >= kLeast && shape.parts * shape.units >= kLeast * shape.blocks ? available
                                                                                                             : nullptr;
}

// Of a packed matrix.
template <class T>
int64_t levels_for(int64_t depth, const BFloat16Kernels<T>* bfloat16) {
  return bfloat16 != nullptr ? pairs_in(depth) : depth;
}

// A matrix in forward's products, x Wᵀ. The result is [rows, parts, units padded to lines].
template <class T>
class ForwardMatrix {
 public:
  // `pack` writes to `packed`. If that is null, `source` is packed already.
  ForwardMatrix(StoredValues<const T> source, const step::Matrix& shape, const BFloat16Kernels<T>* bfloat16, T* packed)
      : source_(source),
        bfloat16_(bfloat16),
        shape_(shape),
        blocks_(shape.blocks, shape.blocks == 1 ? shape.units : shape.units / shape.blocks),
        line_stride_(stride_of_lines<T>(levels_for(shape.depth, bfloat16))),
        packed_(packed) {}

  ForwardMatrix(Carver& carver, StoredValues<const T> source, const step::Matrix& shape,
                const BFloat16Kernels<T>* bfloat16, const MatrixUse& use)
      : ForwardMatrix(source, shape, bfloat16, nullptr) {
    if (!source) return;
    if (blocks_.aligned) reading_ = choose_forward_reading(use, bytes());
    if (reading_ == Reading::kPacked) packed_ = carver.take<T>(packed_size());
  }

  bool is_read_by_panels() const { return reading_ == Reading::kByPanels; }
  int64_t packed_lines() const { return blocks_.count * blocks_.lines; }  // of each part
  int64_t packed_size() const { return shape_.parts * packed_lines() * line_stride_; }

  // Packs the share `index` of `shares` of these lines of every part.
  void pack(const Kernels<T>& kernels, Range lines, int64_t index, int64_t shares) const {
    if (packed_ == nullptr) return;
    const Range mine = part_of({0, shape_.parts * length_of(lines)}, index, shares);
    for (int64_t item = mine.begin; item < mine.end; ++item) {
      const int64_t part = item / length_of(lines), line = lines.begin + item % length_of(lines);
      const int64_t block = line / blocks_.lines, own = line % blocks_.lines;
      const Range units = values_in<T>({own, own + 1}, blocks_.columns);
      T* const to = packed_ + (part * packed_lines() + line) * line_stride_;
      const char* const from = row_of(part, block, units.begin);
      bfloat16_ != nullptr ? bfloat16_->pack_transposed(to, from, length_of(units), shape_.depth)
                           : kernels.pack_transposed(to, from, source_.format, length_of(units), shape_.depth);
    }
  }

  // `bias` is padded like a row of the result, or null. `companion` is laid out like the result, and is fetched with
  // it.
  void multiply(const Kernels<T>& kernels, T* panel, Rows<T> x, int64_t rows, Range lines, Rows<T> result,
                const T* bias, Lookahead* lookahead, Rows<T> companion) const {
    const int64_t depth = shape_.depth, width = lines_in<T>(shape_.units) * kLine<T>;
    const StoredValues<const T> packed =
        packed_ != nullptr ? StoredValues<const T>{reinterpret_cast<const char*>(packed_)} : source_;
    const bool is_all = blocks_.count == 1 && length_of(lines) == blocks_.lines;
    const int64_t together = reading_ == Reading::kPacked && is_all ? shape_.parts : 1;
    blocks_.for_each(blocks_.packed_for(lines), [&](int64_t block, Range own) {
      const T* a = x.data + block * depth;
      for (int64_t part = 0; part < shape_.parts; part += together) {
        const int64_t column = part * width + block * blocks_.columns + own.begin * kLine<T>;
        const T* addend = bias != nullptr ? bias + column : nullptr;
        if (reading_ == Reading::kPacked) {
          const int64_t line = part * packed_lines() + block * blocks_.lines + own.begin;
          const auto multiply = bfloat16_ != nullptr ? bfloat16_->multiply : kernels.multiply;
          multiply({rows, together * blocks_.columns_in(own), depth, a, x.stride, 1,
                    depth > 0 ? static_cast<const void*>(packed.at(line * line_stride_)) : a,
                    depth > 0 ? line_stride_ : 0, kLine<T>, result.data + column, result.stride, addend, 0, lookahead,
                    packed.format, is_far(bytes()), companion.data - result.data, companion.stride - result.stride});
        } else {
          const Range units = values_in<T>(own, blocks_.columns);
          const UnpackedProduct<T> product{
              rows,           length_of(units),     depth,         a,     x.stride, row_of(part, block, units.begin),
              source_.format, result.data + column, result.stride, addend};
          const auto by_panels = bfloat16_ != nullptr ? bfloat16_->multiply_by_panels : kernels.multiply_by_panels;
          is_read_by_panels() ? by_panels(product, panel) : kernels.dot_products(product);
        }
      }
    });
  }

 private:
  int64_t bytes() const { return levels_for(shape_.size(), bfloat16_) * static_cast<int64_t>(sizeof(T)); }

  const char* row_of(int64_t part, int64_t block, int64_t unit) const {
    return source_.at((part * shape_.units + block * blocks_.columns + unit) * shape_.depth);
  }

  StoredValues<const T> source_;
  const BFloat16Kernels<T>* bfloat16_;  // null for floats
  step::Matrix shape_;
  Blocks<T> blocks_;
  int64_t line_stride_;
  T* packed_;  // by this call
  Reading reading_ = Reading::kPacked;
};

// A matrix in backward's products, g W, where g is [rows, parts, units padded to lines].
template <class T>
class BackwardMatrix {
 public:
  BackwardMatrix(Carver& carver, StoredValues<const T> source, const step::Matrix& shape,
                 const BFloat16Kernels<T>* bfloat16, const MatrixUse& use)
      : source_(source),
        bfloat16_(bfloat16),
        parts_(shape.parts),
        units_(shape.units),
        block_units_(shape.units / shape.blocks),
        columns_(shape.depth),
        blocks_(shape.blocks, shape.depth),
        line_stride_(stride_of_lines<T>(parts_ * levels_for(block_units_, bfloat16))),
        bytes_(levels_for(shape.size(), bfloat16) * static_cast<int64_t>(sizeof(T))),
        reading_(shape.blocks > 1 ? Reading::kPacked : choose_backward_reading(use, bytes_, columns_ % kLine<T> == 0)),
        packed_(carver.take<T>(reading_ == Reading::kPacked ? packed_lines() * line_stride_ : 0)) {
    if (reading_ == Reading::kInPlace) bfloat16_ = nullptr;
  }

  int64_t packed_lines() const { return blocks_.count * blocks_.lines; }

  // Packs the share `index` of `shares` of these lines.
  void pack(const Kernels<T>& kernels, Range lines, int64_t index, int64_t shares) const {
    if (packed_ == nullptr) return;
    const int64_t each = levels_for(block_units_, bfloat16_);
    const Range levels = part_of({0, parts_ * each}, index, shares);
    blocks_.for_each(lines, [&](int64_t block, Range own) {
      const Range columns = values_in<T>(own, columns_);
      T* const to = packed_ + (block * blocks_.lines + own.begin) * line_stride_;
      for (int64_t part = 0; part < parts_; ++part) {
        const Range mine = overlap_of(levels, {part * each, (part + 1) * each});
        const int64_t first = part * units_ + block * block_units_;
        for (int64_t level = mine.begin; level < mine.end; ++level) {
          pack_level(kernels, to + level * kLine<T>, line_stride_, {first, first + block_units_}, level - part * each,
                     columns);
        }
      }
    });
  }

  // Writes these lines of the result, or adds to them.
  void multiply(const Kernels<T>& kernels, T* panel, Rows<T> grad, int64_t rows, Range lines, Rows<T> result, bool add,
                Lookahead* lookahead) const {
    // Padding stays out of the sum: an infinite input makes it NaN, and 0 × NaN would spread.
    const int64_t width = lines_in<T>(units_) * kLine<T>, together = width == block_units_ ? parts_ : 1;
    blocks_.for_each(blocks_.packed_for(lines), [&](int64_t block, Range own) {
      T* const c = result.data + block * columns_;
      for (int64_t part = 0; part < parts_; part += together) {
        const Range levels{part * block_units_, (part + together) * block_units_};
        // Each way of reading fills in b, and takes its lines of c.
        const Product<T> product{rows,
                                 0,
                                 length_of(levels),
                                 grad.data + part * width + block * block_units_,
                                 grad.stride,
                                 1,
                                 nullptr,
                                 0,
                                 0,
                                 c,
                                 result.stride,
                                 add || part > 0 ? c : nullptr,
                                 result.stride,
                                 lookahead};
        if (reading_ == Reading::kPacked) {
          multiply_packed(kernels, product, part, block, own);
        } else if (reading_ == Reading::kInPlace) {
          // A tile reads whole lines, and would overrun the matrix in a last one that the rows do not fill.
          const int64_t middle = std::min(own.end, columns_ / kLine<T>);
          multiply_in_place(kernels, product, levels, {own.begin, middle});
          multiply_by_panels(kernels, product, levels, {middle, own.end}, panel);
        } else {
          multiply_by_panels(kernels, product, levels, own, panel);
        }
      }
    });
  }

 private:
  // The part of `whole` that takes these lines, and so many levels from `done` on.
  static Product<T> slice(Product<T> whole, Range lines, int64_t done, int64_t levels) {
    whole.columns = length_of(lines) * kLine<T>;
    whole.depth = levels;
    whole.a += done;
    whole.c += lines.begin * kLine<T>;
    if (done > 0 || whole.addend != nullptr) whole.addend = whole.c;
    return whole;
  }

  int64_t rows_in_a_level() const { return bfloat16_ != nullptr ? 2 : 1; }

  const char* address_of(int64_t row, int64_t column) const { return source_.at(row * columns_ + column); }

  // One level of the sum over these rows.
  void pack_level(const Kernels<T>& kernels, T* to, int64_t line_stride, Range rows, int64_t level,
                  Range columns) const {
    const int64_t row = rows.begin + level * rows_in_a_level();
    const char* const first = address_of(row, columns.begin);
    if (bfloat16_ == nullptr) return kernels.pack_row(to, line_stride, first, source_.format, length_of(columns));
    bfloat16_->pack_rows(to, line_stride, first, row + 1 < rows.end ? address_of(row + 1, columns.begin) : nullptr,
                         length_of(columns));
  }

  void multiply_packed(const Kernels<T>& kernels, const Product<T>& whole, int64_t part, int64_t block,
                       Range lines) const {
    Product<T> product = slice(whole, lines, 0, whole.depth);
    product.columns = blocks_.columns_in(lines);
    product.b = packed_ + (block * blocks_.lines + lines.begin) * line_stride_ +
                part * levels_for(block_units_, bfloat16_) * kLine<T>;
    product.b_line_stride = line_stride_;
    product.b_depth_stride = kLine<T>;
    product.b_is_far = is_far(bytes_);
    (bfloat16_ != nullptr ? bfloat16_->multiply : kernels.multiply)(product);
  }

  // A tile walks down the columns. Far weights come quickly only along their rows, so they are taken a few at a time.
  void multiply_in_place(const Kernels<T>& kernels, Product<T> whole, Range levels, Range lines) const {
    constexpr int64_t kFarLevels = 32;
    const int64_t block = is_far(bytes_) ? kFarLevels : whole.depth;
    whole.b_format = source_.format;
    whole.b_line_stride = kLine<T>;
    whole.b_depth_stride = columns_;
    for (int64_t done = 0; done < whole.depth && length_of(lines) > 0; done += block) {
      whole.b = address_of(levels.begin + done, lines.begin * kLine<T>);
      kernels.multiply(slice(whole, lines, done, std::min(block, whole.depth - done)));
    }
  }

  // These panels are wide and shallow, for the same reason. Each one's product fetches the next.
  void multiply_by_panels(const Kernels<T>& kernels, const Product<T>& whole, Range rows, Range lines, T* panel) const {
    constexpr int64_t kDepth = 95, kLines = 32;
    static_assert(kLines * kDepth * kLine<T> <= kPanelValues<T> && kDepth % 2 == 1);
    const int64_t levels = levels_for(whole.depth, bfloat16_);
    const int64_t panels = (length_of(lines) + kLines - 1) / kLines, slabs = (levels + kDepth - 1) / kDepth;
    for (int64_t panel_index = 0; panel_index < panels; ++panel_index) {
      const Range part = part_of(lines, panel_index, panels), columns = values_in<T>(part, columns_);
      for (int64_t slab = 0; slab < slabs; ++slab) {
        const Range now = part_of({0, levels}, slab, slabs);
        for (int64_t level = now.begin; level < now.end; ++level)
          pack_level(kernels, panel + (level - now.begin) * kLine<T>, kDepth * kLine<T>, rows, level, columns);
        const int64_t done = now.begin * rows_in_a_level();
        const int64_t depth = std::min(length_of(now) * rows_in_a_level(), whole.depth - done);
        std::array<Bytes, 2 * kDepth> upcoming;
        Lookahead next{upcoming.data(), upcoming.data()};
        for (int64_t row = rows.begin + done + depth; row < std::min(rows.begin + done + 2 * depth, rows.end); ++row)
          *next.end++ = {address_of(row, columns.begin), address_of(row, columns.end)};
        Product<T> product = slice(whole, part, done, depth);
        product.b = panel;
        product.b_line_stride = kDepth * kLine<T>;
        product.b_depth_stride = kLine<T>;
        product.lookahead = &next;
        (bfloat16_ != nullptr ? bfloat16_->multiply : kernels.multiply)(product);
      }
    }
  }

  StoredValues<const T> source_;
  const BFloat16Kernels<T>* bfloat16_;  // null for floats
  int64_t parts_, units_, block_units_, columns_;
  Blocks<T> blocks_;
  int64_t line_stride_, bytes_;
  Reading reading_;
  T* packed_;
};

}  // namespace torch_rnn::cpu
