#include "cuda/stepwise.h"

#include <ATen/ops/cat.h>

#include "cuda/book.h"
#include "cuda/carried.h"

namespace torch_rnn::cuda {
namespace {

using step::Home;

std::shared_ptr<const Script> script_of(const Pass& pass) {
  if (!pass.backward) return forward_script(pass.step, pass.records.defined());
  return backward_script(pass.step, pass.wanted(), pass.adds_to_first_output);
}

// A product with addresses, at time 0.
struct TimedGemm {
  Gemm gemm;
  int64_t a_bytes, c_bytes;  // between times
};

// One pass through its script. Only `run` takes memory that grows with the length.
class ScriptRunner {
 public:
  ScriptRunner(const Pass& pass, const Products& products, Chores& chores)
      : pass_(pass),
        products_(products),
        script_(script_of(pass)),
        lanes_(std::clamp<int64_t>(divide_up(kBlocksToFillAGpu, std::max<int64_t>(pass.rows(), 1)), 1,
                                   std::max<int64_t>(pass.steps(), 1))),
        carried_(pass, sums_outside_steps() ? lanes_ : 1, chores),
        tensors_(script_->buffers.size()) {
    for (const auto& [state, buffer] : script_->copies_of_states)
      carried_.copy_first_state(state, tensor_at(buffer), chores);
  }

  void run() {
    if (!pass_.has_tokens()) return;
    for (int index = 0; index < std::ssize(tensors_); ++index)
      arrays_.push_back(array_of(script_->buffers[index], tensor_at(index)));
    for (const std::vector<int>& stack : script_->stacks) {
      Tensors members;
      for (const int weight : stack) members.push_back(pass_.weights[weight]);
      stacks_.push_back(at::cat(members));
    }
    book_.emplace(*script_, arrays_, pass_.input());
    run_on_all_tokens(script_->before);
    run_steps();
    run_on_all_tokens(script_->after);
    tensors_.clear();
  }

  void finish(Chores& chores) const { carried_.finish(chores); }

 private:
  static constexpr int64_t kBlocksToFillAGpu = 1024;
  using Bound = std::vector<std::variant<Round, Interpretation, TimedGemm>>;

  bool sums_outside_steps() const {
    return std::ranges::any_of(script_->buffers, [](const Script::Buffer& buffer) {
      return buffer.home == Home::kVectorSum && buffer.has_tokens;
    });
  }

  const Tensor& tensor_at(int buffer) {
    if (!tensors_[buffer].defined()) tensors_[buffer] = tensor_for(script_->buffers[buffer]);
    return tensors_[buffer];
  }

  Tensor tensor_for(const Script::Buffer& buffer) {
    switch (buffer.home) {
      case Home::kInput: {
        const Tensor& input = pass_.inputs[buffer.index];
        return buffer.is_factor ? input.to(pass_.input().scalar_type()) : input;
      }
      case Home::kOutput: return pass_.outputs[buffer.index];
      case Home::kContext: return pass_.contexts[buffer.index];
      case Home::kState: return carried_.states[buffer.index];
      case Home::kVector: return pass_.weights[buffer.index];
      case Home::kVectorSum: return carried_.shares[buffer.index];
      case Home::kRecord: return pass_.records;
      default: break;
    }
    if (buffer.is_idle) return {};
    if (buffer.is_by_lane) return pass_.sums({lanes_ * pass_.rows(), buffer.units});
    if (buffer.whole >= 0) return tensor_at(buffer.whole).narrow(-1, buffer.column, buffer.parts * buffer.units);
    const std::array sizes{pass_.steps(), pass_.rows(), buffer.parts * buffer.units};
    const auto shape = at::IntArrayRef(sizes).slice(buffer.has_tokens ? 0 : 1);
    return buffer.is_factor ? pass_.stored(shape) : pass_.sums(shape);
  }

