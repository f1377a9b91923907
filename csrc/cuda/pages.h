// Writes the orders of a step that came as text on pages, one for each round.
#pragma once

#include <set>

#include "cuda/orders.h"
#include "cuda/routine.h"

namespace torch_rnn::cuda {

class PageWriter {
 public:
  using Span = std::span<const Orders::value_type>;

  explicit PageWriter(Script& script) : script_(script) {}

  // Like `pack`. With `of_next_step`, both are a single round. The orders must stay where they are until `finish`.
  Script::Tasks tasks_for(Span orders, Span of_next_step);

  // Gives the script its pages, and marks the buffers that need no memory.
  void finish();

 private:
  using Place = Script::Place;
  using Draft = std::vector<std::variant<Routine, const Order*>>;

  int page_for(Span round);
  void add_copy(const Order& order);
  void add_pointwise(const Order& order, const step::Pointwise& phase);
  Routine& routine_for(int64_t units);
  Place temporary(int64_t units, int index);
  std::set<Place> places_read() const;

  Script& script_;
  std::vector<Draft> drafts_;
  std::map<const Orders::value_type*, int> pages_;      // by their first orders
  std::map<int64_t, size_t> open_routines_;             // of the last draft, by their units
  std::map<std::pair<int64_t, int>, int> temporaries_;  // their buffers, by units and number
  std::set<int> in_products_;                           // buffers
};

}  // namespace torch_rnn::cuda
