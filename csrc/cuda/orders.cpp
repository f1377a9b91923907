#include "cuda/orders.h"

#include <algorithm>

namespace torch_rnn::cuda {
namespace {

class Packer {
 public:
  void add(const Script::Multiplication& multiplication, bool /*is_next*/) { tasks.emplace_back(multiplication); }

  void add(const Order& order, bool is_next) {
    if (!has_room_for(order)) {
      tasks.emplace_back(Script::Launch{});
      operands_ = constants_ = 0;
    }
    auto& [round, buffers] = std::get<Script::Launch>(tasks.back());
    round.instructions[round.count++] = {.code = order.code,
                                         .kernel = static_cast<uint8_t>(order.kernel),
                                         .first_operand = static_cast<uint8_t>(operands_),
                                         .first_constant = static_cast<uint8_t>(constants_),
                                         .parts = static_cast<uint16_t>(order.parts),
                                         .units = static_cast<uint32_t>(order.units)};
    if (!is_next) round.turn = round.count;
    round.widest = std::max(round.widest, order.units);
    round.joins_units |= joins_units(order.code);
    for (const double constant : order.constants) round.constants[constants_++] = constant;
    for (const auto& [place, writes, adds] : order.arguments) {
      Operand& operand = round.operands[operands_++];
      if (place.buffer < 0) continue;
      const auto array = std::ranges::find(buffers, place.buffer) - buffers.begin();
      if (array == std::ssize(buffers)) buffers.push_back(place.buffer);
      operand = {static_cast<uint8_t>(array), adds, static_cast<uint16_t>(place.part)};
    }
  }

  Script::Tasks tasks;

 private:
  bool has_room_for(const Order& order) const {
    const auto* launch = tasks.empty() ? nullptr : std::get_if<Script::Launch>(&tasks.back());
    if (launch == nullptr) return false;
    const auto new_arrays = std::ranges::count_if(order.arguments, [&](const Order::Argument& each) {
      return each.place.buffer >= 0 && std::ranges::count(launch->buffers, each.place.buffer) == 0;
    });
    return launch->round.count < Round::kMostInstructions &&
           std::ssize(launch->buffers) + new_arrays <= Round::kMostArrays &&
           operands_ + order.arguments.size() <= Round::kMostOperands &&
           constants_ + order.constants.size() <= Round::kMostConstants;
  }

  size_t operands_ = 0, constants_ = 0;  // of the last launch
};

}  // namespace

Script::Tasks pack(std::span<const Orders::value_type> orders, std::span<const Orders::value_type> of_next_step) {
  Packer packer;
  for (const bool is_next : {false, true}) {
    for (const auto& order : is_next ? of_next_step : orders)
      std::visit([&](const auto& each) { packer.add(each, is_next); }, order);
  }
  return std::move(packer.tasks);
}

}  // namespace torch_rnn::cuda
