// The backward persistent kernel: all steps of a layer, up to the operands of the weights' gradients.
#pragma once

#include "cuda/kernels/resident.h"

namespace torch_rnn::cuda {

template <class Cell, class Rules, bool kNormalizes, Math kMath>
class ResidentBackward : Resident<Cell, Rules, kNormalizes, kMath, true> {
  using Base = Resident<Cell, Rules, kNormalizes, kMath, true>;
  using Base::at_unit, Base::has_unit_, Base::keep_, Base::kGates, Base::product_, Base::row_, Base::saved, Base::step_;

 public:
  TORCH_RNN_DEVICE explicit ResidentBackward(const Sequence& sequence) : Base(sequence) {}

  TORCH_RNN_DEVICE void run() {
    this->for_each_tile([this] { run_tile(); });
  }

 private:
  template <int kCount>
  struct Norm {
    float normal[kCount], scale;
  };

  // A skipped step has no record, so all but its flags may be anything.
  struct Fetched {
    StepFlags flags;
    uint32_t output_grad, c_grad;  // in the storage dtype
    float previous[kMaxStates], memo[kMaxMemos], linked;
    Norm<kGates> input_norm, recurrent_norm;
    Norm<1> link_norm;
  };

  // This row's share of the gradients of the weights that are not matrices.
  struct Sums {
    float bias_ih[kGates], bias_hh[kGates], gain_ih[kGates], gain_hh[kGates];
    float weight[kMaxUnitWeights], gain_c[1], shift_c[1];
  };

  static constexpr bool kHasUnitWeights = !Base::kMultiplies || !std::is_same_v<Rules, StandardRules>;

  TORCH_RNN_DEVICE uint32_t fetch_bits(const void* from, int64_t index) const {
    if (from == nullptr) return 0;
    return is_narrow<float>(this->storage()) ? static_cast<const uint16_t*>(from)[index]
                                             : static_cast<const uint32_t*>(from)[index];
  }

  TORCH_RNN_DEVICE float value_of(uint32_t bits) const {
    return is_narrow<float>(this->storage()) ? widened(this->storage(), static_cast<uint16_t>(bits)) : from_bits(bits);
  }

  template <int kCount>
  TORCH_RNN_DEVICE void fetch_norm(NormSite site, float* record, Norm<kCount>& norm) const {
    for (int gate = 0; gate < kCount; ++gate) norm.normal[gate] = saved(record, step_.record.normals[site], gate);
    norm.scale = record[step_.record.scales[site]];
  }

  TORCH_RNN_DEVICE Fetched fetch(int64_t done) const {
    Fetched fetched{};
    if (!has_unit_) return fetched;
    const int64_t token = this->token_of(done);
    float* record = step_.records + this->record_number(token) * step_.record.size;
    fetched.flags = this->fetch_flags(token);
    fetched.output_grad = fetch_bits(step_.output, this->at_output(done));
    fetched.previous[0] = saved(record, step_.record.previous[0], 0);
    if constexpr (Base::kHasC) {
      fetched.c_grad = fetch_bits(step_.c_sequence, at_unit(token));
      fetched.previous[1] = saved(record, step_.record.previous[1], 0);
    }
    for (int memo = 0; memo < Base::kMemos; ++memo) fetched.memo[memo] = saved(record, step_.record.memos, memo);
    if constexpr (kNormalizes) fetch_norm(kInputNorm, record, fetched.input_norm);
    if constexpr (kNormalizes && Base::kMultiplies) fetch_norm(kRecurrentNorm, record, fetched.recurrent_norm);
    if constexpr (Base::kLink == Link::kNormalize) {
      fetched.linked = saved(record, step_.record.linked, 0);
      fetch_norm(kLinkNorm, record, fetched.link_norm);
    }
    return fetched;
  }

  TORCH_RNN_DEVICE void run_tile() {
    Unit<float> unit{};
    this->load_unit_weights(unit);
    Sums sums{};
    float h = has_unit_ ? step_.h[at_unit(row_)] : 0, c = Base::kHasC && has_unit_ ? step_.c[at_unit(row_)] : 0;
    Fetched fetched = fetch(this->sequence_.steps - 1);
    for (int64_t done = this->sequence_.steps - 1; done >= 0; --done) {
      const bool active = fetched.flags.active != 0;
      if (fetched.flags.cut != 0) h = c = 0;
      const float share = this->zoneout(fetched.flags), whole_h = h + value_of(fetched.output_grad);
      Unit<float> grad{};
      grad.next[0] = Base::share_of(1 - share, whole_h);
      grad.next[1] = c + value_of(fetched.c_grad);
      run_cell(unit, grad, fetched, sums);
      if (active) {
        h = Base::share_of(share, whole_h) + (Base::kReadsH ? grad.previous[0] + grad.fed * keep_ : 0);
        c = grad.previous[1];
      }
      if constexpr (Base::kMultiplies) {
        for (int gate = 0; gate < kGates; ++gate) product_.put(grad.recurrent[gate], gate);
      }
      if (done > 0) fetched = fetch(done - 1);  // arrives during the product and the exchange
      const auto store = [&] {
        if (has_unit_) store_operands(this->token_of(done), grad, active ? unit.fed : 0);
      };
      if constexpr (Base::kMultiplies) {
        product_.multiply(store);
        if (active) h += product_.sums().values[0] * keep_;
      } else {
        store();
      }
    }
    if (!has_unit_) return;
    step_.h[at_unit(row_)] = h;
    if constexpr (Base::kHasC) step_.c[at_unit(row_)] = c;
    store_sums(sums);
  }

