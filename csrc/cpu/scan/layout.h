// A program as the CPU runs it: where each value lies, how the members of a group share each phase, and where they
// need a barrier.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/partition.h"
#include "cpu/scan/assembler.h"
#include "step/calls.h"
#include "step/program.h"

namespace torch_rnn::cpu {

struct Place {
  Area area = Area::kTensor;
  // In a row of the area, on even and on odd steps. Where the two differ, one member may write the next value while
  // another still reads the last.
  std::array<int64_t, 2> offset{};
  int64_t width = 0;  // from one part to the next: its units, padded to lines unless the value `is_dense`
  bool is_dense = false;
};

// The units that a gather takes from one source.
struct Picks {
  struct Pick {
    int32_t dense, spread;
  };

  step::Slice source;
  std::vector<Pick> units{};
};

// A phase. Members take different units of it, so that each keeps its part of a matrix in its own cache, or else
// different rows.
template <class T>
struct Task {
  const step::Phase* phase;
  int64_t units;  // of what it writes, or of the wider side of a reduction or the dense one of a gather
  bool by_rows = false;
  bool has_barrier = false;  // members wait for each other before it

  int matrix = -1;          // a product's or a sum's number among its like, or that of a call's first sum
  int leads = 0;            // so many tasks after this product take each block of it while that is in the nearest cache
  step::Slice companion{};  // what those read along with the product
  int only_for_state = -1;  // nothing but this next state depends on it

  std::array<std::vector<Operand>, 2> operands{};  // of a pointwise kernel, on even and on odd steps
  std::vector<T> constants{};
  Bytecode<T> bytecode{};  // of an interpreted kernel

  std::vector<Picks> picks{};                      // of a gather whose runs are too short to take one by one
  std::optional<step::Convolution> convolution{};  // of a call that the engine does itself
  std::optional<step::Matmul> matmul{};            // likewise
};

template <class T>
struct Layout {
  struct Vector {
    int weight, parts;  // a call's weight has none, and is read in place
    int64_t units;
    int64_t offset = -1, sum_offset = -1;  // in `Area::kVectors`, if the program uses it
  };

  // A tensor that a scan will soon touch, so many steps ahead of the one that it is at, or a chunk for -1.
  struct Upcoming {
    bool is_output, whole_rows;
    int index, steps_ahead;
    int64_t units;
  };

  std::shared_ptr<const step::Step> step;
  step::Program program;
  std::vector<Place> places{};  // of each value
  std::array<std::vector<Task<T>>, step::kWhens.size()> tasks{};
  std::vector<int> states{}, contexts{};  // their values
  std::vector<Vector> vectors{};
  std::vector<Upcoming> upcoming{};
  std::vector<Range> saved_row_parts{};  // in lines
  std::vector<std::pair<step::Matrix, step::When>> products{};
  std::vector<step::Matrix> sums{};

  std::array<int64_t, kAreas> strides{};  // for `kVectors` its size, and for `kSaved` a saved row's
  int64_t zeros = 0, first_sum = 0;       // `kVectors` holds so many zeros, the vectors, and then their gradients
  int64_t widest = 0, widest_summed = 0;  // the most units of any value, and of a sum's operand
  int64_t temporaries = 0;                // the most of any bytecode
  bool splits_by_rows = false;            // its pointwise work
  bool shares_matrices = false;           // a member reads lines that others pack
  bool keeps_denormals = false;           // since the step can tell them from zero
  bool has_calls = false;                 // which sum by group, so that a group can have only one member
  int64_t least_tokens = 0;               // of a chunk, if the batch has so many rows
  int64_t call_bytes = 0;                 // of scratch memory
  int64_t most_tokens = kUnlimited;       // of a chunk
  Workload workload{};                    // but for what depends on the call

  int64_t stride(Area area) const { return strides[static_cast<int>(area)]; }
};

// Each thread keeps the last few hundred.
template <class T>
std::shared_ptr<const Layout<T>> forward_layout(const std::shared_ptr<const step::Step>& step, bool saves);
template <class T>
std::shared_ptr<const Layout<T>> backward_layout(const std::shared_ptr<const step::Step>& step,
                                                 const step::Wanted& wanted);

}  // namespace torch_rnn::cpu
