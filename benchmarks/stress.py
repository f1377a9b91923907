"""Time and memory at large sizes, too many threads, and vanishing gradients."""

import dataclasses
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

import torch_rnn
from benchmarks import timing
from benchmarks.layers import TITLES, measure
from benchmarks.workloads import CELLS, WORKLOADS, Workload

USUAL = Workload("usual", 100, 32, 64, 64, layers=3)
SIZES = [
    USUAL,
    dataclasses.replace(USUAL, steps=1000),
    dataclasses.replace(USUAL, batch=320),
    dataclasses.replace(USUAL, steps=10_000, batch=1),
    dataclasses.replace(USUAL, steps=1_000_000, batch=1),
]
MOST_STEPS_FOR_TORCH = 10_000
RECOMPUTED = [
    ("LSTM", SIZES[1]),
    ("GRU", SIZES[1]),
    ("SLSTM", SIZES[1]),
    ("LSTM", dataclasses.replace(SIZES[1], bidirectional=True)),
    ("LSTM", SIZES[3]),
    ("LSTM", Workload("wide", 250, 16, 512, 512)),
]


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def cost(
    workload: Workload, is_ours: bool, cell: str, trains: bool, threads: int, **options: bool
) -> tuple[float, int]:
    """The least seconds of a call, and the most that it adds to resident memory. For a fresh process.

    The first call is never the only one: a virtual machine's host may have to supply the memory that it touches.
    """
    torch.set_num_threads(threads)
    layer, x = workload.layer(torch_rnn if is_ours else torch.nn, cell, **options), workload.input()
    seed = torch.randn(workload.steps, workload.batch, workload.hidden * (1 + workload.bidirectional))
    sources = [x, *layer.parameters()]

    def call(steps: int) -> float:
        start, part = time.perf_counter(), x if steps == len(x) else x[:steps].detach().requires_grad_()
        with torch.set_grad_enabled(trains):
            output = layer(part)[0]
        if trains:
            torch.autograd.grad(output, [part, *sources[1:]], seed[:steps])
        return time.perf_counter() - start

    call(1)  # loads code and starts threads
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, first = resident_bytes("VmRSS"), call(len(x))
    added = resident_bytes("VmHWM") - before
    return min([first, *(call(len(x)) for _ in range(max(1, min(int(1 / first), 9))))]), added


def cost_apart(workload: Workload, is_ours: bool, cell: str, trains: bool, **options: bool) -> tuple[float, int]:
    # Large blocks then go back to the system when they are freed, so that the peak counts only live tensors.
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(cost, workload, is_ours, cell, trains, torch.get_num_threads(), **options).result()


def print_growth(_rounds: int) -> None:
    timing.print_header(
        "Cell",
        "T",
        "B",
        "Output, MB",
        "Inference, µs a token",
        "MB",
        "Training, µs a token",
        "MB",
        "torch.nn's training, MB",
    )

    def apart(workload: Workload, is_ours: bool, cell: str, trains: bool) -> list[str]:
        seconds, added = cost_apart(workload, is_ours, cell, trains)
        return [f"{seconds * 1e6 / (workload.steps * workload.batch):.1f}", f"{added / 1e6:.0f}"]

    for cell in CELLS:
        for each in SIZES:
            theirs = apart(each, False, cell, True)[1] if each.steps <= MOST_STEPS_FOR_TORCH else "not run"
            output = f"{each.steps * each.batch * each.hidden * 4 / 1e6:.1f}"
            timing.print_row(
                [
                    cell,
                    f"{each.steps:,}",
                    each.batch,
                    output,
                    *apart(each, True, cell, False),
                    *apart(each, True, cell, True),
                    theirs,
                ]
            )


def saved_bytes(layer: nn.Module, x: Tensor) -> int:
    """What a call keeps for backward, beside its input and the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    given = {each.data_ptr() for each in (x, *layer.parameters())}
    return sum(size for address, size in sizes.items() if address not in given)


def print_recompute(rounds: int) -> None:
    def train(layer: nn.Module, x: Tensor, seed: Tensor) -> None:
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], seed)

    timing.print_header("Layer", "T", "B", "Output, MB", "Saved, MB", "Peak, MB", "Share of the speed")
    for cell, each in RECOMPUTED:
        x, layers = each.input(), [each.layer(torch_rnn, cell, recompute=flag) for flag in (False, True)]
        seed = torch.randn(each.steps, each.batch, each.hidden * (1 + each.bidirectional))
        saved = [saved_bytes(layer, x) for layer in layers]
        peaks = [cost_apart(each, True, cell, True, recompute=flag)[1] for flag in (False, True)]
        usual, recomputing = (partial(train, layer, x, seed) for layer in layers)
        timing.print_row(
            [
                f"{each.layers} × {cell} {each.hidden}{' both ways' * each.bidirectional}",
                f"{each.steps:,}",
                each.batch,
                f"{seed.nbytes / 1e6:.1f}",
                *(f"{before / 1e6:.0f} → {after / 1e6:.1f}" for before, after in (saved, peaks)),
                f"{timing.compare(recomputing, usual, rounds).speedup:.2f}",
            ]
        )
    timing.print_hardware()


def print_crowding(rounds: int) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(4 * len(os.sched_getaffinity(0)))
    timing.print_header(f"{torch.get_num_threads()} threads", *TITLES)
    columns = list(
        zip(*([each.speedup for each in measure(workload, min(rounds, 3))] for workload in WORKLOADS), strict=True)
    )
    timing.print_row(["geometric mean", *timing.means(list(zip(*columns, strict=True)))])
    timing.print_row(["least", *(f"{min(column):.2f}×" for column in columns)])
    timing.print_hardware()
    torch.set_num_threads(threads)


def print_vanishing(rounds: int) -> None:
    """A loss on every 250th step alone sends gradients down through the denormals. One on every step does not."""
    workload = Workload("", 5000, 8, 16, 64)
    timing.print_header("Cell", "Backward's speed with vanishing gradients, as a share of that without")
    for cell in (*CELLS, "RNN"):
        layer, x = workload.layer(torch_rnn, cell), workload.input()
        output, sources = layer(x)[0], [x, *layer.parameters()]
        everywhere, seldom = torch.randn_like(output), torch.zeros_like(output)
        seldom[::250] = everywhere[::250]
        jobs = [partial(torch.autograd.grad, output, sources, seed, retain_graph=True) for seed in (seldom, everywhere)]
        timing.print_row([cell, f"{timing.compare(jobs[0], jobs[1], rounds).speedup:.2f}"])
