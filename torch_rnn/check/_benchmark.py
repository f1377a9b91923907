"""Each backend's time beside torch.nn's, which is cuDNN's."""

import itertools
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_rnn
from torch_rnn.check._comparison import TF32, Precision, computing_in, fixed_like
from torch_rnn.check._gpu import Checks, Gpu, Job

BACKENDS = ("auto", "cudnn", "stepwise", "persistent")
WARM_UPS, ROUNDS = 2, 5


@dataclass(frozen=True)
class Workload:
    steps: int
    rows: int
    hidden: int  # and inputs
    layers: int = 1
    bidirectional: bool = False
    is_ragged: bool = False
    is_compiled: bool = False

    def __str__(self) -> str:
        extras = " both ways" * self.bidirectional + ", lengths" * self.is_ragged + ", compiled" * self.is_compiled
        return f"T {self.steps}, B {self.rows}, {self.layers} × {self.hidden}{extras}"


# cuDNN has a persistent algorithm for few of these: small layers, and a single dense float16 LSTM.
SHAPES = [Workload(1024, 16, 768), Workload(128, 64, 256), Workload(96, 32, 64), Workload(64, 64, 1024)]
PRECISIONS: list[Precision] = [torch.float16, torch.bfloat16, TF32]


def training(forward: Job, sources: list[Tensor]) -> Job:
    output = forward()
    direction = fixed_like(output) / len(output)
    return lambda: torch.autograd.grad(forward(), sources, direction)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def median_seconds(gpu: Gpu, jobs: dict[str, Job]) -> dict[str, float]:
    """Medians. All jobs take turns, in the warm-up too, and each run starts and ends on an idle GPU."""
    times = defaultdict(list)
    for _, (name, job) in itertools.product(range(WARM_UPS + (1 if gpu.is_slow else ROUNDS)), jobs.items()):
        gpu.synchronize()
        start = time.perf_counter()
        job()
        gpu.synchronize()
        times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[WARM_UPS:]) for name, each in times.items()}


class Benchmark:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.training_ratios: defaultdict[str, list[float]] = defaultdict(list)

    def checks(self) -> Checks:
        """The most telling come first, in case time runs out."""
        print(
            "Microseconds a step and layer, and torch.nn's time over that. A dash: the backend cannot run the call.\n"
        )
        print_row("Workload", "Cell", "Precision", "Mode", "torch.nn", *BACKENDS)
        print("|---" * (5 + len(BACKENDS)) + "|")
        shapes = [Workload(2, 2, 8)] if self.gpu.is_slow else SHAPES
        rows = [(replace(shape, layers=layers), PRECISIONS) for shape in shapes for layers in (1, 2)]
        rows.insert(2, (replace(shapes[0], is_ragged=True), PRECISIONS))
        rows += [
            (replace(shape, layers=2, bidirectional=True, is_ragged=True), PRECISIONS[:1]) for shape in shapes[-3:]
        ]
        rows.insert(3, (replace(shapes[0], is_compiled=True), PRECISIONS[:1]))
        rows += [(shape, [torch.float32]) for shape in shapes[:2]]
        for workload, precisions in rows:
            for cell, precision in itertools.product(("LSTM", "GRU"), precisions):
                yield f"{cell} in {precision}, {workload}", partial(self.measure, workload, cell, precision)
        print("\nTraining over torch.nn, as geometric means of the eager rows without lengths, in 16 bits and TF32:")
        for backend, ratios in self.training_ratios.items():
            print(f"{backend}: {statistics.geometric_mean(ratios):.2f}× over {len(ratios)} rows")
        print()

    def measure(self, workload: Workload, cell: str, precision: Precision) -> None:
        with computing_in(precision) as dtype:
            x = torch.randn(workload.steps, workload.rows, workload.hidden, device=self.gpu.device, dtype=dtype)
            torch.compiler.reset()
            models = self.models(workload, cell, x.requires_grad_())
            with torch.no_grad():
                for layer, _ in models.values():
                    layer.eval()
                inferring = median_seconds(self.gpu, {name: forward for name, (_, forward) in models.items()})
            torch.compiler.reset()  # or the backends and modes together would pass its limit on recompiling
            jobs = {
                name: training(forward, [x, *layer.train().parameters()]) for name, (layer, forward) in models.items()
            }
            learning = median_seconds(self.gpu, jobs)
        for mode, seconds in (("inference", inferring), ("training", learning)):
            each = {name: total * 1e6 / (workload.steps * workload.layers) for name, total in seconds.items()}
            ours = (
                f"{each[name]:.2f} ({each['torch.nn'] / each[name]:.2f}×)" if name in each else "–" for name in BACKENDS
            )
            print_row(workload, cell, str(precision).removeprefix("torch."), mode, f"{each['torch.nn']:.2f}", *ours)
        if precision in PRECISIONS and not (workload.is_ragged or workload.is_compiled):
            for name in (name for name in BACKENDS if name in learning):
                self.training_ratios[name].append(learning["torch.nn"] / learning[name])

    @staticmethod
    def models(workload: Workload, cell: str, x: Tensor) -> dict[str, tuple[nn.Module, Job]]:
        """Each goes from the padded input to the padded output, with the same weights."""
        sizes = workload.hidden, workload.hidden, workload.layers
        options = {"bidirectional": workload.bidirectional, "device": x.device, "dtype": x.dtype}
        lengths = (
            torch.linspace(workload.steps / 2, workload.steps, workload.rows).long() if workload.is_ragged else None
        )
        stock = getattr(nn, cell)(*sizes, **options)

        def forward(layer: Any) -> Any:
            if lengths is None:
                return layer(x)[0]
            if layer is not stock:
                return layer(x, lengths=lengths)[0]
            return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

        def job_for(layer: nn.Module) -> Job:
            # Inductor would find nothing to fuse, and needs a compiler.
            return partial(forward, torch.compile(layer, backend="aot_eager") if workload.is_compiled else layer)

        models: dict[str, tuple[nn.Module, Job]] = {"torch.nn": (stock, job_for(stock))}
        for backend in BACKENDS:
            layer = getattr(torch_rnn, cell)(*sizes, backend=backend, **options)
            layer.load_state_dict(stock.state_dict())
            try:
                torch_rnn.explain(layer, x, lengths=lengths)
            except RuntimeError:
                continue
            models[backend] = layer, job_for(layer)
        return models
