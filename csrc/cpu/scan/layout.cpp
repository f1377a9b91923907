#include "cpu/scan/layout.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "common/memo.h"
#include "cpu/scan/barriers.h"
#include "cpu/scan/calls.h"
#include "step/instructions.h"

namespace torch_rnn::cpu {
namespace {

using step::StorageClass, step::kBefore, step::kEach, step::Phase, step::Slice, step::When;

std::optional<step::Convolution> own_convolution(const step::AtenCall& call) {
  const auto sizes = convolution_in(call);
  return sizes && suits_engine(*sizes) ? sizes : std::nullopt;
}

// A logarithm, a power or a quotient makes an ordinary number of a denormal one, and a denormal constant is meant. A
// comparison tells one from zero too, but that is no reason to let vanishing gradients slow a backward pass.
template <class T>
bool magnifies_denormals(const step::Step& step, bool backward) {
  const auto magnifies = [&](const step::Instruction& each) {
    using enum step::Op;
    const step::Op op = each.op;
    const bool compares =
        op == kLt || op == kLe || op == kEq || op == kNe || op == kSign || op == kFloor || op == kCeil;
    return op == kLog || op == kPow || (op == kDiv && each.arguments[1].kind != step::Argument::kConstant) ||
           (compares && !backward);
  };
  const auto is_denormal = [](double number) {
    return number != 0 && std::abs(number) < std::numeric_limits<T>::min();
  };
  for (const std::vector<Phase>& phases : step.phases) {
    for (const Phase& phase : phases) {
      const auto* const call = std::get_if<step::AtenCall>(&phase);
      // ATen's new threads would inherit the flags.
      if (call != nullptr && !own_convolution(*call) && !matmul_in(*call)) return true;
      const auto* const kernel = std::get_if<step::Pointwise>(&phase);
      if (kernel == nullptr || !kernel->code) continue;
      if (std::ranges::any_of(kernel->code->forward, magnifies) || std::ranges::any_of(kernel->constants, is_denormal))
        return true;
    }
  }
  return false;
}

// Whether a phase has values with axes, which are often far wider than the step's products.
bool has_axes(const Phase& phase) { return has_views(phase) || std::holds_alternative<step::AtenCall>(phase); }

std::vector<Picks> picks_of(const step::Gather& gather, int64_t units) {
  constexpr int64_t kLeastRun = 8;
  std::vector<Picks> picks;
  if (units >= kLeastRun * std::ssize(gather.runs)) return picks;
  int64_t dense = 0;
  for (const auto& [source, first, stride, length] : gather.runs) {
    auto own = std::ranges::find(picks, source, &Picks::source);
    if (own == picks.end()) own = picks.insert(own, {source});
    for (int64_t index = 0; index < length; ++index)
      own->units.push_back({static_cast<int32_t>(dense++), static_cast<int32_t>(first + index * stride)});
  }
  return picks;
}

template <class T>
class Planner {
 public:
  Planner(const std::shared_ptr<const step::Step>& step, step::Program program)
      : layout_{step, std::move(program)},
        values_(layout_.program.values),
        uses_(values_.size()),
        buffers_(values_.size()) {}

  // Moving the layout leaves the phases where the tasks point.
  Layout<T> plan(bool infers) && {
    note_uses();
    share_buffers();
    layout_.places.resize(values_.size());
    if (infers) choose_dense_values();
    place_values();
    for (const When when : step::kWhens) {
      std::vector<Task<T>>& tasks = layout_.tasks[when];
      for (const Phase& phase : layout_.program.phases[when]) tasks.push_back(task_of(phase, when));
      place_barriers<T>(tasks, when == kEach, layout_, buffers_);
    }
    layout_.program.backward ? find_last_products() : fuse_products();
    estimate_work();
    limit_scratch();
    layout_.keeps_denormals = magnifies_denormals<T>(*layout_.step, layout_.program.backward);
    return std::move(layout_);
  }

