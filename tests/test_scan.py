"""What a Scan promises besides its numbers: its interface, that it is never stale or wrong, and all derivatives."""

import collections
import contextvars
import copy
import ctypes
import gc
import os
import pickle
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Recorder, assert_close, assert_identical, flat, values, with_gradients
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import torch_rnn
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


@pytest.fixture
def traces(monkeypatch):
    """A list that grows with each compilation."""
    found, compile_cell = [], torch_rnn.scan.compile_cell
    monkeypatch.setattr(torch_rnn.scan, "compile_cell", lambda *each: found.append(1) or compile_cell(*each))
    return found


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


def test_another_length_or_batch_or_other_weights_do_not_trace_again(traces):
    layer = Scan(Leaky(), backend="cpu")
    for steps, rows in [(5, 4), (1, 1), (3, 7), (2, 3)]:
        assert_as_loop(layer, values(steps, rows, 3), values(rows, 4))
        layer.cell.mix.weight = nn.Parameter(torch.randn_like(layer.cell.mix.weight))
        layer.cell.mix.bias.data.add_(1)
    assert len(traces) == 1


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
    ctypes.memmove(*(each.untyped_storage().data_ptr() for each in (target, source)), source.nbytes)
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
    "depends on sort": lambda: Wrapping(lambda h: h.sort(1).values),
    "size of the batch": lambda: Wrapping(lambda h: h / len(h)),
    "calls random": lambda: Wrapping(lambda h: h * random.random()),
    "register_hook": lambda: Wrapping(lambda h: (h := h * 1).register_hook(lambda g: g * 2) and h),
    "must come as context": lambda: Wrapping(torch.ones(2, 4).mul),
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
    assert "changes 'last'" in torch_rnn.explain(Scan(Noting(reads=True)), x, h).reason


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


def test_noise_is_fresh_for_each_step_follows_the_seed_and_is_the_same_in_backward():
    layer, x = Scan(lambda x, h: (F.dropout(x + 0 * h, 0.25), h * 1), backend="cpu"), values(50, 8, 20)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(layer(x, values(8, 20))[0])
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    kept = runs[0] != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept[0], kept[1])
    for create_graph in (False, True):
        assert_close(
            torch.autograd.grad(runs[0].sum(), x, create_graph=create_graph, retain_graph=True), kept.double() / 0.75
        )


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 - ctx.saved_tensors[0] ** 2)


class Sharp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize(
    "function",
    [torch.sin, Sharp.apply, Steep.apply, nn.LayerNorm(4, dtype=torch.float64)],
    ids=["sin", "saved input", "saved result", "norm"],
)
def test_second_derivatives_equal_the_loops(function):
    layer, x, h = Scan(Wrapping(function), backend="cpu"), values(4, 2, 3), values(2, 4)
    sources, found = [x, h, *layer.parameters()], []
    for y, _ in (layer(x, h), loop(layer.cell, x, h)):
        first = torch.autograd.grad(y.square().sum(), sources, create_graph=True)
        found.append(with_gradients(first, sources))
    assert_close(*found)


def test_second_derivatives_hold_under_masks_and_resets():
    layer, mask, reset = Scan(Leaky(), reverse=True, backend="cpu"), torch.rand(3, 2) < 0.7, torch.rand(3, 2) < 0.3
    assert torch.autograd.gradgradcheck(
        lambda x, h: layer(x, h, mask=mask, reset=reset), (values(3, 2, 3), values(2, 4))
    )


@pytest.mark.filterwarnings("error:Scan")
def test_forward_mode_batched_gradients_and_torch_func_work():
    layer, x, h = Scan(Leaky()), values(3, 2, 3), values(2, 4)
    assert torch.autograd.gradcheck(layer, (x, h), check_forward_ad=True, check_batched_grad=True)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(lambda x: layer(x, h)[0])(x), transform(lambda x: loop(layer.cell, x, h)[0])(x))
    many = values(4, 3, 2, 3)
    assert_close(torch.func.vmap(lambda x: layer(x, h)[0])(many), torch.stack([layer(each, h)[0] for each in many]))


