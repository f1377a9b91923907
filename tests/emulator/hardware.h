// Takes the place of csrc/cuda/platform/hardware.h, so that the shipped kernels run on the CPU. Each thread is a fiber.
// A fault, such as a race in shared memory or a deadlock, ends the launch with a std::runtime_error.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <source_location>

#include "cuda/kernels/hardware_types.h"

#define TORCH_RNN_KERNEL(most_threads) void
#define TORCH_RNN_LONE_KERNEL(most_threads) void
#define TORCH_RNN_IN_PLACE
#define TORCH_RNN_DEVICE inline
#define TORCH_RNN_CALLED
#define TORCH_RNN_UNROLL(times)

namespace torch_rnn::cuda {

namespace emulator {

// What tests set and read, through the symbol `emulator_controls`. emulated.py has the same fields.
struct Controls {
  Device device{132, 227 << 10, true, true, true, true, 256, 1 << 12};
  int seed = 0;  // a change restarts the orders of the fibers
  bool capturing = false;
  bool spoils_mma = false;             // stands for a kernel that is wrong on some GPU
  bool fails_launches = false;         // and so does this
  const char* skipped_file = nullptr;  // the barrier on this line is left out
  int skipped_line = 0;
  int planted_fault = 0;  // for the build that plant_faults.py makes
  int64_t launches = 0, cooperative_launches = 0, mmas = 0, waits = 0;
  int64_t small_launches = 0;  // those of chores, copies and uploads, which `launches` leaves out
  int64_t blas_setups = 0, products = 0;
};

Controls& controls();
void run(const Grid& grid, const std::function<void()>& kernel, bool is_small);
void* access_shared(int64_t offset, int64_t bytes, bool writes);

// Each lane offers a value. When all have, each gets all 32, which last until its next such call.
constexpr int kOfferBytes = 48;
const void* meet_warp(const void* offer, int bytes);

template <class T>
const T* offers_of_warp(const T& offer) {
  static_assert(sizeof(T) <= kOfferBytes);
  return static_cast<const T*>(meet_warp(&offer, sizeof(T)));
}

}  // namespace emulator

template <class Argument>
Device describe_device(void (* /*kernel*/)(Argument)) {
  return emulator::controls().device;
}

template <class Argument>
void launch(void (*kernel)(Argument), const Grid& grid, const Argument& argument) {
  static_assert(sizeof(Argument) <= 4096, "a kernel's parameters are limited to 4 KiB");
  constexpr bool kRunsCell =
      requires { argument.instructions; } || requires { argument.pages; } || requires { argument.sides; };
  emulator::run(grid, [&] { kernel(argument); }, !kRunsCell);
}

int thread_index();
int block_threads();
int64_t block_x();
int64_t block_y();
int64_t grid_x();
int64_t grid_y();

using Place = std::source_location;
void sync_block(Place place = Place::current());

// Stores reach the other blocks late, word by word and in any order.
void store_word(uint32_t* to, uint32_t word);
void store_words(uint32_t* to, const FourWords& four);
FourWords load_words(const uint32_t* from);
void let_other_blocks_run();
void abort_for_silent_block();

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

inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float from_float16(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }
inline float from_bfloat16(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }
inline uint16_t to_float16(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

// With an error of the hardware's size, and without denormals.
inline float approximately(float exact) {
  return std::fpclassify(exact) == FP_SUBNORMAL ? 0 : from_bits(bits_of(exact) & ~1U);
}
inline float fast_exp2(float x) { return approximately(std::exp2(x)); }
inline float fast_reciprocal(float x) { return approximately(1 / x); }

// To the nearest, ties to even.
inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// To the nearest, ties away from zero.
constexpr uint32_t kTf32Bits = 0xFFFFE000;
inline uint32_t to_tf32(float value) { return (std::isnan(value) ? 0x7FFFFFFF : bits_of(value) + 0x1000) & kTf32Bits; }

// Defined in tensor_cores.cpp, for the arguments that the hardware has.
template <int kMatrices>
Fragment<kMatrices> load_matrices(int byte);
template <Math kMath>
void mma(float (&sums)[4], const Fragment<4>& a, const Fragment<2>& b);

}  // namespace torch_rnn::cuda
