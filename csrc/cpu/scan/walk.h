// A thread's place in its team, its walk through the schedule, and where it finds each value.
//
// A group takes its runs a *bundle* at a time, and a bundle's steps a *chunk* at a time. The phases that need no state
// are done for a whole chunk, which is small enough to stay in the cache. So scratch memory grows with neither the
// length nor the batch.
#pragma once

#include <span>

#include "cpu/scan/team.h"

namespace torch_rnn::cpu {

template <class T>
class Walk {
 protected:
  Walk(const Team<T>& team, int thread)
      : team_(team),
        direction_(team.direction),
        layout_(team.layout),
        kernels_(team.layer.kernels),
        backward_(layout_.program.backward),
        group_(thread / team.members),
        member_(thread % team.members),
        shared_(team.template buffers_in<typename Team<T>::OfGroup>(team.by_group, group_)),
        own_(team.template buffers_in<typename Team<T>::OfThread>(team.by_thread, thread)) {}

  void sync_group() const { team_.barriers[group_].wait(team_.members); }

  Range share_of(int64_t count) const {
    return team_.members == 1 ? Range{0, count} : part_of({0, count}, member_, team_.members);
  }
  Range my_lines(int64_t units) const { return share_of(lines_in<T>(units)); }
  Range lines_of(const Task<T>& task) const {
    return task.by_rows ? Range{0, lines_in<T>(task.units)} : my_lines(task.units);
  }
  Range rows_of(const Task<T>& task, const Tokens& tokens) const {
    return task.by_rows ? share_of(tokens.rows) : Range{0, tokens.rows};
  }
  static Range padded_units(Range lines) { return {lines.begin * kLine<T>, lines.end * kLine<T>}; }

  // Which of a place's offsets holds. Backward's state in step k is the gradient of forward's in step k + 1.
  int side_of(const Tokens& tokens) const { return static_cast<int>((tokens.step + (backward_ ? 1 : 0)) & 1); }

  Rows<T> rows_in(Area area, const Tokens& tokens) const {
    if (area == Area::kVectors) return {own_.vectors, 0};
    const int64_t stride = layout_.stride(area);
    if (area == Area::kStep) return {shared_.step, stride};
    return {(area == Area::kChunk ? shared_.chunk : shared_.bulk) + tokens.first * stride, stride};
  }

  // From the slice's first part on. It is neither in a saved row nor in a tensor.
  Rows<T> rows_in(step::Slice slice, const Tokens& tokens) const {
    const Place& place = layout_.places[slice.value];
    const Rows<T> area = rows_in(place.area, tokens);
    return {area.data + place.offset[side_of(tokens)] + slice.first * place.width, area.stride};
  }

  // It is not in a tensor. The rows of none are null.
  PartRows<T> find(step::Slice slice, const Tokens& tokens) const {
    if (!slice) return {};
    const Place& place = layout_.places[slice.value];
    if (place.area != Area::kSaved) return {rows_in(slice, tokens), nullptr, 0};
    return {{}, own_.saved_rows + tokens.first, place.offset[0] + slice.first * place.width};
  }

  const step::Value& value_of(step::Slice slice) const { return layout_.program.values[slice.value]; }

  // Copies `units` of a token's row to the same units of `to`, and may overwrite the rest of their last line.
  void read(T* to, const StoredRows<const T>& from, Token token, Range units) const {
    if (from.unit_stride == 0) {
      kernels_.pack_row(to + units.begin, kLine<T>, from.at(token), from.format, 1);
      std::fill(to + units.begin, to + units.end, T{to[units.begin]});
    } else {
      kernels_.pack_row(to + units.begin, kLine<T>, from.at(token, units.begin), from.format, length_of(units));
    }
  }

  // A token's row, of which `units` are valid until the next call.
  const T* values_of(const StoredRows<const T>& rows, Token token, Range units) const {
    if (rows.unit_stride == sizeof(T)) return reinterpret_cast<const T*>(rows.at(token));
    read(own_.row, rows, token, units);
    return own_.row;
  }

