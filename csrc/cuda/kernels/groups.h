// The sections that join units: reductions and their gradients, and the strips of a gather.
#pragma once

#include <limits>

#include "cuda/kernels/norm.h"
#include "cuda/kernels/page.h"
#include "cuda/kernels/teams.h"
#include "cuda/kernels/token.h"

namespace torch_rnn::cuda {

// One group of a reduction, as a member of its team sees it. It is a `Group` of norm.h.
template <class T>
class GroupRunner : NormOperands {
 public:
  TORCH_RNN_DEVICE GroupRunner(const Page& page, const Section& section, const Token<T>& token, const Team<T>& team,
                               int group, bool exists)
      : section_(section),
        accesses_(page.accesses + section.first_access),
        token_(token),
        team_(team),
        group_(group),
        begin_(group * section.size),
        end_(exists ? begin_ + section.size : begin_) {}

  TORCH_RNN_DEVICE void run() const {
    if (section_.reducer == Reducer::kCumsum) return cumulate();
    section_.backward ? backward() : forward();
  }

  TORCH_RNN_DEVICE bool has(int operand) const { return array_of(operand).data != nullptr; }
  TORCH_RNN_DEVICE T load(int operand, int part, int64_t unit) const {
    return token_.load(array_of(operand), part, unit);
  }
  TORCH_RNN_DEVICE void store(int operand, int part, int64_t unit, T value) const {
    const Access access = load_fixed(accesses_ + operand);
    token_.store(access.array, access.mode == Access::kAdds, part, unit, value);
  }

  TORCH_RNN_DEVICE T load_own(int operand) const { return load(operand, 0, group_); }
  TORCH_RNN_DEVICE void store_own(int operand, T value) const {
    if (team_.member() == 0 && begin_ < end_) store(operand, 0, group_, value);
  }

  template <class Body>
  TORCH_RNN_DEVICE void for_each(const Body& body) const {
    for (int part = 0; part < section_.parts; ++part) each_unit([&](int unit) { body(part, unit); });
  }

  template <class Value>
  TORCH_RNN_DEVICE T mean_of(const Value& value) const {
    T sum = 0;
    for_each([&](int part, int unit) { sum += value(part, unit); });
    return team_.sum(sum) / static_cast<T>(section_.parts * section_.size);
  }

 private:
  using Reducer = step::Reducer;
  using Norm = LayerNorm<T, GroupRunner>;

  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  TORCH_RNN_DEVICE Array array_of(int operand) const { return load_fixed(accesses_ + operand).array; }

  // All but layer norm have one part.
  TORCH_RNN_DEVICE T given(int unit) const { return load(kOperand, 0, unit); }
  TORCH_RNN_DEVICE T kept(int unit) const { return load(kNormal, 0, unit); }

  template <class Body>
  TORCH_RNN_DEVICE void each_unit(const Body& body) const {
    TORCH_RNN_UNROLL(1)
    for (int unit = begin_ + team_.member(); unit < end_; unit += team_.width()) body(unit);
  }

  template <class Value>
  TORCH_RNN_DEVICE void fill(const Value& value) const {
    each_unit([&](int unit) { store(kResult, 0, unit, value(unit)); });
  }

  template <class Value, class Combine>
  TORCH_RNN_DEVICE T combined(T neutral, const Value& value, const Combine& combine) const {
    each_unit([&](int unit) { neutral = combine(neutral, value(unit)); });
    return team_.combined(neutral, combine);
  }

  template <class Value>
  TORCH_RNN_DEVICE T sum_of(const Value& value) const {
    return combined(0, value, [](T a, T b) { return a + b; });
  }

  // NaN is greater than all.
  TORCH_RNN_DEVICE T greatest() const {
    return combined(
        -kInfinity, [&](int unit) { return given(unit); }, [](T a, T b) { return std::isnan(a) || a > b ? a : b; });
  }

  TORCH_RNN_DEVICE T first_index_of(T top) const {
    const auto index = [&](int unit) {
      const T value = given(unit);
      return std::isnan(value) || value == top ? static_cast<T>(unit - begin_) : kInfinity;
    };
    return combined(kInfinity, index, [](T a, T b) { return a < b ? a : b; });
  }

