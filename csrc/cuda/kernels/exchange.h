// How the members of a team hand each other values, through global memory.
//
// The lowest bit of each 32-bit word is a tag, which says what step it is from. A reader asks for a word until its tag
// is right. Since value and tag are one relaxed, single-copy atomic access, there is no flag, fence or atomic sum.
//
// Two buffers take turns, and the tag flips each time that a buffer is used again. This is safe if
//   - the same thread reads the same words in every round, so that coherence keeps it from seeing an older one;
//   - in every round each member receives from all members, and then passes a block barrier before it sends again.
// Whoever overwrites round n has then received round n + 1 from everybody, who sent it after reading round n.
#pragma once

#include "cuda/kernels/sequence.h"
#include "hardware.h"

namespace torch_rnn::cuda {

class Exchange {
 public:
  TORCH_RNN_DEVICE explicit Exchange(const Sequence& sequence) : sequence_(sequence) {}

  // The lowest bit of what is sent arrives as zero.
  TORCH_RNN_DEVICE void send(int word, uint32_t bits) const { store_word(at(word), tagged(bits)); }

  // A *piece* is four words.
  TORCH_RNN_DEVICE void send(int piece, const float (&values)[4]) const {
    FourWords four{};
    for (int word = 0; word < 4; ++word) four.words[word] = tagged(bits_of(values[word]));
    store_words(at(4 * piece), four);
  }

  // Waits for the pieces first, first + stride, ... below `end`, and calls take(piece, its words) in that order.
  template <class Take>
  TORCH_RNN_DEVICE void receive(int first, int stride, int end, const Take& take) const {
    TORCH_RNN_UNROLL(1)
    for (; first < end; first += kInFlight * stride) {
      FourWords pieces[kInFlight];
      wait_for(pieces, first, stride, end);
      for (int each = 0; each < kInFlight; ++each) {
        for (uint32_t& word : pieces[each].words) word &= ~1U;
        if (first + each * stride < end) take(first + each * stride, pieces[each]);
      }
    }
  }

  TORCH_RNN_DEVICE void end_round() { ++round_; }

 private:
  static constexpr int kInFlight = 3;
  static constexpr uint32_t kNan = 0x7FFF0000;  // as float32, and in its upper half as either 16-bit type

  TORCH_RNN_DEVICE uint32_t tag() const { return round_ / 2 % 2; }
  TORCH_RNN_DEVICE uint32_t tagged(uint32_t bits) const { return (bits & ~1U) | tag(); }

  // All teams' buffers together are at most 16 times the blocks' shared memory, far below 2³² words.
  TORCH_RNN_DEVICE uint32_t* at(int word) const {
    const uint32_t buffer = static_cast<uint32_t>(block_y()) * 2 + round_ % 2;
    return sequence_.exchange + (buffer * sequence_.tiling.exchange_words + word);
  }

  TORCH_RNN_DEVICE bool is_stale(const FourWords& piece) const {
    uint32_t differences = 0;
    for (const uint32_t word : piece.words) differences |= word ^ tag();
    return (differences & 1) != 0;
  }

  TORCH_RNN_DEVICE void wait_for(FourWords (&pieces)[kInFlight], int first, int stride, int end) const {
    bool missing[kInFlight];
    for (int each = 0; each < kInFlight; ++each) {
      pieces[each] = {};
      missing[each] = first + each * stride < end;
    }
    TORCH_RNN_UNROLL(1)
    for (int tries = 0; tries < sequence_.patience; ++tries) {
      for (int each = 0; each < kInFlight; ++each) {
        if (missing[each]) pieces[each] = load_words(at(4 * (first + each * stride)));
      }
      bool waits = false;
      for (int each = 0; each < kInFlight; ++each) {
        missing[each] = missing[each] && is_stale(pieces[each]);
        waits = waits || missing[each];
      }
      if (!waits) return;
      let_other_blocks_run();
    }
    if (!sequence_.is_trial) abort_for_silent_block();
    for (FourWords& piece : pieces) piece = {{kNan, kNan, kNan, kNan}};
  }

  const Sequence& sequence_;
  uint32_t round_ = 2;  // the zeroed buffers stand for rounds 0 and 1
};

}  // namespace torch_rnn::cuda
