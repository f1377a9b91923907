// Instructions that still name buffers, and how they are packed into launches.
#pragma once

#include <span>

#include "cuda/script.h"

namespace torch_rnn::cuda {

struct Order {
  struct Argument {
    Script::Place place{};
    bool writes = false, adds = false;
  };

  Code code;
  int parts;
  int64_t units;
  std::vector<Argument> arguments;
  std::vector<double> constants{};
  int kernel = 0;

  // None for a copy. A gather has no code; its arguments are its result and the source of each run.
  std::variant<std::monostate, const step::Pointwise*, const step::Reduction*, const step::Gather*> phase{};
};

using Orders = std::vector<std::variant<Order, Script::Multiplication>>;

inline bool is_product(const Orders::value_type& task) { return std::holds_alternative<Script::Multiplication>(task); }

// Whether one round has room for an order with so many arguments and constants, however many are different buffers.
constexpr bool fits_a_round(size_t arguments, size_t constants) {
  return arguments <= Round::kMostArrays && constants <= Round::kMostConstants;
}

// Neighbours share a launch as far as it has room. `of_next_step` follow `orders`, at the round's next time.
Script::Tasks pack(std::span<const Orders::value_type> orders, std::span<const Orders::value_type> of_next_step = {});

}  // namespace torch_rnn::cuda
