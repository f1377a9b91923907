#include "cuda/pages.h"

#include <algorithm>

#include "cuda/strips.h"
#include "step/listing.h"

namespace torch_rnn::cuda {
namespace {

using step::Home;

Script::Use use_of(const Order::Argument& argument) {
  return {argument.place, argument.adds ? Access::kAdds : Access::kPlain, 0};
}

Section& add_joining_section(Script::Page& page, Section::Kind kind, size_t first_use, int64_t groups, int64_t size) {
  Section& section = page.sections.emplace_back();
  section.kind = kind;
  section.first_access = static_cast<int32_t>(first_use);
  section.groups = static_cast<int32_t>(groups);
  section.size = static_cast<int32_t>(size);
  page.joins_units = true;
  page.widest = std::max(page.widest, groups * size);
  return section;
}

void write(Script::Page& page, const Order& order, const step::Reduction& phase) {
  Section& section =
      add_joining_section(page, Section::kReduction, page.uses.size(), phase.groups, order.units / phase.groups);
  section.reducer = phase.kind;
  section.backward = phase.backward;
  section.parts = order.parts;
  section.epsilon = phase.epsilon;
  std::ranges::transform(order.arguments, std::back_inserter(page.uses), use_of);
}

void write(Script::Page& page, const Order& order, const step::Gather& phase) {
  const size_t first_use = page.uses.size();
  page.uses.push_back(use_of(order.arguments.front()));
  std::map<Script::Place, uint16_t> numbers{{{}, 0}};
  std::vector<uint16_t> sources;
  for (const Order::Argument& source : std::span(order.arguments).subspan(1)) {
    const auto [entry, is_new] = numbers.try_emplace(source.place, numbers.size());
    if (is_new) page.uses.push_back(use_of(source));
    sources.push_back(entry->second);
  }
  for (const Strips& strips : strips_of(phase, sources)) {
    Section& section = add_joining_section(page, Section::kStrips, first_use, strips.targets, strips.most_terms);
    section.first = static_cast<int32_t>(page.strips.size());
    section.count = static_cast<int32_t>(strips.list.size());
    page.strips.insert(page.strips.end(), strips.list.begin(), strips.list.end());
  }
}

}  // namespace

Script::Tasks PageWriter::tasks_for(Span orders, Span of_next_step) {
  if (!of_next_step.empty()) return {Script::Reading{{page_for(orders), page_for(of_next_step)}}};
  Script::Tasks tasks;
  for (auto first = orders.begin(); first != orders.end();) {
    if (const auto* product = std::get_if<Script::Multiplication>(&*first)) {
      in_products_.insert({product->narrow.buffer, product->wide.buffer});
      tasks.emplace_back(*product);
      ++first;
    } else {
      const auto last = std::find_if(first, orders.end(), is_product);
      tasks.emplace_back(Script::Reading{{page_for({first, last}), -1}});
      first = last;
    }
  }
  return tasks;
}

int PageWriter::page_for(Span round) {
  const auto [entry, is_new] = pages_.try_emplace(round.data(), drafts_.size());
  if (!is_new) return entry->second;
  drafts_.emplace_back();
  open_routines_.clear();
  for (const auto& each : round) {
    const auto& order = std::get<Order>(each);
    if (const auto* pointwise = std::get_if<const step::Pointwise*>(&order.phase)) {
      add_pointwise(order, **pointwise);
    } else if (std::holds_alternative<std::monostate>(order.phase)) {
      add_copy(order);
    } else {
      drafts_.back().emplace_back(&order);
      open_routines_.clear();
    }
  }
  return entry->second;
}

// Routines of different widths have no place in common, so they may be open together.
Routine& PageWriter::routine_for(int64_t units) {
  Draft& draft = drafts_.back();
  size_t& index = open_routines_.try_emplace(units, draft.size()).first->second;
  if (index == draft.size() || !std::get<Routine>(draft[index]).has_room()) {
    index = draft.size();
    draft.emplace_back(Routine(units));
  }
  return std::get<Routine>(draft[index]);
}

// As a place, so that a routine may end anywhere. It gets memory only if one does.
Script::Place PageWriter::temporary(int64_t units, int index) {
  const auto [entry, is_new] = temporaries_.try_emplace({units, index}, script_.buffers.size());
  if (is_new)
    script_.buffers.push_back({.home = Home::kLocal, .index = -1, .parts = 1, .units = units, .is_by_lane = true});
  return {entry->second};
}

void PageWriter::add_copy(const Order& order) {
  const Order::Argument &to = order.arguments[0], &from = order.arguments[1];
  const Access::Mode mode = to.adds                         ? Access::kAdds
                            : order.code == Code::kHandOver ? Access::kHandOver
                            : order.code == Code::kCarry    ? Access::kCarry
                                                            : Access::kPlain;
  for (int part = 0; part < order.parts; ++part)
    routine_for(order.units).assign(to.place.after(part), mode, step::Op::kCopy, {{{from.place.after(part)}}});
}

void PageWriter::add_pointwise(const Order& order, const step::Pointwise& phase) {
  const auto argument_of = [&](step::Argument argument) -> Order::Argument {
    switch (argument.kind) {
      case step::Argument::kTemporary: return {temporary(order.units, argument.index)};
      case step::Argument::kPort: return order.arguments[phase.backward ? 2 * argument.index : argument.index];
      case step::Argument::kGradient: return order.arguments[2 * argument.index + 1];
      default: return {};
    }
  };
  for (const auto& [op, result, arguments] : listing_of(phase).instructions) {
    std::array<Routine::Term, 3> terms;
    std::ranges::transform(arguments, terms.begin(), [&](step::Argument each) {
      const bool is_constant = each.kind == step::Argument::kConstant;
      return Routine::Term{argument_of(each).place, is_constant ? phase.constants[each.index] : 0};
    });
    const Script::Use to = use_of(argument_of(result));
    routine_for(order.units).assign(to.place, to.mode, op, terms);
  }
}

// From memory, by anything but a product.
std::set<Script::Place> PageWriter::places_read() const {
  std::set<Place> places;
  for (const Draft& draft : drafts_) {
    for (const auto& section : draft) {
      if (const auto* routine = std::get_if<Routine>(&section)) {
        for (const Script::Use& load : routine->loads()) places.insert(load.place);
        continue;
      }
      const Order& order = *std::get<const Order*>(section);
      for (const Order::Argument& argument : order.arguments) {
        for (int part = 0; part < order.parts; ++part) places.insert(argument.place.after(part));
      }
    }
  }
  return places;
}

void PageWriter::finish() {
  const auto is_ours_alone = [this](int index) {
    const Script::Buffer& buffer = script_.buffers[index];
    return (buffer.home == Home::kLocal || buffer.home == Home::kNextState) && buffer.whole < 0 &&
           !in_products_.contains(index);
  };
  const std::set<Place> read = places_read();
  for (int index = 0; index < std::ssize(script_.buffers); ++index) {
    Script::Buffer& buffer = script_.buffers[index];
    const auto first_read = read.lower_bound({index});
    buffer.is_idle = is_ours_alone(index) && (first_read == read.end() || first_read->buffer != index);
  }
  const auto is_wanted = [&](Place place) { return !is_ours_alone(place.buffer) || read.contains(place); };
  for (const Draft& draft : drafts_) {
    Script::Page& page = script_.pages.emplace_back();
    for (const auto& section : draft) {
      if (const auto* routine = std::get_if<Routine>(&section)) {
        routine->write(page, is_wanted);
        continue;
      }
      const Order& order = *std::get<const Order*>(section);
      const auto* reduction = std::get_if<const step::Reduction*>(&order.phase);
      reduction != nullptr ? write(page, order, **reduction)
                           : write(page, order, *std::get<const step::Gather*>(order.phase));
    }
  }
}

}  // namespace torch_rnn::cuda
