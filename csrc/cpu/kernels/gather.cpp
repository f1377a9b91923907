// Moves runs of units within each row.
#include "cpu/kernels/apart.h"
#include "cpu/kernels/vector.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {
namespace {

// Sets exactly `count` values to those of value(offset, values left).
template <class T, class Value>
TORCH_RNN_INLINE void fill(T* to, int64_t count, const Value& value) {
  int64_t at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) value(at, kLanes<T>).store(to + at);
  if (at < count) value(at, count - at).store(to + at, count - at);
}

template <class T>
TORCH_RNN_INLINE void take(T* dense, const T* spread, int64_t stride, int64_t length) {
  using V = Vector<T>;
  if (stride == 0) {
    const V repeated = *spread;
    fill(dense, length, [&](int64_t /*at*/, int64_t /*left*/) { return repeated; });
  } else if (stride == 1 && length >= kLanes<T>) {  // the last vector may overlap the one before
    for (int64_t at = 0; at < length - kLanes<T>; at += kLanes<T>) V::load(spread + at).store(dense + at);
    V::load(spread + length - kLanes<T>).store(dense + length - kLanes<T>);
  } else if (stride == 1) {
    fill(dense, length, [&](int64_t at, int64_t left) { return V::load(spread + at, left); });
  } else {
    for (int64_t at = 0; at < length; ++at) dense[at] = spread[at * stride];
  }
}

template <class T>
TORCH_RNN_INLINE void add_back(const T* dense, T* spread, int64_t stride, int64_t length) {
  using V = Vector<T>;
  if (stride == 0) {
    V total = 0;
    for (int64_t at = 0; at < length; at += kLanes<T>) total = total + V::load(dense + at, length - at);
    *spread += total.sum();
  } else if (stride == 1) {
    fill(spread, length,
         [&](int64_t at, int64_t left) { return V::load(spread + at, left) + V::load(dense + at, left); });
  } else {
    for (int64_t at = 0; at < length; ++at) spread[at * stride] += dense[at];
  }
}

}  // namespace

template <class T>
void gather_run(const GatherRun<T>& shared, Range rows) {
  const GatherRun<T> run = shared;  // which the stores cannot alias
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    T *dense = run.dense[row] + run.at, *spread = run.spread[row] + run.first;
    run.backward ? add_back(dense, spread, run.stride, run.length) : take(dense, spread, run.stride, run.length);
  }
}

template void gather_run(const GatherRun<float>&, Range);
template void gather_run(const GatherRun<double>&, Range);

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
