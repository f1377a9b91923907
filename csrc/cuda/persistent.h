// The persistent backend: one launch for all steps and both directions of a layer.
#pragma once

#include "cuda/stack.h"

namespace torch_rnn::cuda {

// Why it cannot run a checked call whose input is on a GPU, or null. The batch and the length play no part.
const char* persistent_obstacle(const Call& call);

// Runs the directions of one layer.
void run_persistent(std::span<const Pass> directions, const Products& products);

// The same for the first-use check, in which a wait that runs out gives NaN. The second divides even a small layer
// among a team, wherever the GPU can run one.
void try_persistent(std::span<const Pass> directions, const Products& products);
void try_persistent_team(std::span<const Pass> directions, const Products& products);

}  // namespace torch_rnn::cuda
