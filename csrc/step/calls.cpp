#include "step/calls.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace torch_rnn::step {

std::span<const std::string_view> callable_operators() {
  // clang-format off
  static constexpr std::string_view kNames[]{
      "convolution", "embedding", "gather", "scatter.src", "scatter_add", "matmul", "im2col", "grid_sampler_2d",
      "topk", "sort", "sort.stable", "kthvalue", "median.dim", "mode", "cummax", "cummin", "cumprod", "logcumsumexp",
      "prod.dim_int", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d",
      "upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d",
      "linalg_inv_ex", "linalg_cholesky_ex", "_linalg_solve_ex", "linalg_solve_triangular", "cholesky_solve",
      "_linalg_det", "_linalg_slogdet", "cholesky_inverse", "linalg_matrix_exp", "_cdist_forward",
      "adaptive_max_pool2d", "col2im",
  };
  // clang-format on
  return kNames;
}

bool calls_aten(const Step& step) {
  const auto is_it = [](const Phase& phase) { return std::holds_alternative<AtenCall>(phase); };
  return std::ranges::any_of(step.phases, [&](const auto& phases) { return std::ranges::any_of(phases, is_it); });
}

int64_t result_units(const AtenCall& call) {
  int64_t units = 0;
  for (const AtenCall::Returned& each : call.returned) units += c10::multiply_integers(each.shape);
  return units;
}

std::optional<Convolution> convolution_in(const AtenCall& call) {
  enum : uint8_t { kInput, kWeight, kBias, kStride, kPadding, kDilation, kTransposed, kOutputPadding, kGroups, kCount };
  constexpr int64_t kMost = 1 << 12;  // of any attribute, so that no size overflows
  const std::vector<AtenCall::Argument>& arguments = call.arguments;
  if (call.name != "convolution" || arguments.size() != kCount) return {};
  const auto is_operand = [&](int place) { return std::holds_alternative<AtenCall::NextOperand>(arguments[place]); };
  const bool has_bias = is_operand(kBias);
  if (!is_operand(kInput) || !is_operand(kWeight) || std::ssize(call.operands) != 2 + has_bias) return {};
  const AtenCall::Operand &input = call.operands[kInput], &weight = call.operands[kWeight];
  const auto* groups = std::get_if<int64_t>(&arguments[kGroups]);
  const auto* is_transposed = std::get_if<bool>(&arguments[kTransposed]);
  const int64_t axes = std::ssize(input.shape) - 1;
  if (!input.rows || input.is_index || weight.rows || axes < 1 || axes > 2 || std::ssize(weight.shape) != axes + 2 ||
      groups == nullptr || *groups < 1 || is_transposed == nullptr || *is_transposed ||
      input.shape[0] != *groups * weight.shape[1] || weight.shape[0] % *groups != 0 ||
      (has_bias && (call.operands[kBias].rows || call.operands[kBias].shape != std::vector{weight.shape[0]})))
    return {};

  Convolution sizes{*groups, weight.shape[1], weight.shape[0] / *groups, {1, 1}, {1, 1}, {1, 1}, {}, {1, 1}, {1, 1}};
  for (int axis = static_cast<int>(2 - axes), own = 0; axis < 2; ++axis, ++own) {
    sizes.image[axis] = input.shape[1 + own];
    sizes.kernel[axis] = weight.shape[2 + own];
    for (const auto& [place, pair] :
         {std::pair(kStride, &sizes.stride), {kPadding, &sizes.padding}, {kDilation, &sizes.dilation}}) {
      const auto* list = std::get_if<std::vector<int64_t>>(&arguments[place]);
      if (list == nullptr || (list->size() != 1 && std::ssize(*list) != axes)) return {};
      (*pair)[axis] = (*list)[own % list->size()];
      if ((*pair)[axis] < (place == kPadding ? 0 : 1) || (*pair)[axis] > kMost) return {};
    }
    const int64_t room = sizes.padded(axis) - sizes.dilation[axis] * (sizes.kernel[axis] - 1);
    if (room < 1) return {};
    sizes.result[axis] = (room - 1) / sizes.stride[axis] + 1;
  }
  std::vector shape{weight.shape[0]};
  shape.insert(shape.end(), sizes.result.end() - axes, sizes.result.end());
  return call.returned.size() == 1 && shape == call.returned[0].shape ? std::optional(sizes) : std::nullopt;
}

std::optional<Matmul> matmul_in(const AtenCall& call) {
  const auto is_stack = [](const AtenCall::Operand& each) {
    return each.rows && !each.is_index && each.shape.size() == 3;
  };
  if (call.name != "matmul" || call.arguments.size() != 2 || call.operands.size() != 2 || call.returned.size() != 1 ||
      !std::ranges::all_of(call.operands, is_stack))
    return {};
  const std::vector<int64_t>&left = call.operands[0].shape, &right = call.operands[1].shape;
  if (right[0] != left[0] || right[1] != left[2] || call.returned[0].shape != std::vector{left[0], left[1], right[2]})
    return {};
  return Matmul{left[0], left[1], left[2], right[2]};
}

}  // namespace torch_rnn::step
