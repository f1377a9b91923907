#include "cuda/persistent.h"

#include <c10/core/DeviceGuard.h>

#include <bit>

#include "common/memo.h"
#include "cuda/runtime/disk_cache.h"

namespace torch_rnn::cuda {
namespace {

using codegen::Buffer, codegen::Configuration, codegen::Kernel, codegen::LaunchPlan, codegen::Type;
using device::Transport;

constexpr int kTrialTeams = 2;

device::Math math_of(const Tensor& input, bool uses_tf32) {
  if (input.scalar_type() == at::kFloat) return uses_tf32 ? device::Math::kTf32 : device::Math::kFloat32;
  return input.scalar_type() == at::kHalf ? device::Math::kFloat16 : device::Math::kBFloat16;
}

std::string digest_of_plan(const LaunchPlan& plan) {
  std::ostringstream text;
  const auto add = [&text](const auto&... words) { ((text << words << ' '), ...); };
  const auto add_place = [&](const codegen::Place& each) {
    add(int{each.buffer.kind}, each.buffer.index, each.offset);
  };
  add(device_headers_digest());
  for (const auto& task : plan.tasks) {
    if (const auto* kernel = std::get_if<Kernel>(&task)) {
      add(kernel->source);
      continue;
    }
    const auto& [target, matrix, narrow, wide, adds] = std::get<codegen::Multiplication>(task);
    add(static_cast<int>(target), matrix.weight, matrix.first_row, matrix.parts, matrix.units, matrix.depth,
        matrix.blocks, adds);
    add_place(narrow);
    add_place(wide);
  }
  for (const LaunchPlan::VectorGradient& each : plan.vector_gradients) {
    add_place(each.to);
    add(each.task, each.column);
  }
  return digest_of(text.str());
}

struct Request {
  const Gpu* gpu;
  std::array<std::shared_ptr<const step::Step>, 2> steps;
  Configuration configuration;

  size_t hash() const { return std::hash<const step::Step*>()(steps[0].get()) + configuration.rows; }
  bool operator==(const Request&) const = default;
};

Configuration configuration_of(std::span<const Pass> directions, const Products& products) {
  constexpr int64_t kFewestRows = 8, kMostRows = 4096;  // beyond these the best tiling stays the same
  const Pass& first = directions.front();
  Configuration configuration{
      .device = products.gpu.device(),
      .math = math_of(first.input(), products.uses_tf32),
      .backward = first.backward,
      .saves = !first.backward && first.records.defined(),
      .has_flags = first.active.defined() || first.reset.defined() || first.record_index.defined(),
      .is_packed = first.record_index.defined() && first.records.defined(),
      .directions = static_cast<int>(directions.size()),
      .rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp(first.rows(), kFewestRows, kMostRows))),
      .tiling = forced_tiling()};
  const auto type_of = [&](const Tensor& tensor) {
    if (!tensor.defined() || tensor.scalar_type() == first.input().scalar_type()) return Type::kStored;
    return tensor.scalar_type() == at::kBool ? Type::kBool : Type::kFloat32;
  };
  std::ranges::transform(first.inputs, std::back_inserter(configuration.inputs), type_of);
  std::ranges::transform(first.outputs, std::back_inserter(configuration.outputs), type_of);
  // The kernels of both directions must be alike, so each computes what either wants.
  for (const Pass& pass : directions) configuration.wanted |= first.backward ? pass.wanted() : step::Wanted();
  return configuration;
}

}  // namespace

// One call's way through the plans of some directions, which differ in their arguments alone.
class PersistentKernels::Runner {
 public:
  Runner(std::span<const Pass> passes, std::span<const Direction> directions, const Products& products, bool is_trial)
      : first_(passes.front()), functions_(directions.front().functions), products_(products), is_trial_(is_trial) {
    for (size_t index = 0; index < passes.size(); ++index) {
      Side& side = sides_.emplace_back(Side{passes[index], directions[index].plan});
      side.sums.resize(side.plan.tasks.size());
      for (const auto [type, columns] : side.plan.scratch) {
        const std::array sizes{first_.steps(), first_.rows(), columns};
        side.scratch.push_back(type == Type::kStored ? first_.stored(sizes) : first_.sums(sizes));
      }
    }
  }