 private:
  struct Uses {
    const Phase* last = nullptr;
    bool pointwise = false, multiplied = false;
    int others = 0;  // but for pointwise kernels that only read it
  };

  void note_uses() {
    for (const std::vector<Phase>& phases : layout_.program.phases) {
      for (const Phase& phase : phases) {
        for_each_slice(phase, [&](Slice slice, bool writes) {
          uses_[slice.value].last = &phase;
          uses_[slice.value].others += writes || !std::holds_alternative<step::Pointwise>(phase);
          uses_[slice.value].pointwise |=
              std::holds_alternative<step::Pointwise>(phase) || std::holds_alternative<step::Reduction>(phase);
        });
        has_axes_ |= has_axes(phase);
        if (const auto* product = std::get_if<step::Product>(&phase)) uses_[product->operand.value].multiplied = true;
        if (const auto* pointwise = std::get_if<step::Pointwise>(&phase))
          widest_pointwise_ = std::max(widest_pointwise_, pointwise->units);
      }
    }
    layout_.splits_by_rows = needs_whole_rows(kEach);
  }

  bool needs_whole_rows(When when) const {
    return std::ranges::any_of(layout_.program.phases[when], [](const Phase& phase) {
      return std::holds_alternative<step::Reduction>(phase) || std::holds_alternative<step::Gather>(phase) ||
             has_axes(phase);
    });
  }

  bool is_whole(Slice slice) const { return slice.parts == values_[slice.value].parts; }

  // A state and its next are the two sides of one buffer. A reduction overwrites an operand that nobody needs any more.
  void share_buffers() {
    std::iota(buffers_.begin(), buffers_.end(), 0);
    layout_.states.resize(layout_.step->states.size());
    for (int index = 0; index < std::ssize(values_); ++index) {
      if (values_[index].storage == StorageClass::kState)
        layout_.states[values_[index].index] = index;  // backward's come last
    }
    for (int index = 0; index < std::ssize(values_); ++index) {
      if (values_[index].storage == StorageClass::kNextState) buffers_[index] = layout_.states[values_[index].index];
    }
    std::vector<bool> is_written(values_.size());
    for (const std::vector<Phase>& phases : layout_.program.phases) {
      for (const Phase& phase : phases) {
        if (const auto* reduction = std::get_if<step::Reduction>(&phase)) {
          const Slice from = reduction->operand, to = reduction->result;
          const StorageClass source = values_[from.value].storage, target = values_[to.value].storage;
          const bool lasts = source == StorageClass::kChunk
                                 ? target == StorageClass::kChunk || target == StorageClass::kLocal
                                 : source == StorageClass::kLocal && target == StorageClass::kLocal;
          if (lasts && !collapses(reduction->kind) && is_whole(from) && is_whole(to) &&
              uses_[from.value].last == &phase && !is_written[to.value])
            buffers_[to.value] = buffers_[from.value];
        }
        for_each_slice(phase,
                       [&](Slice slice, bool writes) { is_written[slice.value] = is_written[slice.value] || writes; });
      }
    }
  }

  // Padding each gate of a small layer to lines would add up to three fifths to its products. So the parts of such a
  // product's result and bias follow each other closely, and it runs as one part. The lanes beyond a part's units then
  // hold other numbers, or none yet, so this is not for a pass that saves them.
  void choose_dense_values() {
    constexpr int64_t kMostLines = 4;  // in a wider layer, members gain more by sharing the same lines of every part
    for (const std::vector<Phase>& phases : layout_.program.phases) {
      for (const Phase& phase : phases) {
        const auto* product = std::get_if<step::Product>(&phase);
        if (product == nullptr) continue;
        const step::Matrix& matrix = product->matrix;
        const int64_t lines = lines_in<T>(matrix.units);
        if (matrix.blocks > 1 || lines > kMostLines || lines_in<T>(matrix.parts * matrix.units) == matrix.parts * lines)
          continue;
        const StorageClass storage = values_[product->result.value].storage;
        const auto is_own = [this](Slice slice) {
          return !slice || (is_whole(slice) && uses_[slice.value].others == 1);
        };
        if ((storage != StorageClass::kLocal && storage != StorageClass::kChunk) || !is_own(product->result) ||
            !is_own(product->bias) || (product->bias && uses_[product->bias.value].pointwise))
          continue;
        layout_.places[product->result.value].is_dense = true;
        if (product->bias) layout_.places[product->bias.value].is_dense = true;
      }
    }
  }

