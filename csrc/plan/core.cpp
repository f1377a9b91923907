#include "plan/core.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros.h>

#include "cpu/tensors.h"
#include "cuda/cudnn.h"
#include "ops/backend.h"
#include "ops/fused.h"
#include "ops/run.h"

namespace torch_rnn {
namespace {

// Engines read memory, so a tensor must have its own.
void check_real(const Checker& check, const Name& name, const Tensor& tensor) {
  check.dense(name, tensor);
  TORCH_CHECK(!tensor.key_set().has_any(at::kTensorSubclassLike) && tensor.has_storage() && !tensor.is_meta() &&
                  !tensor._is_zerotensor(),
              check.title(), ": ", name,
              " must be a plain tensor with memory of its own; a plan cannot be traced or transformed");
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const auto bytes_of = [](const Tensor& tensor) {
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) last += (tensor.size(axis) - 1) * tensor.stride(axis);
    const auto first = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    return std::pair{first, first + (last + 1) * tensor.element_size()};
  };
  return a.numel() > 0 && b.numel() > 0 && bytes_of(a).first < bytes_of(b).second &&
         bytes_of(b).first < bytes_of(a).second;
}

// Each axis must step over all the axes of smaller stride.
bool may_overlap_itself(const Tensor& tensor) {
  for (int64_t axis = 0; axis < tensor.dim() && tensor.numel() > 0; ++axis) {
    int64_t inner = 0;
    for (int64_t other = 0; other < tensor.dim(); ++other) {
      if (other != axis && tensor.stride(other) <= tensor.stride(axis))
        inner += (tensor.size(other) - 1) * tensor.stride(other);
    }
    if (tensor.size(axis) > 1 && tensor.stride(axis) <= inner) return true;
  }
  return false;
}

Tensor time_major(const Tensor& tensor, const InputLayout& layout) {
  return tensor.dim() == 2 ? tensor.unsqueeze(0) : tensor.transpose(0, layout.step_axis);
}

void check_storage_dtype(const Options& options, at::TensorList weights, at::ScalarType stored) {
  const at::ScalarType own = weights.front().scalar_type();
  TORCH_CHECK_VALUE(has_fused_dtype(weights.front()),
                    "Plan: the layer must be float64, float32, float16 or bfloat16, got ", dtype_name(own));
  const bool is_narrow = stored == at::kHalf || stored == at::kBFloat16;
  TORCH_CHECK_VALUE(stored == own || (own == at::kFloat && is_narrow), "Plan: dtype must be the layer's, ",
                    dtype_name(own), ", or float16 or bfloat16 for a float32 layer, got ", dtype_name(stored));
  for (int64_t index = 0; index < std::ssize(weights) && stored != own; ++index) {
    TORCH_CHECK_VALUE(weights[index].to(stored).isinf().equal(weights[index].isinf()), "Plan: dtype ",
                      dtype_name(stored), " cannot hold the largest values of ", Name("weights", index, &options));
  }
}

}  // namespace

