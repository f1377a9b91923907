#include "cuda/persistent.h"

#include "common/route.h"
#include "cuda/pass.h"
#include "cuda/stepwise.h"

namespace torch_rnn::cuda {
namespace {

enum class Purpose : uint8_t { kCall, kTrial, kTeamTrial };

TilingProblem problem_of(const Options& options, const Tensor& input, int64_t hidden, int64_t rows, bool backward) {
  return {hidden,
          rows,
          options.directions(),
          options.shape().recurrent_gates,
          static_cast<int>(input.element_size()),
          options.layer_norm,
          backward};
}

Tiling tiling_for(const PassInputs& pass, Purpose purpose, const Device& device) {
  TilingProblem problem = problem_of(pass.options, pass.input, pass.units.hidden, pass.input.size(1), pass.backward);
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

void run_layer(std::span<const PassInputs> directions, const Products& products, Purpose purpose) {
  constexpr int kTrialImpatience = 64;  // a faulty kernel waits in vain in every step
  const PassInputs& first = directions.front();
  const Device device = launchers()->device();
  const bool has_tokens = first.input.size(0) > 0 && first.input.size(1) > 0;
  Sequence sequence{.sides = {},
                    .directions = std::ssize(directions),
                    .steps = first.input.size(0),
                    .math = math_of(first.input),
                    .tiling = has_tokens ? tiling_for(first, purpose, device) : Tiling{},
                    .exchange = nullptr,
                    .patience = device.patience / (purpose == Purpose::kCall ? 1 : kTrialImpatience),
                    .is_trial = purpose != Purpose::kCall};
  const Tensor exchange = first.input.new_empty(
      {sequence.tiling.teams * sequence.directions * 2 * sequence.tiling.exchange_words}, at::kFloat);
  sequence.exchange = address<uint32_t>(exchange);

  Chores chores;
  chores.zero(exchange);
  std::vector<Pass<float>> passes;
  passes.reserve(directions.size());
  for (const PassInputs& inputs : directions) passes.emplace_back(inputs, chores);
  chores.run();
  for (Pass<float>& pass : passes) {
    pass.begin(products);
    Sequence::Side& side = sequence.sides[pass.side];
    side = {pass.describe(), address(pass.weights[kWeightHh]), pass.options.runs_backwards(pass.side)};
    pass.move_to(side.step, 0);
  }
  if (has_tokens) launchers()->sequence(sequence);
  for (Pass<float>& pass : passes) {
    pass.end(products);
    pass.finish(chores);
  }
  chores.run();
}

}  // namespace

const char* persistent_obstacle(const Call& call) {
  const Options& options = call.options;
  if (const char* obstacle = stepwise_obstacle(call.input)) return obstacle;
  if (call.input.scalar_type() == at::kDouble) return "the persistent kernels take float32, float16 and bfloat16 only";
  // clang-format off
  static const Route route("the persistent kernels", {"lstm", "gru", "rnn", "indrnn"}, {
      "single_step", "bias", "num_layers", "bidirectional", "reverse", "batch_first", "return_output", "return_states",
      "nonlinearity", "activations", "clip", "layer_norm", "peephole", "input_forget", "training", "dropout",
      "dropout_mask", "weight_dropout", "recurrent_dropout", "recurrent_mask", "zoneout", "zoneout_mask", "lengths",
      "mask", "reset", "batch_sizes", "sorted_indices"});
  // clang-format on
  if (const char* obstacle = route.obstacle(call)) return obstacle;
  const std::optional<Device> device = gpu_of(call.input);
  if (!device) return nullptr;  // the traced operator asks again when it runs
  if (!device->has_tensor_cores) return "the persistent kernels need a GPU and a build for sm_80 or newer";
  const auto fits = [&](bool backward) {
    return choose_tiling(problem_of(options, call.input, call.hx.front().size(-1), 1, backward), *device).has_value();
  };
  if (fits(false) && fits(true)) return nullptr;
  return options.layer_norm ? "the persistent kernels have layer_norm only where one block holds the layer"
                            : "the recurrent weights do not fit in this GPU's shared memory";
}

void run_persistent(std::span<const PassInputs> directions, const Products& products) {
  run_layer(directions, products, Purpose::kCall);
}

void try_persistent(std::span<const PassInputs> directions, const Products& products) {
  run_layer(directions, products, Purpose::kTrial);
}

void try_persistent_team(std::span<const PassInputs> directions, const Products& products) {
  run_layer(directions, products, Purpose::kTeamTrial);
}

}  // namespace torch_rnn::cuda