  int64_t take(Area area, int64_t count) {
    int64_t& end = layout_.strides[static_cast<int>(area)];
    return std::exchange(end, end + count);
  }

  void place_values() {
    layout_.zeros = lines_in<T>(widest_pointwise_) * kLine<T>;
    take(Area::kVectors, layout_.zeros);
    for (const bool sums : {false, true}) {
      if (sums) layout_.first_sum = layout_.stride(Area::kVectors);
      for (int index = 0; index < std::ssize(values_); ++index) {
        if (buffers_[index] == index && (values_[index].storage == StorageClass::kVectorSum) == sums) place(index);
      }
    }
    for (int index = 0; index < std::ssize(values_); ++index) {
      Place& place = layout_.places[index] = layout_.places[buffers_[index]];
      if (values_[index].storage == StorageClass::kNextState) std::swap(place.offset[0], place.offset[1]);
    }
    for (const Area area : {Area::kStep, Area::kChunk, Area::kBulk}) {
      int64_t& stride = layout_.strides[static_cast<int>(area)];
      if (stride > 0) stride = stride_of_lines<T>(stride / kLine<T>);
    }
    take(Area::kSaved, step::saved_row_size(*layout_.step, sizeof(T)));
  }

  void place(int index) {
    const step::Value& value = values_[index];
    Place& place = layout_.places[index];
    const int64_t padded = lines_in<T>(value.units) * kLine<T>;
    place.width = place.is_dense ? value.units : padded;
    const int64_t size = lines_in<T>((value.parts - 1) * place.width + padded) * kLine<T>;
    const auto put = [&](Area area, bool alternates = false) {
      place.area = area;
      place.offset[0] = take(area, size);
      place.offset[1] = alternates ? take(area, size) : place.offset[0];
    };
    if (value.storage == StorageClass::kVector) {
      const int parts = place.is_dense ? 1 : value.parts;
      layout_.vectors.push_back({value.index, parts, value.units * value.parts / parts});
    }
    layout_.widest = std::max(layout_.widest, value.units);
    const auto vector = [&]() -> auto& {
      return *std::ranges::find(layout_.vectors, value.index, &Layout<T>::Vector::weight);
    };
    if (uses_[index].last == nullptr &&
        !(value.storage == StorageClass::kState && layout_.states[value.index] == index))
      return;
    switch (value.storage) {
      case StorageClass::kInput:
      case StorageClass::kOutput:
      case StorageClass::kNextState: break;
      case StorageClass::kState: put(Area::kStep, !layout_.step->states[value.index].is_constant()); break;
      case StorageClass::kLocal: put(Area::kStep, uses_[index].multiplied); break;
      case StorageClass::kChunk: put(uses_[index].pointwise ? Area::kChunk : Area::kBulk); break;
      case StorageClass::kContext:
        put(Area::kStep);
        layout_.contexts.push_back(index);
        break;
      case StorageClass::kVector:
      case StorageClass::kVectorSum:
        put(Area::kVectors);
        (value.storage == StorageClass::kVector ? vector().offset : vector().sum_offset) = place.offset[0];
        break;
      case StorageClass::kSaved:
        place.area = Area::kSaved;
        place.offset.fill(step::saved_row_offset(*layout_.step, value.index, sizeof(T)));
        for (int64_t part = 0, first = place.offset[0] / kLine<T>, lines = place.width / kLine<T>; part < value.parts;
             ++part)
          layout_.saved_row_parts.push_back({first + part * lines, first + (part + 1) * lines});
        break;
    }
  }

