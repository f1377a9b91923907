#include "ops/proof.h"

#include <c10/core/DeviceGuard.h>

#include <map>
#include <mutex>
#include <set>

#include "cells/cells.h"
#include "cells/rules.h"
#include "cuda/persistent.h"
#include "cuda/stepwise.h"
#include "ops/checks.h"
#include "ops/self_test.h"
#include "step/text.h"

namespace torch_rnn {
namespace {

constexpr char kPleaseReport[] = ". Please report this, with the output of `python -m torch_rnn.check`";

// h′ = tanh(softmax(x + R h + b) + flags + v), with its units reversed. The second input is given as bool.
constexpr char kSmoothStep[] = R"(step 1
input 40 1  input 40 0  state 40  vector 1 40 1  vector 1 40 1
local 1 40  product each 2:0:1 5:0:1 3:0:1 1 1
local 1 40  pointwise each 3 r 0:0:1 r 5:0:1 w 6:0:1  forward 2 add p0 p1 set 2 t0  backward 2 give 0 g2 give 1 g2
local 1 40  reduce each softmax 6:0:1 7:0:1 10 0 - -
local 1 40  pointwise each 4 r 7:0:1 r 1:0:1 r 4:0:1 wk 8:0:1
  forward 4 add p0 p1 add t0 p2 tanh t1 set 3 t2  backward 3 tanh_grad g3 p3 give 0 t0 give 2 t0
local 1 40  gather each 9:0:1 1 8:0:1 39 -1 40
carry 2:0:1 9:0:1  output 9:0:1
end)";

// The flag is TF32, and the string says which kernels.
using Key = std::tuple<at::DeviceIndex, at::ScalarType, bool, std::string>;

// What has gone wrong in each check that has run, or nothing. Any thread may use it.
class Verdicts {
 public:
  std::optional<std::string> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = faults_.find(key);
    return found != faults_.end() ? std::optional(found->second) : std::nullopt;
  }

  // Whether it is the first for this key.
  bool keep(const Key& key, const std::string& fault) {
    const std::scoped_lock lock(mutex_);
    return faults_.try_emplace(key, fault).second;
  }

  void restart(bool runs_checks) {
    const std::scoped_lock lock(mutex_);
    faults_.clear();
    checks = runs_checks;
  }

  std::atomic<bool> checks = true;

 private:
  std::mutex mutex_;
  std::map<Key, std::string> faults_;
};

Verdicts& verdicts() {
  static Verdicts instance;
  return instance;
}

bool uses_tf32(const Tensor& like, bool allows_tf32) { return allows_tf32 && like.scalar_type() == at::kFloat; }

Key key_of(const Tensor& like, bool allows_tf32, std::string subject) {
  return {like.device().index(), like.scalar_type(), uses_tf32(like, allows_tf32), std::move(subject)};
}

// The kinds of a step's phases, with the number of each pointwise kernel and whether each product is block-diagonal.
// Recurrent dropout and zoneout are left out, since every problem has them.
std::string outline_of(const step::Step& step) {
  std::string outline = "outline";
  for (const std::vector<step::Phase>& phases : step.phases) {
    for (const step::Phase& phase : phases) {
      const auto* pointwise = std::get_if<step::Pointwise>(&phase);
      const auto* product = std::get_if<step::Product>(&phase);
      const int detail =
          pointwise != nullptr ? pointwise->kernel : int{product != nullptr && product->matrix.blocks > 1};
      if (pointwise == nullptr || (detail != step::number_of<DropOut>() && detail != step::number_of<ZoneOut>()))
        outline.append(" ").append(std::to_string(phase.index())).append(":").append(std::to_string(detail));
    }
  }
  return outline;
}

Key key_of(const Call& call) {
  return key_of(call.input, cuda::allows_tf32(), outline_of(describe(call.options, units_of(call))->first()));
}

// In inference, in training and backward. With two steps, the second runs from the end.
std::string test_stepwise(std::span<const std::shared_ptr<const step::Step>> steps, const Tensor& like,
                          bool allows_tf32, bool has_bool_inputs) {
  constexpr int64_t kSteps = 4, kRows = 3;
  const c10::DeviceGuard on_device(like.device());
  try {
    const cuda::Products products(like, allows_tf32);
    for (const auto& [backward, saves] : {std::pair(false, false), {false, true}, {true, true}}) {
      std::vector<cuda::Pass> passes;
      for (const auto& step : steps) {
        cuda::Pass& pass = passes.emplace_back(pass_with_everything(step, like, backward, has_bool_inputs));
        pass.runs_backwards = passes.size() > 1;
        if (!saves) pass.records.reset();
      }
      const SelfTest test{passes, kSteps, kRows, products.uses_tf32};
      std::string fault = test.find_fault([&](auto small) { cuda::run_stepwise(small, products); });
      if (!fault.empty()) return fault;
    }
    return {};
  } catch (const std::exception& error) {
    if (is_passing(error)) throw;
    return message_of(error);
  }
}

