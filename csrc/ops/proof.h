// The first-use check. Before a process relies on one of our CUDA kernels on a device, that kernel must pass the test
// of self_test.h. This file says which test covers which calls, and keeps the verdicts.
#pragma once

#include <functional>

#include "common/work.h"
#include "cuda/pass.h"
#include "torch_rnn/api.h"

namespace torch_rnn {

// ---- `stepwise`, whose kernels serve all sizes. The check comes before the call, and is put off during graph capture.

// Runs the check that this layer would need, unless it has run. False if it has failed, of which it warns once. A
// verdict holds for a device, a precision and the outline of a step: whatever selects a kernel or a product.
bool prove_stepwise(const Call& call);

// Runs nothing.
bool has_failed_stepwise(const Call& call);

// What went wrong in the check of a step that came as text, for tensors like this one on a GPU, or nothing. Each text
// has a verdict of its own. It does not run for a traced tensor, and does not warn of a fault.
std::string fault_of_step(const Tensor& like, const std::shared_ptr<const step::Step>& step, const std::string& text);

// ---- `persistent`, whose kernels are checked within the call, in the very configuration that it needs.

// The persistent kernels cannot run this call, which has written nothing that counts. If they are faulty, the user has
// been warned.
struct KernelFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Why `persistent` cannot run these steps with this input, which is on a GPU, or null. It lasts as long as the thread.
// After one fault, that is so for the step in every configuration.
const char* persistent_obstacle(const Description& stack, const Tensor& input, bool allows_tf32);
bool has_failed_persistent(const Description& stack, const Tensor& input, bool allows_tf32);

// It changes with the kernels that these steps get. They have no obstacle.
std::string persistent_digest(const Description& stack, const Tensor& input, bool allows_tf32);

// Runs the directions of one layer, or throws `KernelFault`.
void run_persistent(std::span<const cuda::Pass> directions, const cuda::Products& products);

// ---- Both

// A lack of memory or a ban on waiting for the GPU says nothing about the kernels.
bool is_passing(const std::exception& error);

// For a warning about a backend that has thrown: without torch's backtrace.
std::string message_of(const std::exception& error);

// For tests: forgets all verdicts. If `checks` is false, all kernels are trusted from now on.
TORCH_RNN_API void restart_proofs(bool checks);

}  // namespace torch_rnn
