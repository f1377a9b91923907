// The kernels of recurrent dropout and zoneout, which go with any cell.
#pragma once

#include "step/kernel.h"

namespace torch_rnn {

struct DropOut {
  static constexpr bool kIsHot = true;
  static constexpr int kH = 0, kFactor = 1, kFed = 2;

  template <class Io>
  TORCH_RNN_INLINE static void forward(Io& io) {
    io.set(kFed, io.get(kH) * io.get(kFactor));
  }

  template <class Io>
  TORCH_RNN_INLINE static void backward(Io& io) {
    io.give(kH, io.gradient(kFed) * io.get(kFactor));
  }
};

// h is the old one where the mask is set. Without a mask, the old one's share is the constant.
struct ZoneOut {
  static constexpr bool kIsHot = true;
  static constexpr int kOld = 0, kNew = 1, kMask = 2, kH = 3;

  // A mask selects. Multiplying by it would turn an infinity on the other side into NaN.
  template <class Io>
  TORCH_RNN_INLINE static void forward(Io& io) {
    const auto before = io.get(kOld), after = io.get(kNew);
    if (io.has(kMask)) return io.set(kH, where(io.get(kMask) > 0, before, after));
    io.set(kH, io.constant(0) * before + (1 - io.constant(0)) * after);
  }

  template <class Io>
  TORCH_RNN_INLINE static void backward(Io& io) {
    const typename Io::Value grad = io.gradient(kH), zero = 0;
    if (io.has(kMask)) {
      const auto kept = io.get(kMask) > 0;
      io.give(kOld, where(kept, grad, zero));
      io.give(kNew, where(kept, zero, grad));
    } else {
      io.give(kOld, io.constant(0) * grad);
      io.give(kNew, (1 - io.constant(0)) * grad);
    }
  }
};

}  // namespace torch_rnn
