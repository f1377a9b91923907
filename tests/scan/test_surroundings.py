"""A scan follows all that its cell depends on or does: Python values, the batch, the device, code and modes."""

import collections
import cProfile
import ctypes
import functools
import operator
import sys
import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_rnn
from tests.scan.test_scan import Leaky, Wrapping, assert_as_loop
from tests.support import values, with_gradients
from tests.support.scan_loop import assert_equal_trees, assert_same_outcome, plain_loop
from torch_rnn import Plan, Scan
from torch_rnn._scan.call import prepare
from torch_rnn._scan.compiler import compile_cell

SLOPE = 1.0


def assert_same(layer, rows=2, *context, steps=5):
    x, h = values(steps, rows, 3), values(rows, 4)
    assert_equal_trees(layer(x, h, *context), plain_loop(layer.cell, x, h, *context), 1e-10)


def reason_of(layer, *arguments):
    return torch_rnn.explain(layer, *arguments or (values(5, 2, 3), values(2, 4))).reason


@pytest.mark.parametrize(
    ("cell", "first", "right"),
    [
        (lambda x, s: ((s[0] + x) / (s[1] + 1), (s[0] + x, s[1] + 1)), 0, [1, 1, 1, 1]),
        (lambda x, s: (x if s[1] else -x, (s[0], False)), True, [1, -1, -1, -1]),
        (lambda x, s: (x * s[1], (s[0], s[1] / 2)), 8.0, [8, 4, 2, 1]),
        (lambda x, s: (x * len(s[1]), (s[0], s[1] + "a")), "", [0, 1, 2, 3]),
    ],
)
def test_a_python_value_in_the_state_may_change(cell, first, right):
    x, state = torch.ones(4, 1), (torch.zeros(1), first)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = Scan(cell)(x, state)
    assert ["changes a Python value in its state" in str(each.message) for each in caught] == [True] * (first == "")
    assert results[0].flatten().tolist() == right
    assert_equal_trees(results, plain_loop(cell, x, state))


def test_a_python_value_that_stays_is_fused():
    layer = Scan(lambda x, s: (s[0] + x * s[1], (s[0] + x, s[1])), backend="cpu")
    for gain in (2, 2.5, -0.0, 0.0):
        arguments = torch.ones(4, 1), (torch.zeros(1), gain)
        assert_equal_trees(layer(*arguments), plain_loop(layer.cell, *arguments))


@pytest.mark.parametrize(
    ("read_out", "shape"),
    [(lambda h: h[:, :1].squeeze(), [5]), (torch.squeeze, [5, 4]), (lambda h: h.view(-1, 2, 2).squeeze(0), [5, 2, 2])],
)
def test_one_row_may_be_squeezed_away(read_out, shape):
    layer = Scan(lambda x, h: (read_out(h := h * x[:, :1]), h), backend="cpu")
    for rows in (3, 1, 2):
        assert_same(layer, rows)
    x, h, loop = values(5, 1, 3), values(1, 4), Scan(layer.cell, backend="loop")
    assert list(layer(x, h)[0].shape) == shape
    assert_equal_trees(layer(x, h, lengths=[3]), loop(x, h, lengths=[3]), 1e-10)
    packed = pack_padded_sequence(x, [4])
    assert_equal_trees(layer(packed, h)[0].data, loop(packed, h)[0].data, 1e-10)


