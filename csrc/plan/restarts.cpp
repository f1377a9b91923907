#include "plan/restarts.h"

#include <ATen/ops/where.h>

#include <cstring>

namespace torch_rnn {
namespace {

bool flag_at(const Tensor& flags, int64_t row) { return flags.const_data_ptr<bool>()[row * flags.stride(0)]; }

void copy_states(at::TensorList to, at::TensorList from) {
  for (size_t index = 0; index < to.size(); ++index) {
    if (to[index].is_cpu()) {
      std::memcpy(to[index].mutable_data_ptr(), from[index].const_data_ptr(), to[index].nbytes());
    } else {
      to[index].copy_(from[index]);
    }
  }
}

}  // namespace

Restarts::Restarts(const Plan::Core& core) : core_(core) {
  core.add_states(initial_, core.limits.batch_size);
  core.add_states(working_, core.limits.batch_size);
  core.write_initial_state(initial_);
}

void Restarts::restart(at::TensorList states, const Tensor& reset, const Tensor& mask) const {
  const int64_t rows = core_.limits.batch_size;
  for (size_t index = 0; index < states.size(); ++index) {
    const Tensor &state = states[index], &initial = initial_[index];
    if (!state.is_cpu()) {
      const Tensor chosen = (mask.defined() ? reset.logical_and(mask) : reset).unsqueeze(1);
      state.view({rows, -1}).copy_(at::where(chosen, initial.view({rows, -1}), state.view({rows, -1})));
      continue;
    }
    const size_t bytes = state.nbytes() / rows;
    for (int64_t row = 0; row < rows; ++row) {
      if (!flag_at(reset, row) || (mask.defined() && !flag_at(mask, row))) continue;
      std::memcpy(static_cast<char*>(state.mutable_data_ptr()) + row * bytes,
                  static_cast<const char*>(initial.const_data_ptr()) + row * bytes, bytes);
    }
  }
}

void Restarts::run(const PlanJob& job, PlanWorkspace& workspace) const {
  copy_states(working_, job.initial);
  if (job.layout.is_frame()) {
    restart(working_, job.reset, job.mask);
    core_.run({job.title, job.layout, job.inputs, job.outputs, {}, job.mask, {}, working_, working_}, workspace);
  } else {
    run_in_parts(job, workspace);
  }
  copy_states(job.final, working_);
}

void Restarts::run_in_parts(const PlanJob& job, PlanWorkspace& workspace) const {
  const Tensor reset = job.layout.time_major(job.reset), mask = job.layout.time_major(job.mask);
  // On a GPU each step is a part, since reading the flags would wait for the device.
  const Tensor has_reset = reset.is_cpu() ? reset.any(1) : Tensor();
  for (int64_t begin = 0, end = 1; begin < job.layout.steps; begin = end++) {
    while (end < job.layout.steps && has_reset.defined() && !flag_at(has_reset, end)) ++end;
    InputLayout layout = job.layout;
    layout.steps = end - begin;
    const auto part_of = [&](const Tensor& whole) {
      return whole.defined() ? whole.slice(layout.step_axis, begin, end) : whole;
    };
    Tensors inputs, outputs;
    std::ranges::transform(job.inputs, std::back_inserter(inputs), part_of);
    std::ranges::transform(job.outputs, std::back_inserter(outputs), part_of);
    restart(working_, reset[begin], mask.defined() ? mask[begin] : mask);
    core_.run({job.title, layout, inputs, outputs, {}, part_of(job.mask), {}, working_, working_}, workspace);
  }
}

}  // namespace torch_rnn
