#include "cuda/gated_layer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "cells/cells.h"
#include "step/program.h"

namespace torch_rnn::cuda {
namespace {

using step::Home, step::Pointwise, step::Product, step::Reduction, step::Slice;

struct StageInfo {
  CellShape shape;
  Stage stage;
  int closing_kernel;  // that goes with an opening stage
};

std::optional<StageInfo> stage_of(int kernel) {
  std::optional<StageInfo> info;
  const step::Overloaded note{
      [&]<class Cell, Stage kStage, bool kIsCustom>(GatedStage<Cell, kStage, kIsCustom> /*kernel*/) {
        constexpr Stage kLast = kStage == Stage::kOpen ? Stage::kClose : kStage;
        info = {Cell::kShape, kStage, step::number_of<GatedStage<Cell, kLast, kIsCustom>>()};
      },
      [](auto /*kernel*/) {}};
  step::visit_kernel(kernel, note, step::CompiledKernels{});
  return info;
}

// Each function reads on through the phases, and returns whether they are as expected.
class Matcher : GatedPorts {
 public:
  explicit Matcher(const step::Step& step) : step_(step), phases_(step.phases[step::kEach]) { layer.vectors.fill(-1); }

  bool match() {
    return find_cell() && match_dropout() && match_input() && match_recurrent() && match_stages() && match_zoneout() &&
           next_ == phases_.size() && match_results() && has_all_weights_and_saved_values();
  }

  GatedLayer layer;

 private:
  // The next phase, if it is of this kind.
  template <class Kind>
  const Kind* take() {
    const Kind* phase = next_ < phases_.size() ? std::get_if<Kind>(&phases_[next_]) : nullptr;
    next_ += phase != nullptr;
    return phase;
  }

  const Pointwise* take_kernel(int kernel) {
    const auto* phase = next_ < phases_.size() ? std::get_if<Pointwise>(&phases_[next_]) : nullptr;
    return phase != nullptr && phase->kernel == kernel ? take<Pointwise>() : nullptr;
  }

  Slice whole(Slice slice) const { return slice ? Slice{slice.value, 0, step_.values[slice.value].parts} : slice; }

  // None is a vector too.
  bool note_vector(Role role, Slice slice, int parts) {
    if (!slice) return true;
    const step::Value& value = step_.values[slice.value];
    layer.vectors[role] = value.index;
    ++weights_;
    return value.home == Home::kVector && value.parts == parts && slice == whole(slice);
  }

  bool note_matrix(int& index, const Product* product, Slice operand) {
    if (product == nullptr) return false;
    const step::Matrix& matrix = product->matrix;
    index = matrix.weight;
    ++weights_;
    return product->operand == operand && matrix.blocks == 1 && matrix.parts == layer.shape.gates &&
           matrix.units == layer.hidden && step_.weights[index].shape[0] == matrix.parts * matrix.units;
  }

  bool note_saved(int64_t& offset, Slice slice) {
    if (!slice || slice != whole(slice) || !step_.values[slice.value].saved) return false;
    offset = record_offset(step_, slice.value, sizeof(float));
    ++saved_;
    return true;
  }

  bool find_cell() {
    for (const step::Phase& phase : phases_) {
      const auto* pointwise = std::get_if<Pointwise>(&phase);
      const std::optional<StageInfo> info = pointwise != nullptr ? stage_of(pointwise->kernel) : std::nullopt;
      if (!info) continue;
      layer.kernel = pointwise->kernel;
      layer.shape = info->shape;
      layer.hidden = pointwise->units;
      closing_kernel_ = info->closing_kernel;
      layer.normalizes =
          std::ranges::any_of(phases_, [](const auto& each) { return holds_alternative<Reduction>(each); });
      layer.record.width = step::padded_units(layer.hidden, sizeof(float));
      layer.record.size = record_size(step_, sizeof(float));
      const auto is_as_wide = [&](const step::Step::State& state) {
        return step_.units_of(state.previous) == layer.hidden;
      };
      // A cell with c has a norm of it if and only if it has the others.
      const Link link = layer.normalizes && layer.shape.states > 1 ? Link::kNormalize : Link::kNone;
      return info->stage != Stage::kClose && layer.shape.link == link &&
             std::ssize(step_.states) == layer.shape.states && std::ranges::all_of(step_.states, is_as_wide);
    }
    return false;
  }

