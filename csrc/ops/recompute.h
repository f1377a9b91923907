// Training without a record of every token. Time is cut into *stretches*, each of which is an ordinary call of an
// engine. Forward keeps a *checkpoint*, the unrounded states, between each two. Backward runs a stretch forward again
// from there, with records, and then backward, from the last stretch to the first.
//
// `Saved::records` holds the checkpoints. A stretch goes through all layers of a stack with one direction, so that
// `Saved::layer_inputs` is empty. With two directions a layer needs all of the one below, and it is as usual.
#pragma once

#include "ops/own_kernels.h"

namespace torch_rnn {

// [L·D, rows of all checkpoints, units of all states]
Shape checkpoints_shape(const Operands& call, const Description& stack);

// These have the contracts of the CPU engine's two functions. `kernels` run the stretches.
void forward_to_checkpoints(const OwnKernels& kernels, const Work& work, const Tensors& results, const Saved& saved);
void backward_from_checkpoints(const OwnKernels& kernels, const Work& work, const Saved& saved,
                               const Tensors& result_grads, const Tensors& grads);

}  // namespace torch_rnn
