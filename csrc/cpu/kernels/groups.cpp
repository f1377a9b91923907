// Reductions over groups of a row's units, and their gradients.
#include "cpu/kernels/apart.h"
#include "cpu/kernels/functions.h"

namespace torch_rnn::cpu::TORCH_RNN_ISA {
namespace {

using step::Reducer;

// Units of a row that are reduced together: one group in any number of vectors, or, if kPacked, the groups in one
// vector, whose size is a power of two. What belongs to a group is held in each of its lanes.
template <class T, bool kPacked>
struct Span {
  using V = Vector<T>;

  // Calls body(offset) for each vector.
  template <class Body>
  TORCH_RNN_INLINE void each(const Body& body) const {
    if constexpr (kPacked) return body(begin);
    for (int64_t at = begin; at < end; at += kLanes<T>) body(at);
  }

  // A packed span has its vectors to itself, and rows are padded.
  TORCH_RNN_INLINE V load(const T* row, int64_t at) const {
    return kPacked ? V::load(row + at) : V::load(row + at, end - at);
  }

  TORCH_RNN_INLINE void store(V value, T* row, int64_t at) const {
    kPacked || end - at >= kLanes<T> ? value.store(row + at) : value.store(row + at, end - at);
  }

  // Combines term(offset) over each group.
  template <class Combine, class Term>
  TORCH_RNN_INLINE V reduce(T neutral, const Combine& combine, const Term& term) const {
    V total = neutral;
    each(TORCH_RNN_EACH(at) {
      total = kPacked ? term(at) : combine(total, where(V::first(end - at), term(at), neutral));
    });
    unrolled<__builtin_ctz(kLanes<T>)>(TORCH_RNN_EACH(level) {
      constexpr int kBlock = 1 << decltype(level)::value;
      if (!kPacked || kBlock < size) total = combine(total, total.template swapped<kBlock>());
    });
    return total;
  }

  template <class Term>
  TORCH_RNN_INLINE V sum(const Term& term) const {
    return reduce(0, [](V a, V b) __attribute__((always_inline)) { return a + b; }, term);
  }

  // NaN is greater than all.
  TORCH_RNN_INLINE V greatest(const T* row) const {
    // NOLINTNEXTLINE(misc-redundant-expression)
    const auto maximum = [](V a, V b) __attribute__((always_inline)) { return where(a != a, a, where(a > b, a, b)); };
    return reduce(-Exact<T, 1>::kInfinity, maximum, TORCH_RNN_EACH(at) { return load(row, at); });
  }

  TORCH_RNN_INLINE V first_index_of(V top, const T* row) const {
    const auto minimum = [](V a, V b) __attribute__((always_inline)) { return where(a < b, a, b); };
    return reduce(
        static_cast<T>(size), minimum, TORCH_RNN_EACH(at) {
          const V x = load(row, at);
          return where(x != x, indices(at), where(x == top, indices(at), size));  // NOLINT(misc-redundant-expression)
        });
  }

  // Of each lane in its group.
  TORCH_RNN_INLINE V indices(int64_t at) const {
    using Integer = typename V::Integer;
    typename V::Bits lanes{};
    unrolled<kLanes<T>>(TORCH_RNN_EACH(lane) { lanes[int{lane}] = lane; });
    lanes = kPacked ? lanes & static_cast<Integer>(size - 1) : lanes + static_cast<Integer>(at - begin);
    return __builtin_convertvector(lanes, typename V::Native);
  }

  // These two take a row with one unit for each group.
  TORCH_RNN_INLINE V spread(const T* row) const {
    V result = row[group];
    for (int64_t lane = size, next = group + 1; kPacked && begin + lane < end; lane += size)
      result = where(V::first(lane), result, row[next++]);
    return result;
  }

  TORCH_RNN_INLINE void collect(V value, T* row) const {
    if (row == nullptr) return;
    row[group] = value.lanes[0];
    for (int64_t lane = size, next = group + 1; kPacked && begin + lane < end; lane += size)
      row[next++] = value.lanes[lane];
  }

