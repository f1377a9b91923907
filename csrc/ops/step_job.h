// A checked call of a step that came as text: its forward pass and its backward pass. On meta tensors these check and
// allocate, and run nothing.
#pragma once

#include "ops/own_kernels.h"

namespace torch_rnn {

// The arguments that the three operators share, by their places.
struct StepArguments {
  enum : uint8_t {
    kInputs,
    kStates,
    kWeights,
    kStep,
    kLengths,
    kMask,
    kReset,
    kBatchSizes,
    kSortedIndices,
    kReverse,
    kBuild,  // not read: it puts the library's version into a traced graph, and so into the compile cache's key
    kRecompute,
    kBackend,
    kCount
  };
};

// Why this step cannot run on tensors with the device and the dtype of `like`, or nothing. On a GPU it runs the
// first-use check if that is due. Raises if the text is not sound.
std::string step_obstacle(const Tensor& like, const std::string& text);

class StepJob : StepArguments {
 public:
  // Checks all, values included. It takes the CPU engine or `stepwise`, by the device, and raises `step_obstacle`.
  explicit StepJob(c10::ArrayRef<c10::IValue> arguments);

  // Takes this runner on trust, or the CPU engine if it is null.
  StepJob(c10::ArrayRef<c10::IValue> arguments, cuda::LayerRunner runner);

  // Each output, and then each final state. Fills `saved` unless that is null.
  Tensors forward(Tensors* saved) const;

  // One gradient for each input, state and weight; those not wanted are empty.
  Tensors backward(c10::ArrayRef<c10::IValue> result_grads, const Tensors& saved,
                   const std::vector<bool>& wanted) const;

 private:
  const step::Step& step() const { return description_->first(); }
  Checker checker() const;
  void check_inputs() const;
  void check_others() const;
  std::vector<Shape> result_shapes() const;
  Shape saved_shape() const;
  Work work() const;

  // From the order and the shapes of the results to the engine's.
  Tensors as_engine_results(const Tensors& results) const;

  std::shared_ptr<const Description> description_;
  Tensors inputs_, states_;
  Operands operands_;
  OwnKernels kernels_;
};

}  // namespace torch_rnn
