"""`auto` under torch.backends.cudnn.benchmark. The clock runs on what the backends do, at prices that a test sets."""

import pytest
import torch
from cudnn_stand_ins import calls
from emulated import controlled, controls, device
from support import assert_close, assert_identical, make, outcome, values

import torch_rnn

PRICES = {"cudnn": (0, 1, 0), "stepwise": (1e6, 1, 1e6), "persistent": (1e6, 1, 0)}  # of a cuDNN call, a launch, an mma


class Clock:
    def __init__(self, fastest):
        self.prices, self.readings = PRICES[fastest], 0

    def __call__(self):
        self.readings += 1
        return sum(
            price * count
            for price, count in zip(self.prices, (len(calls), controls.launches, controls.mmas), strict=True)
        )


@pytest.fixture
def tuning(monkeypatch):
    def start(fastest):
        torch_rnn._C._testing.restart_tuner(clock := Clock(fastest))
        return clock

    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    yield start
    torch_rnn._C._testing.restart_tuner(None)


def lstm(**options):
    return make("LSTM", 3, 8, dtype=torch.float16, **options)


def sequence(steps=6, rows=3):
    return values(steps, rows, 3, dtype=torch.float16)


def backend_that_runs(layer, x):
    calls.clear()
    with controlled() as counts:
        outcome(layer, x) if torch.is_grad_enabled() else layer(x)
        ran = {"cudnn": calls, "persistent": counts.mmas, "stepwise": counts.launches > 3}
    (name,) = (name for name, has_run in ran.items() if has_run)
    return name


@pytest.mark.parametrize("fastest", PRICES)
@pytest.mark.parametrize("trains", [False, True])
def test_the_fastest_is_measured_once_and_kept(tuning, fastest, trains):
    clock, layer, x = tuning(fastest), lstm(), sequence()
    with torch.set_grad_enabled(trains):
        assert torch_rnn.explain(layer, x).reason == "cuDNN takes this call"
        assert clock.readings == 0
        with controlled() as counts:
            first = layer(x)
            assert counts.waits == clock.readings > 0
        readings = clock.readings
        assert backend_that_runs(layer, x) == fastest
        assert clock.readings == readings
        assert torch_rnn.explain(layer, x).backend == fastest
        assert "measured" in torch_rnn.explain(layer, x).reason
        layer.backend = fastest
        assert_identical(first, layer(x))


def test_a_size_class_and_a_configuration_have_their_own_result(tuning):
    clock = tuning("persistent")

    def measures(layer, x, **arguments):
        before = clock.readings
        layer(x, **arguments)
        return clock.readings > before

    assert measures(lstm(), sequence(5, 3))
    assert not measures(lstm(), sequence(8, 4))
    assert measures(lstm(), sequence(9, 4))
    assert measures(lstm(), sequence(8, 5))
    assert measures(lstm(bidirectional=True), sequence())
    assert measures(lstm(), sequence(), lengths=[1, 2, 6])
    assert measures(lstm().float(), sequence().float())
    assert measures(lstm(clip=1.0), sequence())
    assert not measures(lstm(clip=2.0), sequence())
    assert measures(lstm(clip=1.0, peephole=True), sequence())
    assert not measures(lstm(proj_size=2, zoneout=0.1), sequence())  # only one backend can run it
    assert not measures(lstm(backend="stepwise"), sequence(1, 1))


def test_measuring_leaves_the_random_generator_and_the_gradients_alone(tuning):
    tuning("persistent")
    layer, x = lstm(num_layers=2, dropout=0.3, zoneout=0.3, weight_dropout=0.3), sequence()
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([*outcome(layer, x), torch.rand(3)])
    assert_identical(*runs)
    assert all(each.grad is None for each in layer.parameters())
    assert torch_rnn.explain(layer, x).backend == "persistent"


def test_a_backend_that_disagrees_is_not_kept(tuning):
    tuning("persistent")
    layer, x = lstm(), sequence()
    with controlled(spoils_mma=True), pytest.warns(UserWarning, match="'persistent' backend disagrees with 'cudnn'"):
        actual = outcome(layer, x)
    assert backend_that_runs(layer, x) == "stepwise"
    layer.backend = "cudnn"
    assert_close(actual, outcome(layer, x), 1e-2)


def test_a_backend_that_throws_is_dropped_with_a_warning(tuning):
    tuning("persistent")
    layer, x = lstm(), sequence()
    with (
        controlled(fails_launches=True),
        pytest.warns(UserWarning, match="backend failed on this call.*no kernel") as caught,
    ):
        actual = outcome(layer, x)
    assert ["stepwise" in str(each.message) for each in caught] == [True, False]
    assert backend_that_runs(layer, x) == "cudnn"
    assert_identical(actual, outcome(layer, x))


@torch.no_grad()
def test_nan_decides_nothing(tuning):
    tuning("persistent")
    layer, x = lstm(), sequence()
    assert layer(x * torch.nan)[0].isnan().all()
    layer(x)
    assert backend_that_runs(layer, x) == "persistent"


@torch.no_grad()
def test_values_that_are_never_finite_are_not_measured_for_ever(tuning):
    tuning("persistent")
    layer, x = lstm(), sequence() * torch.nan
    for _ in range(3):
        layer(x)
    calls.clear()
    layer(x)
    assert len(calls) == 1


def test_a_gpu_that_the_build_does_not_cover_keeps_to_the_other_backends(tuning):
    tuning("persistent")
    with controlled(device=device(40, 64, has_kernels=False)):
        assert backend_that_runs(lstm(), sequence()) == "cudnn"
        explanation = torch_rnn.explain(lstm(zoneout=0.1), sequence())
    assert explanation.backend == "composite"
    assert "TORCH_CUDA_ARCH_LIST" in explanation.reason


def test_graph_capture_measures_nothing_but_uses_what_is_known(tuning):
    clock, layer, x = tuning("persistent"), lstm(), sequence()
    with controlled(capturing=True):
        assert backend_that_runs(layer, x) == "cudnn"
    assert clock.readings == 0
    layer(x)
    with controlled(capturing=True):
        assert backend_that_runs(layer, x) == "persistent"


@pytest.mark.parametrize("switch", ["algorithms", "deterministic", "benchmark"])
def test_deterministic_mode_follows_the_fixed_rule(tuning, monkeypatch, switch):
    clock, layer, x = tuning("persistent"), lstm(), sequence()
    layer(x)
    readings = clock.readings
    if switch == "algorithms":
        torch.use_deterministic_algorithms(True)
    else:
        monkeypatch.setattr(torch.backends.cudnn, switch, switch == "deterministic")
    assert backend_that_runs(layer, x) == backend_that_runs(layer, sequence(20)) == "cudnn"
    assert clock.readings == readings


@pytest.mark.parametrize("options", [{}, {"peephole": True}], ids=["plain", "not for cuDNN"])
def test_a_compiled_graph_chooses_at_run_time(tuning, options):
    torch.compiler.reset()
    compiled, x = torch.compile(lstm(**options), fullgraph=True, dynamic=True, backend="aot_eager"), sequence()
    for fastest in ("persistent", "stepwise"):
        tuning(fastest)
        outcome(compiled, x)
        assert backend_that_runs(compiled, x) == fastest
