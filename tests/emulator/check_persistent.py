"""The persistent kernels in both forms, on the emulator."""

import re

import pytest
import test_sequences
import torch
from cudnn_stand_ins import calls
from emulated import controlled, device
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from step_samples import squashed_sum, with_idle_state
from step_texts import Step
from support import ALL_KINDS, ROOT, assert_close, assert_identical, make, outcome, unknown_option, values
from test_matches_reference import Case

import torch_rnn

# Small enough that small layers need teams, and that teams take several tiles in turn.
SMALL_GPU = device(processors=12, kibibytes=26)


def single(kind, hidden, dtype=torch.float32, **options):
    return make(kind, 3, hidden, **{"backend": "persistent", "dtype": dtype, **options})


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("gpu", [device(132, 227), SMALL_GPU], ids=["H100", "small"])
@settings(max_examples=12)
@given(data=st.data())
def test_random_options_match_the_reference(kind, gpu, data):
    case = Case(data.draw, kind, dtype=torch.float32, one_product=True)
    case.layer.backend = "persistent"
    with controlled(device=gpu) as counts:
        assume(gpu is not SMALL_GPU or not case.layer.layer_norm or case.layer.hidden_size <= 32)
        case.check(tolerance=2e-4)
        assert counts.launches >= 2
        assert counts.mmas == 0


@pytest.mark.parametrize(
    ("kind", "hidden", "dtype"), [("LSTM", 70, torch.bfloat16), ("GRU", 50, torch.float32), ("RNN", 130, torch.float16)]
)
def test_teams_give_the_same_bits_under_any_order_of_the_fibers(kind, hidden, dtype):
    layer, x = single(kind, hidden, dtype, bidirectional=True), values(4, 11, 3, dtype=dtype)
    results = []
    for seed in range(3):
        with controlled(device=device(20, 26), seed=seed) as counts:
            results.append(outcome(layer, x))
            assert (counts.launches, counts.cooperative_launches) == (2, 2)  # for all steps and both directions
        assert_identical(results[-1], results[0])
    layer.double().backend = "composite"
    assert_close(results[0], outcome(layer, x.detach().double().requires_grad_()), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("gpu", "kind", "hidden", "rows"),
    [
        ((132, 227), "LSTM", 1024, 2),
        ((108, 163), "GRU", 301, 9),
        ((28, 99), "RNN", 500, 3),
        ((2, 99), "IndRNN", 700, 9),
        ((1, 227), "GRU", 16, 40),
    ],
)
def test_full_sizes_on_real_descriptions(gpu, kind, hidden, rows):
    layer, x = single(kind, hidden, torch.float16), values(2, rows, 3, dtype=torch.float16)
    with controlled(device=device(*gpu)):
        actual = outcome(layer, x)
    layer.double().backend = "composite"
    assert_close(actual, outcome(layer, x.detach().double().requires_grad_()), 4e-3)


def barriers():
    for path in sorted((ROOT / "csrc/cuda/kernels").iterdir()):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.search(r"\bsync_block\(", line):
                yield path.name, number


def run_every_kind_of_kernel():
    for options, gpu in [
        ({"layer_norm": True, "backend": "stepwise"}, SMALL_GPU),
        ({"layer_norm": True}, device(1, 227)),
        ({}, device(1, 227)),
        ({}, SMALL_GPU),
    ]:
        layer, x = single("LSTM", 64, torch.float16, **options), values(4, 3, 3, dtype=torch.float16)
        with controlled(device=gpu):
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
    assert len(list(barriers())) >= 12
    run_every_kind_of_kernel()


@pytest.mark.parametrize(("file", "line"), list(barriers()))
def test_every_barrier_is_needed(file, line):
    with (
        controlled(skipped_file=f"/{file}".encode(), skipped_line=line),
        pytest.raises((AssertionError, RuntimeError), match=r"shared memory|not close|not equal"),
    ):
        run_every_kind_of_kernel()


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_nothing_to_compute_returns_the_initial_state(kind):
    for steps, rows, lengths in [(0, 2, None), (3, 0, None), (3, 2, [0, 0])]:
        test_sequences.check_nothing_to_compute("persistent", kind, steps, rows, lengths, torch.float32)


