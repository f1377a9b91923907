#include "cuda/routine.h"

#include <algorithm>

namespace torch_rnn::cuda {
namespace {

constexpr uint8_t kConstant = Operation::kConstant;

// Gives each value a slot from when it is made until its last use.
class Slots {
 public:
  Slots(const std::vector<Operation>& operations, const std::vector<Script::Use>& stores) {
    for (const Operation& operation : operations) {
      for (const uint8_t value : operation.arguments) ++uses_[value];
    }
    for (const Script::Use& store : stores) ++uses_[store.slot];
  }

  uint8_t make(uint8_t value) {
    if (free_.empty()) free_.push_back(count_++);
    slots_[value] = free_.back();
    free_.pop_back();
    return slots_[value];
  }

  uint8_t use(uint8_t value) {
    if (value == kConstant) return value;
    if (--uses_[value] == 0) free_.push_back(slots_[value]);
    return slots_[value];
  }

  int count() const { return count_; }

 private:
  std::array<int, kConstant + 1> uses_{};
  std::array<uint8_t, kConstant + 1> slots_{};
  std::vector<uint8_t> free_;
  uint8_t count_ = 0;
};

}  // namespace

bool Routine::has_room() const {
  constexpr int kMostOfOne = 6;  // three arguments, the result, and what it is added to with their sum
  return values_ + kMostOfOne <= Operation::kMostSlots;
}

uint8_t Routine::value_of(Place place) {
  const auto [entry, is_new] = known_.try_emplace(place, values_);
  if (is_new) loads_.push_back({place, Access::kPlain, static_cast<uint8_t>(values_++)});
  return entry->second;
}

uint8_t Routine::compute(Operation operation) {
  operation.result = values_++;
  return operations_.emplace_back(operation).result;
}

// An operation holds one constant. Any other is computed first.
uint8_t Routine::compute(step::Op op, const std::array<Term, 3>& terms) {
  if (op == step::Op::kCopy && terms[0].place) return value_of(terms[0].place);
  Operation operation{op, 0, {kConstant, kConstant, kConstant}, 0};
  bool has_constant = false;
  for (int index = 0; index < arity_of(op); ++index) {
    const Term& term = terms[index];
    if (term.place || has_constant) {
      operation.arguments[index] = compute(step::Op::kCopy, {term});
    } else {
      operation.constant = term.constant;
      has_constant = true;
    }
  }
  return compute(operation);
}

void Routine::assign(Place to, Access::Mode mode, step::Op op, const std::array<Term, 3>& terms) {
  uint8_t value = compute(op, terms);
  if (mode == Access::kAdds) value = compute({step::Op::kAdd, 0, {value_of(to), value, kConstant}, 0});
  known_[to] = value;
  written_[to] = mode == Access::kAdds ? Access::kPlain : mode;
}

void Routine::write(Script::Page& page, const std::function<bool(Place)>& is_wanted) const {
  std::vector<Script::Use> stores;
  for (const auto& [place, mode] : written_) {
    if (is_wanted(place)) stores.push_back({place, mode, known_.at(place)});
  }
  Section& section = page.sections.emplace_back();
  section.kind = Section::kRoutine;
  section.first_access = static_cast<int32_t>(page.uses.size());
  section.loads = static_cast<int32_t>(loads_.size());
  section.stores = static_cast<int32_t>(stores.size());
  section.first = static_cast<int32_t>(page.operations.size());
  section.count = static_cast<int32_t>(operations_.size());
  section.size = static_cast<int32_t>(units_);

  Slots slots(operations_, stores);
  for (const Script::Use& load : loads_) page.uses.push_back({load.place, load.mode, slots.make(load.slot)});
  for (Operation operation : operations_) {
    for (uint8_t& argument : operation.arguments) argument = slots.use(argument);
    operation.result = slots.make(operation.result);
    page.operations.push_back(operation);
  }
  for (const Script::Use& store : stores) page.uses.push_back({store.place, store.mode, slots.use(store.slot)});
  page.slots = std::max(page.slots, slots.count());
  page.widest = std::max(page.widest, units_);
}

}  // namespace torch_rnn::cuda