  int64_t begin, end;
  int64_t group, size;  // the first, and the units of each
};

template <class T>
struct Row {
  const T* from;
  T *to, *normal, *scale;
};

template <class T, class Function>
TORCH_RNN_INLINE Vector<T> through(const Function& function, Vector<T> x) {
  Interleaved<T, 1> one;
  one.parts[0] = x;
  return function(one).parts[0];
}

template <class T>
TORCH_RNN_INLINE Vector<T> exp_of(Vector<T> x) {
  return through(TORCH_RNN_EACH(&one) { return Functions<T, 1>::exp(one); }, x);
}

template <class T, bool kPacked>
TORCH_RNN_INLINE void forward(const Groups<T>& job, const Row<T>& row, const Span<T, kPacked>& span) {
  using V = Vector<T>;
  const auto x = TORCH_RNN_EACH(at) { return span.load(row.from, at); };
  if (job.kind == Reducer::kSum) return span.collect(span.sum(x), row.to);
  if (job.kind == Reducer::kLayerNorm) {
    const V mean = span.sum(x) / span.size;
    const V variance = span.sum(TORCH_RNN_EACH(at) { return (x(at) - mean) * (x(at) - mean); }) / span.size;
    const V scale = 1 / through(TORCH_RNN_EACH(&one) { return Exact<T, 1>::sqrt(one); }, variance + job.epsilon);
    span.collect(scale, row.scale);
    return span.each(TORCH_RNN_EACH(at) {
      const V normal = (x(at) - mean) * scale, gain = job.gain != nullptr ? span.load(job.gain, at) : 1;
      if (row.normal != nullptr) span.store(normal, row.normal, at);
      span.store(normal * gain + (job.shift != nullptr ? span.load(job.shift, at) : 0), row.to, at);
    });
  }
  const V top = span.greatest(row.from);
  if (collapses(job.kind)) {
    T* const indices = job.kind == Reducer::kArgmax ? row.to : row.scale;
    if (indices != nullptr) span.collect(span.first_index_of(top, row.from), indices);
    if (job.kind != Reducer::kArgmax) span.collect(top, row.to);
    return;
  }
  const bool is_softmax = job.kind == Reducer::kSoftmax, is_one_vector = kPacked || span.size <= kLanes<T>;
  V last = 0;  // a load would wait long for a part of a vector that has just been stored
  const V total = span.sum(TORCH_RNN_EACH(at) {
    last = exp_of(x(at) - top);
    if (is_softmax && !is_one_vector) span.store(last, row.to, at);
    return last;
  });
  if (is_softmax) {
    const V reciprocal = 1 / total;
    span.each(
        TORCH_RNN_EACH(at) { span.store((is_one_vector ? last : span.load(row.to, at)) * reciprocal, row.to, at); });
  } else {
    const V logarithm = through(TORCH_RNN_EACH(&one) { return Functions<T, 1>::log(one); }, total);
    span.each(TORCH_RNN_EACH(at) { span.store(x(at) - top - logarithm, row.to, at); });
  }
}

template <class T, bool kPacked>
TORCH_RNN_INLINE void backward(const Groups<T>& job, const Row<T>& row, const Span<T, kPacked>& span) {
  using V = Vector<T>;
  const auto grad = TORCH_RNN_EACH(at) { return span.load(row.from, at); };
  const auto kept = TORCH_RNN_EACH(at) { return span.load(row.normal, at); };
  const auto give = TORCH_RNN_EACH(result) {
    span.each(TORCH_RNN_EACH(at) { span.store(result(at), row.to, at); });
  };
  if (job.kind == Reducer::kLayerNorm) {
    const auto add_to = [&](T* sums, V term, int64_t at) __attribute__((always_inline)) {
      if (sums != nullptr) span.store(span.load(sums, at) + term, sums, at);
    };
    span.each(TORCH_RNN_EACH(at) {
      add_to(job.gain_grad, grad(at) * kept(at), at);
      add_to(job.shift_grad, grad(at), at);
    });
    const auto gained = TORCH_RNN_EACH(at) { return grad(at) * (job.gain != nullptr ? span.load(job.gain, at) : 1); };
    const V mean = span.sum(gained) / span.size, scale = span.spread(row.scale);
    const V slope = span.sum(TORCH_RNN_EACH(at) { return gained(at) * kept(at); }) / span.size;
    give(TORCH_RNN_EACH(at) { return (gained(at) - mean - kept(at) * slope) * scale; });
  } else if (job.kind == Reducer::kSoftmax) {
    const V along = span.sum(TORCH_RNN_EACH(at) { return grad(at) * kept(at); });
    give(TORCH_RNN_EACH(at) { return (grad(at) - along) * kept(at); });
  } else if (job.kind == Reducer::kLogSoftmax) {
    const V total = span.sum(grad);
    give(TORCH_RNN_EACH(at) { return grad(at) - exp_of(kept(at)) * total; });
  } else if (job.kind == Reducer::kAmax) {
    const V top = span.spread(row.scale);
    const auto ties = TORCH_RNN_EACH(at) { return where(kept(at) == top, V(1), V(0)); };
    const V share = span.spread(row.from) / span.sum(ties);
    give(TORCH_RNN_EACH(at) { return share * ties(at); });
  } else if (job.kind == Reducer::kMax) {
    const V whole = span.spread(row.from), index = span.spread(row.scale);
    give(TORCH_RNN_EACH(at) { return where(span.indices(at) == index, whole, 0); });
  } else {
    const V whole = span.spread(row.from);
    give([&](int64_t /*at*/) __attribute__((always_inline)) { return whole; });
  }
}

// Backward runs from a group's end. Like torch, it sums in float64.
template <class T>
void cumulate(const Groups<T>& job, const Row<T>& row) {
  const int64_t onward = job.backward ? -1 : 1;
  for (int64_t group = 0; group < job.count; ++group) {
    double total = 0;
    for (int64_t done = 0, at = group * job.size + (job.backward ? job.size - 1 : 0); done < job.size;
         ++done, at += onward)
      row.to[at] = static_cast<T>(total += row.from[at]);
  }
}

template <class T, bool kPacked>
void reduce_row(const Groups<T>& job, const Row<T>& row) {
  const int64_t units = job.count * job.size, each = kPacked ? kLanes<T> : job.size;
  const int64_t groups_each = kPacked ? kLanes<T> >> __builtin_ctzll(job.size) : 1;
  for (int64_t begin = 0, group = 0; begin < units; begin += each, group += groups_each) {
    const Span<T, kPacked> span{begin, smaller(begin + each, units), group, job.size};
    job.backward ? backward(job, row, span) : forward(job, row, span);
  }
}

// It may be saved, and so must not be left to chance.
template <class T>
TORCH_RNN_INLINE void clear_padding(T* row, int64_t units) {
  for (int64_t at = units / kLanes<T> * kLanes<T>; row != nullptr && at < divide_up(units, kLine<T>) * kLine<T>;
       at += kLanes<T>)
    Vector<T>::load(row + at, units - at).store(row + at);
}

// The commonest, which in a narrow row would be mostly overhead. It writes the padding along with the sum.
template <class T>
void sum_rows(const Groups<T>& job, Range rows) {
  using V = Vector<T>;
  const Span<T, false> span{0, job.size, 0, job.size};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* const from = job.from[row];
    const V total = span.sum(TORCH_RNN_EACH(at) { return span.load(from, at); });
    unrolled<kVectorsPerLine>(TORCH_RNN_EACH(part) {
      (part == 0 ? where(V::first(1), total, V(0)) : V(0)).store(job.to[row] + part * kLanes<T>);
    });
  }
}

}  // namespace

template <class T>
void reduce_groups(const Groups<T>& shared, Range rows) {
  const Groups<T> job = shared;  // which the stores cannot alias
  if (job.kind == Reducer::kSum && job.count == 1 && !job.backward) return sum_rows(job, rows);
  const int64_t units = job.count * job.size;
  const bool packs = job.size <= kLanes<T> && (job.size & (job.size - 1)) == 0;
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    const Row<T> row{job.from[index], job.to[index], job.normal[index], job.scale[index]};
    if (job.kind == Reducer::kCumsum) {
      cumulate(job, row);
    } else {
      packs ? reduce_row<T, true>(job, row) : reduce_row<T, false>(job, row);
    }
  }
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    clear_padding(job.to[index], collapses(job.kind) && !job.backward ? job.count : units);
    if (job.backward) continue;
    clear_padding(job.normal[index], units);
    clear_padding(job.scale[index], job.count);
  }
}

template void reduce_groups(const Groups<float>&, Range);
template void reduce_groups(const Groups<double>&, Range);

}  // namespace torch_rnn::cpu::TORCH_RNN_ISA
