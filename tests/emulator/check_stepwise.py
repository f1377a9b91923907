"""The precompiled CUDA kernels and their host code, on the emulator, under the CPU engine's tests."""

import re

import pytest
import test_permute
import test_sequences
import torch
from cudnn_stand_ins import calls
from emulated import controlled
from hypothesis import given, settings
from hypothesis import strategies as st
from step_samples import squashed_sum, with_idle_state
from step_texts import Step
from support import ALL_KINDS, ROOT, Recorder, assert_close, assert_identical, make, outcome, values
from test_matches_reference import Case
from test_matches_torch import check_random_layer

import torch_rnn
from torch_rnn.check._comparison import real_cpu


@given(st.data())
def test_random_layers_match_torch(data):
    check_random_layer(data, "stepwise")


@pytest.mark.parametrize("kind", ALL_KINDS)
@given(st.data())
def test_random_options_match_the_reference(kind, data):
    case = Case(data.draw, kind)
    case.layer.backend = "stepwise"
    case.check()


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ALL_KINDS),
        ("LSTM", {"proj_size": 259, "peephole": True}),
        ("GRU", {"reset_after": False}),
    ],
    ids=str,
)
def test_rows_that_span_several_blocks(kind, options, layer_norm):
    layer, x = (
        make(kind, 3, 301, layer_norm=layer_norm, zoneout=0.2, backend="stepwise", **options).eval(),
        values(3, 2, 3),
    )
    actual = outcome(layer, x, lengths=[3, 2], return_states=True)
    assert_identical(outcome(layer, x, lengths=[3, 2], return_states=True), actual)  # under other orders of the threads
    layer.backend = "composite"
    assert_close(actual, outcome(layer, x, lengths=[3, 2], return_states=True))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_edges(kind):
    for steps, rows, lengths in [(0, 2, None), (3, 0, None), (0, 0, []), (3, 2, [0, 0])]:
        test_sequences.check_nothing_to_compute("stepwise", kind, steps, rows, lengths)
    test_sequences.test_any_strides_act_as_their_contiguous_copy("stepwise", kind)


def test_each_gradient_alone():
    layer, x = make("LSTM", 3, 5, num_layers=2, proj_size=2, layer_norm=True), values(4, 2, 3)
    loss, sources = layer(x)[1][1].square().sum(), [x, *layer.parameters()]
    alone = [torch.autograd.grad(loss, each, retain_graph=True) for each in sources]
    assert_close(alone, torch.autograd.grad(loss, sources))


def test_auto_takes_the_kernels_for_what_cudnn_refuses():
    calls.clear()
    assert torch_rnn.explain(make("GRU", 1, 2), values(5, 1)).backend == "cudnn"
    for layer, x in [
        (make("GRU", 1, 2, clip=1.0), values(5, 1)),
        (make("GRUCell", 1, 2, clip=1.0), values(5, 1)),
        (make("RNN", 1, 2), values(65_536, 1)),
    ]:
        assert torch_rnn.explain(layer, x).backend == "stepwise"
        with torch.no_grad():
            actual = layer(x)
            with real_cpu():
                assert_close(actual, layer(x))
    assert calls == []


def test_cudnn_may_be_switched_between_forward_and_backward():
    layer, x = make("GRU", 3, 4), values(5, 2, 3)
    with torch.backends.cudnn.flags(enabled=False):
        without = layer(x)[0].sum()
    with_cudnn = layer(x)[0].sum()
    expected = torch.autograd.grad(without, x)
    with torch.backends.cudnn.flags(enabled=False):
        assert_close(torch.autograd.grad(with_cudnn, x), expected)


@settings(max_examples=120)
@given(st.randoms(use_true_random=True), st.integers(0, 9), st.sampled_from(test_permute.DTYPES))
def test_random_permutations(random, rank, dtype):
    test_permute.check_random_permutation(random, rank, dtype, room=20_000)


def test_permute_with_more_tiles_than_blocks():
    with Recorder() as recorder:
        test_permute.assert_permutes(torch.randn(4200, 8, 9), (0, 2, 1))
    assert "torch_rnn::_permute" in recorder.names


@pytest.mark.parametrize(
    ("kind", "options", "each"),
    [
        ("LSTM", {}, 1),
        ("LSTM", {"layer_norm": True, "zoneout": 0.1, "peephole": True}, 1),
        ("IndRNN", {}, 1),
        ("LSTM", {"proj_size": 2}, 2),
        ("GRU", {"reset_after": False}, 2),
    ],
    ids=str,
)
def test_a_step_takes_one_launch_for_each_product(kind, options, each):
    """A pass takes one more if its steps have work both before their first product and after their last."""
    layer, x = make(kind, 3, 5, backend="stepwise", **options).eval(), values(6, 2, 3)
    with controlled() as counts:
        loss = layer(x)[0].sum()
        assert counts.launches == 6 * each + ("layer_norm" in options)  # of the input product
        counts.launches = 0
        loss.backward()
        assert counts.launches == 6 * each + (kind != "IndRNN")


def barriers():
    for path in sorted((ROOT / "csrc/cuda/kernels").iterdir()):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.search(r"\bsync_block\(", line):
                yield path.name, number


def run_every_kind_of_kernel():
    layer = make("LSTM", 3, 64, dtype=torch.float16, layer_norm=True, backend="stepwise")
    x = values(4, 3, 3, dtype=torch.float16)
    actual = outcome(layer, x)
    layer.double().backend = "composite"
    assert_close(actual, outcome(layer, x.detach().double().requires_grad_()), 2e-2)
    step = Step()
    step.output(step.reduce("each", "softmax", squashed_sum(step, "each", step.input(128), step.vector(1, 128)), 2))
    arguments = with_idle_state(step).arguments(2, 1)
    assert_close(step.scan(*arguments), step.loop(*arguments))
    x = torch.randn(4200, 8, 9)
    assert_identical(torch_rnn.permute(x, (0, 2, 1)), x.permute(0, 2, 1))


def test_the_calls_that_show_a_missing_barrier_pass_with_all_of_them():
    assert len(list(barriers())) >= 6
    run_every_kind_of_kernel()


@pytest.mark.parametrize(("file", "line"), list(barriers()))
def test_every_barrier_is_needed(file, line):
    with (
        controlled(skipped_file=f"/{file}".encode(), skipped_line=line),
        pytest.raises((AssertionError, RuntimeError), match=r"shared memory|not close|not equal"),
    ):
        run_every_kind_of_kernel()
