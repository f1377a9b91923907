// The threads of one direction, and the scratch memory that they work in.
#pragma once

#include <atomic>
#include <exception>

#include "cpu/barrier.h"
#include "cpu/scan/layer.h"
#include "cpu/scan/packed_matrix.h"

namespace torch_rnn::cpu {

// Some consecutive tokens of a chunk. In a step they are the runs of a bundle that are still going: always its first.
struct Tokens {
  int64_t step;  // its number in the runs
  int64_t rows;
  int64_t first;  // in the chunk
};

// Copies of a struct that carves its buffers in its constructor.
struct Pool {
  std::byte* base = nullptr;
  int64_t bytes_each = 0;

  Carver operator[](int64_t index) const { return Carver(base + index * bytes_each); }
};

// A team's place among layers that run side by side. They have a barrier after each chunk.
struct Stage {
  int index = 0, count = 1;
  Barrier* barrier = nullptr;
  int64_t most_tokens = 0;  // in a chunk, unless 0

  void let_pass(int chunks) const {
    for (int chunk = 0; chunk < chunks && count > 1; ++chunk) barrier->wait(count);
  }
};

// A thread that meets an error must still come to every barrier, so it notes the error and goes on.
struct FirstError {
  std::atomic<bool> is_set = false;
  std::exception_ptr error;

  void note_current() {
    if (!is_set.exchange(true)) error = std::current_exception();
  }
};

template <class T>
class Team {
  static constexpr int kUsualMatrices = 16;  // a backward pass with more allocates in each call
  static constexpr int kMostMatrices = 256;  // as many as a step has phases, since a stream may not allocate

 public:
  // A 16-bit gradient is rounded once, when its sum is complete. With one chunk in all, that is at once: it goes
  // through a buffer of so many rows. Otherwise it is summed in scratch memory, as those of the other groups are.
  static constexpr int64_t kUnroundedRows = 48;

  struct OfGroup {
    OfGroup(Carver& carver, const Team& team)
        : step(carver.take<T>(team.bundle_rows * team.layout.stride(Area::kStep))),
          chunk(carver.take<T>(team.chunk_tokens * team.layout.stride(Area::kChunk))),
          bulk(carver.take<T>(team.chunk_tokens * team.layout.stride(Area::kBulk))) {}

    T *step, *chunk, *bulk;
  };

  struct OfThread {
    OfThread(Carver& carver, const Team& team) : OfThread(carver, team, team.layout) {}
    OfThread(Carver& carver, const Team& team, const Layout<T>& layout)
        : steps(carver.take<Tokens>(team.chunk_tokens)),
          tokens(carver.take<Token>(team.chunk_tokens)),
          saved_rows(carver.take<T*>(team.direction.saved_rows ? team.chunk_tokens : 0)),
          upcoming(carver.take<Bytes>(team.bundle_rows * std::ssize(layout.upcoming) +
                                      team.bundle_rows * (std::ssize(layout.saved_row_parts) + 1))),
          vectors(carver.take<T>(layout.stride(Area::kVectors))),
          sums(carver.take<T>(layout.stride(Area::kVectors) - layout.first_sum)),
          row(carver.take<T>(lines_in<T>(layout.widest) * kLine<T>)),
          temporaries(carver.take<T>(layout.temporaries * kBytecodeLines * kLine<T>)),
          panel(carver.take<T>(team.direction.packed != nullptr ? 0 : kPanelValues<T>)),
          operands(carver.take<char>(team.direction.packed != nullptr
                                         ? team.chunk_tokens * team.direction.packed->operand_offsets.back()
                                         : 0)),
          gathered(carver.take<T>(lines_in<T>(layout.widest_summed) * kLine<T> * (team.chunk_tokens + 1))),
          unrounded(carver.take<T>(team.has_one_chunk() ? kUnroundedRows * layout.widest_summed : 0)),
          for_calls(carver.take<std::byte>(layout.call_bytes)) {}

    Tokens* steps;
    Token* tokens;
    T** saved_rows;
    Bytes* upcoming;
    T* vectors;  // and the chunk's share of their gradients: summing each chunk apart keeps a long sum accurate
    T* sums;
    T* row;
    T* temporaries;
    T* panel;
    char* operands;  // of the packed matrices that want theirs in another form
    T* gathered;     // a sum's operand, packed
    T* unrounded;
    std::byte* for_calls;
  };

  Team(const Layer<T>& layer, const Direction<T>& direction, int groups, int members, const Deal& runs,
       Stage stage = {})
      : layer(layer),
        direction(direction),
        layout(*direction.layout),
        groups(groups),
        members(members),
        runs(runs),
        stage(stage),
        bundle_rows(std::clamp<int64_t>(runs.most_runs(), 1, std::min(chunk_limit(), layout.workload.most_rows))),
        chunk_tokens(std::clamp<int64_t>(layer.schedule->tokens(), bundle_rows, chunk_limit())),
        by_group(measure<OfGroup>()),
        by_thread(measure<OfThread>()) {}

