// Writes the CUDA source of one kernel, as calls of the library in cuda/device and a line for each pointwise value.
#pragma once

#include <functional>

#include "cuda/codegen/launch_plan.h"

namespace torch_rnn::cuda::codegen {

// The graph has no matrix gradients, and its products are those of the steps. Throws `Unsupported`.
Kernel generate_kernel(const Graph& graph, const step::Step& step, const Configuration& configuration,
                       const std::function<Type(Buffer)>& type_of);

}  // namespace torch_rnn::cuda::codegen