  Array array_of(const Script::Buffer& buffer, const Tensor& tensor) const {
    Array array{};
    array.data = address(tensor);
    if (array.data == nullptr) return array;
    const at::ScalarType dtype = tensor.scalar_type();
    array.type = dtype == at::kBool                     ? Array::kBool
                 : dtype == pass_.input().scalar_type() ? Array::kStored
                                                        : Array::kSums;
    array.unit_stride = tensor.stride(-1) == 0 ? 0 : 1;
    if (buffer.home == Home::kRecord) {
      const int64_t bytes = tensor.element_size();
      array.data = address(tensor, 0, record_offset(*pass_.step, buffer.index, bytes));
      array.rows = Array::kByRecord;
      array.row_stride = tensor.size(-1);
      array.part_stride = step::padded_units(buffer.units, bytes);
      return array;
    }
    if (buffer.bias_weight >= 0) array.bias = address(pass_.weights[buffer.bias_weight], buffer.bias_offset);
    array.rows = buffer.home == Home::kVectorSum || buffer.is_by_lane ? Array::kByLane : Array::kByToken;
    array.time_stride = tensor.dim() > 2 ? tensor.stride(0) : 0;
    array.row_stride = tensor.dim() > 1 ? tensor.stride(-2) : 0;
    array.part_stride = buffer.units;
    return array;
  }

  Tokens tokens() const {
    return {storage_of(pass_.input()), pass_.rows(), address<uint8_t>(pass_.active),
            address<int64_t>(pass_.record_index)};
  }

  Round bind(const Script::Launch& launch) const {
    Round round = launch.round;
    static_cast<Tokens&>(round) = tokens();
    round.lanes = 1;
    for (size_t index = 0; index < launch.buffers.size(); ++index) round.arrays[index] = arrays_[launch.buffers[index]];
    return round;
  }

  // For one step, at time 0.
  Interpretation bind(const Script::Reading& reading) const {
    Interpretation job = book_->open_at(reading);  // NOLINT(bugprone-unchecked-optional-access): run makes it first
    static_cast<Tokens&>(job) = tokens();
    job.times = job.lanes = 1;
    job.direction = direction();
    job.steps = pass_.steps();
    job.reset = address<uint8_t>(pass_.reset);
    return job;
  }

  int64_t direction() const { return pass_.runs_backwards != pass_.backward ? -1 : 1; }

  // Products meet only contiguous tensors and their columns.
  Columns columns_at(Script::Place place) const {
    const Script::Buffer& buffer = script_->buffers[place.buffer];
    return {tensors_[place.buffer], place.part * buffer.units,
            tensors_[buffer.whole >= 0 ? buffer.whole : place.buffer].size(-1)};
  }

  int64_t bytes_between_times(Script::Place place) const {
    return arrays_[place.buffer].time_stride * tensors_[place.buffer].element_size();
  }

  void bind(const Script::Multiplication& task, int64_t tokens, Bound& bound) const {
    const int weight = task.matrix.weight;
    const Tensors& own = task.target == Target::kMatrixGradient ? pass_.weight_grads : pass_.weights;
    const Tensor& weights = weight < std::ssize(own) ? own[weight] : stacks_[weight - own.size()];
    const Script::Place from = task.target == Target::kWide ? task.narrow : task.wide;
    const Script::Place to = task.target == Target::kWide ? task.wide : task.narrow;
    for_each_gemm(task.target, task.matrix, columns_at(task.narrow), columns_at(task.wide), weights, tokens, task.adds,
                  [&](const Gemm& gemm) {
                    bound.emplace_back(TimedGemm{gemm, bytes_between_times(from), bytes_between_times(to)});
                  });
  }

  Bound bind(const Script::Tasks& tasks, int64_t tokens) const {
    Bound bound;
    bound.reserve(tasks.size());
    for (const auto& task : tasks) {
      std::visit(step::Overloaded{[&](const auto& launch) { bound.emplace_back(bind(launch)); },
                                  [&](const Script::Multiplication& each) { bind(each, tokens, bound); }},
                 task);
    }
    return bound;
  }

