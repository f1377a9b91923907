// Everything about a call that is not a tensor. The defaults here are the defaults of the schemas.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cells/cell.h"
#include "torch_rnn/layer_options.h"

namespace torch_rnn {

// An internal value of `backend`: `auto` among the CUDA backends that save the same buffers.
constexpr const char* kOwnKernels = "_kernels";

struct Options : LayerOptions {
  bool return_output = true;
  bool return_states = false;
  bool recompute = false;

  // Only the public operators read these, `batch_first` and the dropout rates. Engines get time-major tensors and
  // ready masks.
  bool single_step = false;  // called as a cell
  bool training = false;

  // Raises if there is no such cell.
  const CellInfo& shape() const;
  int64_t directions() const { return bidirectional ? 2 : 1; }
  int64_t scans() const { return num_layers * directions(); }
  bool runs_backwards(int64_t direction) const { return reverse || direction == 1; }

  // Raises unless the sizes go with these options.
  Units units(int64_t inputs, int64_t hidden) const;

  // The name that errors begin with.
  const char* title() const;

  // Raises for a value that is out of range, and for a pair of options that has no meaning.
  void check() const;
};

}  // namespace torch_rnn
