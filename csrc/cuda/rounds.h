// Arranges the orders of a step that came as text in as few rounds as their dependences allow.
#pragma once

#include "cuda/orders.h"

namespace torch_rnn::cuda {

// Each product moves as early as it can, with the orders that it waits for. All others stay where they are.
void sort_into_rounds(Orders& orders, size_t buffers);

// Neighbouring dense products with the same narrow side become one, over a stack of their weights and a buffer that has
// their wide sides as its columns. The step has so many weights of its own.
void join_products(Orders& orders, Script& script, int weights);

}  // namespace torch_rnn::cuda
