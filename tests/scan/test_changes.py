"""A Scan is never stale: whatever changes takes effect at the next call, and nothing else costs a trace."""

import collections
import contextvars
import ctypes
import os
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.scan.test_scan import CHANGES, Leaky, Wrapping, assert_as_loop, loop
from tests.support import assert_close, values, with_gradients
from torch_rnn import Scan


def test_another_length_or_batch_or_other_weights_do_not_trace_again(traces):
    layer = Scan(Leaky(), backend="cpu")
    for steps, rows in [(5, 4), (1, 1), (3, 7), (2, 3)]:
        assert_as_loop(layer, values(steps, rows, 3), values(rows, 4))
        layer.cell.mix.weight = nn.Parameter(torch.randn_like(layer.cell.mix.weight))
        layer.cell.mix.bias.data.add_(1)
    assert len(traces) == 1


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change, monkeypatch):
    layer = Scan(Leaky(), backend="cpu")
    assert_as_loop(layer)
    CHANGES[change](layer.cell, monkeypatch)
    assert_as_loop(layer)


def test_a_weight_that_is_thawed_gets_its_gradient_and_a_closure_is_followed():
    weight, rate = values(4, 4).requires_grad_(False), 0.5
    layer, x, h = (
        Scan(lambda x, h: (h @ weight * rate + x.sum(1, keepdim=True)).tanh(), backend="cpu"),
        values(3, 2, 3),
        values(2, 4),
    )
    layer(x, h)
    weight.requires_grad_()
    rate = 2.0
    expected = loop(lambda x, h: (layer.cell(x, h),) * 2, x, h)
    assert_close(with_gradients(layer(x, h), [weight]), with_gradients(expected, [weight]))


def test_a_buffer_of_indices_is_checked_by_its_values():
    order = torch.tensor([1, 2, 3, 0])
    layer = Scan(lambda x, h: (h, h[:, order] * x[:, :1]), backend="cpu")
    assert_as_loop(layer)
    order.copy_(torch.tensor([0, 0, 2, 1]))
    assert_as_loop(layer)


def test_a_global_hook_takes_effect():
    layer = Scan(Leaky(), backend="cpu")
    assert_as_loop(layer)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, y: y * 3 if type(module) is nn.Linear else None
    ):
        assert_as_loop(layer)


def test_a_hook_on_the_assignment_of_buffers_takes_effect():
    class Averaging(nn.Module):
        def forward(self, x, h):
            self.mean = (self.mean + x) / 2
            return h, h + self.mean

    def run(backend):
        cell.register_buffer("mean", torch.zeros(2, 4))
        return Scan(cell, backend=backend)(x, h), cell.mean

    cell, x, h = Averaging(), values(3, 2, 4), values(2, 4)
    assert_close(run("cpu"), run("loop"))
    with nn.modules.module.register_module_buffer_registration_hook(lambda module, name, buffer: buffer * 3):
        assert_close(run("auto"), run("loop"))


class Box:
    gain = 1


def doubling(name):
    return lambda holder: setattr(holder, name, 2)


def imported_gain(_):
    from settings_of_a_cell import gain

    return gain


def at_zero(holder):
    return holder[0]


def double_at_zero(holder):
    holder[0] = 2


def scheduler():
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)


# What holds a number, given a box and a table that it may refer to; how the cell reads it; and how it is changed.
HOLDERS = {
    "UserDict": (lambda *_: collections.UserDict({0: 1}), at_zero, double_at_zero),
    "ChainMap": (lambda *_: collections.ChainMap({0: 1}), at_zero, double_at_zero),
    "bytearray": (lambda *_: bytearray([1]), at_zero, double_at_zero),
    "masked array": (lambda *_: np.ma.array([1.0]), lambda each: float(each[0]), double_at_zero),
    "ctypes": (lambda *_: ctypes.c_double(1), lambda each: each.value, doubling("value")),
    "ContextVar": (
        lambda *_: contextvars.ContextVar("gain", default=1),
        lambda each: each.get(),
        lambda each: each.set(2),
    ),
    "scheduler": (lambda *_: scheduler(), lambda each: each.last_epoch, doubling("last_epoch")),
    "distribution": (
        lambda *_: torch.distributions.Normal(1.0, 1.0),
        lambda each: each.mean,
        lambda each: setattr(each, "loc", torch.tensor(2.0)),
    ),
    "weak reference": (lambda box, _: weakref.ref(box), lambda each: each().gain, None),
    "key": (lambda box, _: {box: None}, lambda each: sum(box.gain for box in each), None),
    "view of a dict": (lambda _, table: table.values(), sum, None),
    "method of a dict": (lambda _, table: table.get, lambda each: each(0), None),
    "module": (lambda *_: sys.modules["settings_of_a_cell"], lambda each: each.gain, None),
    "import": (lambda *_: None, imported_gain, None),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_takes_effect_whatever_holds_the_number(name, monkeypatch):
    box, table, module = Box(), {0: 1}, types.ModuleType("settings_of_a_cell")
    module.gain = 1
    monkeypatch.setitem(sys.modules, module.__name__, module)
    make, read, change = HOLDERS[name]
    holder = make(box, table)
    layer = Scan(Wrapping(lambda h: h * read(holder)), backend="cpu")
    assert_as_loop(layer)
    box.gain = table[0] = module.gain = 2
    if change:
        change(holder)
    assert read(holder) == 2
    assert_as_loop(layer)


def test_what_the_cell_does_not_use_costs_no_trace(traces, monkeypatch):
    layer = Scan(Wrapping(lambda h: h.t().t()), backend="cpu")
    layer.cell.scheduler = scheduler()
    for step in range(3):
        layer.cell.scheduler.last_epoch = step
        monkeypatch.setitem(globals(), "t", step)
        assert_as_loop(layer)
    assert len(traces) == 1


def test_a_variable_of_the_environment_takes_effect(monkeypatch):
    layer = Scan(Wrapping(lambda h: h * float(os.environ["GAIN"])), backend="cpu")
    for gain in "12":
        monkeypatch.setenv("GAIN", gain)
        assert_as_loop(layer)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*plain Python loop")
def test_torchscript_keeps_its_gradients_once_it_has_optimised_and_its_changes_take_effect():
    swish = torch.jit.CompilationUnit("def swish(a):\n  return a * torch.sigmoid(a) + a * a\n").swish
    scripted = Scan(Wrapping(torch.jit._script.script(nn.Dropout(1.0))))
    for layer in (Scan(Wrapping(lambda h: swish(h).view(-1, 4))), scripted):
        loop(layer.cell, values(5, 2, 3), values(2, 4))
        assert_as_loop(layer)
    assert_as_loop(scripted.eval())


def test_context_takes_gradients_and_its_python_values_are_followed():
    def cell(x, h, goal, options):
        h = (h * options["rate"] + goal.exp() * x[:, :1] + (goal @ goal.new_ones(4, 4))).tanh()
        return h * goal, h

    layer = Scan(cell, backend="cpu")
    for rate in (0.5, 0.7):
        assert_as_loop(layer, None, None, values(2, 4), {"rate": rate})
