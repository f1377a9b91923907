#include "permute/cpu.h"

#include <ATen/Parallel.h>

#include "permute/kernels.h"

namespace torch_rnn::copying {
namespace {

constexpr int64_t kBytesPerThread = 64 << 10;  // less is not worth waking one

struct Place {
  const char* from;
  char* to;
  int64_t first, second;  // its index along the first two axes
};

// Calls body(place, the next place's source) for each index over `axes`, on all threads.
template <class Body>
void for_each_index(const Axes& axes, const char* from, char* to, int64_t bytes_each, const Body& body) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  at::parallel_for(0, count, std::max<int64_t>(kBytesPerThread / bytes_each, 1), [&](int64_t begin, int64_t end) {
    c10::SmallVector<int64_t, 8> index;
    int64_t from_offset = 0, to_offset = 0, rest = begin;
    for (const Axis& axis : axes) {
      index.push_back(rest % axis.size);
      rest /= axis.size;
      from_offset += index.back() * axis.from_stride;
      to_offset += index.back() * axis.to_stride;
    }
    for (int64_t done = begin; done < end; ++done) {
      const Place place{from + from_offset, to + to_offset, index[0], index.size() > 1 ? index[1] : 0};
      for (size_t dim = 0; dim < axes.size(); ++dim) {
        const int64_t move = index[dim] + 1 < axes[dim].size ? 1 : -index[dim];
        index[dim] += move;
        from_offset += move * axes[dim].from_stride;
        to_offset += move * axes[dim].to_stride;
        if (move == 1) break;
      }
      body(place, from + from_offset);
    }
  });
}

// Long rows need no tiles. Very long ones are cut, so that threads can share them.
void copy_rows(const Layout& layout, const char* from, char* to) {
  const int64_t bytes = layout.element_bytes;
  Axes axes{{(bytes + kBytesPerThread - 1) / kBytesPerThread, kBytesPerThread, kBytesPerThread}};
  axes.append(layout.axes.begin(), layout.axes.end());
  for_each_index(axes, from, to, std::min(bytes, kBytesPerThread), [bytes](const Place& row, const char* /*next*/) {
    std::memcpy(row.to, row.from, std::min(kBytesPerThread, bytes - row.first * kBytesPerThread));
  });
}

void copy_tiles(const Layout& layout, const char* from, char* to, void (*kernel)(const Tiling&, const Tile&)) {
  const Tiling tiling(layout);
  for_each_index(tiling.outer, from, to, tiling.target.size() * tiling.source.size() * layout.element_bytes,
                 [&](const Place& corner, const char* next) {
                   kernel(tiling, {corner.from, corner.to, tiling.target.size_of_piece(corner.first),
                                   tiling.source.size_of_piece(corner.second), next});
                 });
}

template <int64_t kBytes>
void copy_whole_tile(const Tiling& tiling, const Tile& tile) {
  copy_elements<kBytes>(tiling, tile, 0, 0);
}

// Two to four channels are too few for a square. Returns false if the copy does not split or merge such channels.
template <class Element, bool kFromPlanes>
bool try_channels(const Layout& layout, const char* from, char* to) {
  using Kernels = Shuffles<Element>;
  Axes axes = layout.axes;
  const auto densest = std::ranges::find(axes, layout.element_bytes, &Axis::from_stride);
  if (densest == axes.end()) return false;
  const Axis channels = kFromPlanes ? axes.front() : *densest, pixels = kFromPlanes ? *densest : axes.front();
  const int64_t pixel_bytes = channels.size * layout.element_bytes;
  if (channels.size > 4 || pixels.size < Kernels::kPixels ||
      (kFromPlanes ? pixels.to_stride : pixels.from_stride) != pixel_bytes) {
    return false;
  }
  // The last piece takes the rest as well, so that none is shorter than a block.
  const int64_t piece = std::min(pixels.size, kTileBytes / layout.element_bytes), pieces = pixels.size / piece;
  axes.erase(densest);
  axes.front() = {pieces, pixels.from_stride * piece, pixels.to_stride * piece};
  const auto kernel =
      std::array{Kernels::template copy_channels<2, kFromPlanes>, Kernels::template copy_channels<3, kFromPlanes>,
                 Kernels::template copy_channels<4, kFromPlanes>}[channels.size - 2];
  for_each_index(axes, from, to, piece * pixel_bytes, [&](const Place& row, const char* /*next*/) {
    kernel(row.from, row.to, row.first + 1 < pieces ? piece : pixels.size - row.first * piece,
           kFromPlanes ? channels.from_stride : channels.to_stride);
  });
  return true;
}

template <class Element>
void copy_shuffling(const Layout& layout, const char* from, char* to) {
  if (!try_channels<Element, false>(layout, from, to) && !try_channels<Element, true>(layout, from, to)) {
    copy_tiles(layout, from, to, Shuffles<Element>::copy_tile);
  }
}

void copy(const Layout& layout, const char* from, char* to) {
  if (layout.element_bytes >= kSideBytes || layout.axes.empty()) return copy_rows(layout, from, to);
  switch (layout.element_bytes) {
    case 1: return copy_shuffling<uint8_t>(layout, from, to);
    case 2: return copy_shuffling<uint16_t>(layout, from, to);
    case 4: return copy_shuffling<uint32_t>(layout, from, to);
    case 8: return copy_shuffling<uint64_t>(layout, from, to);
    case 3: return copy_tiles(layout, from, to, copy_whole_tile<3>);
    case 12: return copy_tiles(layout, from, to, copy_whole_tile<12>);
    case 16: return copy_tiles(layout, from, to, copy_whole_tile<16>);
    case 32: return copy_tiles(layout, from, to, copy_whole_tile<32>);
    default: return copy_tiles(layout, from, to, copy_whole_tile<0>);
  }
}

}  // namespace

void copy_on_cpu(const at::TensorBase& from, const at::TensorBase& to) {
  if (from.numel() == 0) return;
  copy(Layout(from), static_cast<const char*>(from.const_data_ptr()), static_cast<char*>(to.mutable_data_ptr()));
}

}  // namespace torch_rnn::copying