  void run_on_all_tokens(const Script::Tasks& tasks) const {
    for (auto& task : bind(tasks, pass_.steps() * pass_.rows())) {
      if (auto* round = std::get_if<Round>(&task)) {
        round->end = pass_.steps();
        round->lanes = lanes_;
        launchers()->round(*round);
      } else if (auto* job = std::get_if<Interpretation>(&task)) {
        job->times = pass_.steps();
        job->direction = 1;
        job->lanes = lanes_;
        job->reset = nullptr;
        launchers()->interpret(*job);
      } else {
        products_.run(std::get<TimedGemm>(task).gemm);
      }
    }
  }

  void run_at(Bound& tasks, int64_t time, int64_t next_time = -1) const {
    for (auto& task : tasks) {
      if (auto* round = std::get_if<Round>(&task)) {
        round->time = time;
        round->end = time + 1;
        round->next_time = next_time;
        round->reset = next_time >= 0 ? address<uint8_t>(pass_.reset, std::max(time, next_time)) : nullptr;
        launchers()->round(*round);
      } else if (auto* job = std::get_if<Interpretation>(&task)) {
        job->time = time;
        launchers()->interpret(*job);
      } else {
        auto [gemm, a_bytes, c_bytes] = std::get<TimedGemm>(task);
        gemm.a.data = static_cast<char*>(gemm.a.data) + time * a_bytes;
        gemm.c.data = static_cast<char*>(gemm.c.data) + time * c_bytes;
        products_.run(gemm);
      }
    }
  }

  void run_steps() const {
    const int64_t rows = pass_.rows(), steps = pass_.steps();
    Bound opening = bind(script_->opening, rows), middle = bind(script_->middle, rows);
    Bound turning = bind(script_->turning, rows), closing = bind(script_->closing, rows);
    const int64_t direction = this->direction();
    int64_t time = direction > 0 ? 0 : steps - 1;
    // Without a product no row ever waits for another, and one launch takes all steps.
    if (auto* job = std::get_if<Interpretation>(&closing.front()); job != nullptr && middle.empty()) {
      job->times = steps;
      return run_at(closing, time);
    }
    run_at(opening, time);
    for (int64_t done = 1; done <= steps; ++done, time += direction) {
      run_at(middle, time);
      done < steps ? run_at(turning, time, time + direction) : run_at(closing, time);
    }
  }

  const Pass& pass_;
  const Products& products_;
  const std::shared_ptr<const Script> script_;
  const int64_t lanes_;  // of the launches outside the steps
  const Carried carried_;
  Tensors tensors_;  // of each buffer, as are the arrays
  std::vector<Array> arrays_;
  Tensors stacks_;
  std::optional<Book> book_;
};

}  // namespace

const char* stepwise_obstacle(const Tensor& input) {
  if (launchers() == nullptr) return "this build has no precompiled CUDA kernels; `python -m torch_rnn.check` says why";
  if (!has_fused_dtype(input)) return "the CUDA kernels take float64, float32, float16 and bfloat16 only";
  if (!has_kernels_for(input))
    return "this build has no precompiled CUDA kernels for this GPU; rebuild with it in TORCH_CUDA_ARCH_LIST, if nvcc "
           "supports it";
  const Gpu* gpu = gpu_of(input);
  if (gpu != nullptr && gpu->architecture() < 80 && input.scalar_type() == at::kBFloat16)
    return "the CUDA kernels need sm_80 or newer for bfloat16";
  return nullptr;
}

void run_stepwise(std::span<const Pass> directions, const Products& products) {
  Chores chores;
  std::vector<ScriptRunner> runners;
  runners.reserve(directions.size());
  for (const Pass& pass : directions) runners.emplace_back(pass, products, chores);
  chores.run();
  for (ScriptRunner& runner : runners) runner.run();
  for (const ScriptRunner& runner : runners) runner.finish(chores);
  chores.run();
}

}  // namespace torch_rnn::cuda