  void run() {
    const LaunchPlan& plan = sides_.front().plan;
    for (size_t task = 0; task < plan.tasks.size(); ++task) {
      if (std::holds_alternative<Kernel>(plan.tasks[task])) {
        launch(task);
      } else {
        for (const Side& side : sides_) multiply(side, std::get<codegen::Multiplication>(plan.tasks[task]));
      }
    }
    sum_vector_gradients();
    for (const Side& side : sides_) {
      for (size_t weight = 0; weight < side.pass.weight_grads.size(); ++weight) {
        const Tensor& grad = side.pass.weight_grads[weight];
        if (grad.defined() && grad.dim() > 1 && !side.pass.step->weights[weight].differentiable) grad.zero_();
      }
    }
  }

 private:
  struct Side {
    const Pass& pass;
    const LaunchPlan& plan;
    Tensors scratch{}, sums{};  // the second for each task
  };

  static const Tensor& tensor_of(const Side& side, Buffer buffer, size_t task = 0) {
    switch (buffer.kind) {
      case Buffer::kInput: return side.pass.inputs[buffer.index];
      case Buffer::kOutput: return side.pass.outputs[buffer.index];
      case Buffer::kRecords: return side.pass.records;
      case Buffer::kScratch: return side.scratch[buffer.index];
      case Buffer::kContext: return side.pass.contexts[buffer.index];
      case Buffer::kWeight: return side.pass.weights[buffer.index];
      case Buffer::kFirstState: return side.pass.first_states[buffer.index];
      case Buffer::kLastState: return side.pass.last_states[buffer.index];
      default: return side.sums[task];
    }
  }

  static device::Array array_of(const Pass& pass, const Tensor& tensor) {
    if (!tensor.defined()) return {};
    const bool falls = tensor.dim() > 2 && pass.runs_backwards != pass.backward;
    const int64_t time_stride = tensor.dim() > 2 ? tensor.stride(0) : 0;
    return {address(tensor, falls ? pass.steps() - 1 : 0), falls ? -time_stride : time_stride,
            tensor.dim() > 1 ? tensor.stride(-2) : 0, tensor.stride(-1), tensor.scalar_type() == at::kFloat};
  }

  void multiply(const Side& side, const codegen::Multiplication& task) const {
    const Pass& pass = side.pass;
    const Tensor& weights =
        (task.target == Target::kMatrixGradient ? pass.weight_grads : pass.weights)[task.matrix.weight];
    const Tensor &narrow = tensor_of(side, task.narrow.buffer), &wide = tensor_of(side, task.wide.buffer);
    if (!weights.defined() || !narrow.defined()) return;  // only the other direction wants this gradient
    const bool adds = task.adds || (pass.adds_to_first_output && task.narrow.buffer == Buffer{Buffer::kOutput, 0});
    for_each_gemm(task.target, task.matrix, {narrow, task.narrow.offset, narrow.size(-1)},
                  {wide, task.wide.offset, wide.size(-1)}, weights, pass.steps() * pass.rows(), adds,
                  [this](const Gemm& gemm) { products_.run(gemm); });
  }

