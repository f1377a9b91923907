// Compiled once for each form, and without fused multiply-adds, so that all round alike.
#include "cpu/kernels/int8/products.h"
#include "cpu/kernels/int8/quantize.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {

extern constinit const Int8Kernels kInt8Kernels{quantize, multiply_bytes, kInstructionsToAddProducts};

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
