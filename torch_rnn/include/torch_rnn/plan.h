// A layer or a scan in eval mode with frozen, packed weights, for inference and streaming. Nothing here tracks
// gradients. A wrong argument throws a c10::Error that names it, and changes nothing.
#pragma once

#include <memory>

#include "torch_rnn/layer.h"

namespace torch_rnn {

struct PlanOptions {
  int64_t batch_size = 1;
  int64_t max_steps = 1;
  std::optional<at::ScalarType> dtype{};  // of the stored matrices; by default that of the weights
};

// All the arguments of a call. A plan of a scan may have several inputs and outputs, in the order in which they were
// nested in Python.
struct PlanCall {
  at::TensorList inputs{};
  at::TensorList hx{};         // empty for the initial state; a stream takes none
  at::Tensor lengths{};        // a stream takes none
  at::Tensor mask{}, reset{};  // a flag for each step and row, laid out as the inputs
  at::TensorList out{};        // empty, or a tensor for each output
};

class Stream;

// Copies share the weights, and any number of threads may use them at once.
class TORCH_RNN_API Plan {
 public:
  Plan(const LayerOptions& options, at::TensorList weights, const PlanOptions& limits);

  // `input` is a sequence, laid out as the layer's, or a frame [batch, features]. `hx` is empty for the initial state,
  // which is zeros unless a scan's cell has its own. Returns the output, which is `out` if that is defined, and the
  // final states.
  std::vector<at::Tensor> run(const at::Tensor& input, at::TensorList hx = {}, const at::Tensor& lengths = {},
                              const at::Tensor& out = {}) const;

  // Returns the outputs, and then the final states.
  std::vector<at::Tensor> run(const PlanCall& call) const;

  // A `save` that fails leaves the old file whole. `load` reads what `save` wrote, here or in Python, and a file of
  // Python's torch.save that holds one plan.
  void save(const std::string& path) const;
  static Plan load(const std::string& path, at::Device device = at::kCPU);

  // Starts from the initial state, and keeps the plan's weights alive.
  Stream stream() const;

  const PlanOptions& options() const;
  std::string backend() const;
  at::Device device() const;
  int64_t persistent_bytes() const;  // the weights
  int64_t temporary_bytes() const;   // the most scratch that a call uses on the CPU, and that a stream owns

  class Core;

 private:
  explicit Plan(std::shared_ptr<const Core> core);

  std::shared_ptr<const Core> core_;
};

// Carries the state of a full batch from call to call. One thread may use it at a time.
class TORCH_RNN_API Stream {
 public:
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  // With `out`, the "cpu" backend allocates nothing, if both tensors have stride 1 on their last axis.
  at::Tensor operator()(const at::Tensor& input, const at::Tensor& out = {});

  // Returns the outputs, or nothing if they went to `call.out`. A row that the mask leaves out keeps its state.
  std::vector<at::Tensor> operator()(const PlanCall& call);

  // Another stream that goes on from the same state.
  Stream fork() const;

  // Copies, shaped as the layer's or the cell's. Those of floats are at least float32.
  std::vector<at::Tensor> state() const;
  void set_state(at::TensorList state);

  // Gives the initial state to these rows, named by indices or by a mask, or to all. A call's `reset` does the same.
  void reset(const at::Tensor& rows = {});

 private:
  friend class Plan;
  explicit Stream(std::shared_ptr<const Plan::Core> core);

  struct Own;
  std::unique_ptr<Own> own_;
};

}  // namespace torch_rnn