Plan::Core::Core(const LayerOptions& layer, at::TensorList weights, const PlanOptions& limits)
    : options{layer}, limits(limits), states_(options.shape().states) {
  constexpr int64_t kMostRows = 1 << 24, kMostTokens = int64_t{1} << 36;  // keep sizes in bytes far from overflow
  TORCH_CHECK_VALUE(limits.batch_size > 0 && limits.batch_size <= kMostRows, "Plan: batch_size must lie in [1, ",
                    kMostRows, "], got ", limits.batch_size);
  TORCH_CHECK_VALUE(limits.max_steps > 0 && limits.max_steps <= kMostTokens / limits.batch_size,
                    "Plan: max_steps must lie in [1, ", kMostTokens / limits.batch_size, "], got ", limits.max_steps);
  const PlanMode mode;
  Call call;
  call.options = options;
  call.weights = weights.vec();
  units_ = check_weights(call);
  for (int64_t index = 0; index < std::ssize(weights); ++index)
    check_real(checker_for(call), {"weights", index, &options}, weights[index]);
  like_ = at::empty({0}, weights.front().options());
  const at::ScalarType stored = this->limits.dtype.emplace(limits.dtype.value_or(dtype()));
  check_storage_dtype(options, weights, stored);

  for (const Tensor& weight : weights)
    weights_.push_back(weight.detach().to(stored, false, true, at::MemoryFormat::Contiguous));
  const InputLayout largest{limits.max_steps, limits.batch_size, 0, 1};
  const Tensor probe = weights_.front().new_empty({1}).expand({largest.steps, largest.rows, units_.inputs});
  call = call_of(probe, largest, {});
  const Engine engine = choose_engine(call).engine;
  backend = backend_name(engine);
  // Only the longest calls of a plan may be too long for cuDNN.
  call.input = call.input.narrow(0, 0, 1);
  if (cuda::is_on_gpu(probe) && choose_engine(call).engine == Engine::kCudnn) {
    cuda::PackedWeights packed = cuda::pack_for_cudnn(call, units_);
    cudnn_weights_ = std::move(packed.buffer);
    weights_ = std::move(packed.weights);
  }
  if (engine != Engine::kCpu) return;
  weights_.clear();
  Tensors resolved;
  for (const Tensor& weight : weights) resolved.push_back(weight.detach().resolve_neg());
  frozen_ = cpu::FrozenStack::make(describe(options, units_), resolved, stored);
}

InputLayout Plan::Core::check_input(const char* title, const Tensor& input) const {
  const Checker check = checker(title);
  check_real(check, "input", input);
  check.device("input", input);
  check.dtype("input", input, dtype());
  TORCH_CHECK((input.dim() == 2 || input.dim() == 3) && input.size(-1) == units_.inputs, title,
              ": input must have shape ", options.batch_first ? "[batch, steps, " : "[steps, batch, ", units_.inputs,
              "] or [batch, ", units_.inputs, "], got ", input.sizes());
  const int64_t step_axis = input.dim() == 3 && options.batch_first ? 1 : 0,
                row_axis = input.dim() == 3 ? 1 - step_axis : 0;
  const InputLayout layout{input.dim() == 3 ? input.size(step_axis) : 1, input.size(row_axis), step_axis, row_axis};
  TORCH_CHECK(layout.steps <= limits.max_steps, title, ": input must have at most ", limits.max_steps,
              " steps (max_steps), got ", layout.steps);
  TORCH_CHECK(layout.rows <= limits.batch_size, title, ": input must have at most ", limits.batch_size,
              " rows (batch_size), got ", layout.rows);
  return layout;
}

void Plan::Core::check_states(const char* title, const char* name, at::TensorList states, int64_t rows) const {
  TORCH_CHECK(std::ssize(states) == states_, title, ": ", name, " must be ",
              states_ == 1 ? "one tensor" : "a pair (h, c)", ", got ", states.size(),
              states.size() == 1 ? " tensor" : " tensors");
  const Checker check = checker(title);
  for (int64_t state = 0; state < states_; ++state) {
    const Name each(name, states_ == 1 ? -1 : state);
    check_real(check, each, states[state]);
    check.shape(each, states[state], {options.scans(), rows, units_.of_state(state)},
                "layers × directions, batch, hidden");
    check.device(each, states[state]);
    if (states[state].scalar_type() != state_dtype()) check.dtype(each, states[state], dtype());
  }
}