  Operand operand_of(Slice slice, int side, bool adds) const {
    if (!slice) return {};
    const Place& place = layout_.places[slice.value];
    return {place.offset[side] + slice.first * place.width, place.area, true, adds};
  }

  void note_upcoming(Slice slice, When when, bool whole_rows) {
    if (!slice || layout_.places[slice.value].area != Area::kTensor) return;
    const step::Value& value = values_[slice.value];
    const int steps_ahead = when == kBefore ? -1 : when == kEach ? 1 : 0;
    const bool is_output = value.storage == StorageClass::kOutput;
    const auto is_same = [&](const auto& other) { return other.is_output == is_output && other.index == value.index; };
    if (std::ranges::none_of(layout_.upcoming, is_same))
      layout_.upcoming.push_back({is_output, whole_rows, value.index, steps_ahead, value.units});
  }

  Task<T> task_of(const Phase& phase, When when) {
    Task<T> task{&phase, 0, layout_.splits_by_rows || needs_whole_rows(when)};
    const auto units_of = [this](Slice slice) { return values_[slice.value].units; };
    if (const auto* product = std::get_if<step::Product>(&phase)) {
      step::Matrix matrix = product->matrix;
      task.units = units_of(product->result);
      if (layout_.places[product->result.value].is_dense) task.units = matrix.units *= std::exchange(matrix.parts, 1);
      // Blocks that end within a line cannot be shared by lines.
      task.by_rows = matrix.blocks > 1 && task.units / matrix.blocks % kLine<T> != 0;
      layout_.shares_matrices |= task.by_rows;
      task.matrix = static_cast<int>(layout_.products.size());
      layout_.products.emplace_back(matrix, when);
    } else if (const auto* pointwise = std::get_if<step::Pointwise>(&phase)) {
      task.units = pointwise->units;
      task.constants.assign(pointwise->constants.begin(), pointwise->constants.end());
      for (const int side : {0, 1}) {
        for (const step::Port& port : pointwise->ports) {
          task.operands[side].push_back(operand_of(port.value, side, false));
          task.operands[side].push_back(operand_of(port.gradient, side, port.adds));
        }
      }
      if (pointwise->code) task.bytecode = assemble<T>(*pointwise, task.operands);
      layout_.temporaries = std::max(layout_.temporaries, task.bytecode.temporaries);
    } else if (const auto* reduction = std::get_if<step::Reduction>(&phase)) {
      task.units = std::max(units_of(reduction->operand), units_of(reduction->result));
    } else if (const auto* gather = std::get_if<step::Gather>(&phase)) {
      task.units = units_of(gather->result);
      task.picks = picks_of(*gather, task.units);
    } else if (const auto* call = std::get_if<step::AtenCall>(&phase)) {
      task.units = units_of(call->result);
      add_call(*call, task);
    } else if (const auto* copy = std::get_if<step::Copy>(&phase)) {
      task.units = units_of(copy->to);
      note_upcoming(copy->from, when, false);
      note_upcoming(copy->to, when, false);
    } else if (const auto* sum = std::get_if<step::Sum>(&phase)) {
      task.units = units_of(sum->gradient);
      task.by_rows = false;
      if (!sum->operand) return task;
      note_upcoming(sum->operand, when, true);
      task.matrix = static_cast<int>(layout_.sums.size());
      layout_.sums.push_back(sum->matrix);
      layout_.widest_summed = std::max(layout_.widest_summed, sum->matrix.depth);
    }
    return task;
  }

