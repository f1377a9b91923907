// Takes the place of cuBLAS, and checks what cuBLAS would. Sums are in float32 unless the storage is float64.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "cuda/kernels/storage.h"

namespace torch_rnn::cuda {
namespace {

// Row-major, and in the type of sums.
template <class T>
std::vector<T> read_matrix(const Matrix& matrix, Storage storage, int64_t rows, int64_t columns) {
  if (matrix.stride < (matrix.transposed ? rows : columns))
    throw std::runtime_error("gemm: a stride is shorter than its row");
  std::vector<T> values;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t index = matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
      values.push_back(load_stored<T>(storage, matrix.data, index));
    }
  }
  return values;
}

template <class T>
void multiply(const Gemm& product) {
  std::vector<T> a = read_matrix<T>(product.a, product.storage, product.rows, product.depth);
  std::vector<T> b = read_matrix<T>(product.b, product.storage, product.depth, product.columns);
  if (product.storage == Storage::kFloat32 && product.allows_tf32) {  // cut off, which is the worst that cuBLAS may do
    for (std::vector<T>* operand : {&a, &b}) {
      for (T& value : *operand) value = from_bits(bits_of(static_cast<float>(value)) & kTf32Bits);
    }
  }
  std::vector<T> c = product.adds ? read_matrix<T>(product.c, product.c_storage, product.rows, product.columns)
                                  : std::vector<T>(product.rows * product.columns);
  for (int64_t row = 0; row < product.rows; ++row) {
    T* sums = &c[row * product.columns];
    for (int64_t level = 0; level < product.depth; ++level) {
      const T factor = a[row * product.depth + level];
      for (int64_t column = 0; column < product.columns; ++column)
        sums[column] += factor * b[level * product.columns + column];
    }
    for (int64_t column = 0; column < product.columns; ++column)
      store_rounded(product.c_storage, product.c.data, row * product.c.stride + column, sums[column]);
  }
}

Matrix member_of(Matrix batch, Storage storage, int64_t index) {
  const int bytes = storage == Storage::kFloat64 ? 8 : storage == Storage::kFloat32 ? 4 : 2;
  batch.data = static_cast<char*>(batch.data) + index * batch.batch_stride * bytes;
  return batch;
}

struct EmulatedBlas final : Blas {
  void run(const Gemm& product) const override {
    if (std::min({product.rows, product.columns, product.depth, product.batch}) < 1 || product.c.transposed ||
        product.c.stride < product.columns) {
      throw std::runtime_error("gemm: an empty product, or a result that is not row-major");
    }
    const bool is_double = product.storage == Storage::kFloat64;
    if ((product.c_storage != product.storage && (is_double || product.c_storage != Storage::kFloat32)) ||
        (product.storage == Storage::kBFloat16 && !emulator::controls().device.has_bfloat16)) {
      throw std::runtime_error("gemm: these dtypes are not supported");
    }
    ++emulator::controls().products;
    for (int64_t index = 0; index < product.batch; ++index) {
      Gemm one = product;
      one.a = member_of(product.a, product.storage, index);
      one.b = member_of(product.b, product.storage, index);
      one.c = member_of(product.c, product.c_storage, index);
      is_double ? multiply<double>(one) : multiply<float>(one);
    }
  }
};

}  // namespace

std::unique_ptr<Blas> open_blas(void* workspace, int64_t bytes) {
  if (workspace == nullptr || bytes < emulator::controls().device.workspace_bytes)
    throw std::runtime_error("gemm: there is no workspace");
  std::memset(workspace, 0, bytes);
  ++emulator::controls().blas_setups;
  return std::make_unique<EmulatedBlas>();
}

}  // namespace torch_rnn::cuda
