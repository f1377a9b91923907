#pragma once

#include <ATen/core/TensorBase.h>

namespace torch_rnn::copying {

// Copies `from`, of any rank, strides and dtype, into the contiguous `to` of the same shape: in tiles, on all threads.
void copy_on_cpu(const at::TensorBase& from, const at::TensorBase& to);

}  // namespace torch_rnn::copying
