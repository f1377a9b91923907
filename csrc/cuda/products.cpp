#include "cuda/products.h"

#include <ATen/ops/empty.h>

namespace torch_rnn::cuda {

void for_each_gemm(Target target, const step::Matrix& matrix, const Columns& narrow, const Columns& wide,
                   const Tensor& weights, int64_t tokens, bool adds, c10::function_ref<void(const Gemm&)> take) {
  const auto [weight, first_row, parts, units, depth, blocks] = matrix;
  if (matrix.size() == 0) return;
  const int64_t pieces = blocks > 1 ? parts : 1, lines = parts * units / pieces / blocks;
  const Storage storage = storage_of((target == Target::kWide ? narrow : wide).tensor);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const Matrix x{address(narrow.tensor, 0, narrow.first), narrow.row_stride, false, depth};
    const Matrix y{address(wide.tensor, 0, wide.first + piece * units), wide.row_stride, false, lines};
    const Matrix w{address(weights, 0, (first_row + piece * units) * depth), depth, false, lines * depth};
    if (target == Target::kWide) {
      take({storage, storage_of(wide.tensor), tokens, lines, depth, x, w.turned(), y, adds, blocks});
    } else if (target == Target::kNarrow) {
      take({storage, storage_of(narrow.tensor), tokens, depth, lines, y, w, x, adds || piece > 0, blocks});
    } else {
      take({storage, storage_of(weights), lines, depth, tokens, y.turned(), x, w, false, blocks});
    }
  }
}

Products::~Products() {
  if (handle_ != nullptr) cublas_->give_back(handle_);
}

void Products::run(const Gemm& gemm) const {
  if (handle_ == nullptr) {
    const int64_t bytes = gpu.architecture() >= 90 ? 32 << 20 : 4 << 20;  // as cuBLAS's manual advises
    workspace_ = at::empty({bytes}, at::TensorOptions(device_).dtype(at::kByte));
    cublas_ = &gpu.cublas();
    handle_ = cublas_->take_handle(gpu.stream(), address(workspace_), bytes);
  }
  cublas_->run(handle_, gemm, uses_tf32);
}

}  // namespace torch_rnn::cuda
