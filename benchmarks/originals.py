"""Checks the layers of docs/modern.md against other packages with the same weights, and times them side by side."""

import argparse
import importlib
import importlib.metadata
import sys
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import torch_rnn
from benchmarks import timing, workloads
from benchmarks.scans import WORKLOADS
from benchmarks.workloads import Workload

HEADS = 4
TOLERANCE = 1e-10  # in float64, of each tensor's largest value


class Original(nn.Module):
    """Another package's layer, called as ours is, from a zero state."""

    kind: ClassVar[str]
    package: ClassVar[str]
    options: ClassVar[dict[str, Any]]  # of ours
    checked: ClassVar[Workload]

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        self.theirs: Any = self.build(workload)

    def build(self, workload: Workload) -> nn.Module:
        raise NotImplementedError

    def cells(self) -> list[dict[str, Tensor]]:
        """The parameters of each cell of ours, as differentiable functions of theirs."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The output, and then such final states as the package gives in our layout."""
        raise NotImplementedError

    def weights(self) -> dict[str, Tensor]:
        cells = enumerate(self.cells())
        return {f"scans.{index}.cell.{name}": each for index, cell in cells for name, each in cell.items()}

    def ours(self, dtype: torch.dtype) -> nn.Module:
        layer = self.workload.layer(torch_rnn, self.kind, backend="cpu", dtype=dtype, **self.options)
        parameters, weights = dict(layer.named_parameters()), self.weights()
        assert parameters.keys() == weights.keys()
        for name, each in weights.items():
            parameters[name].detach().copy_(each)
        return layer

    def input(self, dtype: torch.dtype) -> Tensor:
        x = self.workload.input().detach().to(dtype)
        return (x.transpose(0, 1).contiguous() if self.options.get("batch_first") else x).requires_grad_()


class Xlstm(Original):
    """Its cell takes the input's product, and on a CPU runs as a loop."""

    kind, package, checked = "SLSTM", "xlstm", Workload("", 30, 5, 7, 24)
    options: ClassVar[dict[str, Any]] = {"num_heads": HEADS}

    def build(self, workload: Workload) -> nn.Module:
        cell = importlib.import_module("xlstm.blocks.slstm.cell")
        config = cell.sLSTMCellConfig(
            workload.hidden, HEADS, backend="vanilla", input_shape="SBGNH", output_shape="SBH", dtype="float32"
        )
        return nn.Sequential(nn.Linear(workload.inputs, 4 * workload.hidden, bias=False), cell.sLSTMCell(config))

    def cells(self) -> list[dict[str, Tensor]]:
        product, cell = self.theirs
        return [{"weight_ih": product.weight, "weight_hh": cell._recurrent_kernel_, "bias": cell._bias_}]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        output, states = self.theirs(x)
        return output, *states[:, None]


class MinGru(Original):
    """A parallel scan in log space, without biases."""

    kind, package, checked = "MinGRU", "minGRU-pytorch", Workload("", 30, 5, 8, 24)
    options: ClassVar[dict[str, Any]] = {"bias": False, "batch_first": True}

    def build(self, workload: Workload) -> nn.Module:
        name = f"min{self.kind[3:]}"
        kind = getattr(importlib.import_module(f"minGRU_pytorch.{name}"), name)
        return kind(workload.inputs, workload.hidden / workload.inputs, proj_out=False)  # type: ignore[no-any-return]

    def cells(self) -> list[dict[str, Tensor]]:
        (weight,) = self.theirs.parameters()
        return [{"weight_ih": weight.roll(-self.workload.hidden, 0)}]  # their candidate comes first

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        output, h = self.theirs(x, return_next_prev_hidden=True)
        return output, h.transpose(0, 1)


class MinLstm(MinGru):
    kind = "MinLSTM"


