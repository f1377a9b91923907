// Collects pointwise work and copies of one width into a routine of kernels/page.h. A value goes from the operation
// that makes it to those that use it in a slot, and to memory only if something else reads it there.
#pragma once

#include <array>
#include <functional>
#include <map>

#include "cuda/script.h"

namespace torch_rnn::cuda {

class Routine {
 public:
  using Place = Script::Place;

  // A place, or a constant if that is none.
  struct Term {
    Place place{};
    double constant = 0;
  };

  explicit Routine(int64_t units) : units_(units) {}

  // Whether another `assign` is sure to find its slots.
  bool has_room() const;

  void assign(Place to, Access::Mode mode, step::Op op, const std::array<Term, 3>& terms);

  // What it reads from memory.
  const std::vector<Script::Use>& loads() const { return loads_; }

  // As one more section, with the stores to those places that are wanted.
  void write(Script::Page& page, const std::function<bool(Place)>& is_wanted) const;

 private:
  // Until `write`, each value has a slot of its own.
  uint8_t value_of(Place place);
  uint8_t compute(Operation operation);
  uint8_t compute(step::Op op, const std::array<Term, 3>& terms);

  int64_t units_;
  int values_ = 0;
  std::vector<Script::Use> loads_;
  std::vector<Operation> operations_;
  std::map<Place, uint8_t> known_;
  std::map<Place, Access::Mode> written_;
};

}  // namespace torch_rnn::cuda
