// What one launch does for a built-in cell on the stepwise backend: a *round* of instructions, which is all that lies
// between two products. It travels in the kernel's parameters, so nothing is uploaded, and a CUDA graph records it with
// the launch.
#pragma once

#include "cuda/kernels/launchers.h"

namespace torch_rnn::cuda {

// Where a value lies. Strides count elements.
struct Array {
  enum Type : uint8_t { kSums, kStored, kBool };
  enum Rows : uint8_t {
    kByToken,   // time × time_stride + row × row_stride
    kByRecord,  // the token's record number × row_stride
    kByLane,    // (lane × rows + row) × row_stride, so that a sum over tokens needs no atomics
  };

  void* data;        // if null, it reads as zeros and drops what is written
  const void* bias;  // if not null, a row in the storage dtype that each read adds
  int64_t time_stride, row_stride;
  uint32_t part_stride;
  uint8_t unit_stride;
  Type type;
  Rows rows;
};

// The parts of an array from `part` on.
struct Operand {
  static constexpr uint8_t kNone = UINT8_MAX;

  uint8_t array = kNone;
  bool adds = false;
  uint16_t part = 0;
};

// Only `kHandOver` and `kCarry` do anything in a row that skips the step.
enum class Code : uint8_t {
  kCopy,      // operands: to, from
  kHandOver,  // the same, with zeros in a skipped row: for an output, or a factor of a product
  kCarry,     // to = from, or as it was in a skipped row, or zero at a reset
  kForward,   // a compiled pointwise kernel; an operand for each port
  kBackward,  // the same, with the value and the gradient of each port
  kNorm,      // operands: see `NormOperands`; the constant is epsilon
  kNormBackward,
};

struct NormOperands {
  static constexpr int kOperand = 0, kResult = 1, kGain = 2, kShift = 3, kNormal = 4, kScale = 5;
  static constexpr int kGainSum = 6, kShiftSum = 7;
};

// Such an instruction needs all of a row in one block.
constexpr bool joins_units(Code code) { return code == Code::kNorm || code == Code::kNormBackward; }

struct Instruction {
  Code code;
  uint8_t kernel;
  uint8_t first_operand, first_constant;
  uint16_t parts;
  uint32_t units;
};

struct Tokens {
  Storage storage;
  int64_t rows;
  const uint8_t* active;        // [T, rows]; null for all
  const int64_t* record_index;  // [T, rows]; null if each token has the record of its own number
};

// No size is zero, but an instruction's units.
struct Round : Tokens {
  static constexpr int kMostInstructions = 40, kMostOperands = 208, kMostArrays = 60, kMostConstants = 32;

  bool joins_units;
  int count;
  int turn;  // the instructions from this one on are at `next_time`
  int64_t widest;

  // Lane l of a row takes the times time + l, time + l + lanes and so on, below `end`. A step has one lane and one
  // time.
  int64_t time, end, lanes, next_time;

  const uint8_t* reset;  // [rows], for `kCarry`; null for none

  Instruction instructions[kMostInstructions];
  Operand operands[kMostOperands];
  Array arrays[kMostArrays];
  double constants[kMostConstants];
};

static_assert(sizeof(Round) <= 4096, "a kernel's parameters are limited to 4 KiB");

}  // namespace torch_rnn::cuda
