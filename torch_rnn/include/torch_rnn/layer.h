// Recurrent layers for a LibTorch program. docs/reference.md defines the options; docs/deployment.md has an example.
// Structs here grow only by fields at their end, with defaults.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "torch_rnn/api.h"
#include "torch_rnn/layer_options.h"

namespace torch_rnn {

// The optional arguments of a call. An absent tensor is undefined.
struct CallArguments {
  at::Tensor lengths{}, mask{}, reset{};
  at::Tensor batch_sizes{}, sorted_indices{};  // for packed input
  bool training = false;
  bool return_states = false;
  bool recompute = false;  // saves memory in training; the Python layers have it as an option
};

// The differentiable operator torch_rnn::lstm, gru, rnn or indrnn. `hx` is empty for zeros. Returns the output, the
// final states, and then the state sequences if they are asked for.
TORCH_RNN_API std::vector<at::Tensor> run_layer(const LayerOptions& options, const at::Tensor& input, at::TensorList hx,
                                                at::TensorList weights, const CallArguments& arguments = {});

struct WeightSpec {
  std::string name;  // as in the Python layer's state_dict
  std::vector<int64_t> shape;
};

// The weights that `run_layer` and `Plan` take, in their order.
TORCH_RNN_API std::vector<WeightSpec> list_weights(const LayerOptions& options, int64_t input_size,
                                                   int64_t hidden_size);

}  // namespace torch_rnn
