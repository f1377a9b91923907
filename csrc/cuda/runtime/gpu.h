// One GPU, through the driver's own interface: what it is, and the loading and launching of generated kernels.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "cuda/runtime/cublas.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/nvrtc.h"

namespace torch_rnn::cuda {

struct Launch {
  std::array<int64_t, 3> blocks;
  int threads, shared_bytes;
  int cluster = 1;
  bool is_cooperative = false;  // all blocks are resident at once, or none starts
};

// Its functions may be called from any thread, under a device guard. They work on torch's current stream, and throw
// `RuntimeError`.
class Gpu {
 public:
  // `emulator` is a library that stands for all of NVIDIA's, or empty.
  Gpu(int index, std::string emulator);
  ~Gpu();

  int architecture() const { return device_.architecture; }
  size_t memory_bytes() const { return memory_bytes_; }

  // The model of the card and the version of its driver.
  const std::string& model() const { return model_; }

  // The first call loads a small kernel, to ask how many clusters fit.
  const Device& device();

  // Compiles each source once.
  void* function(const std::string& name, const std::string& source);

  void launch(void* function, const Launch& launch, const void* arguments) const;
  bool is_capturing() const;  // whether a CUDA graph records the stream
  void wait() const;          // for the stream; the one function here that does

  void* stream() const;
  Cublas& cublas();

 private:
  class Driver;

  std::string library(const char* name) const { return emulator_.empty() ? torchs_library(name) : emulator_; }
  void count_clusters();

  const int index_;
  const std::string emulator_;
  const std::unique_ptr<const Driver> driver_;
  int handle_ = 0;
  void* context_ = nullptr;
  size_t memory_bytes_ = 0;
  std::string model_;
  Device device_{};
  std::once_flag has_clusters_;

  std::mutex mutex_;  // never held while compiling
  std::optional<Nvrtc> nvrtc_;
  std::optional<Cublas> cublas_;
  std::map<std::string, void*> functions_;  // by the digests of their sources
};

}  // namespace torch_rnn::cuda
