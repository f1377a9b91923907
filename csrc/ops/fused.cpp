// The fused operators' kernels. The same functions are the shape functions: they check and allocate, and run an engine
// unless the tensors are meta tensors. The engine is chosen here again, because a traced graph may meet other sizes and
// another device than it was traced with.
#include "ops/fused.h"

#include <torch/library.h>

#include <set>

#include "common/option_table.h"
#include "cuda/cudnn.h"
#include "ops/arguments.h"
#include "ops/job.h"
#include "ops/proof.h"
#include "ops/tuner.h"

namespace torch_rnn {
namespace {

Tensors try_engine(Job job, Engine engine, bool trains) {
  job.engine = engine;
  if (!trains) return job.forward(nullptr);
  Tensors saved, values = job.forward(&saved);
  const Tensors grads =
      job.backward(saved, trial_gradients(values, job.call.input), std::vector(job.call.differentiable().size(), true));
  values.insert(values.end(), grads.begin(), grads.end());
  return values;
}

// A CUDA graph cannot have cuDNN wait for lengths, and runs this call on our kernels. Its warm-up is the last chance to
// check those and to set up cuBLAS.
void prepare_for_capture(const Job& job, bool trains) {
  const Call& call = job.call;
  if (obstacle_for(Engine::kStepwise, call) == nullptr && prove_stepwise(call)) return;
  if (obstacle_for(Engine::kPersistent, call) != nullptr || !is_new_kind(call, trains)) return;
  try {
    try_engine(job, Engine::kPersistent, trains);
  } catch (const KernelFault&) {  // NOLINT(bugprone-empty-catch): the user has been warned, and cuDNN runs this call
  }
}

// From the fixed rule's engine to the one that runs: another may be measured to be faster, and our kernels must pass
// their first-use check.
template <class Run>
Tensors on_settled_engine(Job& job, bool trains, bool may_measure, const Run& run) {
  const Call& call = job.call;
  if (job.engine == Engine::kCpu) return run();
  const Trial trial = [&](Engine engine) { return try_engine(job, engine, trains); };
  job.engine = tuned_choice(call, trains, {job.engine, nullptr}, may_measure ? trial : nullptr).engine;
  if (job.engine == Engine::kCudnn && call.options.backend == "auto" && cuda::has_lengths_on_gpu(call))
    prepare_for_capture(job, trains);
  if (job.engine == Engine::kStepwise && !prove_stepwise(call)) job.engine = choose_engine(call).engine;
  try {
    return run();
  } catch (const KernelFault& fault) {
    job.engine = engine_after(fault, call);
    if (job.engine == Engine::kStepwise && !prove_stepwise(call)) job.engine = engine_after(fault, call);
    return run();
  }
}

Tensors infer(Job job) {
  return on_settled_engine(job, false, true, [&] { return job.forward(nullptr); });
}

void scan(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call call = pop_call(op, *stack);
  call.options.recompute = false;  // nothing is saved, so it bars no engine
  stack->emplace_back(infer(Job(std::move(call))));
}

void scan_and_save(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Job job(pop_call(op, *stack));
  Tensors saved;
  stack->emplace_back(on_settled_engine(job, true, true, [&] {
    saved.clear();
    return job.forward(&saved);
  }));
  // A graph that was traced for our kernels expects their buffers even where they cannot run. Backward then runs
  // forward again, and reads none of this.
  if (job.call.options.backend == kOwnKernels && !job.has_own_kernels()) {
    saved = job.allocate_saved();
    for (const Tensor& each : saved) each.fill_(std::numeric_limits<double>::quiet_NaN());
  }
  stack->emplace_back(std::move(saved));
}

void scan_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::Stack leading;
  Job job(pop_call(op, *stack, &leading));
  const Tensors result_grads = checked_result_grads(checker_for(job.call), job.result_shapes(), leading[0].toListRef());
  const size_t arguments = job.call.differentiable().size();
  const Tensors saved = leading[1].toTensorVector();
  const std::vector<bool> wanted = leading[2].toBoolList().vec();
  TORCH_CHECK(wanted.size() == arguments, job.call.options.title(), ": wanted must hold ", arguments,
              " flags, for the input, the states and the weights, got ", wanted.size());
  // If this engine cannot read what was saved, it runs forward again: cuDNN may have been switched on or off since.
  // Compiled autograd shows the shape function what cuDNN saved.
  const bool may_be_gpu = cuda::is_on_gpu(job.call.input) || job.call.input.is_meta();
  stack->emplace_back(on_settled_engine(job, true, saved.empty(), [&] {
    const bool is_foreign = may_be_gpu && cuda::was_saved_by_cudnn(saved) != (job.engine == Engine::kCudnn);
    return job.backward(is_foreign ? Tensors() : saved, result_grads, wanted);
  }));
}

// Exported programs store these schemas, so the first release's arguments keep their order, and the table's later rows
// follow as keywords. No keyword may be an int: AOTInductor up to torch 2.14 at least miscounts those that have their
// default.
std::string scan_arguments() {
  std::string text = "Tensor input, Tensor[] hx, Tensor[] weights";
  std::set<std::string_view> declared;
  const auto declare = [&](std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      if (declared.insert(name).second) text.append(", ").append(find_argument(name)->declaration());
    }
  };
  declare({"lengths", "mask", "reset", "batch_sizes", "sorted_indices", "dropout_mask", "zoneout_mask",
           "recurrent_mask", "num_layers", "proj_size"});
  text += ", *";
  declare({"cell", "backend", "bias", "bidirectional", "reverse", "layer_norm", "peephole", "input_forget",
           "reset_after", "nonlinearity", "activations", "clip", "zoneout", "return_output", "return_states"});
  for (const Argument& argument : argument_table()) {
    if (argument.has(kOfEngines)) declare({argument.name});
  }
  return text + ")";
}

TORCH_LIBRARY_FRAGMENT(torch_rnn, library) {
  const std::string arguments = scan_arguments();
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(c10::str("_scan(", arguments, " -> Tensor[]").c_str(), tags);
  library.def(c10::str("_scan_and_save(", arguments, " -> (Tensor[], Tensor[])").c_str(), tags);
  const char* backward_arguments = "Tensor?[] result_grads, Tensor[] saved, bool[] wanted, ";
  library.def(c10::str("_scan_backward(", backward_arguments, arguments, " -> Tensor[]").c_str(), tags);
  using torch::CppFunction;
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl("_scan", torch::dispatch(key, CppFunction::makeFromBoxedFunction<scan>()));
    library.impl("_scan_and_save", torch::dispatch(key, CppFunction::makeFromBoxedFunction<scan_and_save>()));
    library.impl("_scan_backward", torch::dispatch(key, CppFunction::makeFromBoxedFunction<scan_backward>()));
  }
}

}  // namespace

Tensors scan_packed_for_cudnn(Call call, const Tensor& weight_buffer) {
  Job job(std::move(call));
  job.cudnn_weights = weight_buffer;
  return infer(std::move(job));
}

const c10::OperatorHandle& scan_operator() {
  static const auto op = find_operator("torch_rnn::_scan");
  return op;
}

const c10::OperatorHandle& scan_and_save_operator() {
  static const auto op = find_operator("torch_rnn::_scan_and_save");
  return op;
}

const c10::OperatorHandle& scan_backward_operator() {
  static const auto op = find_operator("torch_rnn::_scan_backward");
  return op;
}

}  // namespace torch_rnn
