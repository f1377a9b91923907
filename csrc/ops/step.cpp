// The operators that scan a step given as text, and their first derivative. docs/steps.md has their contract.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "cuda/cudnn.h"
#include "cuda/library.h"
#include "ops/arguments.h"
#include "ops/backend.h"
#include "ops/step_job.h"

namespace torch_rnn {

// Not in the unnamed namespace, because users see its name as the grad_fn.
struct FusedStepScan : torch::autograd::Function<FusedStepScan>, StepArguments {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): torch looks for this name

  // `differentiable` are the tensors in the first three `arguments`.
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList differentiable,
                         const torch::jit::Stack* arguments) {
    static const auto op = find_operator("torch_rnn::_scan_step_and_save");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const torch::jit::Stack& given = *arguments;
    torch::jit::Stack results = given;
    op.callBoxed(results);
    // No result is saved, so the caller may change any of them in place. Lengths and flags are small, and users refill
    // them, or make them in inference mode.
    Tensors saved = differentiable.vec();
    for (int index = kLengths; index <= kSortedIndices; ++index) {
      const Tensor constant = given[index].isNone() ? Tensor() : given[index].toTensor();
      const bool copies = constant.defined() && (!cuda::is_traced(constant) || constant.is_inference());
      saved.push_back(copies ? constant.clone() : constant);
    }
    saved.push_back(results[1].toListRef().front().toTensor());
    context->save_for_backward(std::move(saved));
    // In a tuple, because compiled autograd would turn a bare number into a symbol.
    torch::jit::Stack others{std::ssize(given[kInputs].toListRef()), std::ssize(given[kStates].toListRef()),
                             std::ssize(differentiable), given[kStep]};
    others.insert(others.end(), given.begin() + kReverse, given.end());
    context->saved_data["others"] = c10::ivalue::Tuple::create(std::move(others));
    context->set_materialize_grads(false);
    return results[0].toTensorVector();
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& result_grads) {
    static const auto op = find_operator("torch_rnn::_scan_step_backward");
    constexpr size_t kConstants = kSortedIndices - kLengths + 1;
    const auto others = context->saved_data["others"].toTupleRef().elements().asArrayRef();
    const int64_t inputs = others[0].toInt(), states = others[1].toInt(), count = others[2].toInt();
    if (std::ranges::none_of(result_grads, &Tensor::defined)) return Tensors(count + 1);
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled() && !is_transformed(result_grads),
                                "Scan: a step's backward pass cannot be differentiated or transformed, so it takes "
                                "neither create_graph=True nor batched gradients");

    const Tensors variables = context->get_saved_variables();
    const at::TensorList saved = variables;
    std::vector<bool> wanted(count);
    for (int64_t index = 0; index < count; ++index) wanted[index] = context->needs_input_grad(index);
    c10::List<std::optional<Tensor>> given;
    for (const Tensor& grad : result_grads) given.push_back(if_defined(grad));
    torch::jit::Stack arguments;
    arguments.reserve(op.schema().arguments().size());
    torch::jit::push(arguments, std::move(given), saved.slice(count + kConstants), wanted, saved.slice(0, inputs),
                     saved.slice(inputs, states), saved.slice(inputs + states, count - inputs - states), others[3]);
    for (const Tensor& constant : saved.slice(count, kConstants)) arguments.emplace_back(if_defined(constant));
    arguments.insert(arguments.end(), others.begin() + 4, others.end());

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensors grads = call_operator(op, std::move(arguments));
    for (int64_t index = 0; index < count; ++index) {
      if (!wanted[index]) grads[index].reset();
    }
    grads.emplace_back();  // for `arguments`
    return grads;
  }
};

