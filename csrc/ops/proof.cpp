#include "ops/proof.h"

#include <future>
#include <map>
#include <mutex>

#include "cells/cells.h"
#include "cells/rules.h"
#include "cuda/persistent.h"
#include "cuda/products.h"
#include "ops/job.h"
#include "ops/pattern.h"
#include "ops/proof_of_step.h"

namespace torch_rnn {
namespace {

// The kinds of a step's phases, with the number of each pointwise kernel and whether each product is block-diagonal.
using Outline = std::vector<std::pair<size_t, int>>;

// The flag is TF32.
using Key = std::tuple<at::DeviceIndex, Engine, at::ScalarType, bool, Outline>;

// The flag is TF32, and the number is the hash of a step's text. Without one it is the key of the precision itself.
using StepKey = std::tuple<at::DeviceIndex, at::ScalarType, bool, std::optional<size_t>>;

struct Verdicts {
  std::mutex mutex;  // never held during a check
  std::map<Key, bool> passed;
  std::map<StepKey, std::string> faults_of_steps;
  bool checks = true;
};

Verdicts& verdicts() {
  static Verdicts instance;
  return instance;
}

bool uses_tf32(const Call& call) { return call.input.scalar_type() == at::kFloat && cuda::allows_tf32(); }

// Recurrent dropout and zoneout are left out, since every problem has them.
Outline outline_of(const step::Step& step) {
  Outline outline;
  for (const std::vector<step::Phase>& phases : step.phases) {
    for (const step::Phase& phase : phases) {
      if (const auto* pointwise = std::get_if<step::Pointwise>(&phase)) {
        const int kernel = pointwise->kernel;
        if (kernel != step::number_of<DropOut>() && kernel != step::number_of<ZoneOut>())
          outline.emplace_back(phase.index(), kernel);
      } else {
        const auto* product = std::get_if<step::Product>(&phase);
        outline.emplace_back(phase.index(), product != nullptr && product->matrix.blocks > 1);
      }
    }
  }
  return outline;
}

Key key_of(Engine engine, const Call& call) {
  return {call.input.device().index(), engine, call.input.scalar_type(), uses_tf32(call),
          outline_of(describe(call.options, units_of(call))->first())};
}

std::optional<bool> verdict_on(const Key& key) {
  const std::scoped_lock lock(verdicts().mutex);
  if (!verdicts().checks) return true;
  const auto found = verdicts().passed.find(key);
  return found != verdicts().passed.end() ? std::optional(found->second) : std::nullopt;
}

// Options whose step has the outline of the given ones', and all that its kernels decide on at run time.
Options options_like(Options options, int64_t hidden) {
  if (has_custom_rules(options)) make_rules_smooth(options);  // at a kink, rounding alone would change a gradient
  options.backend = "composite";
  options.num_layers = 1;
  options.proj_size = options.proj_size > 0 ? hidden / 2 : 0;
  options.bias = options.bidirectional = options.return_output = options.return_states = true;
  options.reverse = options.batch_first = options.single_step = options.training = options.recompute = false;
  options.dropout = options.zoneout = options.weight_dropout = options.recurrent_dropout = 0;
  return options;
}

// Its tensors are those that the description asks for. It is solved in float64 on the CPU, which loads none of ATen's
// GPU kernels.
struct Problem {
  // Nine rows fill more than one `mma`.
  static constexpr int64_t kSteps = 3, kRows = 9, kInputs = 8;

  Problem(const Options& like, bool has_heads, int64_t hidden) {
    call.options = options_like(like, hidden);
    Units units = call.options.units(kInputs, hidden);
    if (has_heads) units.heads = 2;
    const auto stack =
        describe(call.options, units, {.zoneout_mask = true, .recurrent_mask = true, .state_sequences = true});
    const step::Step& step = stack->first();

    Pattern pattern;
    call.input = pattern.values({kSteps, kRows, kInputs}, 2);
    call.mask = pattern.flags({kSteps, kRows}).logical_not();
    call.reset = pattern.flags({kSteps, kRows});
    call.zoneout_mask = pattern.flags({2, kSteps, kRows, units.outputs});
    call.recurrent_mask = pattern.flags({2, kRows, units.outputs}).logical_not().to(at::kDouble);
    result_grads = {pattern.values({kSteps, kRows, 2 * stack->output_units()}, 1)};
    for (size_t state = 0; state < step.states.size(); ++state) {
      // A cell may divide by a state that it keeps positive.
      call.hx.push_back(pattern.values({2, kRows, stack->state_units(state)}, 1).abs());
      result_grads.push_back(pattern.values(call.hx.back().sizes(), 1));
    }
    for (size_t output = 1; output < step.outputs.size(); ++output)
      result_grads.push_back(pattern.values({2, kSteps, kRows, stack->output_units(output)}, 1));
    for (int64_t side = 0; side < 2; ++side) {
      for (const step::Weight& weight : stack->step_of(0, side)->weights)
        call.weights.push_back(pattern.values(weight.shape, weight.shape.size() > 1 ? 0.25 : 1));
    }
    expected = outcome(Job(call));
  }

