// How a strided copy is cut into tiles.
//
// A tile has two sides. One spans the axes that are innermost in the target, the other those that are innermost in the
// source, so that both ends use whole cache lines. Each side is a table of offsets, which lets it span several short
// axes as easily as a part of a long one.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <vector>

namespace torch_rnn::copying {

constexpr int64_t kSideBytes = 256;
constexpr int64_t kTileBytes = 16 << 10;

// Strides count bytes.
struct Axis {
  int64_t size, from_stride, to_stride;
};
using Axes = c10::SmallVector<Axis, 8>;

// The copy with as few axes as can be, innermost first, and with elements as large as can be.
struct Layout {
  explicit Layout(const at::TensorBase& from) : element_bytes(from.element_size()) {
    int64_t to_stride = element_bytes;
    for (int64_t dim = from.dim() - 1; dim >= 0; --dim) {
      const Axis axis{from.size(dim), from.stride(dim) * from.element_size(), to_stride};
      to_stride *= axis.size;
      if (axis.size == 1) continue;
      if (axes.empty() && axis.from_stride == element_bytes) {
        element_bytes *= axis.size;
      } else if (!axes.empty() && axis.from_stride == axes.back().from_stride * axes.back().size) {
        axes.back().size *= axis.size;
      } else {
        axes.push_back(axis);
      }
    }
  }

  int64_t element_bytes;
  Axes axes;
};

// Whole axes, and then perhaps a piece of one more.
struct Side {
  std::vector<int64_t> from{0}, to{0};  // offsets
  int64_t whole = 1;                    // elements in the whole axes
  Axis cut{1, 0, 0};
  int64_t piece = 1;

  int64_t size() const { return std::ssize(from); }
  bool is_open() const { return cut.size == 1; }
  Axis pieces() const { return {(cut.size + piece - 1) / piece, cut.from_stride * piece, cut.to_stride * piece}; }
  int64_t size_of_piece(int64_t index) const { return whole * std::min(piece, cut.size - index * piece); }

  // Takes as much of `axis` as keeps the side within `most` elements.
  void take(const Axis& axis, int64_t most) {
    const int64_t before = size(), count = std::clamp<int64_t>(most / before, 1, axis.size);
    from.resize(before * count);
    to.resize(before * count);
    for (int64_t index = before; index < size(); ++index) {
      from[index] = from[index - before] + axis.from_stride;
      to[index] = to[index - before] + axis.to_stride;
    }
    if (count == axis.size) {
      whole = size();
    } else {
      cut = axis;
      piece = count;
    }
  }
};

class Tiling {
 public:
  explicit Tiling(const Layout& layout) : element_bytes(layout.element_bytes) {
    const int64_t side = std::clamp<int64_t>(kSideBytes / element_bytes, 4, 64);
    const int64_t area = kTileBytes / element_bytes;
    // Decide which side gets which axes; the shorter side picks first.
    Axes left = layout.axes, of_target, of_source;
    int64_t target_size = 1, source_size = 1;
    const auto move = [&](Axis* axis, Axes& side_axes, int64_t& size) {
      side_axes.push_back(*axis);
      size *= axis->size;
      left.erase(axis);
    };
    while (!left.empty()) {
      const bool adjoins = left.front().to_stride == target_size * element_bytes;
      const bool too_small = target_size * source_size < area / 4;
      const bool target_wants = adjoins && (target_size < side || too_small);
      if (target_wants && (target_size <= source_size || source_size >= side)) {
        move(left.begin(), of_target, target_size);
      } else if (source_size < side || too_small) {
        move(std::ranges::min_element(left, {}, &Axis::from_stride), of_source, source_size);
      } else {
        break;
      }
    }
    fill(target, of_target, area / std::min(source_size, side), left);
    fill(source, of_source, area / target.size(), left);
    outer = {target.pieces(), source.pieces()};
    outer.append(left.begin(), left.end());

    while (source_run < source.size() && source.from[source_run] == source_run * element_bytes) ++source_run;
  }

  int64_t element_bytes;
  Side target;             // contiguous in the target
  Side source;             // as nearly contiguous in the source as can be
  int64_t source_run = 1;  // elements that are
  Axes outer;              // the pieces of the two sides, then the other axes

 private:
  static void fill(Side& side, const Axes& axes, int64_t most, Axes& left) {
    for (const Axis& axis : axes) {
      if (side.is_open()) {
        side.take(axis, most);
      } else {
        left.push_back(axis);
      }
    }
  }
};

}  // namespace torch_rnn::copying
