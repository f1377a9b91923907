// One description for dense, padded, packed, masked and reset sequences.
//
// A *token* is one step of one row that is really computed. A *run* is the tokens of one row between two resets.
// Runs do not depend on each other, so the scan advances them side by side, longest first, as if they were a packed
// batch. It never sees padding, a masked step or a reset.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace torch_rnn::cpu {

// A position in a tensor [steps, rows, ...]. In a packed tensor both count along its first axis.
struct Token {
  int64_t step, row;
};

struct Run {
  int64_t row;        // for its tokens
  int64_t state_row;  // in the initial and final states
  int64_t first;      // its first step; under a mask, an index into the list of unmasked steps
  int64_t length;
  // By whether the scan runs backwards. A run that does not take the initial state starts from zeros.
  bool takes_initial[2], gives_final[2];
};

// Checked values; any pointer may be null. `mask` and `reset` have one byte for each position.
struct Sequences {
  int64_t steps, rows;
  const int64_t* lengths = nullptr;
  const int64_t* batch_sizes = nullptr;
  const int64_t* sorted_indices = nullptr;
  const uint8_t* mask = nullptr;
  const uint8_t* reset = nullptr;
  bool states_stay = false;  // the final states are the initial ones, so a row that the mask leaves out needs no run

  // Whether a position of an input that is not packed is computed.
  bool has_token(int64_t step, int64_t row) const {
    return (lengths == nullptr || step < lengths[row]) && (mask == nullptr || mask[step * rows + row] != 0);
  }
};

// Runs, shared between groups of about equal work. Each group's are longest first.
class Deal {
 public:
  // `runs` are longest first, and must outlive this. If all have one length, nothing is allocated.
  Deal(std::span<const Run> runs, int groups);

  std::span<const Run> operator[](int group) const;
  int64_t most_runs() const;

 private:
  std::span<const Run> runs_;
  int groups_;
  std::vector<std::vector<Run>> uneven_;
};

class Schedule {
 public:
  Schedule() = default;
  explicit Schedule(const Sequences& sequences) { assign(sequences); }

  // Reuses this schedule's memory.
  void assign(const Sequences& sequences);

  int64_t tokens() const { return tokens_; }
  int64_t runs() const { return static_cast<int64_t>(runs_.size()); }
  int64_t longest() const { return runs_.empty() ? 0 : runs_.front().length; }

  // The token that a run computes at its step `index`.
  Token token(const Run& run, int64_t index, bool backwards) const {
    int64_t step = run.first + (backwards ? run.length - 1 - index : index);
    if (!unmasked_steps_.empty()) step = unmasked_steps_[step];
    return {step_offsets_.empty() ? step : step_offsets_[step], run.row};
  }

  Deal deal(int groups) const { return {runs_, groups}; }

 private:
  void add_row(const Sequences& sequences, int64_t row, int64_t length);

  std::vector<Run> runs_;
  std::vector<int64_t> unmasked_steps_;
  std::vector<int64_t> step_offsets_;  // packed input only
  int64_t tokens_ = 0;
};

}  // namespace torch_rnn::cpu
