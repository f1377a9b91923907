// A team of threads that run at the same time, taken from the OpenMP pool that torch uses.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>

#include "torch_rnn/api.h"

namespace torch_rnn::cpu {

// Returns how many threads came. If at least `threads` did, `work` has run once for each index below `threads`;
// otherwise it has not run at all. `work` must not throw.
int run_team(int threads, c10::function_ref<void(int)> work);

// As many of `threads` as the process has cores for. More would only wait for each other.
int threads_with_cores(int threads);

// Whether teams have lately lost much time to threads that had no core. OpenMP's own waits spin, so on such a machine a
// team costs about a time slice, however little it does.
bool is_crowded();

// For tests: what `is_crowded` returns from now on, or nothing to have it find out again.
TORCH_RNN_API void pretend_crowding(std::optional<bool> crowded);

// While one that `flushes` lives, this thread takes denormal operands and results for zero. Vanishing gradients, and
// states that decay in silence, pass through the denormals or stay there, where arithmetic can be a hundred times
// slower.
class FlushDenormals {
 public:
  explicit FlushDenormals(bool flushes);
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  uint64_t saved_flags_;
};

}  // namespace torch_rnn::cpu
