#include "ops/proof_of_step.h"

#include <cmath>
#include <future>

#include "cuda/products.h"
#include "cuda/stepwise.h"
#include "ops/job.h"
#include "ops/pattern.h"
#include "ops/proof.h"
#include "ops/step_job.h"
#include "step/text.h"

namespace torch_rnn {
namespace {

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

// A step's arguments, and the gradients of its results.
struct Problem {
  static constexpr int64_t kSteps = 4, kRows = 3;

  // In float64 on the CPU, and exact in `dtype`. A step may take roots and logarithms, so odd seeds make all positive.
  Problem(std::string step_text, at::ScalarType dtype, int seed) : text(std::move(step_text)) {
    const step::Step step = step::parse_step(text);
    const bool is_positive = seed % 2 == 1;
    Pattern pattern(/*bits=*/40, seed);  // too fine for ties
    const auto values = [&](at::IntArrayRef sizes, double bound) {
      const Tensor drawn = pattern.values(sizes, bound);
      return (is_positive ? drawn.abs() : drawn).to(dtype).to(at::kDouble);
    };
    for (const step::Slice input : step.inputs) inputs.push_back(values({kSteps, kRows, step.units_of(input)}, 1));
    for (const step::Slice output : step.outputs)
      result_grads.push_back(values({kSteps, kRows, step.units_of(output)}, 1));
    for (const step::Step::State& state : step.states) {
      states.push_back(values({kRows, step.units_of(state.previous)}, 1));
      result_grads.push_back(values(states.back().sizes(), 1));
    }
    for (const step::Weight& weight : step.weights) {
      const auto depth = static_cast<double>(weight.shape.size() > 1 ? weight.shape[1] : 1);
      weights.push_back(values(weight.shape, is_positive ? 1 / depth : 1 / std::sqrt(depth)));
    }
    // The first row is plain, the second skips a step, and the third is reset.
    mask = at::empty({kSteps, kRows}, at::kBool).fill_(true);
    reset = mask.logical_not();
    mask[1][1].fill_(false);
    reset[2][2].fill_(true);
  }

  template <class Change>
  Problem with(const Change& change) const {
    Problem copy = *this;
    for (Tensors* list : {&copy.inputs, &copy.states, &copy.weights, &copy.result_grads})
      std::ranges::transform(*list, list->begin(), change);
    copy.mask = change(mask);
    copy.reset = change(reset);
    return copy;
  }

  Problem on(at::Device device, at::ScalarType dtype) const {
    return with([&](const Tensor& each) { return each.to(device, each.is_floating_point() ? dtype : at::kBool); });
  }

  // Each value is off by a few roundings.
  Problem disturbed(double rounding) const {
    Pattern pattern;
    return with([&](const Tensor& each) {
      return each.is_floating_point() ? each.mul(pattern.values(each.sizes(), 4 * rounding).add(1)) : each;
    });
  }

  // The results of inference and of training, and all gradients, in float64 on the CPU.
  Tensors outcome(cuda::LayerRunner runner) const {
    const c10::IValue none;
    const StepJob job({inputs, states, weights, text, none, mask, reset, none, none, false, "", false, "auto"}, runner);
    Tensors saved, values = job.forward(nullptr);
    std::ranges::copy(job.forward(&saved), std::back_inserter(values));
    const std::vector<c10::IValue> given(result_grads.begin(), result_grads.end());
    const std::vector wanted(inputs.size() + states.size() + weights.size(), true);
    std::ranges::copy(job.backward(given, saved, wanted), std::back_inserter(values));
    for (Tensor& each : values) each = each.cpu().to(at::kDouble);
    return values;
  }

  std::string text;
  Tensors inputs, states, weights, result_grads;
  Tensor mask, reset;
};

// How far `rough` lies from `exact` tells how much the step magnifies rounding.
struct Solution {
  Problem problem;
  Tensors exact, rough;
};

// In a thread of its own, the caller's modes and hooks neither see nor change this work.
template <class Solve>
Solution apart(const Solve& solve) {
  return std::async(std::launch::async, solve).get();
}

struct Comparison {
  std::string fault;
  bool is_whole = true;  // no value had to be left out for not being finite
};

Comparison compare(const Solution& solution, const Tensors& actual, double tolerance) {
  constexpr double kTimesTheRoughError = 16;
  Comparison comparison;
  for (size_t index = 0; index < actual.size() && comparison.fault.empty(); ++index) {
    const Tensor &exact = solution.exact[index], &rough = solution.rough[index];
    const Tensor left_out = exact.sub(rough).isfinite().logical_not();
    const auto size_of = [&](const Tensor& each) { return each.masked_fill(left_out, 0).norm().item<double>(); };
    comparison.is_whole &= !left_out.any().item<bool>();
    // A gradient that cancels to nothing still has the rounding of its terms.
    const double size = std::max(size_of(exact), 1.0), error = size_of(actual[index].sub(exact));
    if (!(error <= tolerance * size + kTimesTheRoughError * size_of(rough.sub(exact))))
      comparison.fault = c10::str("tensor ", index, " of a small problem errs by ", error / size);
  }
  return comparison;
}

}  // namespace

// One problem may meet a jump or leave the step's domain, so it takes two that fail, and none that passes in whole.
std::string find_fault_in_step(const Tensor& like, const std::string& text) {
  constexpr int kProblems = 4;
  const bool is_double = like.scalar_type() == at::kDouble;
  const at::ScalarType dtype = is_double ? at::kDouble : at::kFloat;
  std::vector<std::string> faults;
  for (int seed = 0; seed < kProblems; ++seed) {
    const Solution solution = apart([&] {
      const Problem problem(text, dtype, seed);
      const Problem rough = problem.disturbed(is_double ? 0x1p-52 : 0x1p-23).on(at::kCPU, dtype);
      return Solution{problem, problem.outcome(nullptr), rough.outcome(nullptr)};
    });
    Tensors actual;
    std::string error =
        error_in([&] { actual = solution.problem.on(like.device(), dtype).outcome(cuda::run_exact_step); });
    if (!error.empty()) return error;
    const auto [fault, is_whole] = compare(solution, actual, tolerance_for(dtype, false));
    if (fault.empty() && is_whole) return {};
    if (!fault.empty()) faults.push_back(fault);
  }
  return faults.size() > 1 ? faults.front() : std::string();
}

std::string find_fault_in_precision(const Tensor& like) {
  const at::ScalarType dtype = like.scalar_type();
  const Solution solution = apart([&] {
    Problem problem(kSmoothStep, dtype, 0);
    problem.inputs[1] = problem.inputs[1].gt(0);
    const Tensors exact = problem.outcome(nullptr);
    return Solution{problem, exact, exact};
  });
  Tensors actual;
  const std::string error =
      error_in([&] { actual = solution.problem.on(like.device(), dtype).outcome(cuda::run_step); });
  return error.empty() ? compare(solution, actual, tolerance_for(dtype, cuda::matmul_allows_tf32())).fault : error;
}

}  // namespace torch_rnn
