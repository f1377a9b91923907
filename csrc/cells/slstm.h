// The sLSTM (Beck et al. 2024): exponential gates, a normaliser n, a stabiliser m, and a recurrent matrix for each
// head. It is the example of a built-in cell. The public SLSTM is the Python cell in torch_rnn/modern.py.
#pragma once

#include "cells/cell.h"

namespace torch_rnn {

class SLstmKernel {
 public:
  static constexpr bool kIsHot = true;
  // Each of these begins four ports: the gates i, f, z and o, or the states h, c, n and m.
  static constexpr int kInput = 0, kRecurrent = 4, kGate = 8, kPrevious = 12, kNext = 16, kPorts = 20;
  static constexpr int kI = 0, kF = 1, kZ = 2, kO = 3, kH = 0, kC = 1, kN = 2, kM = 3;

  template <class Io>
  TORCH_RNN_INLINE static void forward(Io& io) {
    const auto gate = TORCH_RNN_LAMBDA(int index) { return io.get(kInput + index) + io.get(kRecurrent + index); };
    const auto i = gate(kI), f = gate(kF), z = tanh(gate(kZ)), o = sigmoid(gate(kO));
    const Update<typename Io::Value> next(io, i, f, z);
    io.set(kGate + kI, i);
    io.set(kGate + kF, f);
    io.set(kGate + kZ, z);
    io.set(kGate + kO, o);
    io.set(kNext + kH, o * next.c / next.n);
    io.set(kNext + kC, next.c);
    io.set(kNext + kN, next.n);
    io.set(kNext + kM, next.m);
  }

  template <class Io>
  TORCH_RNN_INLINE static void backward(Io& io) {
    using V = typename Io::Value;
    const V i = io.get(kGate + kI), f = io.get(kGate + kF), z = io.get(kGate + kZ), o = io.get(kGate + kO);
    const Update<V> next(io, i, f, z);
    const V dh = io.gradient(kNext + kH), ratio = next.c / next.n;
    const V dc = io.gradient(kNext + kC) + dh * o / next.n, dn = io.gradient(kNext + kN) - dh * o * ratio / next.n;
    // Of the two exponents.
    const V d_write = (dc * z + dn) * next.write;
    const V d_keep = (dc * io.get(kPrevious + kC) + dn * io.get(kPrevious + kN)) * next.keep;
    const V dm = io.gradient(kNext + kM) - d_write - d_keep;
    const V share = where(i > next.log_f, V(1), where(i < next.log_f, V(0), V(0.5)));  // a tie splits it, as in torch
    const V d_log_f = d_keep + (1 - share) * dm;
    io.give(kInput + kI, d_write + share * dm);
    io.give(kInput + kF, d_log_f * sigmoid(-f));
    io.give(kInput + kZ, dc * next.write * (1 - z * z));
    io.give(kInput + kO, dh * ratio * o * (1 - o));
    io.give(kPrevious + kC, dc * next.keep);
    io.give(kPrevious + kN, dn * next.keep);
    io.give(kPrevious + kM, d_log_f);
  }

 private:
  // From the gates i and f before their activations, and z after its own.
  template <class V>
  struct Update {
    template <class Io>
    TORCH_RNN_INLINE Update(const Io& io, const V& i, const V& f, const V& z)
        : log_f(where(f > 0, typename Io::Real{0}, f) - log1p(exp(where(f > 0, -f, f))) + io.get(kPrevious + kM)),
          m(where(i > log_f, i, where(i < log_f, log_f, (i + log_f) / 2))),
          write(exp(i - m)),
          keep(exp(log_f - m)),
          c(keep * io.get(kPrevious + kC) + write * z),
          n(keep * io.get(kPrevious + kN) + write) {}

    V log_f, m, write, keep, c, n;
  };
};

struct SLstmCell {
  using Kernels = step::List<SLstmKernel>;

  static std::vector<step::Slice> describe(CellBuilder& cell) {
    using Kernel = SLstmKernel;
    const auto [inputs, hidden, outputs, heads] = cell.units;
    const step::Matrix weight_ih = cell.matrix("weight_ih", 4, hidden, inputs);
    const step::Matrix weight_hh = cell.matrix("weight_hh", 4, hidden, hidden / heads, heads);
    const step::Slice input =
        cell.product(step::kBefore, cell.x, weight_ih, cell.vector_if(cell.options.bias, "bias_ih", 4));
    const step::Slice recurrent = cell.product(step::kEach, cell.fed, weight_hh), gates = cell.local(4, hidden);
    cell.share_gradient(recurrent, input);

    std::vector<step::Slice> next;
    std::vector<step::Port> ports(Kernel::kPorts);
    for (int index = 0; index < 4; ++index) {
      ports[Kernel::kInput + index] = reads(input[index]);
      ports[Kernel::kRecurrent + index] = reads(recurrent[index]);
      ports[Kernel::kGate + index] = writes_and_recalls(gates[index]);
      if (index != Kernel::kH) ports[Kernel::kPrevious + index] = reads_and_recalls(cell.states[index]);
      ports[Kernel::kNext + index] = writes(next.emplace_back(cell.local(1, hidden)));
    }
    cell.add(step::kEach, step::Pointwise{step::number_of<Kernel>(), hidden, std::move(ports)});
    return next;
  }

  static constexpr CellInfo kInfo{"_slstm", "sLSTM", "sLSTM", 4, 4, describe, /*has_heads=*/true};
};

}  // namespace torch_rnn
