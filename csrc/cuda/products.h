// From tensors to the CUDA library's addresses and products.
#pragma once

#include <ATen/Context.h>

#include "common/call.h"
#include "cuda/library.h"

namespace torch_rnn::cuda {

// The address of tensor[index], plus `offset` elements. Null if the tensor is undefined or empty.
template <class Value = void>
Value* address(const Tensor& tensor, int64_t index = 0, int64_t offset = 0) {
  if (!tensor.defined() || tensor.numel() == 0) return nullptr;
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  return reinterpret_cast<Value*>(const_cast<char*>(data) +
                                  (index * tensor.stride(0) + offset) * tensor.element_size());
}

inline Storage storage_of(const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  if (dtype == at::kHalf || dtype == at::kBFloat16) return dtype == at::kHalf ? Storage::kFloat16 : Storage::kBFloat16;
  return dtype == at::kFloat ? Storage::kFloat32 : Storage::kFloat64;
}

// For the layers, every backend follows cuDNN's flag for RNNs, as torch.nn does.
inline bool allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN); }

// A user's cell follows the flag that its own products would.
inline bool matmul_allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

// c = a b, for matrices that have a unit stride along one axis; c's is along its rows.
inline Gemm product(const Tensor& a, const Tensor& b, const Tensor& c, bool adds = false) {
  const auto matrix = [](const Tensor& tensor) {
    // The stride of an axis of size 1 is arbitrary, and cuBLAS checks it all the same.
    const bool transposed = tensor.size(1) > 1 && tensor.stride(1) != 1;
    const int64_t across = transposed ? 1 : 0;
    return Matrix{address(tensor), tensor.size(across) > 1 ? tensor.stride(across) : tensor.size(1 - across),
                  transposed};
  };
  return {storage_of(a), storage_of(c), a.size(0), b.size(1), a.size(1),
          matrix(a),     matrix(b),     matrix(c), adds,      allows_tf32()};
}

// cuBLAS for one call of a stack, with a workspace from torch's allocator.
class Products {
 public:
  explicit Products(const Tensor& like)
      : workspace_(like.new_empty({launchers()->device().workspace_bytes}, at::kByte)),
        blas_(launchers()->open_blas(address(workspace_), workspace_.numel())) {}

  // Does nothing if a size is zero.
  void run(const Gemm& gemm) const {
    if (gemm.rows > 0 && gemm.columns > 0 && gemm.depth > 0) blas_->run(gemm);
  }

  void multiply(const Tensor& a, const Tensor& b, const Tensor& c, bool adds = false) const {
    if (a.size(1) == 0 && !adds) c.zero_();
    run(product(a, b, c, adds));
  }

 private:
  const Tensor workspace_;
  const std::unique_ptr<Blas> blas_;
};

}  // namespace torch_rnn::cuda