Tensor Plan::Core::output_for(const char* title, const Tensor& input, at::TensorList hx, const Tensor& out) const {
  const int64_t outputs = options.directions() * units_.outputs;
  const std::array<int64_t, 3> all_sizes{input.size(0), input.size(-2), outputs};
  const at::IntArrayRef sizes = at::IntArrayRef(all_sizes).slice(3 - input.dim());
  if (!out.defined())
    return frozen_ ? Tensor(at::detail::empty_cpu(sizes, dtype())) : at::empty(sizes, like_.options());
  const Checker check = checker(title);
  check_real(check, "out", out);
  check.values("out", out, c10::fromIntArrayRefKnownNonNegative(sizes), "as the input, with the layer's outputs last");
  TORCH_CHECK(!out.requires_grad(), title, ": out must not require grad, since a plan has no gradients");
  TORCH_CHECK(!may_overlap(out, input), title, ": out must not overlap the input, nor lie between its elements");
  for (const Tensor& state : hx) TORCH_CHECK(!may_overlap(out, state), title, ": out must not overlap hx");
  TORCH_CHECK(!may_overlap_itself(out), title, ": out must not overlap itself, got shape ", out.sizes(),
              " with strides ", out.strides());
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(), title,
              ": out was made in inference mode, and can be written only there");
  if (!out.is_inference()) out.unsafeGetTensorImpl()->bump_version();
  return out;
}

Tensors Plan::Core::make_states(int64_t rows) const {
  Tensors states;
  states.reserve(states_ + 1);  // `Plan::run` adds the output
  for (int64_t state = 0; state < states_; ++state) {
    const std::array sizes{options.scans(), rows, units_.of_state(state)};
    states.push_back(frozen_ ? Tensor(at::detail::empty_cpu(sizes, state_dtype()))
                             : at::empty(sizes, like_.options().dtype(state_dtype())));
  }
  return states;
}

Call Plan::Core::call_of(const Tensor& input, const InputLayout& layout, at::TensorList initial) const {
  const at::TensorOptions stored = weights_.front().options();
  Call call;
  call.options = options;
  call.options.batch_first = false;
  call.weights = weights_;
  call.input = time_major(input, layout).to(stored);
  for (int64_t state = 0; state < states_; ++state) {
    call.hx.push_back(initial.empty() ? at::zeros({options.scans(), layout.rows, units_.of_state(state)}, stored)
                                      : initial[state].to(stored));
  }
  return call;
}

void Plan::Core::run(const Tensor& input, const InputLayout& layout, at::TensorList initial, const Tensor& lengths,
                     const Tensor& output, at::TensorList final, cpu::Workspace& workspace) const {
  if (!frozen_) {
    Call call = call_of(input, layout, initial);
    call.lengths = lengths;
    const Tensors results = cudnn_weights_.defined() ? scan_packed_for_cudnn(call, cudnn_weights_)
                                                     : run_scan(call, units_, choose_engine(call).engine);
    time_major(output, layout).copy_(results.front());
    for (int64_t state = 0; state < states_; ++state) final[state].copy_(results[1 + state]);
    return;
  }
  const Tensor dense_input = cpu::with_dense_rows(input.is_neg() ? input.resolve_neg() : input);
  const bool direct = cpu::has_dense_rows(output) && !output.is_neg();
  const Tensor dense_output = direct ? output : at::empty(output.sizes(), output.options());
  frozen_->run({dense_input, dense_output, layout.steps, layout.rows, layout.step_axis, layout.row_axis, initial, final,
                cpu::data_of<const int64_t>(lengths)},
               workspace);
  if (!direct) output.copy_(dense_output);
}

cpu::Workspace Plan::Core::make_workspace() const {
  return frozen_ ? frozen_->make_workspace(limits.max_steps, limits.batch_size) : cpu::Workspace{};
}

int64_t Plan::Core::persistent_bytes() const {
  int64_t bytes = frozen_ ? frozen_->weight_bytes() : 0;
  for (const Tensor& weight : weights_) bytes += static_cast<int64_t>(weight.nbytes());
  return bytes;
}

int64_t Plan::Core::temporary_bytes() const {
  return frozen_ ? frozen_->workspace_bytes(limits.max_steps, limits.batch_size) : 0;
}

}  // namespace torch_rnn