  void launch(size_t task) {
    const auto& kernel = std::get<Kernel>(sides_.front().plan.tasks[task]);
    const codegen::Tiling& tiling = kernel.tiling;
    const bool is_grid = tiling.transport == Transport::kGrid;
    const bool has_passes = kernel.most_teams < INT32_MAX;
    const int64_t most_teams =
        is_trial_ && has_passes ? std::min<int64_t>(kernel.most_teams, kTrialTeams) : kernel.most_teams;
    const int64_t row_sets = divide_up(first_.rows(), kernel.team_rows);
    const int64_t lanes =
        kernel.has_states ? 1 : std::min(is_trial_ ? 2 : divide_up(most_teams, row_sets), first_.steps());
    const int64_t teams = std::min(row_sets * lanes, most_teams), sides = std::ssize(sides_);
    const Tensor exchange =
        is_grid ? first_.input().new_zeros({sides * kernel.heads * teams * kernel.exchange_words}, at::kLong)
                : Tensor();

    device::Arguments<device::kMostArrays> arguments{.steps = static_cast<int>(first_.steps()),
                                                     .rows = static_cast<int>(first_.rows()),
                                                     .teams = static_cast<int>(teams),
                                                     .time_lanes = static_cast<int>(lanes),
                                                     .active = address<unsigned char>(first_.active),
                                                     .reset = address<unsigned char>(first_.reset),
                                                     .record_index = address<device::Index>(first_.record_index),
                                                     .exchange = address<device::TaggedWord>(exchange),
                                                     .is_trial = is_trial_,
                                                     .runs_backwards = {},
                                                     .constants = {},
                                                     .arrays = {}};
    for (int64_t index = 0; index < sides; ++index) {
      Side& side = sides_[index];
      const std::vector<float>& constants = std::get<Kernel>(side.plan.tasks[task]).constants;
      if (kernel.sum_columns > 0)
        side.sums[task] = first_.sums({teams * std::min(tiling.split, tiling.tiles), kernel.sum_columns});
      arguments.runs_backwards[index] = side.pass.runs_backwards;
      for (size_t each = 0; each < constants.size(); ++each) arguments.constants[each][index] = constants[each];
      for (size_t each = 0; each < kernel.arrays.size(); ++each)
        arguments.arrays[each][index] = array_of(side.pass, tensor_of(side, kernel.arrays[each], task));
    }
    const int cluster = tiling.transport == Transport::kCluster ? tiling.members : 1;
    products_.gpu.launch(
        functions_[task],
        {{tiling.members * teams, kernel.heads, sides}, 32 * tiling.warps(), kernel.shared_bytes, cluster, is_grid},
        &arguments);
  }

  void sum_vector_gradients() const {
    using device::ColumnSums;
    ColumnSums list{};
    int64_t count = 0, widest = 0;
    const auto launch_list = [&] {
      constexpr int kThreads = 32 * ColumnSums::kWarps;
      if (count > 0)
        products_.gpu.launch(functions_.back(), {{divide_up(widest, 32), count, 1}, kThreads, 4 * kThreads}, &list);
      count = widest = 0;
    };
    for (const Side& side : sides_) {
      for (const auto& [to, units, task, column] : side.plan.vector_gradients) {
        const Tensor &grad = side.pass.weight_grads[to.buffer.index], sums = task >= 0 ? side.sums[task] : Tensor();
        if (!grad.defined()) continue;
        list.sums[count++] = {address<float>(sums, 0, column), address(grad, 0, to.offset),
                              task >= 0 ? sums.size(1) : 0,    task >= 0 ? static_cast<int>(sums.size(0)) : 0,
                              static_cast<int>(units),         grad.scalar_type() == at::kFloat};
        widest = std::max(widest, units);
        if (count == ColumnSums::kMost) launch_list();
      }
    }
    launch_list();
  }

  const Pass& first_;
  const std::vector<void*>& functions_;
  const Products& products_;
  const bool is_trial_;
  c10::SmallVector<Side, 2> sides_;
};

std::optional<codegen::Tiling>& forced_tiling() {
  static std::optional<codegen::Tiling> tiling;
  return tiling;
}

const char* persistent_obstacle(const Tensor& input) {
  if (!has_runtime()) return "the persistent kernels need NVIDIA's CUDA";
  if (!has_fused_dtype(input) || input.scalar_type() == at::kDouble)
    return "the persistent kernels take float32, float16 and bfloat16 only";
  const Gpu* gpu = gpu_of(input);
  return gpu != nullptr && gpu->architecture() < 80 ? "the persistent kernels need sm_80 or newer" : nullptr;
}

