// One thread's share of each kind of phase.
#pragma once

#include <limits>

#include "cpu/scan/calls.h"
#include "cpu/scan/walk.h"

namespace torch_rnn::cpu {

template <class T>
class Phases : protected Walk<T> {
  using Base = Walk<T>;

 protected:
  using Base::backward_, Base::direction_, Base::find, Base::kernels_, Base::layout_, Base::own_, Base::team_,
      Base::value_of;
  using Base::Base;

  void run(const Task<T>& task, const Tokens& tokens, Range lines) const {
    const Range rows = this->rows_of(task, tokens);
    if (length_of(lines) == 0 || (length_of(rows) == 0 && task.by_rows)) return;
    std::visit([&](const auto& phase) { run(phase, task, tokens, rows, lines); }, *task.phase);
  }

  // Precedes all runs of a task on these tokens. Each member converts the whole operand, so that none waits for it.
  void prepare_operand(const Task<T>& task, const Tokens& tokens) const {
    const auto* product = std::get_if<step::Product>(task.phase);
    if (product == nullptr) return;
    const Range rows = this->rows_of(task, tokens);
    direction_.packed->matrices[task.matrix].prepare(prepared_operand(task),
                                                     this->rows_in(product->operand, tokens).from(rows.begin),
                                                     length_of(rows), this->lines_of(task));
  }

  bool sums_started_ = false;

 private:
  char* prepared_operand(const Task<T>& task) const {
    return own_.operands + team_.chunk_tokens * direction_.packed->operand_offsets[task.matrix];
  }

  void run(const step::Product& product, const Task<T>& task, const Tokens& tokens, Range rows, Range lines) const {
    const Rows<T> operand = this->rows_in(product.operand, tokens).from(rows.begin);
    const Rows<T> result = this->rows_in(product.result, tokens).from(rows.begin);
    if (backward_) {
      return team_.backward_matrices[task.matrix].multiply(kernels_, own_.panel, operand, length_of(rows), lines,
                                                           result, product.adds, &this->lookahead_);
    }
    const T* bias = find(product.bias, tokens)[0];
    const Rows<T> companion = task.companion ? this->rows_in(task.companion, tokens) : result;
    if (direction_.packed != nullptr) {
      return direction_.packed->matrices[task.matrix].multiply(prepared_operand(task), operand, length_of(rows), lines,
                                                               result, bias, &this->lookahead_, companion);
    }
    team_.forward_matrices[task.matrix].multiply(kernels_, own_.panel, operand, length_of(rows), lines, result, bias,
                                                 &this->lookahead_, companion);
  }

  void run(const step::Pointwise& pointwise, const Task<T>& task, const Tokens& tokens, Range rows, Range lines) const {
    const PointwiseJob<T> job{task.operands[this->side_of(tokens)].data(),
                              task.constants.data(),
                              own_.vectors,
                              this->rows_in(Area::kStep, tokens),
                              this->rows_in(Area::kChunk, tokens),
                              own_.saved_rows != nullptr ? own_.saved_rows + tokens.first : nullptr};
    if (pointwise.code) {
      const auto& instructions = task.bytecode.instructions[this->side_of(tokens)];
      const bool has_views = !task.bytecode.views.empty();
      if (has_views && !pointwise.backward) start_reductions(pointwise, tokens, rows);
      return kernels_.interpret({job, instructions.data(), std::ssize(instructions), task.bytecode.constants.data(),
                                 own_.temporaries, has_views},
                                rows, Base::padded_units(lines));
    }
    Range units = Base::padded_units(lines);
    if (own_.saved_rows == nullptr && !backward_)  // then nothing keeps the padding
      units.end = std::min(units.end, (task.units + kernels_.lanes - 1) & -kernels_.lanes);
    kernels_.compiled[pointwise.kernel][pointwise.backward](job, rows, units);
  }

  void start_reductions(const step::Pointwise& pointwise, const Tokens& tokens, Range rows) const {
    for (const step::Port& port : pointwise.ports) {
      if (!port.view || !port.value || port.uses != step::Port::kWrites) continue;
      const PartRows<T> to = find(port.value, tokens);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        std::fill_n(to[row], layout_.places[port.value.value].width, T{0});
        if (port.takes_greatest) std::fill_n(to[row], value_of(port.value).units, -std::numeric_limits<T>::infinity());
      }
    }
  }

