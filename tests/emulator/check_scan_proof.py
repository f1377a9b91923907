"""The first-use check of a step passes sound kernels, whatever the step computes, and catches planted faults."""

import pytest
import test_scan_cells as cells
import torch
from emulated import CARDS, controlled
from planted_faults import FAULTS_OF_SCANS, planted
from scan_loop import as_leaves, assert_same_outcome, loop
from step_samples import lstm
from step_texts import Step
from torch._subclasses import FakeTensorMode

import torch_rnn
from torch_rnn.check import _cells

explain_step = torch.ops.torch_rnn._explain_step
FLOAT = torch.empty(0)
CELL_FOR = {"erf is the identity": _cells.Normed, "a cumulative sum forgets the other lanes": _cells.Grouped}


@pytest.fixture(autouse=True)
def _proofs(_emulated_gpu):
    torch_rnn._C._testing.restart_proofs(checks=True)


def launches_of(job):
    with controlled() as counts:
        job()
        return counts.launches


def step_of(forward, backward):
    step = Step()
    x, h = step.input(40), step.state(40)
    mixed = step.product("each", h, 1, 40)
    step.carry(h, *step.pointwise("each", [("rk", x), ("rk", mixed), "wk"], forward, backward))
    step.output(step.carried[h])
    return step


@pytest.mark.parametrize(
    "name", [name for name in cells.NAMES if name in cells.SHARED_CELLS or name not in cells.SMOOTH]
)
def test_sound_kernels_pass_for_cells_that_jump_too(name):
    layer, arguments, _ = cells.prepared(name)
    layer = torch_rnn.Scan(layer.cell, backend="stepwise")
    assert torch_rnn.explain(layer, *arguments).backend == "stepwise"
    text = layer._memory.traces[0][1].program.step.text
    assert explain_step(FLOAT.bfloat16(), text) == ("stepwise", "")


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("log p0; add t0 p1; set 2 t1", "div g2 p0; give 0 t0; give 1 g2"),
        ("abs p1; neg t0; sqrt t1; set 2 t2", "give 1 p2"),
        ("add p0 p1; mul t0 =300.0; exp t1; set 2 t2", "mul g2 p2; give 0 t0; give 1 t0"),
        ("add p0 p1; mul t0 =1e6; floor t1; sin t2; set 2 t3", "mul g2 p2; give 0 t0; give 1 t0"),
        ("div p0 p1; set 2 t0", "div g2 p1; mul t0 p2; neg t1; give 0 t0; give 1 t2"),
    ],
    ids=["half its domain", "always NaN", "overflows", "chaotic", "poles"],
)
def test_sound_kernels_pass_for_a_step_that_random_numbers_do_not_suit(forward, backward):
    for like in (FLOAT, FLOAT.double()):
        assert explain_step(like, step_of(forward, backward).text) == ("stepwise", "")


def test_a_fault_shows_even_where_half_the_values_are_nan():
    step = step_of("log p0; erf t0; add t1 p1; set 2 t2", "give 1 g2")
    with planted("erf is the identity"):
        assert "first-use check" in explain_step(FLOAT, step.text, backend="stepwise")[1]


def test_it_runs_once_for_each_step_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    for step in (lstm(3, 5), lstm(3, 6)):
        assert [launches_of(lambda step=step: explain_step(FLOAT, step.text)) > 0 for _ in range(2)] == [True, False]
    assert torch.equal(torch.get_rng_state(), state)


def test_it_is_put_off_during_graph_capture_and_for_fake_tensors():
    step = lstm(3, 5)
    arguments = step.arguments(4, 2)
    explain_step(FLOAT, lstm(3, 4).text)  # cuBLAS cannot be set up during capture
    with controlled(capturing=True) as counts:
        with pytest.warns(UserWarning, match="have not had their first-use check"):
            step.scan(*arguments)[0].sum().backward()
        assert (counts.launches, counts.waits) == (4 + 5, 0)
    with FakeTensorMode():
        assert launches_of(lambda: explain_step(torch.empty(0, device="cuda"), step.text)) == 0
        assert explain_step(torch.empty(0, device="cuda"), step.text) == ("stepwise", "")
    assert launches_of(lambda: step.scan(*arguments)) > 5


@pytest.mark.parametrize("fault", FAULTS_OF_SCANS)
def test_after_a_fault_a_scan_warns_once_and_runs_elsewhere(fault):
    dtype = torch.bfloat16 if "16 bits" in fault else torch.float64
    cell = CELL_FOR.get(fault, _cells.Memory)(12).to(dtype)
    x, state = as_leaves((torch.randn(3, 2, 12), tuple(torch.rand(cell.states, 2, 12))), dtype)
    layer = torch_rnn.Scan(cell)
    expected = "on 'persistent'" if dtype == torch.bfloat16 else "plain Python loop"  # those have no float64
    with planted(fault), pytest.warns(UserWarning, match=f"{expected}.*first-use check.*errs by") as caught:
        results = [layer(x, state) for _ in range(2)]
    assert len(caught) == 1
    assert_same_outcome(results[1], loop(cell, x, state), [x, state], 0.05 if dtype == torch.bfloat16 else 1e-10)


def test_a_fault_costs_only_the_steps_that_meet_it():
    x, state = torch.randn(3, 2, 12), tuple(torch.rand(2, 2, 12))
    with planted("erf is the identity"):
        with (
            pytest.warns(UserWarning, match="`auto` runs this step on 'persistent'"),
            pytest.raises(RuntimeError, match=r"backend='stepwise' cannot run: .*first-use check"),
        ):
            torch_rnn.Scan(_cells.Normed(12), backend="stepwise")(x, state[:1])
        assert torch_rnn.explain(torch_rnn.Scan(_cells.Memory(12)), x, state).backend == "stepwise"


@pytest.mark.parametrize(
    ("fault", "values", "message"),
    [
        (next(iter(FAULTS_OF_SCANS)), {}, "failed their first-use check on cpu: tensor"),
        (None, {"fails_launches": True}, "failed their first-use check on cpu: no kernel image"),
        (None, {"device": CARDS["uncovered"]}, "this build has no precompiled CUDA kernels for this GPU"),
    ],
)
def test_the_operator_itself_raises_as_in_an_exported_program(fault, values, message):
    step = lstm(3, 5)
    with planted(fault, **values):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"^Scan: the step cannot run, because .*{message}"):
                step.scan(*step.arguments(2, 2))
        assert message in explain_step(FLOAT.double(), step.text)[1]
