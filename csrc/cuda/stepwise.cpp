#include "cuda/stepwise.h"

#include <ATen/ops/cat.h>

#include "cuda/book.h"
#include "cuda/pass.h"

namespace torch_rnn::cuda {
namespace {

using step::Home;

std::shared_ptr<const Script> script_of(const Pass& pass) {
  if (!pass.backward) return forward_script(pass.step, pass.records.defined());
  step::Wanted wanted;
  size_t index = 0;
  for (const Tensors* grads : {&pass.outputs, &pass.weight_grads}) {
    for (const Tensor& grad : *grads) wanted[index++] = grad.defined();
  }
  return backward_script(pass.step, wanted, pass.adds_to_first_output);
}

// A product with addresses, at time 0.
struct TimedGemm {
  Gemm gemm;
  int64_t a_bytes, c_bytes;  // between times
};

// One pass through its script. Only `run` takes memory that grows with the length.
class ScriptRunner {
 public:
  ScriptRunner(const Pass& pass, const Products& products, bool allows_tf32, Chores& chores)
      : pass_(pass),
        products_(products),
        allows_tf32_(allows_tf32),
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

  // From this column of a place on. Products meet only contiguous tensors and their columns.
  Matrix matrix_at(Script::Place place, int64_t column, int64_t batch_stride) const {
    const Script::Buffer& buffer = script_->buffers[place.buffer];
    const int64_t stride = tensors_[buffer.whole >= 0 ? buffer.whole : place.buffer].size(-1);
    return {address(tensors_[place.buffer], 0, place.part * buffer.units + column), stride, false, batch_stride};
  }

  int64_t bytes_between_times(Script::Place place) const {
    return arrays_[place.buffer].time_stride * tensors_[place.buffer].element_size();
  }

  // A dense matrix takes one product. A block-diagonal one takes one for each part, with a batch of all blocks.
  void bind(const Script::Multiplication& task, int64_t tokens, Bound& bound) const {
    using Target = Script::Multiplication::Target;
    const auto [weight, first_row, parts, units, depth, blocks] = task.matrix;
    if (task.matrix.size() == 0) return;
    const int64_t pieces = blocks > 1 ? parts : 1, lines = parts * units / pieces / blocks;
    const Tensors& own = task.target == Target::kMatrixGradient ? pass_.weight_grads : pass_.weights;
    const Tensor& weights = weight < std::ssize(own) ? own[weight] : stacks_[weight - own.size()];
    const Script::Place from = task.target == Target::kWide ? task.narrow : task.wide;
    const Script::Place to = task.target == Target::kWide ? task.wide : task.narrow;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const Matrix narrow = matrix_at(task.narrow, 0, depth), wide = matrix_at(task.wide, piece * units, lines);
      const Matrix matrix{address(weights, 0, (first_row + piece * units) * depth), depth, false, lines * depth};
      const auto add = [&](const Tensor& result, std::array<int64_t, 3> sizes, Matrix a, Matrix b, Matrix c,
                           bool adds) {
        bound.emplace_back(TimedGemm{{storage_of(pass_.input()), storage_of(result), sizes[0], sizes[1], sizes[2], a, b,
                                      c, adds, allows_tf32_, blocks},
                                     bytes_between_times(from),
                                     bytes_between_times(to)});
      };
      if (task.target == Target::kWide) {
        add(tensors_[to.buffer], {tokens, lines, depth}, narrow, matrix.turned(), wide, task.adds);
      } else if (task.target == Target::kNarrow) {
        add(tensors_[to.buffer], {tokens, depth, lines}, wide, matrix, narrow, task.adds || piece > 0);
      } else {
        add(weights, {lines, depth, tokens}, wide.turned(), narrow, matrix, false);
      }
    }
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
  const bool allows_tf32_;
  const std::shared_ptr<const Script> script_;
  const int64_t lanes_;  // of the launches outside the steps
  const Carried carried_;
  Tensors tensors_;  // of each buffer, as are the arrays
  std::vector<Array> arrays_;
  Tensors stacks_;
  std::optional<Book> book_;
};

void run_passes(std::span<const Pass> directions, const Products& products, bool allows_tf32) {
  Chores chores;
  std::vector<ScriptRunner> runners;
  runners.reserve(directions.size());
  for (const Pass& pass : directions) runners.emplace_back(pass, products, allows_tf32, chores);
  chores.run();
  for (ScriptRunner& runner : runners) runner.run();
  for (const ScriptRunner& runner : runners) runner.finish(chores);
  chores.run();
}

}  // namespace

const char* stepwise_obstacle(const Call& call) {
  if (const char* obstacle = kernels_obstacle(call.input)) return obstacle;
  const Work work = work_of(call, units_of(call));
  for (const auto& layer : work.description->steps) {
    for (const auto& step : layer) {
      if (const char* obstacle = step ? script_obstacle(*step) : nullptr) return obstacle;
    }
  }
  return nullptr;
}

void run_stepwise(std::span<const Pass> directions, const Products& products) {
  run_passes(directions, products, allows_tf32());
}

void run_step(std::span<const Pass> directions, const Products& products) {
  run_passes(directions, products, matmul_allows_tf32());
}

void run_exact_step(std::span<const Pass> directions, const Products& products) {
  run_passes(directions, products, false);
}

}  // namespace torch_rnn::cuda
