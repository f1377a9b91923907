// Takes the place of csrc/cuda/platform/hardware.h, so that the precompiled kernels run on the emulator.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <source_location>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "cuda/kernels/hardware_types.h"
#include "launch.h"

#define TORCH_RNN_KERNEL(most_threads) void
#define TORCH_RNN_LONE_KERNEL(most_threads) void
#define TORCH_RNN_IN_PLACE
#define TORCH_RNN_DEVICE inline
#define TORCH_RNN_CALLED
#define TORCH_RNN_UNROLL(times)

namespace torch_rnn::cuda {

// NOLINTBEGIN(misc-unused-using-decls)
using emulator::block_threads, emulator::thread_index, emulator::fast_exp2, emulator::fast_reciprocal;
using emulator::from_bfloat16, emulator::from_float16, emulator::to_bfloat16, emulator::to_float16;
// NOLINTEND(misc-unused-using-decls)

template <class Argument>
bool has_code_for_device(void (* /*kernel*/)(Argument)) {
  return emulator::controls().device.has_kernels;
}

template <class Argument>
void launch(void (*kernel)(Argument), const Grid& grid, const Argument& argument) {
  static_assert(sizeof(Argument) <= 4096, "a kernel's parameters are limited to 4 KiB");
  constexpr bool kRunsCell = requires { argument.instructions; } || requires { argument.pages; };
  if (!has_code_for_device(kernel)) throw std::runtime_error("no kernel image for this device");
  emulator::run({{grid.x, grid.y, 1}, grid.threads, grid.shared_bytes}, [&] { kernel(argument); }, !kRunsCell);
}

inline int64_t block_x() { return emulator::block_index(0); }
inline int64_t block_y() { return emulator::block_index(1); }
inline int64_t grid_x() { return emulator::block_count(0); }
inline int64_t grid_y() { return emulator::block_count(1); }

inline void sync_block(std::source_location place = std::source_location::current()) {
  const emulator::Controls& controls = emulator::controls();
  const bool is_skipped = std::cmp_equal(place.line(), controls.skipped_line) &&
                          std::string_view(place.file_name()).ends_with(controls.skipped_file);
  if (!is_skipped) emulator::sync_block();
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return emulator::offers_of_warp(value)[(thread_index() ^ lane_mask) % kWarp];
}

template <class T>
T shuffle_from(T value, int lane) {
  return emulator::offers_of_warp(value)[lane % kWarp];
}

template <class T>
T load_shared(int index) {
  T value;
  std::memcpy(&value, emulator::access_shared(index * static_cast<int64_t>(sizeof(T)), sizeof(T), false), sizeof(T));
  return value;
}

template <class T>
void store_shared(int index, T value) {
  std::memcpy(emulator::access_shared(index * static_cast<int64_t>(sizeof(T)), sizeof(T), true), &value, sizeof(T));
}

template <class T>
T load_fixed(const T* from) {
  return *from;
}

// The emulator is compiled without contraction.
template <class T>
T unfused(T x) {
  return x;
}

}  // namespace torch_rnn::cuda
