// The forward persistent kernel: all steps of a layer, after its input product.
#pragma once

#include "cuda/kernels/resident.h"

namespace torch_rnn::cuda {

template <class Cell, class Rules, bool kNormalizes, Math kMath>
class ResidentForward : Resident<Cell, Rules, kNormalizes, kMath, false> {
  using Base = Resident<Cell, Rules, kNormalizes, kMath, false>;
  using Base::at_unit, Base::has_unit_, Base::keep_, Base::kGates, Base::own, Base::product_, Base::row_, Base::saved,
      Base::step_;

 public:
  TORCH_RNN_DEVICE explicit ResidentForward(const Sequence& sequence) : Base(sequence) {}

  TORCH_RNN_DEVICE void run() {
    this->for_each_tile([this] { run_tile(); });
  }

 private:
  struct Fetched {
    StepFlags flags;
    int64_t record_number;
    float input[kGates];
  };

  TORCH_RNN_DEVICE Fetched fetch(int64_t token) const {
    if (!has_unit_) return {};
    Fetched fetched{this->fetch_flags(token), this->record_number(token), {}};
    for (int gate = 0; gate < kGates; ++gate) fetched.input[gate] = step_.input[this->at_gate(token, gate)];
    return fetched;
  }

  TORCH_RNN_DEVICE float* record_of(bool active, int64_t number) const {
    return active && step_.records != nullptr ? step_.records + number * step_.record.size : nullptr;
  }

  TORCH_RNN_DEVICE void feed(float h) const {
    if constexpr (Base::kMultiplies) product_.put(h * keep_);
  }

  TORCH_RNN_DEVICE void run_tile() {
    Unit<float> constants{};  // with the biases in place of the products
    this->load_unit_weights(constants);
    for (int gate = 0; gate < kGates; ++gate) {
      constants.input[gate] = own(kBiasIh, gate);
      (Base::kAdditive ? constants.input : constants.recurrent)[gate] += own(kBiasHh, gate);
    }
    float h = has_unit_ ? step_.h[at_unit(row_)] : 0, c = Base::kHasC && has_unit_ ? step_.c[at_unit(row_)] : 0;
    feed(h);
    Fetched fetched = fetch(this->token_of(0));
    for (int64_t done = 0; done < this->sequence_.steps; ++done) {
      if constexpr (Base::kMultiplies) product_.multiply([] {});
      const bool active = fetched.flags.active != 0, cut = fetched.flags.cut != 0;
      const int64_t record_number = fetched.record_number;
      Unit<float> unit = constants;
      unit.previous[0] = h;
      unit.previous[1] = c;
      unit.fed = h * keep_;
      run_cell(unit, fetched, kNormalizes ? record_of(active, record_number) : nullptr);
      const float new_h = active ? Base::blend(this->zoneout(fetched.flags), h, unit.next[0]) : h;
      const float new_c = active ? unit.next[1] : c;
      h = cut ? 0 : new_h;
      c = cut ? 0 : new_c;
      if (done + 1 < this->sequence_.steps) {
        feed(h);
        fetched = fetch(this->token_of(done + 1));  // arrives during the exchange and the product
      }
      if (!has_unit_) continue;
      this->store(step_.output, this->at_output(done), active ? new_h : 0);
      if constexpr (Base::kHasC) this->store(step_.c_sequence, at_unit(this->token_of(done)), active ? new_c : 0);
      if (float* record = record_of(active, record_number)) save(unit, record);
    }
    if (has_unit_) step_.h[at_unit(row_)] = h;
    if (Base::kHasC && has_unit_) step_.c[at_unit(row_)] = c;
  }

  TORCH_RNN_DEVICE void run_cell(Unit<float>& unit, Fetched& fetched, float* record) {
    float recurrent[kGates]{};
    if constexpr (Base::kMultiplies) {
      const FourFloats sums = product_.sums();
      for (int gate = 0; gate < kGates; ++gate) recurrent[gate] = sums.values[gate];
    }
    if constexpr (kNormalizes) normalize(kInputNorm, kGainIh, fetched.input, record);
    if constexpr (kNormalizes && Base::kMultiplies) normalize(kRecurrentNorm, kGainHh, recurrent, record);
    for (int gate = 0; gate < kGates; ++gate) {
      unit.input[gate] += fetched.input[gate];
      unit.recurrent[gate] = Base::kAdditive ? recurrent[gate] : unit.recurrent[gate] + recurrent[gate];
    }
    if constexpr (Base::kLink == Link::kNone) {
      forward_stage<Cell, Stage::kWhole>(unit, this->rules());
    } else {
      forward_stage<Cell, Stage::kOpen>(unit, this->rules());
      float linked[1]{unit.handed};
      normalize(kLinkNorm, kGainC, linked, record);
      unit.linked = linked[0] + own(kShiftC, 0);
      forward_stage<Cell, Stage::kClose>(unit, this->rules());
    }
  }

  // Up to and including the gain.
  template <int kCount>
  TORCH_RNN_DEVICE void normalize(NormSite site, Role gain, float (&values)[kCount], float* record) {
    float sum = 0, squares = 0;
    for (const float value : values) sum += value;
    const float mean = this->row_mean(sum, kCount);
    for (const float value : values) squares += (value - mean) * (value - mean);
    const float scale = 1 / std::sqrt(this->row_mean(squares, kCount) + static_cast<float>(kLayerNormEpsilon));
    if (record != nullptr && this->unit_ == 0) record[step_.record.scales[site]] = scale;
    for (int gate = 0; gate < kCount; ++gate) {
      const float normal = (values[gate] - mean) * scale;
      if (record != nullptr) saved(record, step_.record.normals[site], gate) = normal;
      values[gate] = normal * own(gain, gate);
    }
  }

  TORCH_RNN_DEVICE void save(const Unit<float>& unit, float* record) const {
    saved(record, step_.record.previous[0], 0) = unit.previous[0];
    if constexpr (Base::kHasC) saved(record, step_.record.previous[1], 0) = unit.previous[1];
    for (int memo = 0; memo < Base::kMemos; ++memo) saved(record, step_.record.memos, memo) = unit.memo[memo];
    if constexpr (Base::kLink == Link::kNormalize) saved(record, step_.record.linked, 0) = unit.linked;
  }
};

}  // namespace torch_rnn::cuda
