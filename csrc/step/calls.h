// Which of ATen's operators a step may call, and the sizes of a convolution or a matrix product among them.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "step/step.h"
#include "torch_rnn/api.h"

namespace torch_rnn::step {

// Each only computes new tensors from its arguments, so that a stored text can have no other effect.
TORCH_RNN_API std::span<const std::string_view> callable_operators();

// Whether any phase of the step is such a call.
bool calls_aten(const Step& step);

int64_t result_units(const AtenCall& call);

// One in a single dimension has the height 1.
struct Convolution {
  using Pair = std::array<int64_t, 2>;  // height and width

  int64_t groups, channels, filters;  // the latter two of one group
  Pair image, kernel, stride, padding, dilation, result;

  int64_t positions() const { return result[0] * result[1]; }
  int64_t depth() const { return channels * kernel[0] * kernel[1]; }
  int64_t padded(int axis) const { return image[axis] + 2 * padding[axis]; }
};

// Only for an untransposed convolution of rows with weights, in one or two dimensions, whose sizes all fit.
std::optional<Convolution> convolution_in(const AtenCall& call);

// A token has `count` products of [rows, depth] and [depth, columns].
struct Matmul {
  int64_t count, rows, depth, columns;
};

// Only for one of two operands with rows, whose sizes all fit without a broadcast.
std::optional<Matmul> matmul_in(const AtenCall& call);

}  // namespace torch_rnn::step
