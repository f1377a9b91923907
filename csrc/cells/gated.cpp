#include "cells/gated.h"

#include "cells/rules.h"

namespace torch_rnn {
namespace {

using step::kBefore, step::kEach, step::Matrix, step::Slice;

class GatedStep : GatedPorts {
 public:
  GatedStep(CellBuilder& builder, const CellShape& shape, int (*kernel_of)(Stage, bool))
      : builder_(builder),
        options_(builder.options),
        shape_(shape),
        hidden_(builder.units.hidden),
        kernel_of_(kernel_of) {}

  std::vector<Slice> describe() {
    declare_weights();
    input_ = affine(kBefore, builder_.x, weight_ih_, bias_ih_, gain_ih_);
    for (int memo = 0; memo < shape_.memos; ++memo) memos_.push_back(builder_.local(1, hidden_));
    std::vector<Slice> next{builder_.local(1, hidden_)};
    if (shape_.states > 1) {
      next.push_back(builder_.local(1, hidden_));
      old_c_ = builder_.local(1, hidden_);
    }

    recurrent_.resize(shape_.gates, bias_hh_);  // which is all that is left without a matrix
    if (shape_.recurrent_gates > 0) multiply_recurrent(builder_.fed, 0, shape_.recurrent_gates);
    if (shape_.link == Link::kNone) {
      add_stage(Stage::kWhole, next);
    } else {
      handed_ = builder_.local(1, hidden_);
      add_stage(Stage::kOpen, next);
      if (shape_.link == Link::kNormalize)
        linked_ = builder_.layer_norm(kEach, handed_, gain_c_, shift_c_, kLayerNormEpsilon);
      if (shape_.link == Link::kProduct)
        multiply_recurrent(handed_, shape_.recurrent_gates, shape_.gates - shape_.recurrent_gates);
      add_stage(Stage::kClose, next);
    }
    if (options_.proj_size > 0) next.front() = builder_.product(kEach, next.front(), weight_hr_);
    return next;
  }

 private:
  // In the order of the operators' list.
  void declare_weights() {
    const Units& units = builder_.units;
    const bool dense = shape_.recurrent_gates > 0;
    weight_ih_ = builder_.matrix("weight_ih", shape_.gates, hidden_, units.inputs);
    if (dense) weight_hh_ = builder_.matrix("weight_hh", shape_.gates, hidden_, units.outputs);
    unit_weights_ = builder_.vector_if(!dense, "weight_hh", shape_.unit_weights);
    bias_ih_ = builder_.vector_if(options_.bias, "bias_ih", shape_.gates);
    bias_hh_ = builder_.vector_if(options_.bias, "bias_hh", shape_.gates);
    if (options_.proj_size > 0) weight_hr_ = builder_.matrix("weight_hr", 1, units.outputs, hidden_);
    if (options_.peephole) unit_weights_ = builder_.vector("weight_ch", shape_.unit_weights, hidden_);
    gain_ih_ = builder_.vector_if(options_.layer_norm, "gain_ih", shape_.gates);
    gain_hh_ = builder_.vector_if(options_.layer_norm && dense, "gain_hh", shape_.gates);
    gain_c_ = builder_.vector_if(shape_.link == Link::kNormalize, "gain_c", 1);
    shift_c_ = builder_.vector_if(shape_.link == Link::kNormalize, "shift_c", 1);
  }

  // x Wᵀ + b, with layer norm between the two if there is a gain.
  Slice affine(step::When when, Slice x, const Matrix& matrix, Slice bias, Slice gain) {
    if (!gain) return builder_.product(when, x, matrix, bias);
    return builder_.layer_norm(kEach, builder_.product(when, x, matrix), gain, bias, kLayerNormEpsilon);
  }

  void multiply_recurrent(Slice operand, int first, int gates) {
    const Slice result = affine(kEach, operand, parts_of(weight_hh_, first, gates), bias_hh_.sub(first, gates),
                                gain_hh_.sub(first, gates));
    if (shape_.additive) builder_.share_gradient(result, input_.sub(first, gates));
    for (int gate = 0; gate < gates; ++gate) recurrent_[first + gate] = result[gate];
  }

  void add_stage(Stage stage, const std::vector<Slice>& next) {
    using step::reads, step::reads_and_recalls, step::recalls, step::writes, step::writes_and_recalls;
    const auto is_own = [&](int gate) { return owns(stage, gate, shape_.opening_gates); };
    const bool opens = stage != Stage::kClose, closes = stage != Stage::kOpen;
    std::vector<step::Port> ports(kCount);
    for (int gate = 0; gate < shape_.gates; ++gate) {
      if (!is_own(gate)) continue;
      ports[kInput + gate] = reads(input_[gate]);
      ports[kRecurrent + gate] = reads(recurrent_[gate]);
    }
    for (int memo = 0; memo < shape_.memos; ++memo) {
      if (is_own(memo) || closes) ports[kMemo + memo] = (is_own(memo) ? writes_and_recalls : recalls)(memos_[memo]);
    }
    for (int weight = 0; weight < shape_.unit_weights; ++weight)
      ports[kWeight + weight] = reads_and_recalls(unit_weights_[weight]);
    if (shape_.reads_h) {
      ports[kPrevious] = reads_and_recalls(builder_.states[0]);
      if (builder_.fed != builder_.states[0]) ports[kFed] = reads_and_recalls(builder_.fed);
    }
    if (shape_.states > 1) {
      if (opens) ports[kPrevious + 1] = reads(builder_.states[1]);
      ports[kOldC] = (opens ? writes_and_recalls : recalls)(old_c_);
      if (opens || options_.peephole) ports[kNext + 1] = (opens ? writes : reads)(next[1]);
    }
    closes ? ports[kNext] = writes(next[0]) : ports[kHanded] = writes(handed_);
    if (stage == Stage::kClose) ports[kLinked] = reads_and_recalls(linked_);

    const CustomRules<double> rules = rules_of(options_, builder_.direction);
    const bool is_custom = has_custom_rules(options_);
    builder_.add(kEach, step::Pointwise{kernel_of_(stage, is_custom), hidden_, std::move(ports),
                                        is_custom ? constants_of(rules) : std::vector<double>()});
  }

  CellBuilder& builder_;
  const LayerOptions& options_;
  const CellShape shape_;
  const int64_t hidden_;
  int (*const kernel_of_)(Stage, bool);
  Matrix weight_ih_{}, weight_hh_{}, weight_hr_{};
  Slice bias_ih_, bias_hh_, unit_weights_, gain_ih_, gain_hh_, gain_c_, shift_c_;
  Slice input_, old_c_, handed_, linked_;
  std::vector<Slice> recurrent_, memos_;
};

}  // namespace

std::vector<Slice> describe_gated(CellBuilder& builder, const CellShape& shape, int (*kernel_of)(Stage, bool)) {
  return GatedStep(builder, shape, kernel_of).describe();
}

}  // namespace torch_rnn
