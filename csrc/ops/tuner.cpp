#include "ops/tuner.h"

#include <c10/core/DeviceGuard.h>

#include <bit>
#include <chrono>
#include <map>
#include <mutex>

#include "common/option_table.h"
#include "cuda/products.h"
#include "ops/proof.h"

namespace torch_rnn {
namespace {

constexpr int kTimedRuns = 3;
constexpr int kMostAttempts = 3;  // after which the fixed rule stays

struct Finding {
  std::optional<Engine> fastest;
  int attempts = 0;
};

struct Tuner {
  std::mutex mutex;  // never held during a trial
  std::map<std::string, Finding> findings;
  std::function<double()> clock;
};

// Never destroyed, since a clock from Python may not outlive the interpreter.
Tuner& tuner() {
  static auto* const instance = new Tuner;
  return *instance;
}

bool is_tunable(const Call& call, Engine by_rule) {
  const at::Context& context = at::globalContext();
  const std::string& backend = call.options.backend;
  return (by_rule == Engine::kCudnn || by_rule == Engine::kStepwise) && (backend == "auto" || backend == kOwnKernels) &&
         context.benchmarkCuDNN() && !context.deterministicAlgorithms() && !context.deterministicCuDNN() &&
         !cuda::is_traced(call.input) && call.input.numel() > 0 && cuda::has_kernels_for(call.input);
}

// The first is the fixed rule's.
std::vector<Engine> candidates_for(const Call& call, Engine by_rule, bool may_run) {
  std::vector<Engine> engines{by_rule};
  for (const Engine engine : {Engine::kStepwise, Engine::kPersistent}) {
    if (engine != by_rule && obstacle_for(engine, call) == nullptr && (!may_run || prove(engine, call)))
      engines.push_back(engine);
  }
  return engines;
}

// The call as the fused operator will see it, since `explain` comes before the masks are drawn. Any tensor stands for
// one.
Call as_measured(Call call) {
  const Options& options = call.options;
  if (options.training && options.dropout > 0 && options.num_layers > 1) call.dropout_mask = call.input;
  if (options.training && options.recurrent_dropout > 0) call.recurrent_mask = call.input;
  if (options.training && options.zoneout > 0) call.zoneout_mask = call.input;
  call.options.backend = "auto";  // the candidates say all that matters of it
  return call;
}

std::string key_of(const Call& call, bool trains, const std::vector<Engine>& candidates) {
  std::ostringstream key;
  const auto add = [&key](const auto&... parts) { ((key << parts << ' '), ...); };
  const auto size_class = [](int64_t size) { return std::bit_ceil(static_cast<uint64_t>(size)); };
  add(call.input.device(), call.input.scalar_type(), cuda::allows_tf32(), trains, call.input.size(-1));
  add(size_class((call.is_packed() ? call.batch_sizes : call.input).size(0)), size_class(call.hx.front().size(1)));
  for (const Tensor& state : call.hx) add(state.size(2));
  const Call measured = as_measured(call);
  for (const Argument& argument : argument_table()) {
    if (!argument.has(kOfEngines) || !argument.is_set(measured)) continue;
    // A rate or a bound takes the same time whatever its value.
    const c10::IValue value = argument.get(measured);
    add(argument.name, value.isDouble() || value.isTensor() ? c10::IValue() : value);
  }
  for (const Engine engine : candidates) add(backend_name(engine));
  return key.str();
}

// Loose enough for rounding that has grown over a sequence, and far too tight for a wrong kernel. NaN never agrees.
bool agree(const Tensors& actual, const Tensors& expected) {
  return std::ranges::equal(actual, expected, [](const Tensor& ours, const Tensor& theirs) {
    const at::ScalarType dtype = theirs.scalar_type();
    const bool exact = dtype == at::kDouble || (dtype == at::kFloat && !cuda::allows_tf32());
    const double tolerance = exact ? 1e-3 : dtype == at::kBFloat16 ? 0.1 : 0.02;
    const at::ScalarType wide = dtype == at::kDouble ? dtype : at::kFloat;
    const Tensor truth = theirs.to(wide);
    return ours.to(wide).sub(truth).norm().item<double>() <= tolerance * truth.norm().item<double>();
  });
}

double best_time(Engine engine, const Trial& trial, const std::function<double()>& clock) {
  const auto now = [&clock] {
    cuda::launchers()->wait();
    return clock ? clock() : std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < kTimedRuns; ++run) {
    const double start = now();
    trial(engine);
    best = std::min(best, now() - start);
  }
  return best;
}

// Empty if nothing can be compared: the values are not finite, or the fixed rule's engine fails, which the call
// itself will report.
std::optional<Engine> measure(const Call& call, const std::vector<Engine>& candidates, const Trial& trial,
                              const std::function<double()>& clock) {
  std::optional<Engine> best;
  double least = std::numeric_limits<double>::infinity();
  Tensors expected;
  for (const Engine engine : candidates) {
    try {
      if (!best) expected = trial(engine);  // each engine's first run also warms it up
      if (agree(best ? trial(engine) : expected, expected)) {
        const double seconds = best_time(engine, trial, clock);
        if (seconds < least) std::tie(least, best) = std::pair(seconds, engine);
      } else if (best) {
        TORCH_WARN(call.options.title(), ": the '", backend_name(engine), "' backend disagrees with '",
                   backend_name(candidates.front()), "' on this call, and is not used for calls like it");
      }
    } catch (const std::exception& error) {
      if (best) {
        TORCH_WARN(call.options.title(), ": the '", backend_name(engine),
                   "' backend failed on this call, and is not used for calls like it: ", message_of(error));
      }
    }
    if (!best) break;
  }
  return best;
}

}  // namespace

Choice tuned_choice(const Call& call, bool trains, const Choice& by_rule, const Trial& trial) {
  if (!is_tunable(call, by_rule.engine)) return by_rule;
  const std::vector<Engine> candidates = candidates_for(call, by_rule.engine, trial != nullptr);
  if (candidates.size() == 1) return by_rule;
  const std::string key = key_of(call, trains, candidates);
  constexpr const char* kReason =
      "it was the fastest for such a call when torch.backends.cudnn.benchmark had it measured";
  Tuner& state = tuner();
  std::unique_lock lock(state.mutex);
  Finding& finding = state.findings[key];
  const c10::DeviceGuard on_device(call.input.device());
  if (!finding.fastest && trial && finding.attempts < kMostAttempts && !cuda::launchers()->is_capturing()) {
    ++finding.attempts;
    lock.unlock();
    const std::optional<Engine> measured = measure(call, candidates, trial, state.clock);
    lock.lock();
    if (!finding.fastest) finding.fastest = measured;
  }
  return finding.fastest ? Choice{*finding.fastest, kReason} : by_rule;
}

void restart_tuner(std::function<double()> clock) {
  const std::scoped_lock lock(tuner().mutex);
  tuner().findings.clear();
  tuner().clock = std::move(clock);
}

}  // namespace torch_rnn
