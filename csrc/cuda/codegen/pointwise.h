// Records a pointwise phase into a graph, whether its kernel is compiled or a list of operations.
#pragma once

#include <functional>

#include "cuda/codegen/graph.h"

namespace torch_rnn::cuda::codegen {

// A node for each port, or -1. Forward these are the ports' values. Backward they are gradients.
using PortNodes = std::vector<int>;

// `read` gives the node of a connected port's value or gradient. Returns what the phase writes.
PortNodes record_pointwise(Graph& graph, const step::Pointwise& phase, const std::function<int(step::Slice)>& read);

}  // namespace torch_rnn::cuda::codegen