// A small layer with the outline of this one, and with all that its kernels decide on at run time.
std::string test_stepwise(const Call& call) {
  constexpr int64_t kInputs = 8, kHidden = 72;  // several warps, of which the last is not full
  Options options = call.options;
  if (has_custom_rules(options)) make_rules_smooth(options);  // at a kink, rounding alone would change a gradient
  options.num_layers = 1;
  options.proj_size = options.proj_size > 0 ? kHidden / 2 : 0;
  options.bias = options.bidirectional = true;
  options.reverse = false;
  options.zoneout = 0;
  Units units = options.units(kInputs, kHidden);
  if (units_of(call).heads > 1) units.heads = 2;
  const auto stack = describe(options, units, {.zoneout_mask = true, .recurrent_mask = true, .state_sequences = true});
  return test_stepwise(stack->steps[0], call.input, cuda::allows_tf32(), true);
}

// The fault, and whether this call has found it.
template <class Test>
std::pair<std::string, bool> stepwise_verdict(const Key& key, const Tensor& like, const Test& test) {
  if (const std::optional<std::string> known = verdicts().find(key)) return {*known, false};
  if (!verdicts().checks || cuda::is_traced(like)) return {};
  if (cuda::may_be_captured(like)) {
    TORCH_WARN(
        "torch_rnn: a CUDA graph captures 'stepwise' kernels that have not had their first-use check. "
        "Run the call once before the capture");
    return {};
  }
  const std::string fault = test();
  return {fault, verdicts().keep(key, fault)};
}

// Calls visit(fit) for each step until that returns true, and returns whether it has.
template <class Visit>
bool any_fit(const Description& stack, const Tensor& input, bool allows_tf32, const Visit& visit) {
  return std::ranges::any_of(stack.steps, [&](const auto& of_layer) {
    return std::ranges::any_of(of_layer, [&](const auto& step) {
      return step && visit(*cuda::persistent_fit(step, input, uses_tf32(input, allows_tf32), stack.directions));
    });
  });
}

// With `recompute` the directions of a layer run one by one.
bool ban_persistent(const cuda::Pass& pass, bool allows_tf32, const std::string& fault) {
  bool is_new = false;
  for (const int64_t directions : {1, 2}) {
    const auto fit = cuda::persistent_fit(pass.step, pass.input(), allows_tf32, directions);
    is_new |= fit->obstacle.empty() && verdicts().keep(key_of(pass.input(), allows_tf32, fit->digest), fault);
  }
  return is_new;
}

// What has gone wrong, or nothing.
std::string try_persistent(std::span<const cuda::Pass> directions, const cuda::Products& products) {
  const cuda::Pass& first = directions.front();
  const auto kernels = cuda::PersistentKernels::find(directions, products);
  const Key key = key_of(first.input(), products.uses_tf32, "passed " + kernels->digest());
  if (verdicts().checks && !verdicts().find(key)) {
    if (products.gpu.is_capturing()) {
      constexpr char kReason[] =
          "their first-use check cannot run during CUDA graph capture. Run the call once before it";
      TORCH_WARN(first.title, ": this graph does not use the 'persistent' kernels, because ", kReason);
      throw KernelFault(kReason);
    }
    const SelfTest test{directions, kernels->trial_steps(), kernels->trial_rows(), products.uses_tf32};
    try {
      std::string fault = test.find_fault([&](auto small) { kernels->run(small, products, /*is_trial=*/true); });
      if (!fault.empty()) return fault;
    } catch (const c10::Error& error) {
      if (!is_passing(error)) return message_of(error);
      throw KernelFault("their first-use check cannot run now: " + message_of(error));
    }
    verdicts().keep(key, {});
  }
  kernels->run(directions, products);
  return {};
}

}  // namespace

