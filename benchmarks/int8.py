"""int8 plans beside our float32 plans, ONNX Runtime, OpenVINO and torch's dynamic quantisation."""

import warnings
from functools import partial

import torch
from torch import Tensor, nn

import torch_rnn
from benchmarks import timing
from benchmarks.peers import PAUSE_SECONDS, OutputOnly, peers_of
from benchmarks.workloads import CELLS, WORKLOADS, Workload
from torch_rnn import _C


def error_of(output: Tensor, exact: Tensor) -> float:
    return float((output - exact).norm() / exact.norm())


def quantized_by_torch(layer: nn.Module, x: Tensor) -> timing.Job:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        model = torch.ao.quantization.quantize_dynamic(OutputOnly(layer), {type(layer)})
    return lambda: [model(x)]


@torch.no_grad()
def measure(workload: Workload, cell: str, rounds: int) -> tuple[list[str], list[float]]:
    """The cells of a row, and its ratios."""
    layer, x = workload.layer(torch_rnn, cell), workload.input().detach()
    ours, exact = (torch_rnn.Plan(layer, workload.batch, workload.steps, dtype) for dtype in (torch.int8, None))
    run, expected = partial(ours.run, x), exact.run(x)[0]
    peers = [*peers_of(layer, x, int8=True).values(), quantized_by_torch(workload.layer(nn, cell), x)]
    jobs: list[timing.Job] = [run, *peers]
    errors = [error_of(torch.as_tensor(job()[0]), expected) for job in jobs]
    assert max(errors) < 0.1, errors
    results = [timing.compare(run, partial(exact.run, x), rounds)]
    results += [timing.compare(run, peer, rounds, PAUSE_SECONDS) for peer in peers]
    ratios = [each.speedup for each in results]
    size = ours.persistent_bytes / exact.persistent_bytes
    shown = " / ".join(f"{error:.1%}" for error in (errors[0], errors[1], errors[3]))
    return [f"{results[0].seconds * 1e3:.3g} ms", *(f"{each:.2f}×" for each in ratios), shown, f"{size:.2f}"], ratios


def print_int8(rounds: int) -> None:
    for cell in CELLS:
        runtime = "ONNX Runtime " + ("int8" if cell == "LSTM" else "float32")
        others = ("our float32", runtime, "OpenVINO float32", "torch int8")
        errors = "Error: ours / ONNX Runtime / torch"
        timing.print_header(cell, "int8 plan", *(f"over {each}" for each in others), errors, "Bytes over float32")
        speedups = []
        for workload in WORKLOADS:
            cells, ratios = measure(workload, cell, rounds)
            timing.print_row([workload.name, *cells])
            speedups.append(ratios)
        timing.print_row(["geometric mean", "", *timing.means(speedups), "", ""])
        print()
    print(f"{timing.processor()}, with the {_C.int8_form()} form of the int8 kernels.")
