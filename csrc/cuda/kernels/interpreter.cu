// The stepwise backend's kernel for steps that came as text, and the one that uploads their pages.
// clang-format off
#include "cuda/kernels/routine.h"
// clang-format on

#include <algorithm>
#include <cstring>

#include "cuda/kernels/groups.h"

namespace torch_rnn::cuda {
namespace {

// Small blocks spread a step over the processors. A row whose units are joined has only one.
constexpr int kThreadsApart = 128, kThreadsJoined = 512;

// Reads a word of each sector side by side. Otherwise the interpreter would miss the cache on one after the other.
TORCH_RNN_DEVICE uint32_t touch(const Page& page) {
  constexpr int64_t kMostBytes = 32 << 10;
  const auto sectors = static_cast<int>((page.bytes < kMostBytes ? page.bytes : kMostBytes) / Page::kAlignment);
  const auto* words = reinterpret_cast<const FourWords*>(page.sections);
  uint32_t any = 0;
  for (int sector = thread_index(); sector < sectors; sector += block_threads())
    any |= load_fixed(words + sector * (Page::kAlignment / sizeof(FourWords))).words[0];
  return any;
}

// Without `joins_units` a thread reads only what it has written itself, or what an earlier launch has left. With it, a
// barrier precedes each section. Whether a row is active is the same for its whole block.
template <class T>
TORCH_RNN_DEVICE void run_page(const Page& page, const Token<T>& token, bool is_reset, bool joins_units) {
  for (int index = 0; index < page.count; ++index) {
    const Section section = load_fixed(page.sections + index);
    if (joins_units) sync_block();
    if (section.kind == Section::kRoutine) {
      run_routine(page, section, token, is_reset);
    } else if (token.is_active()) {
      run_in_teams(page, section, token);
    }
  }
}

// The grid's x counts rows first, then lanes. Its y divides the units.
template <class T>
TORCH_RNN_LONE_KERNEL(kThreadsJoined)
interpreter_kernel(TORCH_RNN_IN_PLACE const Interpretation job) {
  const uint32_t lane = static_cast<uint32_t>(block_x()) / static_cast<uint32_t>(job.rows);
  const int64_t row = block_x() - lane * job.rows;
  // Into the thread's first slot, so that the compiler keeps the reads.
  store_shared<T>(thread_index(), static_cast<T>(touch(job.pages[0]) | touch(job.pages[1])));
  for (int64_t done = lane; done < job.times; done += job.lanes) {
    const int64_t time = job.time + done * job.direction, next = time + job.direction;
    const bool is_reset = job.reset != nullptr && next >= 0 && next < job.steps &&
                          job.reset[(next > time ? next : time) * job.rows + row] != 0;
    TORCH_RNN_UNROLL(1)
    for (int page = 0; page < 2 && job.pages[page].count > 0; ++page)
      run_page(job.pages[page], Token<T>(job, row, page == 0 ? time : next), is_reset, job.joins_units);
  }
}

struct Parcel {
  static constexpr int kMostWords = 255;

  FourWords* to;
  int count;
  FourWords words[kMostWords];
};

TORCH_RNN_KERNEL(Parcel::kMostWords + 1)
upload_kernel(TORCH_RNN_IN_PLACE const Parcel parcel) {
  if (thread_index() < parcel.count) parcel.to[thread_index()] = parcel.words[thread_index()];
}

}  // namespace

void launch_interpreter(const Interpretation& job) {
  constexpr int kSharedBytes = 48 << 10, kMostBlocksPerRow = 1024;
  const bool is_double = job.storage == Storage::kFloat64;
  const int bytes_each = std::max(job.slots, 1) * static_cast<int>(is_double ? sizeof(double) : sizeof(float));
  int threads = kWarp;
  while (threads < job.widest && threads < (job.joins_units ? kThreadsJoined : kThreadsApart) &&
         2 * threads * bytes_each <= kSharedBytes)
    threads *= 2;
  const int64_t blocks =
      job.joins_units ? 1 : std::clamp<int64_t>(divide_up(job.widest, threads), 1, kMostBlocksPerRow);
  launch(is_double ? interpreter_kernel<double> : interpreter_kernel<float>,
         {job.rows * job.lanes, blocks, threads, threads * bytes_each}, job);
}

void launch_upload(const void* from, void* to, int64_t bytes) {
  const int64_t words = bytes / static_cast<int64_t>(sizeof(FourWords));
  for (int64_t first = 0; first < words; first += Parcel::kMostWords) {
    const auto count = static_cast<int>(std::min<int64_t>(words - first, Parcel::kMostWords));
    Parcel parcel{static_cast<FourWords*>(to) + first, count, {}};
    std::memcpy(parcel.words, static_cast<const char*>(from) + first * sizeof(FourWords), count * sizeof(FourWords));
    launch(upload_kernel, {1, 1, static_cast<int>(divide_up(count, kWarp) * kWarp), 0}, parcel);
  }
}

}  // namespace torch_rnn::cuda