namespace {

StepJob pop_job(torch::jit::Stack& stack) {
  StepJob job(torch::jit::last(stack, StepArguments::kCount));
  torch::jit::drop(stack, StepArguments::kCount);
  return job;
}

void scan_step(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  stack->emplace_back(pop_job(*stack).forward(nullptr));
}

void scan_step_and_save(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  Tensors saved;
  stack->emplace_back(pop_job(*stack).forward(&saved));
  stack->emplace_back(std::move(saved));
}

void scan_step_backward(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const StepJob job = pop_job(*stack);
  const torch::jit::Stack leading = torch::jit::pop(*stack, 3);
  stack->emplace_back(job.backward(leading[0].toListRef(), leading[1].toTensorVector(), leading[2].toBoolList().vec()));
}

void scan_step_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Tensors differentiable;
  for (const c10::IValue& list : torch::jit::last(*stack, StepArguments::kCount).slice(0, StepArguments::kStep)) {
    for (const c10::IValue& tensor : list.toListRef()) differentiable.push_back(tensor.toTensor());
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!is_transformed(differentiable),
                              "Scan: a step takes neither torch.func's transforms nor forward-mode AD");
  if (at::GradMode::is_enabled() && torch::autograd::any_variable_requires_grad(differentiable)) {
    const torch::jit::Stack arguments = torch::jit::pop(*stack, StepArguments::kCount);
    stack->emplace_back(FusedStepScan::apply(at::TensorList(differentiable), &arguments));
  } else {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.callBoxed(stack);
  }
}

// The backend for tensors like this one, and what keeps it from running the step, if anything. If `like` has the steps
// and the rows of a call as its first two sizes, the backend is the one that has been measured for such a call.
std::tuple<std::string, std::string> explain_step(const Tensor& like, std::string_view step, std::string_view backend,
                                                  bool trains, bool recompute) {
  const std::string text(step);
  const auto stack = describe_text(text, false);
  const StepCall call{like, text, *stack, backend};
  auto [engine, obstacle] = choose_for_step(call);
  if (obstacle.empty() && like.dim() > 1 && !cuda::is_traced(like))
    engine = tuned_for_step(call, engine, like.size(0), like.size(1), trains, trains && recompute).engine;
  return {backend_name(engine), obstacle};
}

// Exported programs store these schemas, so the rule for those of fused.cpp holds here too.
constexpr const char* kArguments =
    "Tensor[] inputs, Tensor[] states, Tensor[] weights, str step, Tensor? lengths=None, Tensor? mask=None, "
    "Tensor? reset=None, Tensor? batch_sizes=None, Tensor? sorted_indices=None, *, bool reverse=False, "
    "str _build='', bool recompute=False, str backend='auto')";

TORCH_LIBRARY_FRAGMENT(torch_rnn, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(c10::str("_scan_step(", kArguments, " -> Tensor[]").c_str(), tags);
  library.def(c10::str("_scan_step_and_save(", kArguments, " -> (Tensor[], Tensor[])").c_str(), tags);
  const char* backward_arguments = "Tensor?[] result_grads, Tensor[] saved, bool[] wanted, ";
  library.def(c10::str("_scan_step_backward(", backward_arguments, kArguments, " -> Tensor[]").c_str(), tags);
  library.def(
      "_explain_step(Tensor like, str step, *, str backend='auto', bool trains=False, bool recompute=False) -> (str, "
      "str)",
      explain_step);
  using torch::CppFunction;
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl("_scan_step", torch::dispatch(key, CppFunction::makeFromBoxedFunction<scan_step>()));
    library.impl("_scan_step_and_save", torch::dispatch(key, CppFunction::makeFromBoxedFunction<scan_step_and_save>()));
    library.impl("_scan_step_backward", torch::dispatch(key, CppFunction::makeFromBoxedFunction<scan_step_backward>()));
  }
}

TORCH_LIBRARY_IMPL(torch_rnn, Autograd, library) {
  library.impl("_scan_step", torch::CppFunction::makeFromBoxedFunction<scan_step_autograd>());
  library.impl("_scan_step_and_save", torch::autograd::autogradNotImplementedFallback());
  library.impl("_scan_step_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace
}  // namespace torch_rnn
