// The first-use check of a step that came as text. Its reference is the CPU engine.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace torch_rnn {

// Both return what went wrong on `stepwise`, or nothing. They wait for the stream, and keep no verdict.

// Runs this step on the device of `like`, in the type of its sums and without TF32. Any coarser rounding would flip
// spikes and choices.
std::string find_fault_in_step(const at::Tensor& like, const std::string& text);

// Runs a fixed smooth step in the dtype of `like`, with TF32 if that is on. It covers what the other leaves out.
std::string find_fault_in_precision(const at::Tensor& like);

}  // namespace torch_rnn
