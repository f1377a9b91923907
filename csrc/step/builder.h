// Writes a step, phase by phase.
#pragma once

#include "step/step.h"

namespace torch_rnn::step {

inline Port reads(Slice value) { return {value, Port::kReads}; }
inline Port writes(Slice value) { return {value, Port::kWrites}; }
inline Port recalls(Slice value) { return {value, Port::kRecalls}; }
inline Port reads_and_recalls(Slice value) { return {value, Port::kReads | Port::kRecalls}; }
inline Port writes_and_recalls(Slice value) { return {value, Port::kWrites | Port::kRecalls}; }

// Arguments and results are numbered in the order in which they are declared.
class Builder {
 public:
  Slice input(int64_t units, bool differentiable = true);
  Slice context(int64_t units);
  Slice state(int64_t units);
  Slice vector(std::string name, int parts, int64_t units, bool differentiable = true);
  Matrix matrix(std::string name, int parts, int64_t units, int64_t depth, int64_t blocks = 1);

  // For a pointwise phase to write.
  Slice local(int parts, int64_t units);

  Slice product(When when, Slice operand, const Matrix& matrix, Slice bias = {});
  Slice layer_norm(When when, Slice operand, Slice gain, Slice shift, double epsilon);
  void add(When when, Phase phase) { step_.phases[when].push_back(std::move(phase)); }

  // Says that `value` is only ever added to `other`, so that backward computes one gradient for both.
  void share_gradient(Slice value, Slice other) { step_.values[value.value].gradient_of = other; }

  void carry(Slice state, Slice next) { step_.states[step_.values[state.value].index].next = next; }
  void output(Slice value) { step_.outputs.push_back(value); }

  int64_t units_of(Slice slice) const { return step_.units_of(slice); }

  // Raises unless the step is sound.
  Step finish() &&;

 protected:
  Step step_;

 private:
  Slice declare(const Value& value);
};

// Parts [first, first + parts) of a matrix.
inline Matrix parts_of(Matrix matrix, int first, int parts) {
  matrix.first_row += first * matrix.units;
  matrix.parts = parts;
  return matrix;
}

}  // namespace torch_rnn::step
