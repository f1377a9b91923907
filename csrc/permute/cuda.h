#pragma once

#include <ATen/core/Tensor.h>

namespace torch_rnn::copying {

// Copies `from`, of any rank and strides, into the contiguous `to`. There must be kernels.
void copy_on_gpu(const at::Tensor& from, const at::Tensor& to);

}  // namespace torch_rnn::copying
