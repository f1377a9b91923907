// The stepwise backend: it runs any step, with cuBLAS for each product and one launch for all that lies between two.
#pragma once

#include "cuda/stack.h"

namespace torch_rnn::cuda {

// Why it cannot run a checked call whose input is on a GPU, or null.
const char* stepwise_obstacle(const Call& call);

// Runs the directions of one layer.
void run_stepwise(std::span<const Pass> directions, const Products& products);

// The same for a user's step, whose products follow matmul's flag for TF32, and for its check, where they never use it.
void run_step(std::span<const Pass> directions, const Products& products);
void run_exact_step(std::span<const Pass> directions, const Products& products);

}  // namespace torch_rnn::cuda
