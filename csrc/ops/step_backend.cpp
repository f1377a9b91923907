#include "ops/step_backend.h"

#include <mutex>
#include <set>

#include "common/memo.h"
#include "cuda/cudnn.h"
#include "cuda/script.h"
#include "cuda/stepwise.h"
#include "ops/proof.h"
#include "step/text.h"

namespace torch_rnn {
namespace {

struct Request {
  std::string text;
  bool reverse;

  bool operator==(const Request&) const = default;
  size_t hash() const { return std::hash<std::string>()(text); }
};

void warn_once(const std::string& fault) {
  static std::mutex mutex;
  static std::set<std::string> given;
  std::unique_lock lock(mutex);
  if (!given.insert(fault).second) return;
  lock.unlock();
  TORCH_WARN("Scan: `auto` runs this step on 'persistent', because ", fault);
}

StepChoice choose_on_gpu(const StepCall& call) {
  const auto not_persistent = [&] { return persistent_obstacle(call.stack, call.like, cuda::matmul_allows_tf32()); };
  if (call.backend == "persistent") {
    const char* obstacle = not_persistent();
    return {Engine::kPersistent, obstacle != nullptr ? obstacle : ""};
  }
  const char* obstacle = cuda::stepwise_obstacle(call.like);
  if (obstacle == nullptr) obstacle = cuda::script_obstacle(call.stack.first());
  const std::string not_stepwise =
      obstacle != nullptr ? obstacle : fault_of_step(call.like, call.stack.step_of(0, 0), call.text);
  if (not_stepwise.empty() || call.backend == "stepwise") return {Engine::kStepwise, not_stepwise};
  if (const char* other = not_persistent()) return {Engine::kStepwise, c10::str(other, ", and ", not_stepwise)};
  if (obstacle == nullptr) warn_once(not_stepwise);
  return {Engine::kPersistent, ""};
}

}  // namespace

std::shared_ptr<const Description> describe_text(const std::string& text, bool reverse) {
  thread_local Memo<Request, Description> memo;
  return memo.find_shared({text, reverse}, [&] {
    Description description{1, 1, reverse};
    description.steps[0][0] = std::make_shared<step::Step>(step::parse_step(text));
    return description;
  });
}

StepChoice choose_for_step(const StepCall& call) {
  const Tensor& like = call.like;
  TORCH_CHECK_VALUE(call.backend == "auto" || call.backend == "stepwise" || call.backend == "persistent",
                    "Scan: backend must be 'auto', 'stepwise' or 'persistent', got '", call.backend, "'");
  if (cuda::is_on_gpu(like)) return choose_on_gpu(call);
  if (!like.is_cpu() && !like.is_meta()) return {Engine::kCpu, c10::str("no engine runs a step on ", like.device())};
  if (call.backend != "auto" && !like.is_meta()) return {Engine::kCpu, "it needs CUDA tensors"};
  return {Engine::kCpu,
          has_fused_dtype(like) ? "" : "the fused engine takes float64, float32, float16 and bfloat16 only"};
}

Choice tuned_for_step(const StepCall& call, Engine by_rule, int64_t steps, int64_t rows, bool trains, bool recomputes,
                      const Trial& trial) {
  if (by_rule != Engine::kStepwise || call.backend != "auto" || cuda::is_traced(call.like)) return {by_rule, nullptr};
  const std::string subject = std::to_string(std::hash<std::string>()(call.text)) + (recomputes ? " recompute" : "");
  const auto has_stepwise = [](bool /*may_run*/) { return true; };
  return tuned_choice(
      {"Scan", call.like, call.stack, steps, rows, trains, cuda::matmul_allows_tf32(), subject, has_stepwise, false},
      {by_rule, nullptr}, trial);
}

}  // namespace torch_rnn