  TORCH_RNN_DEVICE void forward() const {
    const Reducer kind = section_.reducer;
    if (kind == Reducer::kLayerNorm) return Norm::forward(*this, static_cast<T>(section_.epsilon));
    if (kind == Reducer::kSum) return store_own(kResult, sum_of([&](int unit) { return given(unit); }));
    const T top = greatest();
    if (collapses(kind)) {
      if (kind != Reducer::kAmax) store_own(kind == Reducer::kArgmax ? kResult : kScale, first_index_of(top));
      if (kind != Reducer::kArgmax) store_own(kResult, top);
      return;
    }
    const T total = sum_of([&](int unit) { return std::exp(given(unit) - top); }), logarithm = std::log(total);
    fill([&](int unit) {
      const T shifted = given(unit) - top;
      return kind == Reducer::kSoftmax ? std::exp(shifted) / total : shifted - logarithm;
    });
  }

  TORCH_RNN_DEVICE void backward() const {
    const Reducer kind = section_.reducer;
    if (kind == Reducer::kLayerNorm) return Norm::backward(*this);
    if (kind == Reducer::kSoftmax) {
      const T along = sum_of([&](int unit) { return given(unit) * kept(unit); });
      fill([&](int unit) { return (given(unit) - along) * kept(unit); });
    } else if (kind == Reducer::kLogSoftmax) {
      const T total = sum_of([&](int unit) { return given(unit); });
      fill([&](int unit) { return given(unit) - std::exp(kept(unit)) * total; });
    } else if (kind == Reducer::kAmax) {
      const T top = load_own(kScale);
      const auto ties = [&](int unit) { return static_cast<T>(kept(unit) == top); };
      const T share = load_own(kOperand) / sum_of(ties);
      fill([&](int unit) { return share * ties(unit); });
    } else {
      const T whole = load_own(kOperand), index = load_own(kScale);
      fill([&](int unit) { return kind == Reducer::kSum || static_cast<T>(unit - begin_) == index ? whole : 0; });
    }
  }

  // Each member takes consecutive units. Backward runs from the group's end.
  TORCH_RNN_DEVICE void cumulate() const {
    const int each = (section_.size + team_.width() - 1) / team_.width(), first = team_.member() * each;
    const auto own_units = [&](const auto& body) {
      TORCH_RNN_UNROLL(1)
      for (int at = first; at < first + each && at < end_ - begin_; ++at)
        body(section_.backward ? end_ - 1 - at : begin_ + at);
    };
    T sum = 0;
    own_units([&](int unit) { sum += given(unit); });
    sum = team_.sum_before(sum);
    own_units([&](int unit) { store(kResult, 0, unit, sum += given(unit)); });
  }

  const Section& section_;
  const Access* const accesses_;
  const Token<T>& token_;
  const Team<T>& team_;
  const int group_, begin_, end_;
};

template <class T>
TORCH_RNN_DEVICE void run_target(const Page& page, const Section& section, const Token<T>& token, const Team<T>& team,
                                 int target, bool exists) {
  const Strip* found = page.strips + section.first;
  for (int count = section.count; count > 1; count -= count / 2) {
    if (load_fixed(found + count / 2).first_target <= target) found += count / 2;
  }
  const Strip strip = load_fixed(found);
  const Access* accesses = page.accesses + section.first_access;
  const Access from = load_fixed(accesses + strip.from), to = load_fixed(accesses + strip.to);
  const int64_t index = target - strip.first_target, first = strip.from_first + index * strip.from_step;
  T sum = -T(0);  // which leaves a single term as it is, its sign included
  TORCH_RNN_UNROLL(1)
  for (int64_t term = team.member(); term < strip.terms; term += team.width())
    sum += token.load(from.array, 0, first + term * strip.term_step);
  sum = team.sum(sum);
  if (exists && team.member() == 0)
    token.store(to.array, to.mode == Access::kAdds, 0, strip.to_first + index * strip.to_step, sum);
}

// The row is one block, and is active.
template <class T>
TORCH_RNN_DEVICE void run_in_teams(const Page& page, const Section& section, const Token<T>& token) {
  const Team<T> team(section.groups, section.size);
  team.share_out(section.groups, [&](int group, bool exists) {
    section.kind == Section::kStrips ? run_target(page, section, token, team, group, exists)
                                     : GroupRunner<T>(page, section, token, team, group, exists).run();
  });
}

}  // namespace torch_rnn::cuda
