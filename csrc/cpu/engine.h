// The fused CPU engine, over tensors. States and sums are at least float32. Its arguments have been checked, values
// included.
#pragma once

#include "common/work.h"

namespace torch_rnn::cpu {

// Fills `results`, and `saved` unless that is undefined.
void forward(const Work& work, const Tensors& results, const Saved& saved);

// `result_grads` follow the results, and `grads` follow what `Work` says. In both, undefined means none.
void backward(const Work& work, const Saved& saved, const Tensors& result_grads, const Tensors& grads);

}  // namespace torch_rnn::cpu