  void add_call(const step::AtenCall& call, Task<T>& task) {
    layout_.has_calls = true;
    task.matrix = static_cast<int>(layout_.sums.size());
    for (const step::AtenCall::Operand& operand : call.operands) {
      if (operand.rows) continue;
      const int64_t size = layout_.step->weights[operand.weight].shape[0];
      layout_.vectors.push_back({operand.weight, 0, size});
      if (operand.sums_weight) layout_.sums.push_back({operand.weight, 0, 1, size, 1});
    }
    if (const auto sizes = own_convolution(call)) {
      task.convolution = sizes;
      layout_.call_bytes = std::max(layout_.call_bytes, Convolver<T>::scratch_bytes(*sizes, call.backward));
    }
    task.matmul = matmul_in(call);
    if (task.matmul) layout_.call_bytes = std::max(layout_.call_bytes, scratch_bytes<T>(*task.matmul));
  }

  void fuse_products() {
    std::vector<Task<T>>& tasks = layout_.tasks[kEach];
    for (size_t first = 0; first < tasks.size(); first += tasks[first].leads + 1) {
      const auto is_product = [&](size_t index) { return std::holds_alternative<step::Product>(*tasks[index].phase); };
      const auto follows = [&](size_t index) {
        return index < tasks.size() && !tasks[index].by_rows && tasks[index].units == tasks[first].units &&
               (index == first || !tasks[index].has_barrier);
      };
      size_t last = first;
      while (follows(last) && is_product(last)) ++last;
      if (last == first || !follows(last) || !std::holds_alternative<step::Pointwise>(*tasks[last].phase)) continue;
      tasks[first].leads = static_cast<int>(last - first);
      const int parts = std::get<step::Product>(*tasks[first].phase).result.parts;
      for (const step::Port& port : std::get<step::Pointwise>(*tasks[last].phase).ports) {
        if (!tasks[first].companion && port.value && layout_.places[port.value.value].area == Area::kChunk &&
            port.value.first + parts <= values_[port.value.value].parts)
          tasks[first].companion = port.value;
      }
    }
  }

  void find_last_products() {
    for (Task<T>& task : layout_.tasks[kEach]) {
      const auto* product = std::get_if<step::Product>(task.phase);
      if (product != nullptr && values_[product->result.value].storage == StorageClass::kNextState)
        task.only_for_state = values_[product->result.value].index;
    }
  }

  // As if the step had one product of the input and one of the state, of the same width.
  void estimate_work() {
    Workload& work = layout_.workload;
    work.lines = std::max<int64_t>(has_axes_ ? 0 : lines_in<T>(widest_pointwise_), 1);
    for (const auto& [matrix, when] : layout_.products) {
      if (has_axes_ && !layout_.has_calls) work.lines = std::max(work.lines, lines_in<T>(matrix.units));
    }
    std::array<int64_t, 2> lines{}, sums{};  // outside the steps, and in them
    for (const When when : step::kWhens) {
      for (const Phase& phase : layout_.step->phases[when]) {
        if (const auto* product = std::get_if<step::Product>(&phase)) {
          const int64_t count = product->matrix.parts * lines_in<T>(product->matrix.units);
          lines[when == kEach] += count;
          sums[when == kEach] += count * product->matrix.depth;
        }
      }
    }
    work.gates = std::max<int64_t>(std::max(lines[0], lines[1]) / work.lines, 1);
    work.input_depth = sums[0] / (work.gates * work.lines);
    work.recurrent_depth = sums[1] / (work.gates * work.lines);
    work.barriers = std::ranges::count_if(layout_.tasks[kEach], &Task<T>::has_barrier);
    work.backward = layout_.program.backward;
    work.sums_by_member =
        work.backward && std::ranges::any_of(step::kWhens, [&](When when) { return needs_whole_rows(when); });
    for (const std::vector<Task<T>>& tasks : layout_.tasks) {
      for (const Task<T>& task : tasks) {
        const int64_t cycles = task.bytecode.cycles * lines_in<T>(task.units);
        has_axes_ ? work.row_cycles += cycles + cycles_of_call(task) : work.interpreted += cycles / work.lines;
      }
    }
  }