  void run(const step::Reduction& reduction, const Task<T>& task, const Tokens& tokens, Range rows, Range lines) const {
    const PartRows<T> from = find(reduction.operand, tokens), to = find(reduction.result, tokens);
    const PartRows<T> normal = find(reduction.normal, tokens), scale = find(reduction.scale, tokens);
    const T *gain = find(reduction.gain, tokens)[0], *shift = find(reduction.shift, tokens)[0];
    T *gain_grad = find(reduction.gain_sum, tokens)[0], *shift_grad = find(reduction.shift_sum, tokens)[0];
    if (reduction.kind != step::Reducer::kLayerNorm || reduction.groups > 1) {
      return kernels_.reduce_groups(
          {reduction.kind, reduction.backward, reduction.groups, task.units / reduction.groups, reduction.epsilon, from,
           to, normal, scale, gain, shift, gain_grad, shift_grad},
          rows);
    }
    (reduction.backward ? kernels_.normalize_backward : kernels_.normalize)(
        {reduction.operand.parts, task.units, lines.end * kLine<T>, reduction.epsilon, from, to, gain, shift, normal,
         scale, gain_grad, shift_grad},
        rows);
  }

  void run(const step::Gather& phase, const Task<T>& task, const Tokens& tokens, Range rows, Range lines) const {
    const PartRows<T> dense = find(phase.result, tokens);
    if (!phase.backward && task.units % kLine<T> != 0) {  // the padding may be saved
      for (int64_t row = rows.begin; row < rows.end; ++row)
        std::fill_n(dense[row] + (lines.end - 1) * kLine<T>, kLine<T>, T{0});
    }
    for (const auto& [source, units] : task.picks) {
      const PartRows<T> spread = find(source, tokens);
      for (int64_t row = rows.begin; row < rows.end && source; ++row) {
        T *const own = dense[row], *const other = spread[row];
        if (phase.backward) {
          for (const Picks::Pick pick : units) other[pick.spread] += own[pick.dense];
        } else {
          for (const Picks::Pick pick : units) own[pick.dense] = other[pick.spread];
        }
      }
    }
    if (!task.picks.empty()) return;
    int64_t at = 0;
    for (const auto& [source, first, stride, length] : phase.runs) {
      if (source) kernels_.gather_run({dense, find(source, tokens), at, first, stride, length, phase.backward}, rows);
      at += length;
    }
  }

  void run(const step::AtenCall& call, const Task<T>& task, const Tokens& tokens, Range rows, Range lines) const {
    const auto one_row = [](const void* data) {
      return PartRows<T>{{static_cast<T*>(const_cast<void*>(data)), 0}, nullptr, 0};
    };
    CallJob<T> job{call, {}, find(call.result, tokens), rows};
    for (int sum = task.matrix; const step::AtenCall::Operand& operand : call.operands) {
      if (operand.rows) {
        job.operands.push_back({find(operand.rows, tokens), find(operand.gradient, tokens)});
      } else {
        job.operands.push_back({one_row(direction_.weights[operand.weight].data),
                                one_row(operand.sums_weight ? team_.sum_of(sum++, this->group_) : nullptr)});
      }
    }
    for (int64_t row = rows.begin; row < rows.end && !call.backward; ++row)  // the padding may be saved
      std::fill(job.result[row] + task.units, job.result[row] + lines.end * kLine<T>, T{0});
    if (task.convolution) return convolve(job, kernels_, *task.convolution, own_.for_calls);
    if (task.matmul) return multiply_matrices(job, kernels_, *task.matmul, own_.for_calls);
    try {
      if (!team_.error->is_set) call_aten(job);
    } catch (...) {
      team_.error->note_current();
    }
  }

  void run(const step::Copy& copy, const Task<T>& task, const Tokens& tokens, Range rows, Range lines) const {
    const Range units = values_in<T>(lines, task.units);
    const bool loads = copy.from && value_of(copy.from).storage == step::StorageClass::kInput;
    const StoredRows<const T> input = loads ? direction_.inputs[value_of(copy.from).index] : StoredRows<const T>{};
    const Token* const places = own_.tokens + tokens.first;
    if (value_of(copy.to).storage == step::StorageClass::kOutput) {
      const StoredRows<T> output = direction_.outputs[value_of(copy.to).index];
      if (!copy.from) std::fill(own_.row + units.begin, own_.row + units.end, T{0});
      const PartRows<T> from = copy.from ? find(copy.from, tokens) : PartRows<T>{{own_.row, 0}, nullptr, 0};
      for (int64_t row = rows.begin; row < rows.end && output; ++row)
        kernels_.write_row(output.at(places[row], units.begin), from[row] + units.begin, output.format,
                           length_of(units));
      return;
    }
    for (int part = 0; part < copy.to.parts; ++part) {
      const PartRows<T> from = loads ? PartRows<T>{} : find(copy.from[part], tokens), to = find(copy.to[part], tokens);
      const bool is_zero = loads ? !input : !copy.from;
      for (int64_t row = rows.begin; row < rows.end && !(is_zero && copy.adds); ++row) {
        T* const target = to[row] + units.begin;
        if (copy.adds) {
          const T* source = loads ? this->values_of(input, places[row], units) : from[row];
          kernels_.add(target, target, source + units.begin, length_of(units));
        } else if (is_zero) {
          std::fill_n(target, length_of(lines) * kLine<T>, T{0});
        } else if (loads) {
          this->read(to[row], input, places[row], units);
        } else {
          kernels_.pack_row(target, kLine<T>, from[row] + units.begin, Format::kNative, length_of(lines) * kLine<T>);
        }
      }
    }
  }

