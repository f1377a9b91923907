#include "cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>

namespace torch_rnn::cpu {
namespace {

#ifdef __x86_64__
constexpr uint64_t kFlushToZero = 1U << 15U | 1U << 6U;  // results, and operands
uint64_t float_flags() { return __builtin_ia32_stmxcsr(); }
void set_float_flags(uint64_t flags) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(flags)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushToZero = 1U << 24U;
uint64_t float_flags() {
  uint64_t flags = 0;
  asm volatile("mrs %0, fpcr" : "=r"(flags));
  return flags;
}
void set_float_flags(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#else
constexpr uint64_t kFlushToZero = 0;
uint64_t float_flags() { return 0; }
void set_float_flags(uint64_t /*flags*/) {}
#endif

using Clock = std::chrono::steady_clock;

// Each delay is a debt that time pays off. So a stray one changes nothing, and on a machine that stays crowded the
// teams that find this out take a small share of the time.
constexpr std::chrono::microseconds kLeastDelay{700};  // more than a sleeping core takes to wake
constexpr int kDebtPerDelay = 32;
constexpr std::chrono::milliseconds kMostDebtForEach{128}, kToleratedDebt{160}, kMostDebt{500};

std::atomic<Clock::time_point> debt_paid_at{};
std::atomic<int> pretended_crowding = -1;

void note_delay(Clock::time_point from, Clock::time_point now) {
  if (now - from < kLeastDelay) return;
  const Clock::duration debt = std::min<Clock::duration>(kDebtPerDelay * (now - from), kMostDebtForEach);
  debt_paid_at = std::min(std::max(debt_paid_at.load(), now) + debt, now + kMostDebt);
}

// A program may later bind the calling thread alone to one core.
const int cores_at_start = omp_get_num_procs();

}  // namespace

int threads_with_cores(int threads) {
  return threads <= cores_at_start ? threads : std::min(threads, std::max(cores_at_start, omp_get_num_procs()));
}

void pretend_crowding(std::optional<bool> crowded) { pretended_crowding = crowded ? static_cast<int>(*crowded) : -1; }

bool is_crowded() {
  if (const int pretended = pretended_crowding; pretended >= 0) return pretended != 0;
  return debt_paid_at.load() > Clock::now() + kToleratedDebt;
}

// at::parallel_for would do, but it does not say how many threads came, and a barrier must know.
int run_team(int threads, c10::function_ref<void(int)> work) {
  if (threads == 1) {
    work(0);
    return 1;
  }
  // OpenMP rebuilds its pool whenever the number changes, so this asks for as many as torch does.
  const int pool_threads = std::max(threads, omp_in_parallel() != 0 ? 1 : omp_get_max_threads());
  int came = 0;
  const Clock::time_point called = Clock::now();
  Clock::time_point done;
#pragma omp parallel num_threads(pool_threads) default(none) shared(came, threads, work, called, done)
  {
    const int index = omp_get_thread_num();
    if (index == 0) came = omp_get_num_threads();
    if (index > 0) note_delay(called, Clock::now());
    if (index < threads && omp_get_num_threads() >= threads) work(index);
    if (index == 0) done = Clock::now();
  }
  // Uneven shares of the work explain a shorter wait than this.
  if (const Clock::time_point now = Clock::now(); now - done > 2 * (done - called)) note_delay(done, now);
  return came;
}

FlushDenormals::FlushDenormals(bool flushes) : saved_flags_(float_flags()) {
  if (flushes) set_float_flags(saved_flags_ | kFlushToZero);
}

FlushDenormals::~FlushDenormals() { set_float_flags(saved_flags_); }

}  // namespace torch_rnn::cpu
