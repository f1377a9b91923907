// A call on our own CUDA kernels, layer by layer. Both backends save the same for backward.
#pragma once

#include <span>

#include "common/work.h"

namespace torch_rnn::cuda {

struct Pass;
class Products;

// Such as `run_stepwise` or `run_persistent`.
using LayerRunner = void (*)(std::span<const Pass>, const Products&);

// Why neither backend can run a call with this input, which is on a GPU, or null.
const char* kernels_obstacle(const Tensor& input);

// These have the contracts of the CPU engine's two functions.
void forward(LayerRunner runner, const Work& work, const Tensors& results, const Saved& saved);
void backward(LayerRunner runner, const Work& work, const Saved& saved, const Tensors& result_grads,
              const Tensors& grads);

}  // namespace torch_rnn::cuda