  bool match_dropout() {
    fed_ = old_h_ = step_.states[0].previous;
    const Pointwise* dropout = take_kernel(step::number_of<DropOut>());
    if (dropout == nullptr) return step_.contexts.empty();
    fed_ = dropout->ports[DropOut::kFed].value;
    return dropout->ports[DropOut::kH].value == old_h_ &&
           step_.contexts == std::vector{dropout->ports[DropOut::kFactor].value};
  }

  // Moves `value` on to the norm's result.
  bool match_norm(NormSite site, Slice& value, Role gain, Role shift) {
    const auto* norm = take<Reduction>();
    if (norm == nullptr || norm->operand != value || !norm->gain || norm->epsilon != kLayerNormEpsilon) return false;
    value = norm->result;
    return note_vector(gain, norm->gain, value.parts) && note_vector(shift, norm->shift, value.parts) &&
           note_saved(layer.record.normals[site], norm->normal) && note_saved(layer.record.scales[site], norm->scale);
  }

  bool match_affine(const Product& product, Slice& result, NormSite site, Role gain, Role bias) {
    result = product.result;
    return layer.normalizes ? !product.bias && match_norm(site, result, gain, bias)
                            : note_vector(bias, product.bias, result.parts);
  }

  bool match_input() {
    const std::vector<step::Phase>& before = step_.phases[step::kBefore];
    const Product* product = before.size() == 1 ? std::get_if<Product>(&before.front()) : nullptr;
    return step_.phases[step::kAfter].empty() && note_matrix(layer.input_matrix, product, step_.inputs[0]) &&
           match_affine(*product, input_, kInputNorm, kGainIh, kBiasIh);
  }

  bool match_recurrent() {
    if (layer.shape.recurrent_gates == 0) return true;
    const auto* product = take<Product>();
    return note_matrix(layer.recurrent_matrix, product, fed_) &&
           match_affine(*product, recurrent_, kRecurrentNorm, kGainHh, kBiasHh);
  }

  bool match_stages() {
    const Pointwise *first = take_kernel(layer.kernel), *last = first;
    if (first == nullptr) return false;
    if (layer.shape.link == Link::kNormalize) {
      Slice linked = first->ports[kHanded].value;
      if (!match_norm(kLinkNorm, linked, kGainC, kShiftC)) return false;
      last = take_kernel(closing_kernel_);
      if (last == nullptr || last->ports[kLinked].value != linked || !note_saved(layer.record.linked, linked) ||
          last->constants != first->constants) {
        return false;
      }
    }
    new_h_ = last->ports[kNext].value;
    if (!first->constants.empty()) layer.rules = rules_from<float>(Constants{first->constants});
    return match_gates(*first, *last) && match_states(*first, *last) && match_unit_weights(*first, *last);
  }

  struct Constants {
    float constant(int index) const { return static_cast<float>(values[index]); }

    const std::vector<double>& values;
  };

  bool match_gates(const Pointwise& first, const Pointwise& last) {
    const CellShape& shape = layer.shape;
    const auto port = [&](int run, int index) {
      return (index < shape.opening_gates ? first : last).ports[run + index].value;
    };
    if (shape.recurrent_gates == 0) {
      recurrent_ = whole(port(kRecurrent, 0));
      if (!note_vector(kBiasHh, recurrent_, shape.gates)) return false;
    }
    for (int gate = 0; gate < shape.gates; ++gate) {
      if (port(kInput, gate) != input_[gate] || port(kRecurrent, gate) != recurrent_[gate]) return false;
    }
    for (int memo = 0; memo < shape.memos; ++memo) {
      int64_t offset = 0;
      if (!note_saved(offset, port(kMemo, memo))) return false;
      if (memo == 0) layer.record.memos = offset;
      if (offset != layer.record.memos + memo * layer.record.width) return false;
    }
    return true;
  }

