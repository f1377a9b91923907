// The CUDA library's only use of torch: its current stream, and its cuBLAS handle, which is bound to that stream.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/kernels/launchers.h"

namespace torch_rnn::cuda {

cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void check_launch(cudaError_t status) { C10_CUDA_CHECK(status); }

bool is_capturing() {
  cudaStreamCaptureStatus status{};
  C10_CUDA_CHECK(cudaStreamIsCapturing(current_stream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

void wait_for_stream() { c10::cuda::getCurrentCUDAStream().synchronize(); }

namespace {

// Since torch 2.15 the public handle has no workspace from torch's allocator, and cuBLAS's own would grow each CUDA
// graph. The handle's mode follows matmul's TF32 flag, and would override a product's compute type.
class Cublas final : public Blas {
 public:
  Cublas() { TORCH_CUDABLAS_CHECK(cublasGetMathMode(handle_, &torchs_mode_)); }
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;

  ~Cublas() override {
    cublasSetMathMode(handle_, torchs_mode_);
    cublasSetStream(handle_, stream_);  // which makes it forget the workspace
  }

  void set_up(void* workspace, int64_t bytes) const {
    TORCH_CUDABLAS_CHECK(cublasSetWorkspace(handle_, workspace, bytes));
    TORCH_CUDABLAS_CHECK(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  void run(const Gemm& product) const override {
    constexpr cudaDataType kTypes[]{CUDA_R_64F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};  // by Storage
    const cudaDataType type = kTypes[static_cast<int>(product.storage)];
    const bool is_double = product.storage == Storage::kFloat64;
    const bool uses_tf32 = product.storage == Storage::kFloat32 && product.allows_tf32;
    const cublasComputeType_t single = uses_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    const double doubles[]{1, product.adds ? 1.0 : 0.0};
    const float floats[]{1, product.adds ? 1.0F : 0.0F};
    const auto scalar = [&](int index) {
      return is_double ? static_cast<const void*>(&doubles[index]) : &floats[index];
    };
    const auto operation = [](const Matrix& matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const cudaDataType c_type = kTypes[static_cast<int>(product.c_storage)];
    const cublasComputeType_t compute = is_double ? CUBLAS_COMPUTE_64F : single;
    const Matrix &a = product.a, &b = product.b, &c = product.c;
    // cuBLAS is column-major, so it computes cᵀ = bᵀ aᵀ.
    if (product.batch == 1) {
      TORCH_CUDABLAS_CHECK(cublasGemmEx_64(handle_, operation(b), operation(a), product.columns, product.rows,
                                           product.depth, scalar(0), b.data, type, b.stride, a.data, type, a.stride,
                                           scalar(1), c.data, c_type, c.stride, compute, CUBLAS_GEMM_DEFAULT));
    } else {
      TORCH_CUDABLAS_CHECK(cublasGemmStridedBatchedEx_64(
          handle_, operation(b), operation(a), product.columns, product.rows, product.depth, scalar(0), b.data, type,
          b.stride, b.batch_stride, a.data, type, a.stride, a.batch_stride, scalar(1), c.data, c_type, c.stride,
          c.batch_stride, product.batch, compute, CUBLAS_GEMM_DEFAULT));
    }
  }

 private:
  cublasHandle_t handle_ = at::cuda::getCurrentCUDABlasHandle();
  cudaStream_t stream_ = current_stream();
  cublasMath_t torchs_mode_{};
};

}  // namespace

std::unique_ptr<Blas> open_blas(void* workspace, int64_t bytes) {
  auto blas = std::make_unique<Cublas>();
  blas->set_up(workspace, bytes);
  return blas;
}

}  // namespace torch_rnn::cuda
