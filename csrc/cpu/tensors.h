// From tensors to the raw pointers of a layer.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "common/work.h"
#include "cpu/instruction_sets.h"
#include "cpu/scan/layer.h"
#include "permute/cpu.h"

namespace torch_rnn::cpu {

inline Tensor contiguous(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_contiguous()) return tensor;
  Tensor copy = at::empty(tensor.sizes(), tensor.options());
  prefer_huge_pages(copy.mutable_data_ptr(), static_cast<int64_t>(copy.nbytes()));
  copying::copy_on_cpu(tensor, copy);
  return copy;
}

// Scans take any stride between tokens, but a token's values must lie side by side.
inline bool has_dense_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 || tensor.size(-1) == 1; }

inline Tensor with_dense_rows(const Tensor& tensor) {
  return !tensor.defined() || has_dense_rows(tensor) ? tensor : contiguous(tensor);
}

inline Format format_of(at::ScalarType dtype) {
  if (dtype == at::kBool) return Format::kBool;
  return dtype == at::kHalf ? Format::kFloat16 : dtype == at::kBFloat16 ? Format::kBFloat16 : Format::kNative;
}

template <class T>
T* data_of(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if constexpr (std::is_const_v<T>) {
    return static_cast<T*>(tensor.const_data_ptr());
  } else {
    return static_cast<T*>(tensor.mutable_data_ptr());
  }
}

// Of tensor[index], or for 0 of it all.
template <class T>
StoredValues<T> stored_values(const Tensor& tensor, int64_t index = 0) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  return {data_of<ByteLike<T>>(tensor) + index * tensor.stride(0) * tensor.element_size(),
          format_of(tensor.scalar_type())};
}

// The values of `tensor` from `first_value` on, after `offset` elements.
template <class T>
StoredRows<T> stored_rows(const Tensor& tensor, int64_t step_axis, int64_t row_axis, int64_t first_value = 0,
                          int64_t offset = 0) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  const int64_t bytes = tensor.element_size(), unit_stride = tensor.stride(-1) == 0 && tensor.size(-1) > 1 ? 0 : bytes;
  return {{data_of<typename StoredRows<T>::Byte>(tensor) + offset * bytes + first_value * unit_stride,
           tensor.stride(step_axis) * bytes, tensor.stride(row_axis) * bytes, unit_stride},
          format_of(tensor.scalar_type())};
}

inline int available_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

}  // namespace torch_rnn::cpu
