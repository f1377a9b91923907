"""Small faults in the kernels fail the checks that are not drawn, and the first-use check too."""

import itertools
import warnings

import pytest
import torch
from check_options import FORMS, kernel_cases
from emulated import controlled, device
from planted_faults import FAULTS, planted
from rehearse import Rehearsal
from support import assert_close, assert_identical, make, outcome, values
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_rnn
from torch_rnn.check import _layouts, _runner, _stages

OF_TEAMS = ["nobody looks at the tags", "the exchange has one buffer", "a member is silent"]
OF_STEPS = [name for name, (file, *_) in FAULTS.items() if file in ("instructions.h", "token.h", "chores.h")]
OF_STRIDES = "a step's stride is derived from a row's"


def check_without_drawing(fault):
    """The first of the cases that the fault bears on. All run on the H100's description, but for teams."""
    if fault == OF_STRIDES:
        return next(_layouts.models("persistent")).check("cpu", [torch.bfloat16])
    form = "team" if fault in OF_TEAMS else "stepwise" if fault in OF_STEPS else "one block"
    return next(kernel_cases(form, "gru" if "GRU" in fault else "lstm")).check("cpu", [torch.bfloat16])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_even_in_bfloat16(fault):
    gpu = FORMS["team" if fault in OF_TEAMS else "one block"][1]
    with planted(None, device=gpu):
        check_without_drawing(fault)
    with planted(fault, device=gpu), pytest.raises((AssertionError, RuntimeError), match=r"allowed|waited in vain"):
        check_without_drawing(fault)


def test_a_wait_for_a_silent_block_ends_in_an_error():
    layer = make("LSTM", 3, 40, dtype=torch.float16, backend="persistent")
    with planted("a member is silent", device=device(6, 12)), pytest.raises(RuntimeError, match="waited in vain"):
        layer(torch.ones(2, 1, 3, dtype=torch.float16))


@pytest.fixture
def _proofs(_emulated_gpu):
    torch_rnn._C._testing.restart_proofs(checks=True)


def sample(kind="LSTM", dtype=torch.float32, **options):
    return make(kind, 3, 5, dtype=dtype, **{"zoneout": 0.2, **options}).eval(), values(4, 2, 3, dtype=dtype)


def launches_of(layer, x):
    with controlled() as counts, torch.no_grad():
        layer(x)
        return counts.launches


