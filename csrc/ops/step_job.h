// A checked call of a step that came as text: its forward pass and its backward pass. On meta tensors these check and
// allocate, and run nothing.
#pragma once

#include "common/work.h"
#include "ops/checks.h"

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
    kCount
  };
};

class StepJob : StepArguments {
 public:
  // Checks all, values included.
  explicit StepJob(c10::ArrayRef<c10::IValue> arguments);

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
  Shape record_shape() const;
  Work work() const;

  // From the order and the shapes of the results to the engine's.
  Tensors as_engine_results(const Tensors& results) const;

  std::shared_ptr<const Description> description_;
  Tensors inputs_, states_;
  Operands operands_;
};

}  // namespace torch_rnn