def test_functional_call_uses_the_weights_that_it_is_given(traces):
    layer, x, h = Scan(Leaky(), backend="cpu"), values(3, 2, 3), values(2, 4)
    for scale in (2, 3):
        weights = {name: each * scale for name, each in layer.named_parameters()}
        twin = copy.deepcopy(layer)
        twin.load_state_dict(weights)
        assert_close(torch.func.functional_call(layer, weights, (x, h)), loop(twin.cell, x, h))
    assert len(traces) == 1


def test_autocast_gives_the_loops_dtypes_and_nearly_its_values():
    class Plain(nn.Linear):
        def forward(self, x, h):
            h = super().forward(torch.cat([x, h], 1)).tanh()
            return h, h

    for cell in (Leaky().float(), Plain(7, 4)):
        x, h = values(5, 2, 3, dtype=torch.float32), torch.zeros(2, 4)
        with torch.autocast("cpu"):
            actual, expected = Scan(cell, backend="cpu")(x, h), loop(cell, x, h)
        assert [each.dtype for each in actual] == [each.dtype for each in expected]
        sources = [x, *cell.parameters()]
        assert_close(with_gradients(actual, sources), with_gradients(expected, sources), 0.03)


def test_threads_may_share_a_layer():
    layer, problems, found = (
        Scan(Leaky(), backend="cpu"),
        [(values(6, rows, 3), values(rows, 4)) for rows in range(1, 5)],
        {},
    )

    def work(index):
        for _ in range(5):
            found[index] = with_gradients(layer(*problems[index]), [*problems[index], *layer.parameters()])

    threads = [threading.Thread(target=work, args=[index]) for index in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for index, problem in enumerate(problems):
        assert_close(found[index], with_gradients(loop(layer.cell, *problem), [*problem, *layer.parameters()]))


def test_it_works_in_inference_mode_under_checkpoints_and_after_copies():
    layer, x, h = Scan(Leaky(), backend="cpu"), values(5, 2, 3), values(2, 4)
    expected = with_gradients(loop(layer.cell, x, h), [x, h])
    with torch.inference_mode():
        assert_close(layer(x.clone(), h.clone()), expected[:2])
    assert_close(with_gradients(checkpoint(layer, x, h, use_reentrant=False), [x, h]), expected)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(with_gradients(twin(x, h), [x, h]), expected)
    assert_close(layer.float()(x.float(), h.float()), expected[:2], 1e-5)


def test_a_model_that_scans_its_own_method_is_freed():
    model = Leaky()
    model.scan = Scan(model.forward, backend="cpu")
    model.scan(values(5, 2, 3), values(2, 4))
    alive, model = weakref.ref(model), None
    gc.collect()
    assert alive() is None


def test_a_compiled_model_may_hold_it():
    layer, x, h = Scan(Leaky(), backend="cpu"), values(5, 2, 3), values(2, 4)
    assert_close(torch.compile(lambda x, h: layer(x * 2, h), backend="eager")(x, h), loop(layer.cell, x * 2, h))


def test_results_may_be_changed_in_place():
    layer, x, h = Scan(lambda x, h: ((h := (h + x).tanh(), h), h), backend="cpu"), values(5, 2, 4), values(2, 4)
    (first, second), last = layer(x, h)
    expected = torch.autograd.grad((first * 2 + second).sum(), x, retain_graph=True)
    assert_close(torch.autograd.grad((first.mul_(2) + second).sum(), x), expected)
    last.detach_()


@pytest.mark.parametrize("backend", ["cpu", "loop"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("layout", ["lengths", "batch_first", "packed"])
def test_lengths_masks_and_resets_mean_what_they_mean_for_the_layers(backend, reverse, layout):
    batch_first = layout == "batch_first"
    built_in = torch_rnn.LSTM(3, 4, reverse=reverse, batch_first=batch_first, dtype=torch.float64)
    cell = nn.LSTMCell(3, 4, dtype=torch.float64)
    cell.load_state_dict({name.removesuffix("_l0"): each for name, each in built_in.state_dict().items()})
    shape, lengths, state = (5, 7) if batch_first else (7, 5), [3, 7, 1, 6, 4], (values(5, 4), values(5, 4))
    source, flags, found = values(*shape, 3), {"mask": torch.rand(shape) < 0.8, "reset": torch.rand(shape) < 0.3}, []
    for layer, hx in ((Scan(cell, batch_first, reverse, backend), state), (built_in, [each[None] for each in state])):
        x = source.masked_fill(~flags["mask"][..., None], torch.nan)
        if layout == "packed":
            y, final = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), hx, **flags)
        else:
            y, final = layer(x, hx, lengths=lengths, **flags)
        found.append(with_gradients([y, [each.squeeze(0) for each in final]], [source, *state, *layer.parameters()]))
    assert_close(*found)


@pytest.mark.parametrize("backend", ["cpu", "loop"])
@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (3, 0)])
def test_no_steps_or_no_rows_give_empty_outputs(backend, steps, rows):
    h = values(rows, 4)
    y, last = Scan(Leaky(), backend=backend)(values(steps, rows, 3), h)
    assert y.shape == (steps, rows, 4)
    assert_identical(last, h)


