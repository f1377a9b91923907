#include "cuda/persistent.h"

#include <ATen/ops/cat.h>

#include "common/route.h"
#include "cuda/gated_layer.h"
#include "cuda/pass.h"

namespace torch_rnn::cuda {
namespace {

enum class Purpose : uint8_t { kCall, kTrial, kTeamTrial };

// One direction: its buffers, and the large products before and after its steps. The order of work: the constructor,
// its chores, `begin`, the launch, `end` and its chores.
class Side {
 public:
  Side(const Pass& pass, Chores& chores) : layer(as_gated_layer(*pass.step)), pass_(pass), carried_(pass, 1, chores) {
    TORCH_INTERNAL_ASSERT(layer.obstacle == nullptr, "persistent_obstacle has let a step pass that has no kernel");
  }

  Sequence::Side begin(const Products& products) {
    pass_.backward ? begin_backward() : begin_forward(products);
    if (pass_.reset.defined()) cut_ = cuts();
    ResidentStep step{};
    step.rules = layer.rules;
    step.storage = storage_of(pass_.input());
    step.rows = pass_.rows();
    step.hidden = layer.hidden;
    step.active = address<uint8_t>(pass_.active);
    step.cut = address<uint8_t>(cut_);
    step.zoneout_mask = pass_.step->inputs.size() > 1 ? address<uint8_t>(pass_.inputs[1]) : nullptr;
    step.zoneout = layer.zoneout;
    step.keep = address(item(pass_.contexts, 0));
    for (int role = 0; role < kRoles; ++role) {
      step.vectors[role] = address(item(pass_.weights, layer.vectors[role]));
      step.vector_grads[role] = address<float>(item(carried_.shares, layer.vectors[role]));
    }
    step.records = address<float>(pass_.records);
    step.record_index = address<int64_t>(pass_.record_index);
    step.record = layer.record;
    step.input = address<float>(input_products_);
    step.h = address<float>(carried_.states[0]);
    step.c = address<float>(item(carried_.states, 1));
    step.output = address(output_);
    step.c_sequence = address(c_sequence_);
    if (output_.defined()) std::ranges::copy(output_.strides(), step.output_strides);
    step.fed = address(fed_);
    step.input_grad = address(input_grads_);
    step.recurrent_grad = address(recurrent_grads_);
    return {step, address(item(pass_.weights, layer.recurrent_matrix)), pass_.runs_backwards};
  }

  void end(const Products& products) const {
    if (!pass_.backward) {
      if (const Tensor h = item(pass_.outputs, 1); h.defined() && !h.is_same(output_)) h.copy_(output_);
      return;
    }
    if (const Tensor& grad = pass_.outputs[0]; grad.defined())
      products.multiply(flat(input_grads_), pass_.weights[layer.input_matrix], flat(grad), pass_.adds_to_first_output);
    const auto fill = [&](int weight, const Tensor& results, const Tensor& operands) {
      if (const Tensor grad = item(pass_.weight_grads, weight); grad.defined())
        products.multiply(flat(results).t(), flat(operands), grad);
    };
    fill(layer.input_matrix, input_grads_, pass_.input());
    fill(layer.recurrent_matrix, recurrent_grads_, fed_);
  }

  void finish(Chores& chores) const { carried_.finish(chores); }

  const GatedLayer layer;

 private:
  static Tensor item(at::TensorList list, int index) {
    return index >= 0 && index < std::ssize(list) ? list[index] : Tensor();
  }
  static Tensor flat(const Tensor& sequence) { return sequence.flatten(0, 1); }
  std::array<int64_t, 3> sizes_of(int parts) const { return {pass_.steps(), pass_.rows(), parts * layer.hidden}; }

  void begin_forward(const Products& products) {
    output_ = pass_.outputs[0].defined() ? pass_.outputs[0] : item(pass_.outputs, 1);
    c_sequence_ = item(pass_.outputs, 2);
    input_products_ = pass_.sums(sizes_of(layer.shape.gates));
    products.multiply(flat(pass_.input()), pass_.weights[layer.input_matrix].t(), flat(input_products_));
  }

  void begin_backward() {
    const at::TensorList grads = at::TensorList(pass_.inputs).slice(pass_.step->inputs.size());
    const Tensor h = item(grads, 1), c = item(grads, 2);
    output_ = !h.defined() ? grads[0] : grads[0].defined() ? grads[0].add(h) : h;
    if (c.defined()) c_sequence_ = c.contiguous();
    input_grads_ = pass_.stored(sizes_of(layer.shape.gates));
    if (layer.recurrent_matrix < 0) return;
    recurrent_grads_ = layer.shape.additive && !layer.normalizes ? input_grads_ : pass_.stored(input_grads_.sizes());
    if (pass_.weight_grads[layer.recurrent_matrix].defined()) fed_ = pass_.stored(sizes_of(1));
  }

  // A reset at step t follows step t - 1 of a forward scan, and step t of a backward one.
  Tensor cuts() const {
    const Tensor inner = pass_.reset.slice(0, 1), none = pass_.reset.new_zeros({1, pass_.rows()});
    return (pass_.runs_backwards ? at::cat({none, inner}) : at::cat({inner, none})).contiguous();
  }