  // Takes all its memory. Over a null base it only measures.
  void carve(Carver& carver) {
    carver.finish_page();
    barriers = carver.take<Barrier>(groups + 1);
    carver.finish_page();
    carve_matrices(carver);
    carver.finish_page();
    by_group.base = carver.take<std::byte>(by_group.bytes_each * groups);
    by_thread.base = carver.take<std::byte>(by_thread.bytes_each * groups * members);
  }

  template <class Buffers>
  Buffers buffers_in(const Pool& pool, int64_t index) const {
    Carver carver = pool[index];
    return Buffers(carver, *this);
  }

  void sync() const { barriers[groups].wait(groups * members); }

  StoredValues<T> gradient_of(const step::Matrix& matrix) const {
    return direction.weight_grads[matrix.weight].from(matrix.first_row * matrix.depth);
  }

  const BFloat16Kernels<T>* bfloat16_of(const step::Matrix& matrix) const {
    return direction.weights[matrix.weight].format == Format::kBFloat16 ? bfloat16_for(matrix, layer.bfloat16)
                                                                        : nullptr;
  }

  bool rounds_at_once(const step::Matrix& matrix) const {
    return direction.weight_grads[matrix.weight].format != Format::kNative && has_one_chunk();
  }

  // Where a group sums the gradient of one of `Layout::sums`.
  T* sum_of(int index, int group) const {
    const step::Matrix& matrix = layout.sums[index];
    const int slot = group - first_group_in_scratch(matrix);
    return slot < 0 ? reinterpret_cast<T*>(gradient_of(matrix).data) : partial_sums_[index] + slot * matrix.size();
  }

  const Layer<T>& layer;
  const Direction<T>& direction;
  const Layout<T>& layout;
  const int groups, members;
  const Deal& runs;
  const Stage stage;
  const int64_t bundle_rows, chunk_tokens;  // at most
  Pool by_group, by_thread;
  FirstError* error = nullptr;
  Barrier* barriers = nullptr;  // one for each group, then one for all
  // Of `Layout::products`, in whichever list goes with the program, unless a plan has packed them.
  c10::SmallVector<ForwardMatrix<T>, kMostMatrices> forward_matrices;
  c10::SmallVector<BackwardMatrix<T>, kUsualMatrices> backward_matrices;

 private:
  int64_t chunk_limit() const {
    if (stage.most_tokens > 0) return stage.most_tokens;
    const int64_t usual = layout.program.backward ? 256 : kMostChunkTokens;
    return std::min(std::max(usual, std::min(layout.least_tokens, runs.most_runs())), layout.most_tokens);
  }

  bool has_one_chunk() const {
    return groups == 1 && layer.schedule->tokens() <= chunk_tokens && layer.schedule->runs() <= bundle_rows;
  }

  int first_group_in_scratch(const step::Matrix& matrix) const {
    return direction.weight_grads[matrix.weight].format == Format::kNative || has_one_chunk() ? 1 : 0;
  }

  // An unused gap follows each copy. A prefetcher that has learnt the stride from one step to the next runs many pages
  // past the end, and would take the next thread's lines away: a sixth of the time, where two cores share no cache.
  template <class Buffers>
  Pool measure() const {
    constexpr int64_t kMostGapBytes = 64 << 10;
    Carver carver(nullptr);
    [[maybe_unused]] const Buffers buffers(carver, *this);
    return {nullptr, carver.bytes() + std::min(carver.bytes(), kMostGapBytes)};
  }

  void carve_matrices(Carver& carver) {
    forward_matrices.clear();
    backward_matrices.clear();
    partial_sums_.clear();
    if (direction.packed != nullptr) return;
    const int64_t tokens = layer.schedule->tokens(), chunks = (tokens + chunk_tokens - 1) / chunk_tokens;
    for (const auto& [matrix, when] : layout.products) {
      const StoredValues<const T> source = direction.weights[matrix.weight].from(matrix.first_row * matrix.depth);
      const MatrixUse use{tokens, when == step::kEach ? std::max(chunks, layer.schedule->longest()) : chunks,
                          source.format != Format::kNative, layer.batch_invariant};
      if (layout.program.backward) {
        backward_matrices.emplace_back(carver, source, matrix, bfloat16_of(matrix), use);
      } else {
        forward_matrices.emplace_back(carver, source, matrix, bfloat16_of(matrix), use);
      }
    }
    for (const step::Matrix& matrix : layout.sums)
      partial_sums_.push_back(carver.take<T>((groups - first_group_in_scratch(matrix)) * matrix.size()));
  }

  c10::SmallVector<T*, kUsualMatrices> partial_sums_;
};

}  // namespace torch_rnn::cpu