bool prove_stepwise(const Call& call) {
  const auto [fault, is_new] = stepwise_verdict(key_of(call), call.input, [&] { return test_stepwise(call); });
  if (is_new && !fault.empty()) {
    TORCH_WARN(call.options.title(), ": the 'stepwise' kernels for ", dtype_name(call.input.scalar_type()),
               " failed their first-use check on ", call.input.device(), ", and are not used: ", fault, kPleaseReport);
  }
  return fault.empty();
}

bool has_failed_stepwise(const Call& call) { return !verdicts().find(key_of(call)).value_or("").empty(); }

// The step itself runs in the dtype of its sums and without TF32, since any coarser rounding would flip spikes and
// choices. A fixed smooth step covers the precision.
std::string fault_of_step(const Tensor& like, const std::shared_ptr<const step::Step>& step, const std::string& text) {
  const bool allows_tf32 = cuda::matmul_allows_tf32();
  std::string fault = stepwise_verdict(key_of(like, allows_tf32, "precision"), like, [&] {
                        const auto smooth = std::make_shared<const step::Step>(step::parse_step(kSmoothStep));
                        return test_stepwise({&smooth, 1}, like, allows_tf32, true);
                      }).first;
  const at::ScalarType sums = like.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  if (fault.empty()) {
    fault =
        stepwise_verdict({like.device().index(), sums, false, "text " + std::to_string(std::hash<std::string>()(text))},
                         like, [&] { return test_stepwise({&step, 1}, like.new_empty({0}, sums), false, false); })
            .first;
  }
  return fault.empty() ? fault
                       : c10::str("the 'stepwise' kernels for this step in ", dtype_name(like.scalar_type()),
                                  " failed their first-use check on ", like.device(), ": ", fault, kPleaseReport);
}

bool has_failed_persistent(const Description& stack, const Tensor& input, bool allows_tf32) {
  if (cuda::persistent_obstacle(input) != nullptr || cuda::is_traced(input)) return false;
  return any_fit(stack, input, allows_tf32, [&](const cuda::PersistentFit& fit) {
    return verdicts().find(key_of(input, allows_tf32, fit.digest)).has_value();
  });
}

const char* persistent_obstacle(const Description& stack, const Tensor& input, bool allows_tf32) {
  if (const char* obstacle = cuda::persistent_obstacle(input)) return obstacle;
  if (cuda::is_traced(input)) return nullptr;  // the traced operator asks again when it runs
  thread_local std::set<std::string> texts;
  const char* obstacle = nullptr;
  any_fit(stack, input, allows_tf32, [&](const cuda::PersistentFit& fit) {
    if (!fit.obstacle.empty()) {
      obstacle = texts.insert(fit.obstacle).first->c_str();
    } else if (verdicts().find(key_of(input, allows_tf32, fit.digest))) {
      obstacle = "the persistent kernels for this step failed their first-use check on this GPU";
    }
    return obstacle != nullptr;
  });
  return obstacle;
}

std::string persistent_digest(const Description& stack, const Tensor& input, bool allows_tf32) {
  std::string digest;
  any_fit(stack, input, allows_tf32, [&](const cuda::PersistentFit& fit) { return (digest += fit.digest).empty(); });
  return digest;
}

void run_persistent(std::span<const cuda::Pass> directions, const cuda::Products& products) {
  const cuda::Pass& first = directions.front();
  if (!first.has_tokens()) return cuda::pass_states_through(directions);
  std::string fault;
  try {
    fault = try_persistent(directions, products);
  } catch (const cuda::codegen::Unsupported& error) {
    fault = error.what();
  } catch (const cuda::RuntimeError& error) {
    if (is_passing(error)) throw;
    fault = error.what();
  }
  if (fault.empty()) return;
  if (ban_persistent(first, products.uses_tf32, fault)) {
    TORCH_WARN(first.title, ": the 'persistent' kernels for ", dtype_name(first.input().scalar_type()),
               " failed their first-use check on ", first.input().device(), ", and are not used: ", fault,
               kPleaseReport);
  }
  throw KernelFault("its kernels failed their first-use check: " + fault);
}

bool is_passing(const std::exception& error) {
  const std::string message = message_of(error);
  return std::ranges::any_of(std::array{"out of memory", "ALLOC_FAILED", "synchronizing CUDA operation"},
                             [&](const char* cause) { return message.find(cause) != std::string::npos; });
}

std::string message_of(const std::exception& error) {
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  return of_torch != nullptr ? of_torch->what_without_backtrace() : error.what();
}

void restart_proofs(bool checks) { verdicts().restart(checks); }

}  // namespace torch_rnn
