// The first-use check. Before a process relies on one of our CUDA kernels on a device, that kernel runs a small fixed
// problem forward and backward, and must agree with the composite engine. A verdict holds for a device, a backend, a
// precision and the outline of a step: whatever selects a kernel or a product.
#pragma once

#include <functional>

#include "ops/backend.h"
#include "torch_rnn/api.h"

namespace torch_rnn {

// Runs the check that this call would need on `stepwise` or `persistent`, unless it has run or a CUDA graph is being
// captured. False if it has failed, of which it warns once. It waits for the stream, and draws no random numbers.
bool prove(Engine engine, const Call& call);

// Runs nothing.
bool has_failed_proof(Engine engine, const Call& call);

// What went wrong in the check of a step that came as text, for tensors like this one on a GPU, or nothing. Each text
// has a verdict of its own. The check runs as that of `prove` does, but not for a traced tensor, and never warns.
std::string fault_of_step(const Tensor& like, const std::string& text);

// The relative error that a check allows: several times the rounding of a few steps.
double tolerance_for(at::ScalarType dtype, bool allows_tf32);

// The message of what `trial` throws, or nothing. A lack of memory or a ban on waiting for the GPU says nothing about
// the kernels, and is raised.
std::string error_in(const std::function<void()>& trial);

// For a warning about a backend that has thrown: without torch's backtrace.
std::string message_of(const std::exception& error);

// For tests: forgets all verdicts. If `checks` is false, all kernels are trusted from now on.
TORCH_RNN_API void restart_proofs(bool checks);

}  // namespace torch_rnn
