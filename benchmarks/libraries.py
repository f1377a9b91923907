"""Runs the recurrences of six other packages through `Scan`, with their code unchanged.

It checks that each is fused and gives the package's own results and gradients, and then times training beside it.
"""

import argparse
import importlib
import importlib.metadata
import statistics
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from benchmarks import timing
from benchmarks.workloads import Workload
from torch_rnn import Scan

WORKLOAD, CHECKED = Workload("", 100, 32, 32, 64), Workload("", 12, 5, 8, 16)
TOLERANCE = 1e-4  # of each tensor's largest value. Some of the packages have no float64
LEAST_MEAN = 4


def _module(name: str) -> Any:
    vars(torch.jit).setdefault("script", lambda function: function)  # newer torch lacks it, and norse's import needs it
    return importlib.import_module(name)


class Library(nn.Module):
    """`theirs` is the loop as the package has it or its tutorials do, and `ours` is the port."""

    package: ClassVar[str]
    subject: ClassVar[str]

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model: Any = self.build(workload.inputs, workload.hidden)

    def build(self, inputs: int, hidden: int) -> nn.Module:
        raise NotImplementedError

    def theirs(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def ours(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError


def _scan(cell: Callable[..., Any]) -> Scan:
    """It raises if the cell is not fused."""
    return Scan(cell, backend="cpu")


class SnnTorch(Library):
    package, subject = "snntorch", "two layers of `Leaky(init_hidden=True)`"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        first, second = (_module("snntorch").Leaky(beta=0.9, init_hidden=True) for _ in range(2))
        return nn.Sequential(nn.Linear(inputs, hidden), first, nn.Linear(hidden, hidden), second)

    def reset(self) -> None:
        for neurons in self.model[1::2]:
            neurons.reset_mem()

    def potentials(self) -> list[Tensor]:
        return [neurons.mem for neurons in self.model[1::2]]

    def theirs(self, x: Tensor) -> list[Tensor]:
        self.reset()
        return [torch.stack([self.model(each) for each in x]), *self.potentials()]

    def ours(self, x: Tensor) -> list[Tensor]:
        self.reset()
        spikes, _ = _scan(lambda x, state: (self.model(x), state))(x)
        return [spikes, *self.potentials()]


class SpikingJelly(SnnTorch):
    package, subject = "spikingjelly", "two layers of `LIFNode`"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        first, second = (_module("spikingjelly.activation_based.neuron").LIFNode(v_threshold=0.2) for _ in range(2))
        return nn.Sequential(nn.Linear(inputs, hidden), first, nn.Linear(hidden, hidden), second)

    def reset(self) -> None:
        for neurons in self.model[1::2]:
            neurons.reset()

    def potentials(self) -> list[Tensor]:
        return [neurons.v for neurons in self.model[1::2]]


class Norse(Library):
    package, subject = "norse", "`LIFRecurrentCell`"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        return _module("norse.torch").LIFRecurrentCell(inputs, hidden)  # type: ignore[no-any-return]

    def theirs(self, x: Tensor) -> list[Tensor]:
        outputs, state = [], None
        for each in x:
            y, state = self.model(each, state)
            outputs.append(y)
        return [torch.stack(outputs), *(state or ())]

    def ours(self, x: Tensor) -> list[Tensor]:
        y, state = _scan(self.model)(x)
        return [y, *state]


class SpeechBrain(Norse):
    package, subject = "speechbrain", "a decoder's `GRUCell`, with two layers"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        return _module("speechbrain.nnet.RNN").GRUCell(hidden, input_size=inputs, num_layers=2)  # type: ignore[no-any-return]

    def theirs(self, x: Tensor) -> list[Tensor]:
        outputs, state = [], None
        for each in x:
            y, state = self.model(each, state)
            outputs.append(y)
        return [torch.stack(outputs), state]  # type: ignore[list-item]

    def ours(self, x: Tensor) -> list[Tensor]:
        return list(_scan(self.model)(x))


class SpeechBrainAttention(Library):
    package, subject = "speechbrain", "`AttentionalRNNDecoder`, with attention by location to 50 positions"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        decoder = _module("speechbrain.nnet.RNN").AttentionalRNNDecoder
        return decoder("gru", "location", hidden, hidden, 1, inputs, inputs, channels=10, kernel_size=7)  # type: ignore[no-any-return]

    def theirs(self, x: Tensor) -> list[Tensor]:
        return list(self.model(x.transpose(0, 1), x[:50].transpose(0, 1), torch.ones(x.shape[1])))

    def ours(self, x: Tensor) -> list[Tensor]:
        source, lengths = x[:50].transpose(0, 1), torch.full(x.shape[1:2], len(x[:50]))

        def step(x: Tensor, state: Any) -> Any:
            y, h, read, weights = self.model.forward_step(x, *state, source, lengths)
            return (y, weights), (h, read)

        self.model.attn.reset()
        outputs, _ = _scan(step)(x, (None, x.new_zeros(x.shape[1], self.model.attn_dim)))
        return [each.transpose(0, 1) for each in outputs]


class Xlstm(Library):
    package, subject = "xlstm", "`sLSTMCell` with four heads and the LSTM's gates"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        cell = _module("xlstm.blocks.slstm.cell")
        shapes = {"input_shape": "SBGNH", "output_shape": "SBH"}
        config = cell.sLSTMCellConfig(hidden, 4, backend="vanilla", function="lstm", dtype="float32", **shapes)
        config.num_states, config.recurrent_weight_init = 2, "standard"
        return nn.Sequential(nn.Linear(inputs, 4 * hidden), cell.sLSTMCell(config))

    def theirs(self, x: Tensor) -> list[Tensor]:
        return list(self.model(x))

    def ours(self, x: Tensor) -> list[Tensor]:
        y, state = _scan(lambda x, state: self.model[1](self.model[0](x)[None], state))(x)
        return [y[:, 0], state]


class _Field(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, inputs))

    def forward(self, t: Tensor, y: Tensor, **_: Any) -> Tensor:
        return self.net(y) * t.cos()  # type: ignore[no-any-return]


class TorchDiffEq(Library):
    package, subject = "torchdiffeq", "the fixed steps of `rk4`, with a field that depends on time"

    def build(self, inputs: int, hidden: int) -> nn.Module:
        return _Field(inputs, hidden)

    def theirs(self, x: Tensor) -> list[Tensor]:
        return [_module("torchdiffeq").odeint(self.model, x[0], torch.linspace(0, 2, len(x) + 1), method="rk4")[1:]]

    def ours(self, x: Tensor) -> list[Tensor]:
        step, t = _module("torchdiffeq._impl.rk_common").rk4_alt_step_func, torch.linspace(0, 2, len(x) + 1)
        return [_scan(lambda t, y: y + step(self.model, t[0], t[1] - t[0], t[1], y))((t[:-1], t[1:]), x[0])[0]]


LIBRARIES: list[type[Library]] = [SnnTorch, SpikingJelly, Norse, SpeechBrain, SpeechBrainAttention, Xlstm, TorchDiffEq]


def _made(kind: type[Library], workload: Workload) -> tuple[Library, Tensor]:
    torch.manual_seed(0)
    return kind(workload), torch.randn(workload.steps, workload.batch, workload.inputs, requires_grad=True)


def check(kind: type[Library]) -> float:
    """The largest relative difference in the results and in the gradients of the input and of every parameter."""
    library, x = _made(kind, CHECKED)
    found = []
    for run in (library.ours, library.theirs, library.ours):  # the first call finds a state that no step has made
        results = run(x)
        torch.manual_seed(1)
        seeds = [torch.randn(each.shape) for each in results]
        found.append([*results, *torch.autograd.grad(results, [x, *library.parameters()], seeds)])
    pairs = [pair for ours in found[::2] for pair in zip(ours, found[1], strict=True)]
    assert all(ours.shape == theirs.shape for ours, theirs in pairs)
    return max(
        ((ours - theirs).abs().max() / theirs.abs().max()).nan_to_num(torch.inf).item() for ours, theirs in pairs
    )


def speedup(kind: type[Library], rounds: int) -> float:
    library, x = _made(kind, WORKLOAD)

    def training(run: Callable[[Tensor], list[Tensor]]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(run(x)[0].sum(), list(library.parameters()))

    return timing.compare(training(library.ours), training(library.theirs), rounds).speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 only checks")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=[each.package for each in LIBRARIES])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    timing.print_header("Package", "Recurrence", "Difference", *[f"Training, {WORKLOAD}"] * (arguments.rounds > 0))
    ratios = []
    for kind in (each for each in LIBRARIES if each.package in (arguments.only or [each.package])):
        if (difference := check(kind)) > TOLERANCE:
            sys.exit(f"The scan differs from {kind.package} by {difference:.0e}")
        ratios += (own := [speedup(kind, arguments.rounds)] if arguments.rounds > 0 else [])
        name = f"{kind.package} {importlib.metadata.version(kind.package)}"
        timing.print_row([name, kind.subject, f"{difference:.0e}", *(f"{each:.1f}×" for each in own)])
    if ratios:
        timing.print_row(["Geometric mean", "", "", *timing.means([[each] for each in ratios])])
        timing.print_hardware()
        if min(ratios) < 1 or statistics.geometric_mean(ratios) < LEAST_MEAN:
            sys.exit(f"A scan is slower than its package, or the mean is under {LEAST_MEAN}×")


if __name__ == "__main__":
    main()