  void run(const step::Sum& sum, const Task<T>& task, const Tokens& tokens, Range /*rows*/, Range lines) const {
    const Rows<T> gradient = this->rows_in(sum.gradient, tokens);
    const int64_t width = layout_.places[sum.gradient.value].width;
    if (!sum.operand) return add_rows(gradient, sum.gradient.parts, width, tokens.rows, lines, find(sum.to, tokens)[0]);
    const step::Matrix& matrix = sum.matrix;
    const int64_t block_units = matrix.units / matrix.blocks;
    for (int64_t block = 0; block < matrix.blocks && matrix.depth > 0; ++block) {
      const Range mine =
          overlap_of(values_in<T>(lines, matrix.units), {block * block_units, (block + 1) * block_units});
      if (length_of(mine) == 0) continue;
      gather(sum.operand, tokens, {block * matrix.depth, (block + 1) * matrix.depth});
      if (const BFloat16Kernels<T>* bfloat16 = team_.bfloat16_of(matrix))
        bfloat16->pair_levels(own_.gathered, lines_in<T>(matrix.depth), stride_of_lines<T>(tokens.rows), tokens.rows);
      add_outer_products(task.matrix, gradient, width, mine, tokens.rows);
    }
  }

  // A row of ones times the rows.
  void add_rows(Rows<T> rows, int parts, int64_t width, int64_t count, Range lines, T* to) const {
    const T one = 1;
    for (int64_t column = lines.begin * kLine<T>; column < parts * width; column += width) {
      kernels_.multiply({1, length_of(lines) * kLine<T>, count, &one, 0, 0, rows.data + column, kLine<T>, rows.stride,
                         to + column, 0, to + column, 0});
    }
  }

  // Packs these columns of each token's row as the right-hand side of a product.
  void gather(step::Slice operand, const Tokens& tokens, Range columns) const {
    const bool is_input = value_of(operand).storage == step::StorageClass::kInput;
    const StoredRows<const T> input = is_input ? direction_.inputs[value_of(operand).index] : StoredRows<const T>{};
    const PartRows<T> rows = is_input ? PartRows<T>{} : find(operand, tokens);
    for (int64_t row = 0; row < tokens.rows; ++row) {
      const T* values = is_input ? this->values_of(input, own_.tokens[row], {0, columns.end}) : rows[row];
      kernels_.pack_row(own_.gathered + row * kLine<T>, stride_of_lines<T>(tokens.rows), values + columns.begin,
                        Format::kNative, length_of(columns));
    }
  }

  // Adds gradientᵀ · gathered to the rows of these units of each part of a matrix's gradient.
  void add_outer_products(int index, Rows<T> gradient, int64_t width, Range units, int64_t tokens) const {
    const step::Matrix& matrix = layout_.sums[index];
    const StoredValues<T> result = team_.gradient_of(matrix);
    const int64_t together = length_of(units) == width ? matrix.parts : 1, count = together * length_of(units);
    const bool rounds = team_.rounds_at_once(matrix);
    const BFloat16Kernels<T>* bfloat16 = team_.bfloat16_of(matrix);
    const auto multiply = bfloat16 != nullptr && tokens > 0 ? bfloat16->multiply : kernels_.multiply;
    const int64_t most_rows = rounds ? Team<T>::kUnroundedRows : count;
    for (int64_t part = 0; part < matrix.parts; part += together) {
      for (int64_t done = 0; done < count; done += most_rows) {
        const int64_t rows = std::min(most_rows, count - done), unit = units.begin + done;
        const int64_t offset = (part * matrix.units + unit) * matrix.depth;
        T* sum = rounds ? own_.unrounded : team_.sum_of(index, this->group_) + offset;
        multiply({rows, matrix.depth, tokens, gradient.data + part * width + unit, 1, gradient.stride, own_.gathered,
                  stride_of_lines<T>(tokens), kLine<T>, sum, matrix.depth, sums_started_ ? sum : nullptr,
                  matrix.depth});
        if (rounds) kernels_.write_row(result.at(offset), sum, result.format, rows * matrix.depth);
      }
    }
  }
};

}  // namespace torch_rnn::cpu