  // Leaves the gradients of the two products in `grad`. They are zero for a skipped step, since 0 × NaN would spread.
  TORCH_RNN_DEVICE void run_cell(Unit<float>& unit, Unit<float>& grad, const Fetched& fetched, Sums& sums) {
    const bool active = fetched.flags.active != 0;
    for (int state = 0; state < kMaxStates; ++state) unit.previous[state] = fetched.previous[state];
    for (int memo = 0; memo < Base::kMemos; ++memo) unit.memo[memo] = fetched.memo[memo];
    unit.fed = unit.previous[0] * keep_;
    unit.linked = fetched.linked;
    if constexpr (Base::kLink == Link::kNone) {
      backward_stage<Cell, Stage::kWhole>(unit, grad, this->rules());
    } else {
      backward_stage<Cell, Stage::kClose>(unit, grad, this->rules());
      if (active) sums.shift_c[0] += grad.linked;
      grad.handed = grad.linked;
      denormalize(kGainC, &grad.handed, fetched.link_norm, sums.gain_c, active);
      backward_stage<Cell, Stage::kOpen>(unit, grad, this->rules());
    }
    for (int gate = 0; gate < kGates; ++gate) {
      if (!active) grad.set_gate(gate, 0);
      sums.bias_ih[gate] += grad.input[gate];
      if constexpr (!Base::kAdditive) sums.bias_hh[gate] += grad.recurrent[gate];
    }
    for (int weight = 0; weight != Base::kUnitWeights; ++weight) {
      if (kHasUnitWeights && active) sums.weight[weight] += grad.weight[weight];
    }
    if constexpr (kNormalizes) denormalize(kGainIh, grad.input, fetched.input_norm, sums.gain_ih, active);
    if constexpr (kNormalizes && Base::kMultiplies)
      denormalize(kGainHh, grad.recurrent, fetched.recurrent_norm, sums.gain_hh, active);
  }

  // Takes `grads` back through a gain and its norm.
  template <int kCount>
  TORCH_RNN_DEVICE void denormalize(Role gain, float* grads, const Norm<kCount>& norm, float (&gain_sums)[kCount],
                                    bool active) {
    float sum = 0, moment = 0;
    for (int gate = 0; gate < kCount; ++gate) {
      if (active) gain_sums[gate] += grads[gate] * norm.normal[gate];
      grads[gate] *= this->own(gain, gate);
      sum += grads[gate];
      moment += grads[gate] * norm.normal[gate];
    }
    const float mean = this->row_mean(sum, kCount);
    const float slope = this->row_mean(moment, kCount);
    for (int gate = 0; gate < kCount; ++gate)
      grads[gate] = active ? (grads[gate] - mean - norm.normal[gate] * slope) * norm.scale : 0;
  }

  TORCH_RNN_DEVICE void store_operands(int64_t token, const Unit<float>& grad, float fed) const {
    this->store(step_.fed, at_unit(token), fed);
    for (int gate = 0; gate < kGates; ++gate) {
      this->store(step_.input_grad, this->at_gate(token, gate), grad.input[gate]);
      if constexpr (!Base::kAdditive || kNormalizes)
        this->store(step_.recurrent_grad, this->at_gate(token, gate), grad.recurrent[gate]);
    }
  }

  TORCH_RNN_DEVICE void store_sum(Role role, const float* sums, int segments) const {
    if (step_.vector_grads[role] == nullptr) return;
    for (int segment = 0; segment < segments; ++segment)
      step_.vector_grads[role][at_unit(row_ * segments + segment)] = sums[segment];
  }

  TORCH_RNN_DEVICE void store_sums(const Sums& sums) const {
    store_sum(kBiasIh, sums.bias_ih, kGates);
    store_sum(kBiasHh, Base::kAdditive ? sums.bias_ih : sums.bias_hh, kGates);
    if constexpr (kHasUnitWeights) store_sum(kOfUnits, sums.weight, Base::kUnitWeights);
    if constexpr (kNormalizes) {
      store_sum(kGainIh, sums.gain_ih, kGates);
      store_sum(kGainHh, sums.gain_hh, kGates);
      store_sum(kGainC, sums.gain_c, 1);
      store_sum(kShiftC, sums.shift_c, 1);
    }
  }
};

}  // namespace torch_rnn::cuda
