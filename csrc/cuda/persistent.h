// The persistent backend: one launch of a generated kernel takes all steps and both directions of a layer.
#pragma once

#include <mutex>

#include "cuda/codegen/launch_plan.h"
#include "cuda/pass.h"

namespace torch_rnn::cuda {

// What the generator makes of a layer's step on a real tensor's GPU. The batch and the length play no part.
struct PersistentFit {
  std::string obstacle;  // empty if it fits
  std::string digest;    // the same for the same kernels, in any process
};

// Why it cannot run any step on a GPU with this input, or null.
const char* persistent_obstacle(const Tensor& input);

// The input has no obstacle, and is not traced. The last few hundred are kept.
std::shared_ptr<const PersistentFit> persistent_fit(const std::shared_ptr<const step::Step>& step, const Tensor& input,
                                                    bool uses_tf32, int64_t directions);

// The launches for the directions of one layer, in one configuration. Its functions throw `RuntimeError`.
class PersistentKernels {
 public:
  // The last few hundred are kept. Throws `codegen::Unsupported`.
  static std::shared_ptr<const PersistentKernels> find(std::span<const Pass> directions, const Products& products);

  PersistentKernels(std::span<const Pass> directions, const codegen::Configuration& configuration);

  // The same for the same kernels and products.
  const std::string& digest() const { return digest_; }

  // The sizes at which a trial has several teams, several passes of one, a ragged tile, and a ring that wraps round.
  int64_t trial_steps() const;
  int64_t trial_rows() const;

  // The passes have tokens, and the configuration of those that it was made for. It compiles on first use. In a trial a
  // wait that runs out gives wrong values. Otherwise it aborts the kernel, which ends the process's use of the GPU.
  void run(std::span<const Pass> directions, const Products& products, bool is_trial = false) const;

 private:
  class Runner;

  struct Direction {
    codegen::LaunchPlan plan;
    mutable std::vector<void*> functions{};  // for each task, and then that of the column sums
  };

  device::Math math_;
  std::vector<Direction> directions_;
  bool is_joint_ = true;  // they differ in their arguments alone
  std::string digest_;
  std::unique_ptr<std::mutex> loading_ = std::make_unique<std::mutex>();
};

// What any backend does with passes that have no tokens.
void pass_states_through(std::span<const Pass> directions);

// For tests: from now on kernels with products have a tiling like this one, or the best if it is empty.
TORCH_RNN_API std::optional<codegen::Tiling>& forced_tiling();

}  // namespace torch_rnn::cuda
