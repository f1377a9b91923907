// What a process has for its CUDA tensors: their GPUs, and the precompiled kernels of `stepwise` and `permute`. Those
// are a library of their own, so that an install without nvcc has everything else.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <string>

#include "cuda/runtime/gpu.h"
#include "torch_rnn/api.h"

namespace torch_rnn::cuda {

// Null if there is no such library. It is looked for beside the operator library, on first use.
const Launchers* launchers();

// Whether the tensor stands for others, or its operators are recorded for a graph. A dispatch mode that only watches
// real tensors does not count.
bool is_traced(const at::Tensor& tensor);

// Whether this torch has NVIDIA's CUDA, and so NVRTC and cuBLAS.
bool has_runtime();

// The GPU of a CUDA tensor. It lasts as long as the process. Null without the runtime, and for a traced tensor, which
// may have no real GPU.
Gpu* gpu_of(const at::Tensor& tensor);

// Whether there are precompiled kernels for this tensor's GPU. A traced tensor counts as covered.
bool has_kernels_for(const at::Tensor& tensor);

// Whether a CUDA graph records the current stream of this real tensor's GPU, or that cannot be found out.
bool may_be_captured(const at::Tensor& tensor);

// For tests without a GPU: CPU tensors then take the CUDA routes, with stand-ins for cuDNN's operators.
TORCH_RNN_API std::atomic<bool>& cpu_stands_in();

// Gives such tensors a new GPU, which is the emulator in this library, or none for an empty path. It may act as an
// install without nvcc.
TORCH_RNN_API void load_emulator(const std::string& path, bool has_precompiled_kernels);

// Whether this build has precompiled kernels for real GPUs. Raises if it has, and they do not load.
TORCH_RNN_API bool has_gpu_kernels();

}  // namespace torch_rnn::cuda