  const Pass& pass_;
  const Carried carried_;
  Tensor cut_, output_, c_sequence_, input_products_, input_grads_, recurrent_grads_, fed_;
};

TilingProblem problem_of(const GatedLayer& layer, const Tensor& input, int64_t directions, int64_t rows,
                         bool backward) {
  return {layer.hidden,     rows,    directions, layer.shape.recurrent_gates, static_cast<int>(input.element_size()),
          layer.normalizes, backward};
}

Tiling tiling_for(TilingProblem problem, Purpose purpose, const Device& device) {
  std::optional<Tiling> tiling = choose_tiling(problem, device);
  TORCH_INTERNAL_ASSERT(tiling, "persistent_obstacle has let a layer pass that does not fit");
  if (purpose != Purpose::kCall) {
    problem.needs_team = purpose == Purpose::kTeamTrial;
    // Room for one team in each direction, so that its tile has many rows.
    const int64_t members = problem.needs_team ? divide_up(problem.hidden, kBandRows) : 1;
    Device crowded = device;
    crowded.processors = static_cast<int>(std::min<int64_t>(device.processors, members * problem.directions));
    if (const std::optional<Tiling> wanted = choose_tiling(problem, crowded)) return *wanted;
  }
  return *tiling;  // NOLINT(bugprone-unchecked-optional-access)
}

Math math_of(const Tensor& input) {
  if (input.scalar_type() == at::kFloat) return allows_tf32() ? Math::kTf32 : Math::kExact;
  return input.scalar_type() == at::kHalf ? Math::kFloat16 : Math::kBFloat16;
}

void run_layer(std::span<const Pass> directions, const Products& products, Purpose purpose) {
  constexpr int kTrialImpatience = 64;  // a faulty kernel waits in vain in every step
  const Pass& first = directions.front();
  Chores chores;
  std::vector<Side> sides;
  sides.reserve(directions.size());
  for (const Pass& pass : directions) sides.emplace_back(pass, chores);

  if (first.has_tokens()) {
    const Device device = launchers()->device();
    const GatedLayer& layer = sides.front().layer;
    const TilingProblem problem = problem_of(layer, first.input(), std::ssize(sides), first.rows(), first.backward);
    Sequence sequence{.sides = {},
                      .directions = std::ssize(sides),
                      .steps = first.steps(),
                      .kernel = layer.kernel,
                      .backward = first.backward,
                      .math = math_of(first.input()),
                      .tiling = tiling_for(problem, purpose, device),
                      .exchange = nullptr,
                      .patience = device.patience / (purpose == Purpose::kCall ? 1 : kTrialImpatience),
                      .is_trial = purpose != Purpose::kCall};
    const Tensor exchange =
        first.sums({sequence.tiling.teams * sequence.directions * 2 * sequence.tiling.exchange_words});
    sequence.exchange = address<uint32_t>(exchange);
    chores.zero(exchange);
    chores.run();
    for (size_t side = 0; side < sides.size(); ++side) sequence.sides[side] = sides[side].begin(products);
    launchers()->sequence(sequence);
    for (const Side& side : sides) side.end(products);
  } else {
    chores.run();
  }
  for (const Side& side : sides) side.finish(chores);
  chores.run();
}

// One kernel runs all directions, and one tiling must do for all layers.
GatedLayer common_layer_of(const Work& work) {
  const GatedLayer first = as_gated_layer(work.description->first());
  for (const auto& of_layer : work.description->steps) {
    for (const auto& step : of_layer) {
      const GatedLayer each = step && step.get() != &work.description->first() ? as_gated_layer(*step) : first;
      if (each.obstacle != nullptr) return each;
      if (each.kernel != first.kernel || each.normalizes != first.normalizes || each.zoneout != first.zoneout)
        return {.obstacle = "the persistent kernels need the same cell in all layers and directions"};
    }
  }
  if (!work.side_inputs.empty() && work.side_inputs.front().scalar_type() != at::kBool)
    return {.obstacle = "the persistent kernels take no second input but a bool mask"};
  return first;
}

}  // namespace

const char* persistent_obstacle(const Call& call) {
  if (const char* obstacle = kernels_obstacle(call.input)) return obstacle;
  if (call.input.scalar_type() == at::kDouble) return "the persistent kernels take float32, float16 and bfloat16 only";
  // clang-format off
  static const Route route("the persistent kernels", {"lstm", "gru", "rnn", "indrnn"}, {
      "single_step", "bias", "num_layers", "bidirectional", "reverse", "batch_first", "return_output", "return_states",
      "nonlinearity", "activations", "clip", "layer_norm", "peephole", "input_forget", "training", "dropout",
      "dropout_mask", "weight_dropout", "recurrent_dropout", "recurrent_mask", "zoneout", "zoneout_mask", "lengths",
      "mask", "reset", "batch_sizes", "sorted_indices"});
  // clang-format on
  if (const char* obstacle = route.obstacle(call)) return obstacle;
  const Work work = work_of(call, units_of(call));
  const GatedLayer layer = common_layer_of(work);
  if (layer.obstacle != nullptr) return layer.obstacle;
  const std::optional<Device> device = gpu_of(call.input);
  if (!device) return nullptr;  // the traced operator asks again when it runs
  if (!device->has_tensor_cores) return "the persistent kernels need a GPU and a build for sm_80 or newer";
  const auto fits = [&](bool backward) {
    return choose_tiling(problem_of(layer, call.input, work.description->directions, 1, backward), *device).has_value();
  };
  if (fits(false) && fits(true)) return nullptr;
  return layer.normalizes ? "the persistent kernels have layer_norm only where one block holds the layer"
                          : "the recurrent weights do not fit in this GPU's shared memory";
}

void run_persistent(std::span<const Pass> directions, const Products& products) {
  run_layer(directions, products, Purpose::kCall);
}

void try_persistent(std::span<const Pass> directions, const Products& products) {
  run_layer(directions, products, Purpose::kTrial);
}

void try_persistent_team(std::span<const Pass> directions, const Products& products) {
  run_layer(directions, products, Purpose::kTeamTrial);
}

}  // namespace torch_rnn::cuda