def test_nan_stays_in_its_row():
    layer, x = single("GRU", 20, torch.float16), torch.randn(3, 5, 3).half()
    x[0, 2] = torch.nan
    with controlled(device=device(1, 227)):
        assert layer(x)[0].isnan().flatten(2).any(2).any(0).tolist() == [False, False, True, False, False]


def test_each_gradient_alone():
    layer, x = single("LSTM", 5, num_layers=2, peephole=True, layer_norm=True), values(4, 2, 3, dtype=torch.float32)
    loss, sources = layer(x)[1][1].square().sum(), [x, *layer.parameters()]
    alone = [torch.autograd.grad(loss, each, retain_graph=True) for each in sources]
    assert_identical(alone, torch.autograd.grad(loss, sources))


@pytest.mark.parametrize(
    ("options", "gpu", "reason"),
    [
        ({"dtype": torch.float64}, SMALL_GPU, "float32, float16 and bfloat16 only"),
        ({"proj_size": 2}, SMALL_GPU, "cannot take proj_size"),
        ({"layer_norm": True}, SMALL_GPU, "layer_norm only where one block holds"),
        ({}, device(3, 26), "do not fit"),
        ({"bidirectional": True}, device(7, 26), "do not fit"),
        ({}, device(12, 26, can_launch_teams=False), "do not fit"),
        ({}, device(12, 26, is_sm_80=False), "sm_80"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_reason_and_never_starts(options, gpu, reason):
    layer = single("LSTM", 64, **options)
    x = values(2, 2, 3, dtype=layer.weight_ih_l0.dtype)
    with controlled(device=gpu) as counts:
        for call in (layer, lambda x: torch_rnn.explain(layer, x)):
            with pytest.raises(RuntimeError, match=reason):
                call(x)
        assert counts.launches == 0


def test_an_unknown_option_is_refused():
    layer, x = single("LSTM", 16, bias=False), values(2, 2, 3, dtype=torch.float32)
    assert torch_rnn.explain(layer, x).backend == "persistent"
    with unknown_option():
        assert torch_rnn.explain(single("LSTM", 16), x).backend == "persistent"
        with pytest.raises(RuntimeError, match="the persistent kernels cannot take unknown=False"):
            layer(x)


def test_the_fixed_rule_does_not_take_kernels_that_no_gpu_has_run():
    x = values(5, 2, 3, dtype=torch.float32)
    assert torch_rnn.explain(single("GRU", 4, backend="auto"), x).backend == "cudnn"
    assert torch_rnn.explain(single("GRU", 4, backend="auto", zoneout=0.1), x).backend == "stepwise"


def test_it_compiles_into_one_graph_and_runs_forward_once():
    torch.compiler.reset()
    layer = single("LSTM", 4)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    calls.clear()
    for steps in (5, 7):
        x = values(steps, 2, 3, dtype=torch.float32)
        with controlled() as counts:
            actual = outcome(compiled, x)
            assert counts.launches == 2
        assert_identical(actual, outcome(layer, x))
    assert calls == []


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize(("first", "second"), [("stepwise", "persistent"), ("persistent", "stepwise")])
def test_each_backend_reads_the_records_of_the_other(first, second, kind, layer_norm):
    """Only the second direction has its own activations."""
    usual = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}.get(kind, ["Tanh"])
    options = {"layer_norm": layer_norm, "bidirectional": True}
    weights = [each.detach() for each in single(kind, 5, **options).parameters()]
    arguments = torch.randn(4, 3, 3), [torch.randn(2, 3, 5) for _ in range(1 + (kind == "LSTM"))], weights
    options |= {"cell": kind.lower(), "activations": ", ".join([*usual, *usual[:-1], "Softsign"])}
    results, saved = torch.ops.torch_rnn._scan_and_save(*arguments, backend=first, **options)
    leading = results, saved, [True] * (1 + len(arguments[1]) + len(weights))
    with controlled() as counts:
        actual = torch.ops.torch_rnn._scan_backward(*leading, *arguments, backend=second, **options)
        assert (counts.launches == 1) == (second == "persistent")
    assert_close(actual, torch.ops.torch_rnn._scan_backward(*leading, *arguments, backend="composite", **options), 2e-4)