  Problem on(const at::TensorOptions& target, Engine engine) const {
    const auto moved = [&](const Tensor& each) {
      return each.to(each.is_floating_point() ? target : target.dtype(at::kBool));
    };
    Problem copy = *this;
    Call& to = copy.call;
    for (Tensor* each : {&to.input, &to.mask, &to.reset, &to.zoneout_mask, &to.recurrent_mask}) *each = moved(*each);
    for (Tensors* list : {&to.hx, &to.weights, &copy.result_grads}) std::ranges::transform(*list, list->begin(), moved);
    to.options.backend = backend_name(engine);
    return copy;
  }

  Tensors outcome(const Job& job) const {
    return job.forward_and_backward([this](const Tensors& /*results*/) { return result_grads; });
  }

  Call call;
  Tensors result_grads, expected;
};

// What went wrong, or nothing.
std::string find_fault(const Problem& problem, const Job& job) {
  Tensors actual;
  std::string thrown = error_in([&] {
    actual = problem.outcome(job);
    for (Tensor& each : actual) each = each.cpu();
  });
  if (!thrown.empty()) return thrown;
  for (size_t index = 0; index < actual.size(); ++index) {
    const Tensor& expected = problem.expected[index];
    const auto error = actual[index].to(at::kDouble).sub(expected).norm().div(expected.norm()).item<double>();
    if (!(error <= tolerance_for(problem.call.input.scalar_type(), cuda::allows_tf32())))
      return c10::str("tensor ", index, " of a small problem errs by ", error);
  }
  return {};
}

std::string find_fault(Engine engine, const Call& like) {
  const bool has_heads = units_of(like).heads > 1;
  // 72 units have several warps, members, parts and slices, and an odd slice and band at the end.
  for (const int64_t hidden : {72, 24, 8}) {
    // In a thread of its own, the caller's modes and hooks neither see nor change the composite engine's work.
    const auto solve = [&] { return Problem(like.options, has_heads, hidden); };
    const Problem problem = std::async(std::launch::async, solve).get().on(like.input.options(), engine);
    if (engine == Engine::kStepwise) return find_fault(problem, Job(problem.call));
    if (cuda::persistent_obstacle(problem.call) != nullptr) continue;
    Job job(problem.call);
    job.trial_runner = cuda::try_persistent;
    const std::string fault = find_fault(problem, job);
    job.trial_runner = cuda::try_persistent_team;
    return fault.empty() ? find_fault(problem, job) : fault;
  }
  return "not even a small layer fits";
}

template <class Find>
std::string fault_for(const StepKey& key, const Tensor& like, const Find& find) {
  std::unique_lock lock(verdicts().mutex);
  if (!verdicts().checks) return {};
  auto& faults = verdicts().faults_of_steps;
  if (const auto found = faults.find(key); found != faults.end()) return found->second;
  lock.unlock();
  if (cuda::is_traced(like) || cuda::may_be_captured(like)) return {};
  std::string fault = find();
  lock.lock();
  return faults.try_emplace(key, std::move(fault)).first->second;
}

}  // namespace

std::string fault_of_step(const Tensor& like, const std::string& text) {
  const at::DeviceIndex device = like.device().index();
  const at::ScalarType dtype = like.scalar_type(), sums = dtype == at::kDouble ? at::kDouble : at::kFloat;
  std::string fault = fault_for({device, dtype, dtype == at::kFloat && cuda::matmul_allows_tf32(), {}}, like,
                                [&] { return find_fault_in_precision(like); });
  if (!fault.empty()) return fault;
  return fault_for({device, sums, false, std::hash<std::string>()(text)}, like,
                   [&] { return find_fault_in_step(like, text); });
}

double tolerance_for(at::ScalarType dtype, bool allows_tf32) {
  if (dtype == at::kBFloat16) return 0.04;
  if (dtype == at::kHalf || (dtype == at::kFloat && allows_tf32)) return 0.008;
  return dtype == at::kFloat ? 1e-4 : 1e-10;
}

std::string error_in(const std::function<void()>& trial) {
  try {
    trial();
    return {};
  } catch (const std::exception& error) {
    std::string message = message_of(error);
    for (const char* passing : {"out of memory", "ALLOC_FAILED", "synchronizing CUDA operation"}) {
      if (message.find(passing) != std::string::npos) throw;
    }
    return message;
  }
}

bool prove(Engine engine, const Call& call) {
  const Key key = key_of(engine, call);
  if (const std::optional<bool> verdict = verdict_on(key)) return *verdict;
  if (cuda::may_be_captured(call.input)) return true;
  const std::string fault = find_fault(engine, call);
  std::unique_lock lock(verdicts().mutex);
  const auto [entry, is_new] = verdicts().passed.try_emplace(key, fault.empty());
  const bool passed = entry->second;
  lock.unlock();
  if (is_new && !passed) {
    TORCH_WARN(call.options.title(), ": the '", backend_name(engine), "' kernels for ",
               dtype_name(call.input.scalar_type()), " failed their first-use check on ", call.input.device(),
               ", and are not used: ", fault, ". Please report this, with the output of `python -m torch_rnn.check`");
  }
  return passed;
}

std::string message_of(const std::exception& error) {
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  return of_torch != nullptr ? of_torch->what_without_backtrace() : error.what();
}

bool has_failed_proof(Engine engine, const Call& call) { return !verdict_on(key_of(engine, call)).value_or(true); }

void restart_proofs(bool checks) {
  const std::scoped_lock lock(verdicts().mutex);
  verdicts().passed.clear();
  verdicts().faults_of_steps.clear();
  verdicts().checks = checks;
}

}  // namespace torch_rnn