class Sru(Original):
    """On a CPU it infers in C++, which it compiles when it is first imported, and trains as a loop."""

    kind, package, checked = "SRU", "sru", Workload("", 30, 5, 7, 12, layers=2, bidirectional=True)
    options: ClassVar[dict[str, Any]] = {"highway_bias": -1.0, "rescale": True}

    def build(self, workload: Workload) -> nn.Module:
        # Newer torch lacks this decorator. The two functions that sru gives it only choose a kernel.
        vars(torch.jit).setdefault("script", lambda function: function)
        layer = importlib.import_module("sru").SRU(
            workload.inputs,
            workload.hidden,
            workload.layers,
            bidirectional=workload.bidirectional,
            nn_rnn_compatible_return=True,
            **self.options,
        )
        for cell in layer.rnn_lst:  # it would stay rounded to float32
            cell.scale_x = cell.scale_x.to(torch.get_default_dtype())
            with torch.no_grad():
                cell.reset_parameters()
        return layer  # type: ignore[no-any-return]

    def cells(self) -> list[dict[str, Tensor]]:
        found, hidden = [], self.workload.hidden
        for cell in self.theirs.rnn_lst:
            for side, matrices in enumerate(cell.weight.unflatten(1, (-1, hidden, cell.num_matrices)).unbind(1)):
                content, forget, reset, *skip = matrices.permute(2, 1, 0)
                weight_ch, bias = (each.view(2, -1, hidden)[:, side].flatten() for each in (cell.weight_c, cell.bias))
                found.append({"weight_ih": torch.cat([forget, reset, content]), "weight_ch": weight_ch, "bias": bias})
                if skip:
                    found[-1]["weight_skip"] = skip[0]
        return found

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.theirs(x))


class SpeechBrain(Original):
    """A loop. Its two directions share their weights, so ours get the same ones twice."""

    kind, package, checked = "LiGRU", "speechbrain", Workload("", 30, 5, 7, 12, layers=2, bidirectional=True)
    options: ClassVar[dict[str, Any]] = {"batch_first": True}

    def build(self, workload: Workload) -> nn.Module:
        kind = importlib.import_module("speechbrain.nnet.RNN").LiGRU
        shape = workload.batch, workload.steps, workload.inputs
        return kind(workload.hidden, shape, num_layers=workload.layers, bidirectional=workload.bidirectional)  # type: ignore[no-any-return]

    def cells(self) -> list[dict[str, Tensor]]:
        names = {
            "weight_ih": "w.weight",
            "weight_hh": "u.weight",
            "norm.weight": "norm.weight",
            "norm.bias": "norm.bias",
        }
        return [
            {ours: layer.get_parameter(theirs).roll(self.workload.hidden, 0) for ours, theirs in names.items()}
            for layer in self.theirs.rnn
            for _ in range(1 + self.workload.bidirectional)
        ]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.theirs(x)[:1]  # type: ignore[no-any-return]


ORIGINALS: list[type[Original]] = [Xlstm, MinGru, MinLstm, Sru, SpeechBrain]


def _difference(ours: Tensor, theirs: Tensor) -> float:
    assert ours.shape == theirs.shape
    return ((ours - theirs).abs().max() / theirs.abs().max()).nan_to_num(torch.inf).item()


def check(kind: type[Original]) -> float:
    """The largest relative difference in the results and in the gradients of the input and of every parameter."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    original = kind(kind.checked).double()
    torch.set_default_dtype(torch.float32)
    for each in original.parameters():  # zeros and ones could hide a mistake
        each.detach().add_(0.2 * torch.randn_like(each))
    x = original.input(torch.float64)
    expected = original(x)
    output, state = torch.func.functional_call(original.ours(torch.float64), original.weights(), x)
    found = [output, *(state if isinstance(state, tuple) else [state])][: len(expected)]
    seeds, sources = [torch.randn_like(each) for each in expected], [x, *original.parameters()]
    ours, theirs = ([*each, *torch.autograd.grad(each, sources, seeds)] for each in (found, expected))
    return max(_difference(*pair) for pair in zip(ours, theirs, strict=True))


def speeds(kind: type[Original], workload: Workload, rounds: int) -> str:
    torch.manual_seed(0)
    original = kind(workload)
    x, layers = original.input(torch.float32), (original.ours(torch.float32), original)
    with torch.no_grad():
        ours, theirs = (workloads.inference(each.eval(), x) for each in layers)
        torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
        inference = timing.compare(ours, theirs, rounds)
    ours, theirs = (workloads.training(each.train(), x) for each in layers)
    return f"{inference.speedup:.1f}× / {timing.compare(ours, theirs, rounds).speedup:.1f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 only checks")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", "Running SRU on CPU")
    timed = WORKLOADS if arguments.rounds > 0 else []
    timing.print_header("Layer", "Beside", "Difference", *(f"{each.name}: {each}" for each in timed))
    for kind in ORIGINALS:
        if (difference := check(kind)) > TOLERANCE:
            sys.exit(f"{kind.kind} differs from {kind.package} by {difference:.0e}")
        beside = f"{kind.package} {importlib.metadata.version(kind.package)}"
        ratios = [speeds(kind, each, arguments.rounds) for each in timed]
        timing.print_row([f"`{kind.kind}`", beside, f"{difference:.0e}", *ratios])
    timing.print_hardware()


if __name__ == "__main__":
    main()
