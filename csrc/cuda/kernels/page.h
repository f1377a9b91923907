// What one launch does for a step that came as text. The *page* of a round is too long for a kernel's parameters in
// general, so it lies in global memory. `Launchers::upload` takes it there once a pass.
#pragma once

#include "cuda/kernels/round.h"
#include "step/operations.h"
#include "step/reductions.h"

namespace torch_rnn::cuda {

// An array from some part on, as a section touches it.
struct alignas(16) Access {
  // What a store does. The last two are as in `Code`, and only a routine has them.
  enum Mode : uint8_t { kPlain, kAdds, kHandOver, kCarry };

  Array array;
  Mode mode;
  uint8_t slot;  // that a routine loads or stores
};

// Over *slots*, which are a thread's own words of shared memory.
struct alignas(16) Operation {
  static constexpr uint8_t kConstant = UINT8_MAX;  // in place of an argument's slot
  static constexpr int kMostSlots = 192;           // in float64, those of a warp fill 48 KiB

  step::Op op;
  uint8_t result;
  uint8_t arguments[3];
  double constant;
};

// Target t of a strip is unit `to_first + t × to_step` of one access. It gets the sum over k < `terms` of the units
// `from_first + t × from_step + k × term_step` of another.
struct alignas(16) Strip {
  int32_t first_target;  // among those of the section
  uint16_t to, from;
  int32_t to_first, to_step, from_first, from_step, terms, term_step;
};

struct alignas(16) Section {
  enum Kind : uint8_t {
    kRoutine,    // each unit by itself: all loads, then the operations, then all stores
    kReduction,  // its accesses are those of `NormOperands`
    kStrips,     // no two targets are the same unit
  };

  Kind kind;
  step::Reducer reducer;
  bool backward;
  int32_t first_access, loads, stores;
  int32_t first, count;  // of the operations or the strips

  // A routine has `size` units, and a reduction `groups` of `size` in each part. Strips have `groups` targets of at
  // most `size` terms.
  int32_t parts, groups, size;
  double epsilon;
};

// Its lists lie together, in `bytes` from `sections` on.
struct Page {
  static constexpr int kAlignment = 32;  // a sector of the cache

  const Section* sections;
  const Access* accesses;
  const Operation* operations;
  const Strip* strips;
  int count;  // of sections
  int64_t bytes;
};

// For n = lane, lane + lanes and so on below `times`, a row runs the first page at time + n × direction, and then the
// second, if it has one, at the time after that.
struct Interpretation : Tokens {
  Page pages[2];
  int64_t time, times, direction, lanes;
  int64_t steps;
  const uint8_t* reset;  // [steps, rows]; null for none

  // The most that either page needs. With a section that is no routine, a row is one block.
  int slots;
  int64_t widest;
  bool joins_units;
};

}  // namespace torch_rnn::cuda
