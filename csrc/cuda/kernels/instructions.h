// The stepwise backend's kernel for the built-in cells, and what each of its instructions does.
#pragma once

// clang-format off
#include "cuda/kernels/scalar.h"
#include "cells/cells.h"
// clang-format on

#include "cuda/kernels/norm.h"
#include "cuda/kernels/round_row.h"

namespace torch_rnn::cuda {

constexpr int kRoundThreads = 256;

// The `io` of step/kernel.h, for one unit.
template <class T, bool kIsBackward>
struct UnitIo {
  using Value = T;
  using Real = T;

  TORCH_RNN_DEVICE Operand value_of(int port) const { return operands[kIsBackward ? 2 * port : port]; }
  TORCH_RNN_DEVICE Operand gradient_of(int port) const { return operands[2 * port + 1]; }

  TORCH_RNN_DEVICE bool has(int port) const { return value_of(port).array != Operand::kNone; }
  TORCH_RNN_DEVICE T get(int port) const { return row.load(value_of(port), 0, unit); }
  TORCH_RNN_DEVICE void set(int port, T value) const { row.store(value_of(port), 0, unit, value); }
  TORCH_RNN_DEVICE T gradient(int port) const { return row.load(gradient_of(port), 0, unit); }
  TORCH_RNN_DEVICE void give(int port, T value) const { row.store(gradient_of(port), 0, unit, value); }
  TORCH_RNN_DEVICE T constant(int index) const { return static_cast<T>(constants[index]); }

  const RoundRow<T>& row;
  const Operand* operands;
  const double* constants;
  int64_t unit;
};

// It is also the `Group` of norm.h, for a whole row.
template <class T>
class InstructionRunner {
 public:
  TORCH_RNN_DEVICE InstructionRunner(const Round& round, const Instruction& instruction, const RoundRow<T>& row)
      : instruction_(instruction),
        operands_(round.operands + instruction.first_operand),
        constants_(round.constants + instruction.first_constant),
        row_(row) {}

  TORCH_RNN_DEVICE void run() const {
    const Code code = instruction_.code;
    if (code == Code::kCarry && row_.is_reset()) return clear();
    if (!row_.is_active()) return code == Code::kHandOver ? clear() : void();
    switch (code) {
      case Code::kCopy:
      case Code::kHandOver:
      case Code::kCarry: return copy();
      case Code::kForward: return pointwise<false>();
      case Code::kBackward: return pointwise<true>();
      case Code::kNorm: return LayerNorm<T, InstructionRunner>::forward(*this, static_cast<T>(constants_[0]));
      case Code::kNormBackward: return LayerNorm<T, InstructionRunner>::backward(*this);
    }
  }

  TORCH_RNN_DEVICE bool has(int operand) const { return operands_[operand].array != Operand::kNone; }
  TORCH_RNN_DEVICE T load(int operand, int part, int64_t unit) const {
    return row_.load(operands_[operand], part, unit);
  }
  TORCH_RNN_DEVICE void store(int operand, int part, int64_t unit, T value) const {
    row_.store(operands_[operand], part, unit, value);
  }

  TORCH_RNN_DEVICE T load_own(int operand) const { return load(operand, 0, 0); }
  TORCH_RNN_DEVICE void store_own(int operand, T value) const {
    if (row_.first_unit() == 0) store(operand, 0, 0, value);
  }

  template <class Body>
  TORCH_RNN_DEVICE void for_each(const Body& body) const {
    row_.for_each(instruction_, body);
  }

  template <class Value>
  TORCH_RNN_DEVICE T mean_of(const Value& value) const {
    return row_.mean_of(instruction_, value);
  }

 private:
  static constexpr int kTo = 0, kFrom = 1;

  TORCH_RNN_DEVICE void clear() const {
    row_.for_each(instruction_, [this](int part, int64_t unit) { store(kTo, part, unit, 0); });
  }

  TORCH_RNN_DEVICE void copy() const {
    row_.for_each(instruction_, [this](int part, int64_t unit) { store(kTo, part, unit, load(kFrom, part, unit)); });
  }

  template <bool kIsBackward>
  struct KernelRunner {
    template <class Kernel>
    TORCH_RNN_DEVICE void operator()(Kernel /*kernel*/) const {
      if constexpr (kIsBackward) {
        Kernel::backward(io);
      } else {
        Kernel::forward(io);
      }
    }

    UnitIo<T, kIsBackward>& io;
  };

  template <bool kIsBackward>
  TORCH_RNN_DEVICE void pointwise() const {
    row_.for_each(instruction_, [this](int /*part*/, int64_t unit) {
      UnitIo<T, kIsBackward> io{row_, operands_, constants_, unit};
      step::visit_kernel(instruction_.kernel, KernelRunner<kIsBackward>{io}, step::CompiledKernels{});
    });
  }

  const Instruction& instruction_;
  const Operand* const operands_;
  const double* const constants_;
  const RoundRow<T>& row_;
};

// The grid's x counts rows first, then lanes. Its y divides the units.
template <class T>
TORCH_RNN_LONE_KERNEL(kRoundThreads)
round_kernel(TORCH_RNN_IN_PLACE const Round round) {
  const uint32_t lane = static_cast<uint32_t>(block_x()) / static_cast<uint32_t>(round.rows);
  for (int64_t time = round.time + lane; time < round.end; time += round.lanes) {
    RoundRow<T> row(round, block_x() - lane * round.rows, time);
    for (int index = 0; index < round.count; ++index) {
      if (index == round.turn) row.move_to(round.next_time);
      InstructionRunner<T>(round, round.instructions[index], row).run();
    }
  }
}

inline void launch_round(const Round& round) {
  constexpr int64_t kMostBlocksPerRow = 1024;
  const auto warps = static_cast<int>(std::clamp<int64_t>(divide_up(round.widest, kWarp), 1, kRoundThreads / kWarp));
  const int threads = warps * kWarp, shared_bytes = round.joins_units ? warps * static_cast<int>(sizeof(double)) : 0;
  const int64_t blocks =
      round.joins_units ? 1 : std::clamp<int64_t>(divide_up(round.widest, threads), 1, kMostBlocksPerRow);
  launch(round.storage == Storage::kFloat64 ? round_kernel<double> : round_kernel<float>,
         {round.rows * round.lanes, blocks, threads, shared_bytes}, round);
}

}  // namespace torch_rnn::cuda
