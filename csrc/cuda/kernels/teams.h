// The threads of a block, divided into equal teams that each work on one group of units at a time.
#pragma once

#include "hardware.h"

namespace torch_rnn::cuda {

// The block's threads are a power of two. All of them must call each function here, also those without a group. Teams
// of several warps meet in the first words of shared memory.
template <class T>
class Team {
 public:
  // As wide as leaves each group a team, but wide enough to read whole sectors.
  TORCH_RNN_DEVICE Team(int groups, int size) {
    constexpr int kNarrowest = 8;
    while (width() < size && width() < block_threads() &&
           (width() < kNarrowest || 2 * width() * groups <= block_threads()))
      ++log_width_;
  }

  TORCH_RNN_DEVICE int width() const { return 1 << log_width_; }
  TORCH_RNN_DEVICE int member() const { return thread_index() & (width() - 1); }

  // Calls body(group, exists) until each group has had a team. A team that is left over gets the last group again.
  template <class Body>
  TORCH_RNN_DEVICE void share_out(int groups, const Body& body) const {
    for (int first = 0; first < groups; first += block_threads() >> log_width_) {
      const int group = first + (thread_index() >> log_width_);
      body(group < groups ? group : groups - 1, group < groups);
    }
  }

  // Of all members' values, in a fixed order.
  template <class Combine>
  TORCH_RNN_DEVICE T combined(T value, const Combine& combine) const {
    for (int distance = 1; distance < width() && distance < kWarp; distance *= 2)
      value = combine(value, shuffle_xor(value, distance));
    across_warps(value, [&](int warp, T of_warp) { value = warp == 0 ? of_warp : combine(value, of_warp); });
    return value;
  }

  TORCH_RNN_DEVICE T sum(T value) const {
    return combined(value, [](T a, T b) { return a + b; });
  }

  // Of the values of the members before this one.
  TORCH_RNN_DEVICE T sum_before(T value) const {
    T before = 0;
    for (int distance = 1; distance < width() && distance < kWarp; distance *= 2) {
      const T other = shuffle_xor(value, distance);
      if ((member() & distance) != 0) before += other;
      value += other;
    }
    across_warps(value, [&](int warp, T of_warp) { before += warp < member() / kWarp ? of_warp : 0; });
    return before;
  }

 private:
  // If the team has several warps, calls visit(warp, the value of its first lane) for each.
  template <class Visit>
  TORCH_RNN_DEVICE void across_warps(T value, const Visit& visit) const {
    if (width() <= kWarp) return;
    if (thread_index() % kWarp == 0) store_shared<T>(thread_index() / kWarp, value);
    sync_block();
    const int first = (thread_index() - member()) / kWarp;
    TORCH_RNN_UNROLL(1)
    for (int warp = 0; warp < width() / kWarp; ++warp) visit(warp, load_shared<T>(first + warp));
    sync_block();  // before the next meeting overwrites them
  }

  int log_width_ = 0;
};

}  // namespace torch_rnn::cuda
