// The plain types in which kernels and their host code talk about the hardware.
#pragma once

#include <cstdint>

namespace torch_rnn::cuda {

constexpr int kWarp = 32;

constexpr int64_t divide_up(int64_t count, int64_t each) { return (count + each - 1) / each; }

struct Grid {
  int64_t x, y;
  int threads, shared_bytes;
};

// The widest access to memory.
struct alignas(16) FourWords {
  uint32_t words[4];
};

}  // namespace torch_rnn::cuda
