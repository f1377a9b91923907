"""What a Scan fuses and what it runs as the loop, with the cells that its other tests share."""

import copy
import ctypes
import gc
import pickle
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import torch_rnn
from tests.support import Recorder, assert_close, assert_identical, values, with_gradients
from torch_rnn import Scan

GAIN, COLLECTIONS = 1.0, 0


class Leaky(nn.Module):
    floor = -5.0

    def __init__(self, units=4):
        super().__init__()
        self.mix, self.drop = nn.Linear(3 + units, units, dtype=torch.float64), nn.Dropout(0)
        self.rate, self.settings, self.calls = 0.5, types.SimpleNamespace(shifts=[0.1]), None

    def forward(self, x, h):
        h = self.rate * h + GAIN * self.drop(self.mix(torch.cat([x, h], 1))).tanh().clamp_min(self.floor)
        return h + self.settings.shifts[0] if self.training else h, h


def loop(cell, x, h, *context):
    outputs = []
    for each in x:
        y, h = cell(each, h, *context)
        outputs.append(y)
    return torch.stack(outputs), h


def assert_as_loop(layer, x=None, h=None, *context):
    x, h = values(5, 2, 3) if x is None else x, values(2, 4) if h is None else h
    sources = [each for each in [x, h, *layer.parameters(), *context] if getattr(each, "requires_grad", False)]
    assert_close(
        with_gradients(layer(x, h, *context), sources), with_gradients(loop(layer.cell, x, h, *context), sources)
    )


def test_the_number_of_operators_does_not_grow_with_the_steps():
    layer, counts = Scan(Leaky()), []
    for steps in (2, 300):
        x, h = values(steps, 2, 3), values(2, 4)
        with Recorder() as recorder:
            layer(x, h)[0].sum().backward()
        layer.zero_grad()
        counts.append(recorder.names)
    assert counts[0] == counts[1]
    assert "torch_rnn::_scan_step_backward" in counts[0]


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


CHANGES = {
    "an attribute": lambda cell, _: setattr(cell, "rate", 0.25),
    "a list in an object": lambda cell, _: cell.settings.shifts.insert(0, 3.0),
    "a class attribute": lambda _, patch: patch.setattr(Leaky, "floor", 0.1),
    "a global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "a method": lambda _, patch: patch.setattr(Leaky, "forward", lambda self, x, h: (h * 2, h.sin())),
    "eval": lambda cell, _: cell.eval(),
    "a submodule": lambda cell, _: setattr(cell, "drop", nn.Softsign()),
    "no bias": lambda cell, _: setattr(cell.mix, "bias", None),
    "a frozen weight": lambda cell, _: cell.mix.weight.requires_grad_(False),
    "a hook": lambda cell, _: cell.mix.register_forward_hook(lambda _, __, y: -y),
    "a parametrization": lambda cell, _: parametrize.register_parametrization(cell.mix, "weight", Halved()),
}


def test_a_constant_may_take_a_gradient():
    cell = Wrapping(lambda h: h * torch.ones(4, requires_grad=True) + torch.ones_like(h, requires_grad=True))
    assert_as_loop(Scan(cell, backend="cpu"))


def test_rrelu_in_training_may_write_its_noise():
    assert_as_loop(Scan(Wrapping(nn.RReLU(0.2, 0.2)), backend="cpu"))


def test_a_cell_may_import_a_module_in_its_first_step(tmp_path, monkeypatch):
    (tmp_path / "late_gain.py").write_text("import torch\nGAIN = torch.ones(2).sum().item()\n")
    monkeypatch.syspath_prepend(tmp_path)
    layer = Scan(Wrapping(lambda h: h * __import__("late_gain").GAIN), backend="cpu")
    assert torch_rnn.explain(layer, values(5, 2, 3), values(2, 4)).backend == "cpu"
    assert_as_loop(layer)
    del sys.modules["late_gain"]


class Counting(Leaky):
    def forward(self, x, h):
        self.calls = (self.calls or 0) + 1
        return super().forward(x * self.calls, h)


