#include "cuda/runtime/cublas.h"

#include <array>

namespace torch_rnn::cuda {
namespace {

// The values of cublas_api.h and library_types.h.
constexpr int kDisallowReducedPrecisionReduction = 16, kDefaultAlgorithm = -1;
constexpr int kCompute32F = 68, kCompute64F = 70, kCompute32FFastTf32 = 77;
constexpr std::array kDataTypes{1, 0, 2, 14};  // by `Storage`

}  // namespace

void* Cublas::take_handle(void* stream, void* workspace, size_t bytes) {
  void* handle = nullptr;
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    handle = idle_.back();
    idle_.pop_back();
  }
  if (handle == nullptr) {
    create_(&handle);
    set_math_mode_(handle, kDisallowReducedPrecisionReduction);
  }
  set_stream_(handle, stream);  // first, since it makes the handle forget its workspace
  set_workspace_(handle, workspace, bytes);
  return handle;
}

void Cublas::give_back(void* handle) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(handle);
}

void Cublas::run(void* handle, const Gemm& product, bool allows_tf32) const {
  const int type = kDataTypes[static_cast<int>(product.storage)],
            c_type = kDataTypes[static_cast<int>(product.c_storage)];
  const bool is_double = product.storage == Storage::kFloat64;
  const bool uses_tf32 = product.storage == Storage::kFloat32 && allows_tf32;
  const int compute = is_double ? kCompute64F : uses_tf32 ? kCompute32FFastTf32 : kCompute32F;
  const double doubles[]{1, product.adds ? 1.0 : 0.0};
  const float floats[]{1, product.adds ? 1.0F : 0.0F};
  const auto scalar = [&](int index) { return is_double ? static_cast<const void*>(&doubles[index]) : &floats[index]; };
  const Matrix &a = product.a, &b = product.b, &c = product.c;
  // cuBLAS is column-major, so it computes cᵀ = bᵀ aᵀ.
  if (product.batch == 1) {
    gemm_(handle, b.transposed, a.transposed, product.columns, product.rows, product.depth, scalar(0), b.data, type,
          b.stride, a.data, type, a.stride, scalar(1), c.data, c_type, c.stride, compute, kDefaultAlgorithm);
  } else {
    batched_gemm_(handle, b.transposed, a.transposed, product.columns, product.rows, product.depth, scalar(0), b.data,
                  type, b.stride, b.batch_stride, a.data, type, a.stride, a.batch_stride, scalar(1), c.data, c_type,
                  c.stride, c.batch_stride, product.batch, compute, kDefaultAlgorithm);
  }
}

}  // namespace torch_rnn::cuda