std::shared_ptr<const PersistentFit> persistent_fit(const std::shared_ptr<const step::Step>& step, const Tensor& input,
                                                    bool uses_tf32, int64_t directions) {
  thread_local Memo<Request, PersistentFit> memo;
  const c10::DeviceGuard on_device(input.device());
  Gpu* gpu = gpu_of(input);
  // The configuration that needs the most room.
  Configuration training{.device = gpu->device(),
                         .math = math_of(input, uses_tf32),
                         .saves = true,
                         .wanted = step::Wanted().set(),
                         .has_flags = true,
                         .directions = static_cast<int>(directions)};
  return memo.find_shared({gpu, {step}, training}, [&]() -> PersistentFit {
    try {
      const std::string forward = digest_of_plan(plan_launches(*step, training));
      training.backward = true;
      return {"", forward + digest_of_plan(plan_launches(*step, training))};
    } catch (const codegen::Unsupported& reason) {
      return {std::string("the persistent kernels do not take it: ") + reason.what(), ""};
    }
  });
}

std::shared_ptr<const PersistentKernels> PersistentKernels::find(std::span<const Pass> directions,
                                                                 const Products& products) {
  thread_local Memo<Request, PersistentKernels> memo;
  constexpr int64_t kMostSize = 1 << 30;
  if (std::max(directions.front().steps(), directions.front().rows()) > kMostSize)
    throw codegen::Unsupported("the call has more than 2^30 steps or rows");
  const Request request{
      &products.gpu, {directions.front().step, directions.back().step}, configuration_of(directions, products)};
  return memo.find_shared(request, [&] { return PersistentKernels(directions, request.configuration); });
}

PersistentKernels::PersistentKernels(std::span<const Pass> directions, const Configuration& configuration)
    : math_(configuration.math) {
  for (const Pass& pass : directions) {
    directions_.push_back({plan_launches(*pass.step, configuration)});
    const std::string own = digest_of_plan(directions_.back().plan);
    is_joint_ = digest_.empty() || digest_ == own;
    digest_ += own;
  }
}

int64_t PersistentKernels::trial_steps() const {
  int64_t steps = 4;
  for (const auto& task : directions_.front().plan.tasks) {
    if (const auto* kernel = std::get_if<Kernel>(&task)) steps = std::max<int64_t>(steps, kernel->tiling.stages + 1);
  }
  return steps;
}

int64_t PersistentKernels::trial_rows() const {
  int64_t rows = 0;
  for (const auto& task : directions_.front().plan.tasks) {
    if (const auto* kernel = std::get_if<Kernel>(&task)) rows = std::max<int64_t>(rows, kernel->team_rows);
  }
  return kTrialTeams * rows + 3;
}

void PersistentKernels::run(std::span<const Pass> directions, const Products& products, bool is_trial) const {
  std::unique_lock lock(*loading_);
  for (const auto& [plan, functions] : directions_) {
    if (!functions.empty()) continue;
    std::vector<void*> loaded;
    for (const auto& task : plan.tasks) {
      const auto* kernel = std::get_if<Kernel>(&task);
      loaded.push_back(kernel != nullptr ? products.gpu.function(kernel->name, kernel->source) : nullptr);
    }
    if (!plan.vector_gradients.empty())
      loaded.push_back(products.gpu.function("sum_columns", codegen::column_sums_source(math_)));
    functions = std::move(loaded);
  }
  lock.unlock();
  const size_t together = is_joint_ ? directions.size() : 1;
  for (size_t first = 0; first < directions.size(); first += together)
    Runner(directions.subspan(first, together), std::span(directions_).subspan(first, together), products, is_trial)
        .run();
}

void pass_states_through(std::span<const Pass> directions) {
  for (const Pass& pass : directions) {
    for (size_t state = 0; state < pass.last_states.size(); ++state) {
      const Tensor &first = pass.first_states[state], &last = pass.last_states[state];
      if (last.defined()) first.defined() ? last.copy_(first) : last.zero_();
    }
    for (const Tensor& grad : pass.weight_grads) {
      if (grad.defined()) grad.zero_();
    }
  }
}

}  // namespace torch_rnn::cuda
