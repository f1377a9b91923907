// The CUDA library's only use of torch: its current stream, and its errors.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

namespace torch_rnn::cuda {

cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void check_launch(cudaError_t status) { C10_CUDA_CHECK(status); }

}  // namespace torch_rnn::cuda