  bool match_states(const Pointwise& first, const Pointwise& last) {
    const auto reads_h = [&](const Pointwise& stage) {
      return stage.ports[kPrevious].value == old_h_ && stage.ports[kFed].value == (fed_ != old_h_ ? fed_ : Slice{});
    };
    if (!note_saved(layer.record.previous[0], old_h_) || (layer.shape.reads_h && !(reads_h(first) && reads_h(last))))
      return false;
    if (layer.shape.states == 1) return true;
    const auto [old_c, new_c] = step_.states[1];
    return first.ports[kPrevious + 1].value == old_c && first.ports[kNext + 1].value == new_c &&
           (!layer.rules.peephole || last.ports[kNext + 1].value == new_c) &&
           note_saved(layer.record.previous[1], first.ports[kOldC].value);
  }

  bool match_unit_weights(const Pointwise& first, const Pointwise& last) {
    const Slice weights = whole(first.ports[kWeight].value);
    for (int index = 0; index < layer.shape.unit_weights; ++index) {
      if (first.ports[kWeight + index].value != weights[index] || last.ports[kWeight + index].value != weights[index])
        return false;
    }
    return note_vector(kOfUnits, weights, layer.shape.unit_weights);
  }

  bool match_zoneout() {
    const Pointwise* zoneout = take_kernel(step::number_of<ZoneOut>());
    const Slice mask = zoneout != nullptr ? zoneout->ports[ZoneOut::kMask].value : Slice{};
    if (step_.inputs.size() != (mask ? 2 : 1) || (mask && mask != step_.inputs[1])) return false;
    if (zoneout == nullptr) return true;
    if (!mask) layer.zoneout = static_cast<float>(zoneout->constants[0]);
    return zoneout->ports[ZoneOut::kOld].value == old_h_ &&
           zoneout->ports[ZoneOut::kNew].value == std::exchange(new_h_, zoneout->ports[ZoneOut::kH].value);
  }

  bool match_results() const {
    const std::span further = std::span(step_.outputs).subspan(1);
    return step_.states[0].next == new_h_ && step_.outputs[0] == new_h_ &&
           (further.empty() || std::ranges::equal(further, step_.states, {}, {}, &step::Step::State::next));
  }

  // So the kernels give every gradient, and write all of the record that another engine's backward pass would read.
  bool has_all_weights_and_saved_values() const {
    return weights_ == std::ssize(step_.weights) &&
           saved_ == std::ranges::count(step_.values, true, &step::Value::saved);
  }

  const step::Step& step_;
  const std::vector<step::Phase>& phases_;
  size_t next_ = 0;
  int closing_kernel_ = -1, weights_ = 0, saved_ = 0;
  Slice old_h_, fed_, input_, recurrent_, new_h_;
};

const char* reason_against(const step::Step& step) {
  int products = 0;
  for (const step::Phase& phase : step.phases[step::kEach]) {
    const auto* product = std::get_if<Product>(&phase);
    if (product != nullptr && product->matrix.blocks > 1)
      return "the persistent kernels have no block-diagonal product";
    products += product != nullptr;
  }
  return products > 1 ? "the persistent kernels do only one product in a step"
                      : "the persistent kernels have only the steps of the LSTM, the GRU, the RNN and the IndRNN";
}

}  // namespace

GatedLayer as_gated_layer(const step::Step& step) {
  Matcher matcher(step);
  return matcher.match() ? matcher.layer : GatedLayer{.obstacle = reason_against(step)};
}

}  // namespace torch_rnn::cuda