  // Saved values, inputs and outputs are far too many for the cache, and a scan would stall on each. So every step
  // lists those of a later one, for its products to fetch.
  void look_ahead(std::span<const Run> bundle, int64_t step, int64_t chunk_steps) const {
    lookahead_ = {own_.upcoming, own_.upcoming};
    if (layout_.products.empty()) return;
    const int64_t onward = backward_ ? -1 : 1;
    if (team_.members == 1) {
      list_ahead(bundle, step + onward, direction_.saved_rows, {0, layout_.stride(Area::kSaved)});
    } else if (!layout_.splits_by_rows) {  // or the rows' owners change from step to step
      for (const Range part : layout_.saved_row_parts)
        list_ahead(bundle, step + onward, direction_.saved_rows, padded_units(part_of(part, member_, team_.members)));
    }
    for (const auto& [is_output, whole_rows, index, steps_ahead, units] : layout_.upcoming) {
      const int64_t later = step + onward * (steps_ahead < 0 ? chunk_steps : steps_ahead);
      const Range mine = whole_rows ? Range{0, units} : values_in<T>(my_lines(units), units);
      is_output ? list_ahead(bundle, later, direction_.outputs[index], mine)
                : list_ahead(bundle, later, direction_.inputs[index], mine);
    }
  }

  template <class Body>
  void for_each_bundle(const Body& body) const {
    const std::span<const Run> runs = team_.runs[group_];
    const auto count = static_cast<int64_t>(runs.size());
    const int64_t bundles = (count + team_.bundle_rows - 1) / team_.bundle_rows;
    for (int64_t bundle = 0; bundle < bundles; ++bundle) {
      const Range part = part_of({0, count}, bundle, bundles);
      body(runs.subspan(part.begin, length_of(part)));
    }
  }

  // Fills the lists for each chunk in turn, and calls body(its steps, all its tokens).
  template <class Body>
  void for_each_chunk(std::span<const Run> bundle, const Body& body) const {
    const int64_t length = bundle.front().length;
    size_t steps = 0;
    int64_t tokens = 0;
    for (int64_t done = 0; done < length; ++done) {
      const int64_t index = backward_ ? length - 1 - done : done;
      const int64_t rows =
          std::ranges::partition_point(bundle, [index](const Run& run) { return run.length > index; }) - bundle.begin();
      if (tokens + rows > team_.chunk_tokens) {
        body(std::span<const Tokens>(own_.steps, steps), Tokens{0, tokens, 0});
        steps = 0;
        tokens = 0;
      }
      own_.steps[steps++] = {index, rows, tokens};
      for (int64_t row = 0; row < rows; ++row, ++tokens) {
        own_.tokens[tokens] = team_.layer.schedule->token(bundle[row], index, direction_.backwards);
        if (own_.saved_rows != nullptr) own_.saved_rows[tokens] = direction_.saved_rows.at(own_.tokens[tokens]);
      }
    }
    if (steps > 0) body(std::span<const Tokens>(own_.steps, steps), Tokens{0, tokens, 0});
  }

  const Team<T>& team_;
  const Direction<T>& direction_;
  const Layout<T>& layout_;
  const Kernels<T>& kernels_;
  const bool backward_;
  const int group_, member_;
  const typename Team<T>::OfGroup shared_;
  const typename Team<T>::OfThread own_;
  mutable Lookahead lookahead_{};

 private:
  template <class Value>
  void list_ahead(std::span<const Run> bundle, int64_t step, const TokenRows<Value>& rows, Range values) const {
    if (!rows || rows.unit_stride == 0 || step < 0) return;
    for (const Run& run : bundle) {
      if (run.length <= step) break;
      const Token token = team_.layer.schedule->token(run, step, direction_.backwards);
      *lookahead_.end++ = {reinterpret_cast<const char*>(rows.at(token, values.begin)),
                           reinterpret_cast<const char*>(rows.at(token, values.end))};
    }
  }
};

}  // namespace torch_rnn::cpu
