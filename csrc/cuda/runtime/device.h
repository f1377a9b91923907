// What the generator knows of a GPU.
#pragma once

#include <array>

#include "cuda/kernels/hardware_types.h"

namespace torch_rnn::cuda {

struct Device {
  static constexpr int kLargestCluster = 16;

  int architecture;  // 90 for sm_90
  int processors;
  int shared_bytes;  // the most that one block may ask for
  bool has_cooperative_launch;
  std::array<int, 4> clusters{};  // how many of 2, 4, 8 and 16 blocks run at once, if each takes a whole processor

  bool operator==(const Device&) const = default;
};

}  // namespace torch_rnn::cuda
