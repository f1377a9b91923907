// Instantiates the stepwise kernel, the chores and the copy, and makes the library's table. nvcc compiles this for
// GPUs, and the host compiler for the emulator.
#include "cuda/kernels/chores.h"
#include "cuda/kernels/copy.h"
#include "cuda/kernels/instructions.h"

extern "C" __attribute__((visibility("default"))) const torch_rnn::cuda::Launchers* torch_rnn_launchers() {
  namespace cuda = torch_rnn::cuda;
  static const cuda::Launchers table{
      cuda::launch_chores, cuda::launch_round, cuda::launch_interpreter,
      cuda::launch_upload, cuda::launch_copy,  [] { return cuda::has_code_for_device(cuda::chores_kernel<float>); }};
  return &table;
}