USES_OF_BATCH = {
    "a branch at one row": lambda h: h.sin() if len(h) > 1 else h,
    "a branch at many": lambda h: h.sin() if h.shape[0] > 100 else h,
    "a branch at one size": lambda h: h.sin() if h.size(0) == 3 else h,
    "a divisor": lambda h: h / len(h),
    "a number that is rounded": lambda h: h * (1 + h.numel() // 400),
    "a new tensor": lambda h: h + torch.full((len(h), 4), len(h) ** -0.5),
}


@pytest.mark.parametrize("use", USES_OF_BATCH)
def test_a_cell_that_uses_the_batch_size_is_traced_for_it(use):
    layer = Scan(Wrapping(USES_OF_BATCH[use]), backend="cpu")
    for rows in (2, 1, 101, 3, 1):
        assert_as_loop(layer, values(3, rows, 3), values(rows, 4))


def test_batch_norm_that_spares_one_row_is_fused_for_that():
    norm = nn.BatchNorm1d(4, track_running_stats=False, dtype=torch.float64)
    layer = Scan(Wrapping(lambda h: norm(h) if len(h) > 1 else h), backend="cpu")
    assert_same(layer, 1)
    with pytest.raises(RuntimeError, match="batch norm in training"):
        assert_same(layer, 2)


def test_a_slice_of_the_rows_that_only_large_batches_feel_is_followed():
    layer = Scan(Wrapping(lambda h: torch.cat([part * gain for gain, part in enumerate(h.split(64), 1)])))
    assert_same(layer, 2)
    with pytest.warns(UserWarning, match="plain Python loop"):
        assert_same(layer, 70)


def test_the_batch_size_as_a_shape_costs_no_trace_and_too_many_others_mean_the_loop(traces):
    layer = Scan(Wrapping(lambda h: h.view(len(h), 2, 2).mT.reshape(len(h), 4) + h.new_ones(h.shape)), backend="cpu")
    for rows in (2, 1, 4, 30):
        assert_same(layer, rows)
    assert len(traces) == 1
    layer = Scan(Wrapping(USES_OF_BATCH["a divisor"]))
    for rows in (1, 2, 3, 4):
        assert_same(layer, rows)
    with pytest.warns(UserWarning, match="more than 4 values"):
        assert_same(layer, 5)


@pytest.mark.parametrize("use", ["a branch at many", "a branch at one size", "a divisor"])
def test_graphs_and_plans_follow_the_batch_size_too(use):
    torch.compiler.reset()
    layer = Scan(Wrapping(USES_OF_BATCH[use]), backend="cpu").eval()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for rows in (2, 101, 3):
        x, h = values(5, rows, 3), values(rows, 4)
        assert_equal_trees(compiled(x, h), plain_loop(layer.cell, x, h), 1e-10)
    plan, x, h = Plan(layer, 101, 5, example=(x, h)), values(5, 101, 3), values(101, 4)
    assert_equal_trees(plan.run(x, h), plain_loop(layer.cell, x, h), 1e-10)
    with pytest.raises(RuntimeError, match="must have all 101 rows"):
        plan.run(x[:, :3], h[:3])


@pytest.mark.parametrize(
    "asks",
    [
        lambda a: a.is_cuda,
        lambda a: (a * 2).device.type == "cuda",
        lambda a: not a.is_cpu,
        lambda a: a.get_device() >= 0,
        lambda a: "cuda" in a.type(),
    ],
)
def test_a_branch_on_the_device_is_the_calls(asks):
    """The compiler alone, since a fake GPU has no engine."""

    def cell(x, h):
        return h.sin() if asks(x) else h.cos() + torch.zeros(len(h), 1, device=x.device)

    for device, name in (("cuda", "sin"), ("cpu", "cos")):
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(2, 3, 4, device=device)
            signature = prepare(Scan(cell), x, x[0], ()).signature()
            program = compile_cell(cell, signature, None).program
        assert {"sin", "cos"} & set(program.step.text.split()[: program.step.text.split().index("backward")]) == {name}


def test_a_branch_on_the_meta_device_gives_its_shapes():
    layer, x = Scan(lambda x, h: (h[:, :1] if h.is_meta else h, h + x)), torch.empty(5, 2, 4, device="meta")
    assert (layer(x, x[0])[0].shape, torch_rnn.explain(layer, x, x[0]).backend) == ((5, 2, 1), "cpu")


@pytest.mark.parametrize("register", [parametrizations.orthogonal, parametrizations.weight_norm])
def test_a_cached_parametrization_is_that_of_each_context(register, traces):
    layer = Scan(Leaky(), backend="cpu")
    register(layer.cell.mix)
    for _ in range(3):
        x, h, found = values(5, 2, 3), values(2, 4), []
        for run in (layer, functools.partial(plain_loop, layer.cell)):
            with parametrize.cached():
                found.append(with_gradients(run(x, h), list(layer.parameters())))
        assert_equal_trees(*found, 1e-10)
        for each in layer.parameters():
            each.data += torch.randn_like(each) / 4
    assert len(traces) == 1
    assert_as_loop(layer)


def test_a_cached_parametrization_of_a_closure_leaves_nothing_of_the_trace():
    mix = parametrizations.orthogonal(nn.Linear(4, 4, dtype=torch.float64))
    layer = Scan(lambda x, h: (h, mix(h)))
    with parametrize.cached(), pytest.warns(UserWarning, match="the cached 'weight'"):
        assert_as_loop(layer)


def doubled(h):
    return h * 2


def scaled(h, gain=1.0):
    return h * gain


class Negated(nn.Tanh):
    def forward(self, h):
        return -h


class Sloped(torch.autograd.Function):
    forward = staticmethod(lambda _, h: h.clone())
    backward = staticmethod(lambda _, gradient: gradient * SLOPE)


# What a cell applies to its state, and what then changes.
CODE_CHANGES = {
    "the code of a function": (doubled, lambda patch, _: patch.setattr(doubled, "__code__", (lambda h: -h).__code__)),
    "the code of forward": (
        doubled,
        lambda patch, _: patch.setattr(Leaky.forward, "__code__", (lambda self, x, h: (h, h + 1)).__code__),
    ),
    "a default": (scaled, lambda patch, _: patch.setattr(scaled, "__defaults__", (3.0,))),
    "a class": (nn.Tanh(), lambda patch, cell: patch.setattr(cell.function, "__class__", Negated)),
    "a class of torch's": (nn.Tanh(), lambda patch, _: patch.setattr(nn.Tanh, "forward", lambda self, h: -h)),
    "a function of torch's": (nn.GELU(), lambda patch, _: patch.setattr(F, "gelu", lambda h, **_: -h)),
    "a method of tensors": (lambda h: h.cos(), lambda patch, _: patch.setattr(torch.Tensor, "cos", torch.Tensor.sin)),
    "a global of a backward": (Sloped.apply, lambda patch, _: patch.setitem(globals(), "SLOPE", 0.25)),
    "a new global": (lambda h: abs(h), lambda patch, _: patch.setitem(globals(), "abs", torch.neg)),
    "a setting of torch's": (
        lambda h: h * (1 + torch.backends.cudnn.benchmark),
        lambda patch, _: patch.setattr(torch.backends.cudnn, "benchmark", True),
    ),
    "a global of Python's": (lambda h: h * len(sys.argv), lambda patch, _: patch.setattr(sys, "argv", [""] * 77)),
}


@pytest.mark.parametrize("name", CODE_CHANGES)
def test_a_change_of_code_takes_effect(name, monkeypatch):
    function, change = CODE_CHANGES[name]
    layer, x, h = Scan(Wrapping(function), backend="cpu"), values(5, 2, 3), values(2, 4)
    before = with_gradients(layer(x, h), [h])
    change(monkeypatch, layer.cell)
    after = with_gradients(layer(x, h), [h])
    assert_equal_trees(after, with_gradients(plain_loop(layer.cell, x, h), [h]), 1e-10)
    assert not torch.allclose(before[-1], after[-1])


class Swapping(TorchFunctionMode):
    def __init__(self, replacement):
        super().__init__()
        self.replacement = replacement

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (self.replacement if function is torch.Tensor.tanh else function)(*args, **kwargs or {})


class SwappingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return (torch.ops.aten.sin.default if operator is torch.ops.aten.tanh.default else operator)(*args, **kwargs)


def test_a_function_mode_is_followed_also_under_torch_compile():
    torch.compiler.reset()
    layer = Scan(Leaky(), backend="cpu")
    compiled, x, h = torch.compile(layer, backend="eager"), values(5, 2, 3), values(2, 4)
    for run in (layer, compiled):
        run(x, h)
        with Swapping(torch.sin) as mode:
            assert_equal_trees(run(x, h), plain_loop(layer.cell, x, h), 1e-10)
            mode.replacement = torch.cos
            assert_equal_trees(run(x, h), plain_loop(layer.cell, x, h), 1e-10)
        assert_equal_trees(run(x, h), plain_loop(layer.cell, x, h), 1e-10)


def test_a_dispatch_mode_that_changes_results_means_the_loop_while_it_lasts():
    layer = Scan(Leaky())
    assert_same(layer)
    with SwappingOperators(), pytest.warns(UserWarning, match="differ in their values"):
        assert_same(layer)
    assert reason_of(layer).startswith("the cell is fused")


def test_inference_mode_is_not_hidden_from_a_cell_that_asks():
    layer = Scan(Wrapping(lambda h: h * (1 + torch.is_inference_mode_enabled())))
    with torch.no_grad():
        assert_same(layer)
    with torch.inference_mode(), pytest.warns(UserWarning, match="asks for inference mode"):
        assert_same(layer)


class Settings(threading.local):
    shift = 0.0


@pytest.mark.parametrize("kind", [threading.local, Settings])
def test_each_thread_gets_its_own_thread_local_values(kind):
    local, found = kind(), []
    layer = Scan(lambda x, h: h + x * getattr(local, "gain", 1) + getattr(local, "shift", 0), backend="cpu")

    def run(**settings):
        vars(local).update(settings)
        found.append(layer(torch.ones(2, 1), torch.zeros(1))[1].item())

    run(gain=3)
    for settings in ({}, {"gain": 5}, {"shift": 1}):
        (thread := threading.Thread(target=run, kwargs=settings)).start()
        thread.join()
    run()
    run(gain=4)
    assert found == [6, 2, 10, 4, 6, 8]


@pytest.mark.parametrize(
    "read",
    [
        lambda holder: getattr(holder, "".join(reversed("niag"))),
        lambda holder: sum(each for each in vars(holder).values() if type(each) is float),
        operator.attrgetter("gain"),
    ],
)
def test_an_attribute_with_a_computed_name_is_followed(read):
    settings = types.ModuleType("settings")
    layer = Scan(Wrapping(lambda h: h * read(settings)), backend="cpu")
    for settings.gain in (1.0, 2.0):
        assert_same(layer)


@pytest.mark.parametrize("settings", [types.ModuleType("settings"), torch, doubled, torch.ones(1)])
def test_an_attribute_that_a_namespace_gains_takes_effect(settings, monkeypatch):
    layer = Scan(Wrapping(lambda h: h * getattr(settings, "gain", 1)), backend="cpu")
    assert_same(layer)
    monkeypatch.setattr(settings, "gain", 2, raising=False)
    assert_same(layer)


def test_a_cached_function_is_followed_when_its_cache_is_cleared(monkeypatch):
    slope = functools.cache(lambda: SLOPE)
    layer = Scan(Wrapping(lambda h: h * slope()), backend="cpu")
    slope()
    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SLOPE", value)
        assert_same(layer)
        slope.cache_clear()
        assert_same(layer)


ABSOLUTE = ctypes.CDLL(None).abs


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h: h * ABSOLUTE(-2), "'ABSOLUTE', a compiled"),
        (lambda h: h * (1 + torch.ones(1)._version), "reads a ._version"),
        (lambda h: h * eval("2"), "in a way that cannot be watched"),
        (lambda h: h * (__import__("os").getpid() > 0), "calls getpid"),
    ],
)
def test_a_read_that_cannot_be_watched_means_the_loop(function, reason):
    with pytest.warns(UserWarning, match=reason):
        assert_same(Scan(Wrapping(function)))


