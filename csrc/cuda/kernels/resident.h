// What the forward and the backward persistent kernel share. A thread keeps the states of one unit of one row in
// registers. Threads that have no such unit, and rows that skip a step, still go through every barrier.
#pragma once

// clang-format off
#include "cuda/kernels/step_view.h"
#include "cuda/kernels/resident_product.h"
// clang-format on
#include "cuda/kernels/warp.h"

namespace torch_rnn::cuda {

// What a step does besides the cell. They are bytes as loaded, so that a load is not waited for before its use.
struct StepFlags {
  uint32_t active, cut, keeps_old_h;
};

template <class Cell, class Rules, bool kNormalizes, Math kMath, bool kBackward>
class Resident : protected StepView<Cell, Rules, kMath> {
  using Base = StepView<Cell, Rules, kMath>;

 protected:
  using Base::kMultiplies, Base::step_;

  TORCH_RNN_DEVICE explicit Resident(const Sequence& sequence)
      : Base(side_of(sequence).step),
        sequence_(sequence),
        local_row_(thread_index() / sequence.tiling.units),
        local_unit_(thread_index() % sequence.tiling.units),
        unit_(static_cast<int>(block_x()) * sequence.tiling.units + local_unit_),
        product_(sequence, local_row_, local_unit_) {}

  template <class Body>
  TORCH_RNN_DEVICE void for_each_tile(const Body& body) {
    const Tiling& tiling = sequence_.tiling;
    if constexpr (kMultiplies) product_.load_weights();
    for (int64_t first = (block_y() >> (sequence_.directions - 1)) * tiling.rows; first < step_.rows;
         first += int64_t{tiling.teams} * tiling.rows) {
      row_ = first + local_row_;
      has_unit_ = local_row_ < tiling.rows && row_ < step_.rows && unit_ < step_.hidden;
      keep_ = has_unit_ && step_.keep != nullptr ? this->load(step_.keep, at_unit(row_)) : 1;
      body();
    }
  }

  // The time after the scan has done so many steps, and this row's position then in the contiguous [T, B] buffers.
  TORCH_RNN_DEVICE int64_t time_of(int64_t done) const {
    return side_of(sequence_).runs_backwards ? sequence_.steps - 1 - done : done;
  }
  TORCH_RNN_DEVICE int64_t token_of(int64_t done) const { return time_of(done) * step_.rows + row_; }
  TORCH_RNN_DEVICE int64_t at_output(int64_t done) const {
    return time_of(done) * step_.output_strides[0] + this->in_output(row_, unit_);
  }
  TORCH_RNN_DEVICE int64_t at_unit(int64_t token) const { return token * step_.hidden + unit_; }
  TORCH_RNN_DEVICE int64_t at_gate(int64_t token, int gate) const { return at_unit(token * Base::kGates + gate); }

  TORCH_RNN_DEVICE int64_t record_number(int64_t token) const {
    return step_.record_index != nullptr ? step_.record_index[token] : token;
  }
  TORCH_RNN_DEVICE float& saved(float* record, int64_t slot, int segment) const {
    return record[slot + segment * step_.record.width + unit_];
  }

  TORCH_RNN_DEVICE float own(Role role, int segment) const {
    return has_unit_ ? this->vector(role, segment, unit_) : 0;
  }

  TORCH_RNN_DEVICE void load_unit_weights(Unit<float>& unit) const {
    for (int weight = 0; weight != Base::kUnitWeights; ++weight) unit.weight[weight] = own(kOfUnits, weight);
  }

  TORCH_RNN_DEVICE StepFlags fetch_flags(int64_t token) const {
    return {step_.active != nullptr ? step_.active[token] : 1U, step_.cut != nullptr ? step_.cut[token] : 0U,
            step_.zoneout_mask != nullptr ? step_.zoneout_mask[at_unit(token)] : 0U};
  }

  // The share of the old h.
  TORCH_RNN_DEVICE float zoneout(const StepFlags& flags) const {
    return flags.keeps_old_h != 0 ? 1 : sequence_.sides[0].step.zoneout;
  }

  // The mean over a row of `count` values a unit, given this unit's sum. One block has the row, in whole warps.
  // Two sets of slots take turns, so that one barrier is enough.
  TORCH_RNN_DEVICE float row_mean(float sum, int count) {
    const Tiling& tiling = sequence_.tiling;
    const int slots = tiling.means_at / 4 + (means_++ % 2) * (kPersistentThreads / kWarp), warps = tiling.units / kWarp;
    sum = sum_over_warp(has_unit_ ? sum : 0);
    if (thread_index() % kWarp == 0) store_shared<float>(slots + thread_index() / kWarp, sum);
    sync_block();
    float total = 0;
    for (int warp = 0; warp < warps && has_unit_; ++warp)
      total += load_shared<float>(slots + local_row_ * warps + warp);
    return total / static_cast<float>(count * step_.hidden);
  }

  const Sequence& sequence_;
  const int local_row_, local_unit_, unit_;
  // As many as fit without spilling. The kernels for `kAny` have norms or custom activations, which need all registers.
  static constexpr int kHeldSlices = kMath == Math::kAny || kMath == Math::kExact ? 0 : kBackward ? 6 : 8;
  ResidentProduct<Base::kGates, kBackward, kMath, kHeldSlices> product_;
  int64_t row_ = 0;
  bool has_unit_ = false;
  float keep_ = 1;  // recurrent dropout's factor

 private:
  uint32_t means_ = 0;
};

}  // namespace torch_rnn::cuda
