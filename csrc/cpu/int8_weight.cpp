#include "cpu/int8_weight.h"

#include <cmath>
#include <limits>

#include "cpu/int8.h"
#include "cpu/tensors.h"

namespace torch_rnn::cpu {
namespace {

// The size of the largest weight, and of the largest sum of a pair that a CPU adds in 16 bits.
template <class Number>
std::pair<double, double> largest_in(const Number* row, int64_t depth) {
  double single = 0, pair = 0;
  for (int64_t index = 0; index < depth; index += 2) {
    const double even = row[index], odd = index + 1 < depth ? row[index + 1] : 0;
    single = std::max({single, std::abs(even), std::abs(odd)});
    pair = std::max(pair, std::abs(even + odd));
  }
  return {single, pair};
}

}  // namespace

bool suits_int8(at::IntArrayRef shape) {
  constexpr int64_t kLeast = 32;  // below it, converting the operand and the sums costs what the product saves
  return shape.size() == 2 && shape[0] >= kLeast && shape[1] >= kLeast && shape[1] <= kMostInt8Depth;
}

Int8Weight quantize(const Tensor& weight) {
  const Tensor dense = contiguous(weight);
  const int64_t rows = dense.size(0), depth = dense.size(1);
  Int8Weight result{at::empty({rows, depth}, at::kChar), at::empty({rows}, at::kFloat)};
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = data_of<const float>(dense) + row * depth;
    const auto [single, pair] = largest_in(from, depth);
    // Rounding both of a pair adds at most 1 to their sum.
    const auto least_scale = static_cast<float>(std::max(single / kMostWeight, pair / (kMostPairSum - 1)));
    const float scale = data_of<float>(result.scales)[row] = std::max(least_scale, std::numeric_limits<float>::min());
    std::transform(from, from + depth, data_of<int8_t>(result.values) + row * depth,
                   [scale](float value) { return static_cast<int8_t>(std::rint(value / scale)); });
  }
  return result;
}

bool keeps_int8_bounds(const Tensor& values) {
  if (values.dim() != 2 || values.numel() == 0 || values.size(1) > kMostInt8Depth) return false;
  for (int64_t row = 0, depth = values.size(1); row < values.size(0); ++row) {
    const auto [single, pair] = largest_in(data_of<const int8_t>(values) + row * depth, depth);
    if (single > kMostWeight || pair > kMostPairSum) return false;
  }
  return true;
}

}  // namespace torch_rnn::cpu
