"""What can be counted of the GPU backends' speed. `make cuda` prints each count, and fails if one has grown."""

import itertools
import re
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import cudnn_stand_ins
import emulated
import pytest
import torch
from launch_count import small_launches
from test_tiling import tiling

import torch_rnn
from build_support import cuda
from build_support.package import require_torch

MATHS = {"float16": 0, "bfloat16": 1}


@pytest.fixture
def hold(capsys):
    def at_most(most, count, what):
        with capsys.disabled():
            print(f"\n{count:4} (at most {most:3})  {what} ", end="")
        assert count <= most

    return at_most


@cache
def kernels():
    """The instructions of each persistent kernel for sm_90, in the order of its listing."""
    (tool,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    (binary,) = Path("build/objects").glob("persistent.*_90.cubin")
    sections = re.split(
        r"^\.text\.(\w+):$", subprocess.check_output([tool, "--print-code", binary], text=True), flags=re.M
    )
    return {
        name: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(.*?) ?;", text)
        for name, text in zip(sections[1::2], sections[2::2], strict=True)
    }


def lstm_kernel(side, dtype):
    pattern = rf"Resident{side}INS_4LstmILNS_4LinkE0EEENS_13StandardRulesELb0ELNS0_4MathE{MATHS[dtype]}E"
    (listing,) = (listing for name, listing in kernels().items() if re.search(pattern, name))
    return listing


def places(listing, pattern):
    return [index for index, instruction in enumerate(listing) if re.match(pattern, instruction)]


@pytest.mark.parametrize("dtype", MATHS)
def test_instructions_from_the_product_to_the_hand_over_of_h(hold, dtype):
    """From the barrier after the last mma to the store that the other blocks wait for, with every branch between."""
    listing = lstm_kernel("Forward", dtype)
    start = next(index for index in places(listing, "BAR") if index > places(listing, "HMMA")[-1])
    end = next(index for index in places(listing, r"STG\S*STRONG") if index > start)
    assert len(places(listing[start:end], r"MUFU\.EX2")) == 5, "the cell does not lie between the two"
    assert not places(listing[start:end], "CALL")
    version = subprocess.check_output([cuda.find_nvcc(require_torch()), "--version"], text=True)
    most = 119 if "release 13.0" in version else 128  # another compiler has its own ideas
    hold(most, end - start, f"instructions from the product to the hand-over of h, LSTM in {dtype}")


@pytest.mark.parametrize(("side", "dtype"), list(itertools.product(["Forward", "Backward"], MATHS)))
def test_mma_that_wait_and_barriers(hold, side, dtype):
    listing = lstm_kernel(side, dtype)
    operands = [re.findall(r"\bR(?:\d+|Z)\b", listing[index]) for index in places(listing, "HMMA")]
    assert len(operands) >= 8
    waiting = sum(before[0] == after[3] for before, after in itertools.pairwise(operands))
    hold(0, waiting, f"mma that add to the result of the one before, LSTM in {dtype}, {side.lower()}")
    # The first follows the loading of the weights, before any step.
    hold(2, len(places(listing, "BAR")) - 1, f"block barriers in a step, LSTM in {dtype}, {side.lower()}")


@pytest.mark.parametrize(
    ("dtype", "hidden", "rows", "most"),
    [
        (torch.float16, 768, 16, (1, 1)),
        (torch.float32, 768, 16, (1, 1)),
        (torch.float32, 768, 64, (4, 1)),
        (torch.float16, 1024, 64, (1, 1)),
    ],
)
def test_passes_over_the_sequence_on_an_h100(hold, dtype, hidden, rows, most):
    passes = [tiling("H100", hidden, rows, element_bytes=dtype.itemsize, backward=each)["passes"] for each in (0, 1)]
    for side, count, limit in zip(("forward", "backward"), passes, most, strict=True):
        hold(limit, count, f"passes, LSTM of {hidden} in {dtype}, batch {rows}, {side}")
    assert passes[1] <= 2 * passes[0]


@pytest.mark.parametrize("backend", ["stepwise", "persistent"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 12), (torch.float32, 10)])
def test_small_launches_of_a_training_step(hold, backend, dtype, most):
    layer = torch_rnn.LSTM(8, 40, 2, bidirectional=True, backend=backend, dtype=dtype)
    x, seed = torch.randn(3, 2, 8, dtype=dtype, requires_grad=True), torch.randn(3, 2, 80, dtype=dtype)

    def step():
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], seed)

    with cudnn_stand_ins.installed(emulated.LIBRARY), emulated.controlled(device=emulated.device(12, 24)):
        step()
        hold(most, small_launches(step), f"small launches, two layers both ways on {backend} in {dtype}")