def test_a_missing_state_comes_from_the_cell():
    layer, x = Scan(Leaky(), backend="cpu"), values(5, 2, 3)
    with pytest.raises(ValueError, match="initial_state"):
        layer(x)
    layer.cell.initial_state = lambda x: x[:, :1].repeat(1, 4)
    assert_close(with_gradients(layer(x), [x]), with_gradients(loop(layer.cell, x, x[0, :, :1].repeat(1, 4)), [x]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x, h: layer(x[0, 0], h), "x must hold"),
        (lambda layer, x, h: layer((x, x[1:]), h), "x must hold"),
        (lambda layer, x, h: layer(x, h[:1]), "state must hold"),
        (lambda layer, x, h: layer(x, h, torch.ones(3)), "context must begin"),
        (lambda layer, x, h: layer(x, h, lengths=[1]), "lengths must be integers"),
        (lambda layer, x, h: layer(x, h, lengths=[1, 6]), "lengths must lie in"),
        (lambda layer, x, h: layer(x, h, mask=torch.ones(2, 5)), "mask must be"),
        (lambda layer, x, h: Scan(layer.cell, backend="cudnn"), "backend must be"),
        (lambda layer, x, h: Scan(3), "cell must be"),
        (lambda layer, x, h: Scan(lambda x, h: (h, h, h), backend="loop")(x, h), "must return"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"Scan: .*{message}"):
        call(Scan(Leaky()), values(5, 2, 3), values(2, 4))


def test_explain_says_what_runs_where_and_what_is_saved():
    table, weight, decay = nn.Embedding(9, 3), torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)

    def cell(token, h):
        h = (h * decay.sigmoid() + table(token) @ weight).tanh()
        return h.softmax(1).sort(1).values, h

    x, h = torch.randint(9, (5, 2)), torch.zeros(2, 4)
    assert str(torch_rnn.explain(Scan(cell), x, h)).splitlines()[1:] == [
        "  Once a call, in torch: sigmoid, t",
        "  Before the steps, in torch: embedding",
        "  Before the steps, in the engine: product 3 → 4",
        "  In each step: 3 pointwise operations on 4",
        "  After the steps, in the engine: softmax of 4",
        "  After the steps, in torch: sort",
        "  Saved for each token: 12 numbers",
    ]
    assert_close(flat(Scan(cell, backend="cpu")(x, h)), loop(cell, x, h), 1e-5)
