#include "cpu/schedule.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace torch_rnn::cpu {

namespace {

int64_t state_row_of(const Sequences& sequences, int64_t row) {
  return sequences.sorted_indices != nullptr ? sequences.sorted_indices[row] : row;
}

}  // namespace

void Schedule::assign(const Sequences& sequences) {
  runs_.clear();
  unmasked_steps_.clear();
  step_offsets_.clear();
  tokens_ = 0;
  const int64_t* batch_sizes = sequences.batch_sizes;
  if (batch_sizes != nullptr) {
    step_offsets_.resize(sequences.steps);
    std::exclusive_scan(batch_sizes, batch_sizes + sequences.steps, step_offsets_.begin(), int64_t{0});
  }
  const bool rows_are_runs = sequences.mask == nullptr && sequences.reset == nullptr;
  rows_are_runs ? runs_.resize(sequences.rows) : runs_.reserve(sequences.rows);
  int64_t length = sequences.steps;
  for (int64_t row = 0; row < sequences.rows; ++row) {
    while (batch_sizes != nullptr && length > 0 && batch_sizes[length - 1] <= row) --length;
    const int64_t steps = sequences.lengths != nullptr ? sequences.lengths[row] : length;
    if (rows_are_runs) {
      runs_[row] = {row, state_row_of(sequences, row), 0, steps, {true, true}, {true, true}};
      tokens_ += steps;
    } else {
      add_row(sequences, row, steps);
    }
  }
  if (!std::ranges::is_sorted(runs_, std::greater{}, &Run::length)) {
    std::ranges::stable_sort(runs_, std::greater{}, &Run::length);
  }
}

void Schedule::add_row(const Sequences& sequences, int64_t row, int64_t length) {
  Run run{.row = row,
          .state_row = state_row_of(sequences, row),
          .first = static_cast<int64_t>(unmasked_steps_.size()),
          .length = 0,
          .takes_initial = {true, false},
          .gives_final = {false, true}};
  for (int64_t step = 0; step < length; ++step) {
    const int64_t position = (step_offsets_.empty() ? step * sequences.rows : step_offsets_[step]) + row;
    if (sequences.mask != nullptr) {
      if (sequences.mask[position] == 0) continue;
      unmasked_steps_.push_back(step);
    }
    if (sequences.reset != nullptr && sequences.reset[position] != 0) {
      if (run.length > 0) {
        runs_.push_back(run);
        tokens_ += run.length;
        run.first += std::exchange(run.length, 0);
      }
      run.takes_initial[0] = false;
      // Before step 0 there is no boundary for a backwards scan to cross.
      run.gives_final[1] = step == 0;
    }
    ++run.length;
  }
  if (run.length == 0 && sequences.states_stay) return;
  run.gives_final[0] = run.takes_initial[1] = true;
  runs_.push_back(run);
  tokens_ += run.length;
}

Deal::Deal(std::span<const Run> runs, int groups) : runs_(runs), groups_(groups) {
  if (groups == 1 || runs.empty() || runs.back().length == runs.front().length) return;
  uneven_.resize(groups);
  std::vector<int64_t> loads(groups);
  for (const Run& run : runs) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += run.length;
    uneven_[lightest - loads.begin()].push_back(run);
  }
}

std::span<const Run> Deal::operator[](int group) const {
  if (!uneven_.empty()) return uneven_[group];
  // Neighbouring rows stay together, so that two threads seldom write to one cache line.
  const size_t begin = runs_.size() * group / groups_;
  return runs_.subspan(begin, runs_.size() * (group + 1) / groups_ - begin);
}

int64_t Deal::most_runs() const {
  int64_t most = 0;
  for (int group = 0; group < groups_; ++group) most = std::max<int64_t>(most, std::ssize((*this)[group]));
  return most;
}

}  // namespace torch_rnn::cpu