def adding(x, h):
    h += x
    return h * 1, h


@pytest.mark.parametrize("cell", [adding, lambda x, h: (h.mul_(2) + x, h)])
def test_a_state_that_is_changed_in_place_and_returned_is_fused_and_stays_the_callers(cell):
    x, first = values(3, 2, 2), values(2, 2)
    ours, theirs = first * 1, first * 1
    actual = Scan(cell, backend="cpu")(x, ours)
    assert actual[1] is ours
    assert_same_outcome(actual, plain_loop(cell, x, theirs), [x, first])


@pytest.mark.parametrize("alias", ["state", "context", "held"])
def test_such_a_state_is_changed_under_its_other_names_too(alias):
    def run(scan):
        h, other = torch.ones(2, 2), torch.ones(2, 2)
        second, context, held = (h[:] if alias == each else other for each in ("state", "context", "held"))
        return scan(lambda x, s, c: (s[0].add_(x) + s[1] * c * held, s), torch.ones(3, 2, 2), (h, second), context)

    with pytest.warns(UserWarning, match="in place"):
        assert_equal_trees(run(lambda cell, *each: Scan(cell)(*each)), run(plain_loop))


@pytest.mark.parametrize("cell", [lambda x, h: (h.add_(x)[:, 1:], h), lambda x, h: (h[:, :1].zero_() + x, h + 1)])
def test_any_other_state_that_is_changed_in_place_is_the_callers(cell):
    x, ours, theirs = torch.ones(3, 2, 2), torch.ones(2, 2), torch.ones(2, 2)
    with pytest.warns(UserWarning, match="state in place"):
        assert_equal_trees((Scan(cell)(x, ours), ours), (plain_loop(cell, x, theirs), theirs))
    assert not ours.equal(torch.ones(2, 2))


