// The stepwise backend: it runs any step, with cuBLAS for each product and one launch for all that lies between two.
#pragma once

#include "cuda/stack.h"

namespace torch_rnn::cuda {

// Why it cannot run any step on a GPU with this input, or null. script.h says which steps it takes.
const char* stepwise_obstacle(const Tensor& input);

// Runs the directions of one layer.
void run_stepwise(std::span<const Pass> directions, const Products& products);

}  // namespace torch_rnn::cuda
