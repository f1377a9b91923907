// What one launch of the persistent backend does: all steps and directions of a layer of gated cells.
#pragma once

#include "cells/activations.h"
#include "cuda/kernels/launchers.h"

namespace torch_rnn::cuda {

// What a vector of weights is for.
enum Role : uint8_t { kBiasIh, kBiasHh, kOfUnits, kGainIh, kGainHh, kGainC, kShiftC, kRoles };

enum NormSite : uint8_t { kInputNorm, kRecurrentNorm, kLinkNorm, kNormSites };

// Where a token's record keeps each value that the cell has.
struct RecordLayout {
  int64_t previous[kMaxStates];
  int64_t memos, linked;
  int64_t normals[kNormSites], scales[kNormSites];
  int64_t width;  // between memos, and between gates
  int64_t size;
};

// One direction. Buffers are contiguous unless said otherwise, and null if absent. In backward, `h`, `c`, `output` and
// `c_sequence` hold gradients.
struct ResidentStep {
  CustomRules<float> rules;
  Storage storage;
  int64_t rows, hidden;

  const uint8_t* active;        // [T, rows]
  const uint8_t* cut;           // [T, rows] a reset follows this step
  const uint8_t* zoneout_mask;  // [T, rows, hidden]
  float zoneout;                // 0 if there is that mask
  const void* keep;             // [rows, hidden] recurrent dropout's factors, in the storage dtype
  const void* vectors[kRoles];  // likewise
  float* vector_grads[kRoles];  // [rows, that weight's size]; a sum for each row needs no atomics

  float* records;
  const int64_t* record_index;  // [T, rows]; null if each token has the record of its own number
  RecordLayout record;

  const float* input;  // [T, rows, gates × hidden] the input product, without its bias
  float *h, *c;        // [rows, hidden]

  // In the storage dtype. Backward writes the last three, for the weights' gradients.
  void *output, *c_sequence;          // [T, rows, hidden]
  int64_t output_strides[3];          // between steps, rows and units
  void* fed;                          // [T, rows, hidden]
  void *input_grad, *recurrent_grad;  // [T, rows, gates × hidden]; may be one buffer
};

// No size is zero.
struct Sequence {
  struct Side {
    ResidentStep step;
    const void* weights;  // the recurrent ones, in the storage dtype
    bool runs_backwards;
  };

  Side sides[2];
  int64_t directions, steps;
  int kernel;  // the number of the cell's first gated stage
  bool backward;
  Math math;
  Tiling tiling;

  uint32_t* exchange;  // [teams, directions, 2, the tiling's words], zeroed, for a cooperative launch
  int patience;        // see `Device`
  bool is_trial;       // a wait that runs out gives NaN. Otherwise it aborts, which ends the process's use of the GPU
};

}  // namespace torch_rnn::cuda