@pytest.mark.parametrize("backend", ["cpu", "loop"])
def test_a_dict_that_is_updated_in_place_is_the_callers(backend):
    def cell(x, state):
        state["h"] = state["h"] + x
        return state["h"], state

    state = {"h": torch.zeros(1)}
    assert Scan(cell, backend=backend)(torch.ones(3, 1), state)[1] is state
    assert state["h"].item() == 3


@pytest.mark.parametrize("backend", ["cpu", "loop"])
def test_the_output_of_a_cell_that_returns_its_state_alone_is_the_first_of_the_callers(backend):
    layer = Scan(lambda x, s: {"b": s["b"] - x, "a": s["a"] + x}, backend=backend)
    assert layer(torch.ones(3, 1), {"a": torch.zeros(1), "b": torch.zeros(1)})[0].flatten().tolist() == [1, 2, 3]


def test_a_list_in_the_context_gets_what_each_step_appends():
    log = []
    with pytest.warns(UserWarning, match="a list or a dict in its context"):
        Scan(lambda x, h, log: log.append(h) or h + x)(torch.ones(3, 1), torch.zeros(1), log)
    assert torch.cat(log).tolist() == [0, 1, 2]


def test_a_profiler_and_a_debugger_get_their_hooks_back():
    calls = collections.Counter()

    def count(frame, *_):
        calls[frame.f_code.co_name] += 1

    before = sys.gettrace()
    with cProfile.Profile() as profile, warnings.catch_warnings():
        warnings.simplefilter("error")
        sys.settrace(count)
        try:
            assert_same(Scan(Leaky()))
            doubled(1)
        finally:
            sys.settrace(before)
    assert calls["doubled"] == 1
    assert doubled.__code__ in [each.code for each in profile.getstats()]


def test_a_cell_that_shows_a_warning_is_fused(capsys):
    def step(x, h):
        return (h := F.softmax(x + h)), h

    x, h = values(3, 2, 4), values(2, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        warnings.showwarning = lambda message, *_: print(message)
        assert_same_outcome(Scan(step, backend="cpu")(x, h), plain_loop(step, x, h), [x, h])
    assert "Implicit dimension" in capsys.readouterr().out


def test_a_stock_layer_whose_weights_are_replaced_is_fused_at_once():
    class Stepping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.GRU(4, 4).double()

        def forward(self, x, h):
            return self.layer(x[None], h[None])[1][0]

    scan, x, h = Scan(Stepping()), values(3, 2, 4), values(2, 4)
    scan.cell.layer._parameters["weight_hh_l0"] = nn.Parameter(values(12, 4))
    explanation = torch_rnn.explain(scan, x, h)
    assert (explanation.backend, "first" in str(explanation)) == ("cpu", False)