@pytest.mark.usefixtures("_proofs")
class TestFirstUse:
    @pytest.mark.parametrize("backend", ["stepwise", "persistent"])
    @pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "IndRNN"])
    def test_sound_kernels_pass_in_every_form(self, backend, kind):
        forms = [{}, {"layer_norm": True, "clip": 2.0}]
        if backend == "stepwise":
            forms += {"LSTM": [{"proj_size": 2}], "GRU": [{"reset_after": False}]}.get(kind, [])
        with warnings.catch_warnings(), controlled(device=device(10, 64)):
            warnings.simplefilter("error")
            for index, options in enumerate(forms):
                for dtype in [torch.bfloat16, torch.float16, torch.float32][:: 1 + 2 * (index > 0)]:
                    layer, x = sample(kind, dtype, backend=backend, **options)
                    layer(x)
                    assert torch_rnn.explain(layer, x).backend == backend

    def test_it_runs_once_for_a_cell_and_a_dtype_and_draws_no_random_numbers(self):
        samples = [sample(), sample("GRU"), sample(dtype=torch.float16), sample(dtype=torch.float64)]
        state = torch.get_rng_state()
        for layer, x in samples:
            assert torch_rnn.explain(layer, x).backend == "stepwise"
            assert [launches_of(layer, x) for _ in range(2)] == [
                4 + 2 * 2 * (3 + 1),
                4,
            ]  # the check's steps open with dropout
        assert torch.equal(torch.get_rng_state(), state)

    def test_it_is_put_off_during_graph_capture(self):
        layer, x = sample()
        with controlled(capturing=True):
            assert launches_of(layer, x) == 4
        assert launches_of(layer, x) > 4

    def test_a_warm_up_on_cudnn_checks_the_kernels_that_a_graph_will_need(self):
        layer, x = sample(zoneout=0)
        with controlled() as counts:
            layer(x)
            assert counts.launches == 0
            loss = layer(x, lengths=[4, 2])[0].sum()
            assert counts.launches > 0
            counts.blas_setups = 0
            loss.backward()  # on a GPU in another thread, which needs a handle of its own
            assert counts.blas_setups == 1

    def test_it_is_unseen_by_the_callers_modes_and_hooks(self):
        layer, x = sample()
        layer.backend = "composite"
        expected = outcome(layer, x)
        layer.backend = "auto"

        def checkpointed(x, hx):
            return checkpoint(layer, x, use_reentrant=False)

        checkpointed.parameters = layer.parameters
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert_close(outcome(checkpointed, x), expected, 1e-5)
            for context in (torch.inference_mode(), FlopCounterMode(display=False), torch.autocast("cpu")):
                torch_rnn._C._testing.restart_proofs(checks=True)
                with context:
                    assert launches_of(layer, x) > 4

    @pytest.mark.parametrize(
        ("fault", "values", "message"),
        [*((each, {}, "errs by") for each in OF_STEPS), (None, {"fails_launches": True}, "no kernel image")],
    )
    @pytest.mark.parametrize("is_compiled", [False, True])
    def test_auto_warns_once_and_goes_elsewhere(self, fault, values, message, is_compiled):
        torch.compiler.reset()
        (layer, x), reset = sample(), torch.tensor([[1, 0], [0, 0], [0, 1], [0, 0]])
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
        with (
            planted(fault, **values),
            pytest.warns(UserWarning, match=f"'stepwise' .* first-use check.*{message}") as caught,
        ):
            results = [outcome(run, x, reset=reset) for _ in range(2)]
        assert sum("first-use" in str(each.message) for each in caught) == 1
        explanation = torch_rnn.explain(layer, x)
        assert (explanation.backend, "first-use check" in explanation.reason) == ("composite", True)
        assert torch_rnn.explain(*sample("GRU")).backend == "stepwise"
        layer.backend = "composite"
        assert_identical(results, [outcome(layer, x, reset=reset)] * 2)

    @pytest.mark.parametrize("fault", [each for each in FAULTS if each not in (*OF_STEPS, OF_STRIDES)])
    def test_a_named_backend_raises_rather_than_be_wrong(self, fault):
        """The layer is far too small for a team, and its kernel's exchange is checked all the same."""
        layer, x = sample("GRU" if "GRU" in fault else "LSTM", torch.bfloat16, backend="persistent")
        with (
            planted(fault, device=device(10, 64)),
            pytest.warns(UserWarning, match="'persistent' kernels for torch.bfloat16 failed"),
            pytest.raises(RuntimeError, match=r"backend='persistent' cannot run: .*first-use check"),
        ):
            layer(x)

    def test_the_warning_may_be_made_an_error(self):
        layer, x = sample()
        with planted(OF_STEPS[0]), warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(UserWarning, match="first-use check"):
                layer(x)

    def test_the_gpu_check_counts_it_as_a_failure(self):
        checks = itertools.islice(_stages.Stages(Rehearsal()).first_use(), 2)
        with planted(OF_STEPS[0]):
            assert _runner.run_checks(checks, 60) == _runner.Tally(failed=2)

    def test_the_tuner_does_not_measure_kernels_that_failed(self, monkeypatch):
        torch.use_deterministic_algorithms(False)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        layer, x = sample(dtype=torch.float16)  # with no reset, so its own results would agree
        with planted("a reset leaves c alone", device=device(10, 64)) as counts:
            with pytest.warns(UserWarning, match="'persistent' .* first-use check"):
                layer(x)
            counts.mmas = 0
            outcome(layer, x)
            assert (counts.mmas, torch_rnn.explain(layer, x).backend) == (0, "stepwise")
