// A pass of one layer as a list of launches: cuBLAS's products over all tokens, generated kernels for the other work on
// all tokens, and one generated kernel for all the steps. It has no addresses, so it serves every length and batch.
#pragma once

#include <optional>

#include "cuda/codegen/graph.h"
#include "cuda/device/arguments.h"
#include "cuda/runtime/device.h"
#include "cuda/target.h"

namespace torch_rnn::cuda::codegen {

enum class Type : uint8_t { kStored, kFloat32, kBool };  // the first is the weights' dtype

// See device/team.h for the words.
struct Tiling {
  device::Transport transport = device::Transport::kBlock;
  int members = 1, group_warps = 1, split = 1, tiles = 1;
  int stages = 0;  // of the ring; without one, loads go straight to registers

  bool operator==(const Tiling&) const = default;
  int warps() const { return group_warps * split; }
};

// All but the step that the source of a kernel may depend on.
struct Configuration {
  Device device;
  device::Math math;
  bool backward = false;
  bool saves = false;
  step::Wanted wanted{};
  bool has_flags = false, is_packed = false;
  int directions = 1;
  int64_t rows = 1;                       // the batch that the tiling is chosen for. Any other works too
  std::vector<Type> inputs{}, outputs{};  // the program's. Those past the end are `kStored`
  std::optional<Tiling> tiling{};         // for tests; its counts that are 0 are still chosen

  bool operator==(const Configuration&) const = default;
};

struct Kernel {
  std::string name, source;
  Tiling tiling;
  int heads, team_rows, shared_bytes;
  int64_t most_teams;  // of each head and direction. If the batch needs more, each makes several passes
  int64_t exchange_words;
  bool has_states;
  std::vector<Buffer> arrays;
  std::vector<float> constants;
  int64_t sum_columns;  // of its buffer `kSums`, which has a row for each team and share that owns tiles
};

struct Multiplication {
  Target target;
  step::Matrix matrix;
  Place narrow, wide;
  bool adds = false;
};

struct LaunchPlan {
  struct Scratch {
    Type type;
    int64_t columns;
  };

  // One part of a vector's gradient is the sum of some columns of a kernel's `kSums`, or zero if `task` is -1.
  struct VectorGradient {
    Place to;
    int64_t units;
    int task;
    int64_t column;
  };

  std::vector<std::variant<Kernel, Multiplication>> tasks;
  std::vector<Scratch> scratch;  // each has a row for each token
  std::vector<VectorGradient> vector_gradients;
};

// Throws `Unsupported`.
LaunchPlan plan_launches(const step::Step& step, const Configuration& configuration);

// The source of the kernel `sum_columns`.
std::string column_sums_source(device::Math math);

}  // namespace torch_rnn::cuda::codegen
