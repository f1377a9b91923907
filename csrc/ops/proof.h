// The first-use check. Before a process relies on one of our CUDA kernels on a device, that kernel runs a small fixed
// problem forward and backward, and must agree with the composite engine. A verdict holds for a device, a backend, a
// precision and the outline of a step: whatever selects a kernel or a product.
#pragma once

#include "ops/backend.h"
#include "torch_rnn/api.h"

namespace torch_rnn {

// Runs the check that this call would need on `stepwise` or `persistent`, unless it has run or a CUDA graph is being
// captured. False if it has failed, of which it warns once. It waits for the stream, and draws no random numbers.
bool prove(Engine engine, const Call& call);

// Runs nothing.
bool has_failed_proof(Engine engine, const Call& call);

// For a warning about a backend that has thrown: without torch's backtrace.
std::string message_of(const std::exception& error);

// For tests: forgets all verdicts. If `checks` is false, all kernels are trusted from now on.
TORCH_RNN_API void restart_proofs(bool checks);

}  // namespace torch_rnn
