"""How the persistent kernels would divide a layer, on GPUs that are only described."""

import itertools

import pytest
from torch_rnn._C._testing import choose_tiling

# Processors, and the shared memory that one block may ask for.
GPUS = {"H100": (132, 227 << 10), "A100": (108, 163 << 10), "RTX 3060": (28, 99 << 10)}


def tiling(gpu, hidden, rows=16, directions=1, gates=4, element_bytes=2, normalizes=False, backward=False):
    return choose_tiling(*GPUS[gpu], hidden, rows, directions, gates, element_bytes, normalizes, backward)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_tiling_covers_the_layer_and_is_resident(gpu):
    processors, shared_bytes = GPUS[gpu]
    flags = [False, True]
    for hidden, *rest in itertools.product(
        [1, 17, 128, 250, 769, 1024, 9000], [1, 2], [0, 1, 3, 4], [2, 4], flags, flags
    ):
        directions, gates, element_bytes, normalizes, _ = rest
        tilings = {rows: tiling(gpu, hidden, rows, *rest) for rows in (1, 7, 64, 100_000)}
        assert len({bool(each) for each in tilings.values()}) == 1, "whether a layer fits depends on the batch"
        for rows, each in tilings.items():
            if not each:
                continue
            assert (each["members"] - 1) * each["units"] < hidden <= each["members"] * each["units"]
            assert 0 <= (each["teams"] - 1) * each["rows"] < rows
            assert each["units"] * each["rows"] <= each["threads"] <= 512
            assert gates * each["units"] * hidden * element_bytes <= each["shared_bytes"] <= shared_bytes
            assert each["cooperative"] == (gates > 0 and each["members"] > 1)
            assert not each["cooperative"] or each["teams"] * each["members"] * directions <= processors
            assert not normalizes or each["members"] == 1


@pytest.mark.parametrize(
    ("gpu", "element_bytes", "in_one_block", "at_all"),
    [("H100", 2, 160, 1776), ("H100", 4, 112, 880), ("A100", 2, 128, 1264), ("RTX 3060", 2, 96, 448)],
)
def test_the_largest_lstm_of_each_form(gpu, element_bytes, in_one_block, at_all):
    def members(hidden):
        both = [tiling(gpu, hidden, element_bytes=element_bytes, backward=each) for each in (False, True)]
        return all(both) and max(each["members"] for each in both)

    sizes = range(16, 4096, 16)
    assert max(hidden for hidden in sizes if members(hidden) == 1) == in_one_block
    assert max(hidden for hidden in sizes if members(hidden)) == at_all


@pytest.mark.parametrize("backward", [False, True])
def test_an_h100_takes_both_directions_of_1024_units(backward):
    chosen = tiling("H100", 1024, rows=8, directions=2, backward=backward)
    assert (chosen["members"], chosen["rows"]) == (64, 8)


@pytest.mark.parametrize("gpu", GPUS)
def test_backward_never_needs_more_than_twice_the_passes_of_forward(gpu):
    for problem in itertools.product([64, 200, 512, 768, 1024], [16, 64, 256], [1, 2], [1, 3, 4], [2, 4]):
        forward, backward = (tiling(gpu, *problem, backward=each) for each in (False, True))
        assert not (forward and backward) or backward["passes"] <= 2 * forward["passes"], problem


def test_a_small_layer_spreads_its_rows_over_the_processors():
    assert [tiling("H100", 64, rows)["rows"] for rows in (1, 132, 133, 10_000)] == [1, 1, 2, 8]


def test_an_h100_takes_a_normalised_float32_lstm_of_104_units():
    assert all(tiling("H100", 104, element_bytes=4, normalizes=True, backward=each) for each in (False, True))


def test_a_huge_layer_does_not_fit():
    assert not tiling("H100", 2**31 + 64)
    assert not tiling("H100", 256, normalizes=True)
