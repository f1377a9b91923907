// Finds where the members of a group need a barrier: between two phases that touch the same memory, one of them to
// write, unless each member touches the same share of it in both.
#pragma once

#include <span>

#include "cpu/scan/layout.h"
#include "cpu/scan/lines.h"

namespace torch_rnn::cpu {

// `buffers` gives each value the number of its memory. There are barriers anyway before and after the steps of a chunk,
// and at its end, so each list of tasks starts afresh.
template <class T>
void place_barriers(std::span<Task<T>> tasks, bool repeats, const Layout<T>& layout, const std::vector<int>& buffers) {
  constexpr int64_t kWholeRows = -1, kOwnRows = -2;
  constexpr int kSteps = 4;  // in which both sides of a value that alternates come round again
  struct Access {
    int buffer;
    unsigned copies;  // a bit for each step whose copy of the buffer this is
    int64_t share;    // one of the two above, or the number of lines that the members divide
    int step;         // the rows' owners change from step to step
    bool writes;

    bool operator==(const Access&) const = default;
    bool clashes_with(const Access& other) const {
      const bool same_share = share == other.share && share != kWholeRows && (share != kOwnRows || step == other.step);
      return buffer == other.buffer && (copies & other.copies) != 0 && (writes || other.writes) && !same_share;
    }
  };

  const auto add_once = [](std::vector<Access>& accesses, const Access& access) {
    if (std::ranges::find(accesses, access) == accesses.end()) accesses.push_back(access);
  };
  const auto accesses_of = [&](const Task<T>& task, int step) {
    const auto* product = std::get_if<step::Product>(task.phase);
    const auto* sum = std::get_if<step::Sum>(task.phase);
    const step::Slice* operand = product != nullptr ? &product->operand : sum != nullptr ? &sum->operand : nullptr;
    std::vector<Access> accesses;
    for_each_slice(*task.phase, [&](const step::Slice& slice, bool writes) {
      const Place& place = layout.places[slice.value];
      if (place.area == Area::kTensor || place.area == Area::kVectors) return;
      const bool is_later_side = place.offset[step % 2] > place.offset[1 - step % 2];
      const unsigned copies = place.area != Area::kStep            ? 1U << step
                              : place.offset[0] == place.offset[1] ? 0b11U
                              : is_later_side                      ? 0b10U
                                                                   : 0b01U;
      const bool is_by_lines = &slice != operand && !place.is_dense;
      const int64_t share = task.by_rows ? kOwnRows : is_by_lines ? place.width / kLine<T> : kWholeRows;
      add_once(accesses, {buffers[slice.value], copies, share, step, writes});
    });
    return accesses;
  };

  std::vector<Access> since_barrier;
  for (int step = 0; step < (repeats ? kSteps : 1); ++step) {
    for (Task<T>& task : tasks) {
      const std::vector<Access> accesses = accesses_of(task, step);
      for (const Access& access : accesses) {
        task.has_barrier |=
            std::ranges::any_of(since_barrier, [&](const Access& other) { return access.clashes_with(other); });
      }
      if (task.has_barrier) since_barrier.clear();
      for (const Access& access : accesses) add_once(since_barrier, access);
    }
  }
}

}  // namespace torch_rnn::cpu
