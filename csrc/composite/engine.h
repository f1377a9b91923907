// The engines made of ATen's operators. They run on any device and dtype, and have every derivative that ATen has.
#pragma once

#include "common/work.h"

namespace torch_rnn::composite {

// The phases over whole tensors, a step at a time.
Tensors scan(const Work& work);
Tensors scan(const Call& call);

// The gradients of `scan` that are `wanted`, by running it again; undefined stands for zeros. In grad mode they can be
// differentiated further. The second function is for an operator's kernel, where autograd is off.
Tensors gradients(Call call, const Tensors& result_grads, const std::vector<bool>& wanted);
Tensors gradients_in_kernel(Call call, const Tensors& result_grads, const std::vector<bool>& wanted);

// Whether torch.nn has the same layer, and so a kernel for it on most devices.
bool torch_has(const Call& call);

// Calls that kernel. It draws its own dropout masks.
Tensors scan_with_torch(const Call& call);

}  // namespace torch_rnn::composite