class Running(Leaky):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, h):
        self.seen += 1
        return super().forward(x + self.seen, h)


class Logging(Leaky):
    def forward(self, x, h):
        self.settings.shifts.append(1.0)
        return super().forward(x * len(self.settings.shifts), h)


class Wrapping(Leaky):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, h):
        return super().forward(x, self.function(h))


# A schema need not declare what its operator does.
SLY = torch.library.Library("sly", "DEF")
SLY.define("double(Tensor x) -> Tensor")
SLY.impl("double", lambda x: x.mul_(2), "CPU")
SLY.define("log(Tensor x) -> ()")
SLY.impl("log", lambda x: None, "CPU")


def copied_by_address(source):
    """As a compiled extension would."""
    target = torch.empty_like(source)
    with torch._C.DisableTorchFunction():
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return target


def with_the_same_noise(h):
    with torch.random.fork_rng(devices=[]):
        return h + torch.rand_like(h)


UNFUSED = {
    "written to by compiled code": lambda: Wrapping(lambda h: h + copied_by_address(h)),
    "none of torch's operators": lambda: Wrapping(lambda h: h + copied_by_address(torch.zeros(4))),
    "reads a .grad": lambda: Wrapping(lambda h: h if torch.ones(1).grad is None else -h),
    "apply reads": lambda: Wrapping(lambda h: h + h.detach().clone().apply_(abs)),
    "a new leaf": lambda: Wrapping(lambda h: h + h.detach().requires_grad_()),
    "requires_grad_": lambda: Wrapping(lambda h: h + nn.Parameter(h.detach()).view(-1, 4)),
    "calls set_state": lambda: Wrapping(with_the_same_noise),
    "returns its own argument": lambda: Wrapping(lambda h: h + torch.ops.sly.double(h.detach().clone())),
    "called for its effect": lambda: Wrapping(lambda h: torch.ops.sly.log(torch.ones(1)) or h),
    "changes 'calls'": Counting,
    "add_ changes a parameter, a buffer": Running,
    "changes a list": Logging,
    "sum mixes the rows": lambda: Wrapping(lambda h: h - h.mean(0)),
    "mixes the rows of the batch": lambda: Wrapping(lambda h: h / h.norm()),
    "rows": lambda: Wrapping(lambda h: h + h.roll(1, 0)),
    "batch norm in training": lambda: Wrapping(nn.BatchNorm1d(4, track_running_stats=False, dtype=torch.float64)),
    "reads a tensor's values": lambda: Wrapping(lambda h: h if h[0, 0] else -h),
    "item reads": lambda: Wrapping(lambda h: h * h[0, 0].item()),
    "depends on lgamma": lambda: Wrapping(lambda h: (h.abs() + 1).lgamma()),
    "calls random": lambda: Wrapping(lambda h: h * random.random()),
    "register_hook": lambda: Wrapping(lambda h: (h := h * 1).register_hook(lambda g: g * 2) and h),
    "must come as context": lambda: Wrapping(nn.Parameter(torch.ones(2, 4)).mul),
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_what_cannot_be_fused_runs_as_the_loop_with_one_warning_that_names_the_place(reason):
    cell, x, h = UNFUSED[reason](), values(5, 2, 3), values(2, 4)
    twin, layer = copy.deepcopy(cell), Scan(cell)
    explanation = torch_rnn.explain(layer, x, h)
    assert explanation.backend == "loop"
    assert reason in explanation.reason
    assert "test_scan.py:" in explanation.reason
    with pytest.raises(RuntimeError, match=reason):
        Scan(cell, backend="cpu")(x, h)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            random.seed(0)
            actual = with_gradients(layer(x, h), [x, h])
            random.seed(0)
            assert_close(actual, with_gradients(loop(twin, x, h), [x, h]))
    assert [reason in str(each.message) for each in caught] == [True]
    assert caught[0].filename == __file__
    assert (cell.calls, cell.settings) == (twin.calls, twin.settings)
    assert_identical(list(cell.buffers()), list(twin.buffers()))


def test_a_compiled_cell_is_told_to_compile_the_scan():
    layer = Scan(torch.compile(Leaky(), backend="eager"))
    assert "runs under torch.compile" in torch_rnn.explain(layer, values(5, 2, 3), values(2, 4)).reason


def test_a_cell_that_keeps_changing_itself_is_not_traced_for_every_call(traces):
    layer = Scan(Counting())
    with pytest.warns(UserWarning, match="calls"):
        layer(values(2, 2, 3), values(2, 4))
    for _ in range(5):
        layer(values(2, 2, 3), values(2, 4))
    assert len(traces) <= 3


def test_a_trace_prints_nothing_and_leaves_the_generator_alone(capsys):
    before = torch.get_rng_state()
    x, h = torch.zeros(3, 2, 4), torch.zeros(2, 4)
    assert torch_rnn.explain(Scan(lambda x, h: F.dropout(h) + torch.randn_like(x)), x, h).backend == "cpu"
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.warns(UserWarning, match="calls print"):
        Scan(lambda x, h: print("step") or h + x)(x, h)
    assert capsys.readouterr().out == "step\n" * 3


class Noting(Leaky):
    """It keeps its last state as an attribute, as spiking neurons often do."""

    def __init__(self, reads):
        super().__init__()
        self.reads, self.last = reads, None

    def forward(self, x, h):
        self.last = h if self.last is None or not self.reads else self.last
        y, self.last = super().forward(x, self.last)
        return y, self.last * 2


def test_an_attribute_that_no_later_step_reads_is_fused_and_gets_the_last_value(traces):
    layer = Scan(Noting(reads=False), backend="cpu")
    for rows in (2, 3, 5):
        x, h = values(4, rows, 3), values(rows, 4)
        actual = with_gradients([layer(x, h), layer.cell.last], [x, h])
        assert_close(actual, with_gradients([loop(layer.cell, x, h), layer.cell.last], [x, h]))
    assert len(traces) == 1
    assert torch_rnn.explain(Scan(Noting(reads=True)), x, h).backend == "cpu"


def test_a_generator_of_numpy_is_an_obstacle_only_if_it_is_used():
    generator, x, h = np.random.default_rng(0), values(5, 2, 4), values(2, 4)
    for draw in (generator.random, np.random.rand):
        state = pickle.dumps([generator, np.random.get_state()])
        assert "generator" in torch_rnn.explain(Scan(lambda x, h, draw=draw, _=generator: x + h * draw()), x, h).reason
        assert pickle.dumps([generator, np.random.get_state()]) == state
    assert torch_rnn.explain(Scan(lambda x, h, _=(generator, sys.stderr): x + h), x, h).backend == "cpu"


def test_the_garbage_collectors_callbacks_are_not_taken_for_the_cell():
    def count(*_):
        globals()["COLLECTIONS"] = COLLECTIONS + 1

    thresholds = gc.get_threshold()
    gc.callbacks.append(count)
    gc.set_threshold(20, 10**6)
    try:
        assert torch_rnn.explain(Scan(Leaky()), values(5, 2, 3), values(2, 4)).backend == "cpu"
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(count)
    assert COLLECTIONS > 0


@pytest.mark.parametrize(
    ("share", "is_fused"),
    [(lambda g: -g.sum(0) / 3, True), (lambda g: g.sum(0).clamp(-1, 1), False), (lambda g: g.sum().expand(4), False)],
    ids=["scaled", "clipped", "over other axes"],
)
@pytest.mark.filterwarnings("ignore:Scan")
def test_a_custom_backward_may_sum_a_weights_gradient_over_the_batch(share, is_fused):
    class Shift(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h, shift: h + shift)
        backward = staticmethod(lambda ctx, grad: (grad, share(grad)))

    cell = Wrapping(lambda h: Shift.apply(h, cell.mix.bias))
    assert (torch_rnn.explain(Scan(cell), values(5, 2, 3), values(2, 4)).backend == "cpu") == is_fused
    assert_as_loop(Scan(cell))


@pytest.mark.filterwarnings("error")
def test_an_error_in_the_cell_is_the_loops_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Scan(Leaky())(values(5, 2, 9), values(2, 4))
