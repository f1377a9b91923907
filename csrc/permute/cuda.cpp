#include "permute/cuda.h"

#include <c10/core/DeviceGuard.h>

#include "cuda/library.h"

namespace torch_rnn::copying {

void copy_on_gpu(const at::Tensor& from, const at::Tensor& to) {
  if (from.numel() == 0) return;
  const c10::DeviceGuard on_device(from.device());
  cuda::StridedCopy copy{
      from.const_data_ptr(), to.mutable_data_ptr(), static_cast<int>(from.element_size()), 0, {}, {}};
  for (int64_t dim = from.dim() - 1; dim >= 0; --dim) {
    if (from.size(dim) == 1) continue;
    const int last = copy.axes - 1;
    if (last >= 0 && from.stride(dim) == copy.from_strides[last] * copy.sizes[last]) {
      copy.sizes[last] *= from.size(dim);
    } else {
      copy.sizes[copy.axes] = from.size(dim);
      copy.from_strides[copy.axes++] = from.stride(dim);
    }
  }
  if (copy.axes == 0 || (copy.axes == 1 && copy.from_strides[0] == 1)) {
    to.copy_(from);
  } else {
    cuda::launchers()->copy(copy);
  }
}

}  // namespace torch_rnn::copying
