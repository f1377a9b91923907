// The steps that the persistent kernels were written for. In this order, such a step has:
//
//   before the steps   one dense product of the input
//   in each step       recurrent dropout, if any
//                      the input product's norm, if there are norms
//                      one dense product of h, unless the cell has none, and its norm, if there are norms
//                      one gated stage (cells/gated.h), or two with a norm between them
//                      zoneout, if any
//
// Its output is h, or else h and then every state.
#pragma once

#include "cuda/kernels/sequence.h"
#include "step/step.h"

namespace torch_rnn::cuda {

struct GatedLayer {
  const char* obstacle = nullptr;  // why the step is no such layer; all else is then void

  int kernel = -1;  // of the first gated stage
  CellShape shape{};
  CustomRules<float> rules{};
  int64_t hidden = 0;
  bool normalizes = false;
  float zoneout = 0;  // 0 with a mask, which is the second input. A context is recurrent dropout's factors

  // Indices of weights, or -1.
  int input_matrix = -1, recurrent_matrix = -1;
  std::array<int, kRoles> vectors{};

  RecordLayout record{};  // in float32, as `step::record_offset` has it
};

GatedLayer as_gated_layer(const step::Step& step);

}  // namespace torch_rnn::cuda