  // What ATen takes is mostly the same for any number of rows, and it has threads of its own.
  static int64_t cycles_of_call(const Task<T>& task) {
    const auto* call = std::get_if<step::AtenCall>(task.phase);
    if (const auto& own = task.matmul)
      return own->count * own->rows * own->depth * lines_in<T>(own->columns) * (call->backward ? 2 : 1);
    const auto sizes = call != nullptr ? convolution_in(*call) : std::nullopt;
    if (!sizes) return 0;
    return sizes->groups * sizes->filters * sizes->depth() * lines_in<T>(sizes->positions()) * (call->backward ? 2 : 1);
  }

  // Rows share a step so that they share the reading of its weights, or the cost of its calls of ATen. Beyond that, a
  // wide row is better off in the cache from one step to the next.
  void limit_scratch() {
    constexpr int64_t kChunkBytes = 4 << 20, kMostBytes = 256 << 20;
    const auto bytes_of = [this](Area area) { return std::max<int64_t>(layout_.stride(area), 1) * int64_t{sizeof(T)}; };
    int64_t room = has_axes_ ? private_cache_bytes() / 2 : kMostBytes;
    for (const auto& [matrix, when] : layout_.products) room += when == kEach ? matrix.size() * sizeof(T) : 0;
    const int64_t token_bytes = bytes_of(Area::kChunk) + bytes_of(Area::kBulk);
    for (const Task<T>& task : layout_.tasks[kEach]) {
      if (!std::holds_alternative<step::AtenCall>(*task.phase) || task.convolution || task.matmul) continue;
      room = kMostBytes;
      layout_.least_tokens = kChunkBytes / (token_bytes + bytes_of(Area::kStep));
    }
    layout_.most_tokens = std::max<int64_t>((has_axes_ ? std::max(kChunkBytes, room) : room) / token_bytes, 1);
    layout_.workload.most_rows = std::clamp<int64_t>(room / bytes_of(Area::kStep), 1, layout_.most_tokens);
  }

  Layout<T> layout_;
  const std::vector<step::Value>& values_;
  std::vector<Uses> uses_;
  int64_t widest_pointwise_ = 0;
  bool has_axes_ = false;
  std::vector<int> buffers_;  // for each value, the one whose memory it has
};

// A layout keeps its step alive, so the address stays that step's.
struct Request {
  enum Kind : uint8_t { kInfers, kSaves, kBackward };

  const step::Step* step;
  Kind kind;
  step::Wanted wanted;

  bool operator==(const Request&) const = default;
  size_t hash() const { return std::hash<const void*>()(step) + kind; }
};

template <class T>
std::shared_ptr<const Layout<T>> layout_for(const std::shared_ptr<const step::Step>& step, const Request& request) {
  thread_local Memo<Request, Layout<T>> memo;
  return memo.find(request, [&] {
    return Planner<T>(step, request.kind == Request::kBackward
                                ? backward_program(*step, request.wanted)
                                : forward_program(*step, request.kind == Request::kSaves))
        .plan(request.kind == Request::kInfers);
  });
}

}  // namespace

template <class T>
std::shared_ptr<const Layout<T>> forward_layout(const std::shared_ptr<const step::Step>& step, bool saves) {
  return layout_for<T>(step, {step.get(), saves ? Request::kSaves : Request::kInfers, {}});
}

template <class T>
std::shared_ptr<const Layout<T>> backward_layout(const std::shared_ptr<const step::Step>& step,
                                                 const step::Wanted& wanted) {
  return layout_for<T>(step, {step.get(), Request::kBackward, wanted});
}

template std::shared_ptr<const Layout<float>> forward_layout(const std::shared_ptr<const step::Step>&, bool);
template std::shared_ptr<const Layout<double>> forward_layout(const std::shared_ptr<const step::Step>&, bool);
template std::shared_ptr<const Layout<float>> backward_layout(const std::shared_ptr<const step::Step>&,
                                                              const step::Wanted&);
template std::shared_ptr<const Layout<double>> backward_layout(const std::shared_ptr<const step::Step>&,
                                                               const step::Wanted&);

}  // namespace torch_rnn::cpu
