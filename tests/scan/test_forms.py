"""States and arguments as people write them: each is fused, and gives what the loop gives."""

import copy
import dataclasses
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_rnn
from tests.support import Recorder, assert_close, values, with_gradients
from torch_rnn import Scan
from torch_rnn._scan.arguments import Tree
from torch_rnn._scan.cache import separate_traces

T, B, H = 6, 3, 4


@dataclasses.dataclass
class Pair:
    h: Tensor
    c: Tensor | None


class Neuron(nn.Module):
    """Its potential is a number, or a tensor of any shape, until the first step."""

    def __init__(self, first):
        super().__init__()
        self.memory = {"v": first}

    def forward(self, x):
        v = self.memory["v"]
        v = torch.full_like(x, -0.3) if isinstance(v, float) or v.shape != x.shape else v
        self.memory["v"] = self.last = 0.5 * v + x
        return self.last.tanh()


class Cell(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.mix, self.gru = step, nn.Linear(H, H), nn.GRU(H, H, B)
        self.lstm, self.table = nn.LSTM(H, H, 2), nn.Parameter(torch.randn(T + 2, H))
        self.neurons, self.calls = nn.ModuleList([Neuron(0.0), Neuron(torch.zeros(0))]), 0
        self.hidden = [None, None]

    def forward(self, x, state, *context):
        return self.step(self, x, state, *context)

    def next(self, x, h):
        return (x + self.mix(h)).tanh()


def twice(h):
    return h, h


def record(m, x, s):
    h = m.next(x, s.h if s.c is None else s.h * s.c)
    return h, Pair(h, h.cos())


def updated_record(m, x, s):
    s.h, s.c = m.next(x, s.h), s.c + s.h
    return s.c, s


def flag(m, x, s):
    h = x * 2 if s["first"] > 0 else m.next(x, s["h"])
    return h, {"h": h, "first": max(s["first"] - 1, 0)}


def running_mean(m, x, s):
    mean, n = s
    n += 1
    mean = mean + (m.next(x, mean) + m.table[n] - mean) / n
    return mean, (mean, n)


def decaying(m, x, s):
    h = m.next(x * s[1], s[0])
    return h, (h, s[1] * 0.9)


def imputing(m, x, s):
    h, loss = s
    loss += ((m.mix(h) - x).abs() * (x > 0)).sum() / ((x > 0).sum() + 0.1)
    return (h := m.next(x, h)), (h, loss)


def averaging(m, x, s):
    h = m.next(x, s[0])
    return (h, F.mse_loss(h, x)), (h, 0.9 * s[1] + h.mean(0))


def classifying(m, x, s):
    h = m.next(x, s[0])
    return h, (h, s[1] + F.cross_entropy(h, x.argmax(1), ignore_index=9) + F.l1_loss(h, x))


def clock(m, x, s):
    h = m.next(x, s[0]) * s[1].cos()
    return h, (h, s[1] + 0.25)


def listed(m, x, s):
    for index, h in enumerate(m.hidden):
        x = m.hidden[index] = x.sin() if h is None else m.next(x, h)
    return x, s


def counted(m, x, h):
    m.calls += 1
    return twice(m.next(x / m.calls, h))


def timed(m, x, h):
    t, u = x
    return twice(m.next(u * t.sin(), torch.cat([h[:, 1:], t.expand(h.size(0), 1)], 1)))


def sequence():
    return values(T, B, H)


# Each has a step, and makes x, the state and the context.
FORMS = {
    "layers = B": (lambda m, x, h: m.gru(x[None], h), lambda: (sequence(), values(B, B, H))),
    "an LSTM's layers": (lambda m, x, s: m.lstm(x[None], s), lambda: (sequence(), (values(2, B, H), values(2, B, H)))),
    "layers from None": (lambda m, x, s: m.lstm(x[None], s), lambda: (sequence(), None)),
    "a dataclass": (record, lambda: (sequence(), Pair(values(B, H), values(B, H)))),
    "a dataclass with None": (record, lambda: (sequence(), Pair(values(B, H), None))),
    "an updated dataclass": (updated_record, lambda: (sequence(), Pair(values(B, H), values(B, H)))),
    "no state": (lambda m, x, s: (m.mix(x), s), lambda: (sequence(), ())),
    "None": (lambda m, x, h: twice(x.cos() if h is None else m.next(x, h)), lambda: (sequence(), None)),
    "a number": (lambda m, x, h: twice(m.mix(x + 0.5 * h)), lambda: (sequence(), 1.0)),
    "one row for all": (lambda m, x, h: twice(m.next(x, h)), lambda: (sequence(), values(1, H))),
    "attributes": (lambda m, x, s: (m.neurons[1](m.mix(m.neurons[0](x))), s), lambda: (sequence(), None)),
    "items of a list": (listed, lambda: (sequence(), ())),
    "no output": (lambda m, x, h: (None, m.next(x, h[0])[None]), lambda: (sequence(), values(1, B, H))),
    "shared context": (
        lambda m, x, h, a, b, c, d: twice(m.next(x * a + b["b"], h * c) + d),
        lambda: (sequence(), values(B, H), values(1, H), {"b": values(H)}, values(1)[0], values(B, H)),
    ),
    "a countdown": (flag, lambda: (sequence(), {"h": values(B, H), "first": 2})),
    "a counter": (running_mean, lambda: (sequence(), (values(B, H), 0))),
    "a decaying number": (decaying, lambda: (sequence(), (values(B, H), 1.0))),
    "a counter in an attribute": (counted, lambda: (sequence(), values(B, H))),
    "a loss": (imputing, lambda: (sequence(), (values(B, H), 0.0))),
    "a running average": (averaging, lambda: (sequence(), (values(B, H), values(H)))),
    "torch's losses": (classifying, lambda: (sequence(), (values(B, H), 0))),
    "a clock": (clock, lambda: (sequence(), (values(B, H), values(1)[0]))),
    "times": (timed, lambda: ((values(T), sequence()), values(B, H))),
    "times alone": (lambda m, t, h: twice(m.next(t, h)), lambda: (values(T), values(B, H))),
    "no input": (lambda m, x, h: twice(m.next(1.0 if x is None else x, h)), lambda: (None, values(B, H))),
    "no batch": (lambda m, x, h: twice(m.next(x, h)), lambda: (values(T, H), values(H))),
}


def leaves_of(value):
    tensors = []
    return Tree(value, tensors), tensors


def plain_loop(cell, x, state, *context):
    (tree, inputs), outputs = leaves_of(x), []
    for time in range(len(inputs[0]) if inputs else T):
        y, state = cell(tree.filled([each[time] for each in inputs]), state, *context)
        outputs.append(leaves_of(y))
    return outputs[0][0].filled([torch.stack(each) for each in zip(*(each for _, each in outputs), strict=True)]), state


def outcome(run, cell, arguments):
    """The results and the attributes: their structure with its Python values, their tensors and the gradients."""
    cell, (tree, tensors) = copy.deepcopy(cell), leaves_of(arguments)
    results = run(cell, *tree.filled(tensors)), [each.memory for each in cell.neurons], cell.hidden, cell.calls
    structure, found = leaves_of(results)
    sources = [each for each in (*tensors, *cell.parameters()) if each.requires_grad]
    floats = [each for each in found if each.requires_grad]
    seeds = [torch.linspace(1, 2, each.numel(), dtype=each.dtype).view(each.shape) for each in floats]
    return structure, found, torch.autograd.grad(floats, sources, seeds, materialize_grads=True, retain_graph=True)


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1:], expected[1:])


def made(name):
    step, make = FORMS[name]
    return Cell(step).double(), make()


def scanning(backend, options=None, **flags):
    def run(cell, x, *rest):
        return Scan(cell, backend=backend, **options or {})(x, *rest, steps=T if x is None else None, **flags)

    return run


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.filterwarnings("error")
def test_each_form_is_fused_and_gives_what_the_loop_gives(name, traces):
    cell, arguments = made(name)
    expected = outcome(plain_loop, cell, arguments)
    assert torch_rnn.explain(Scan(cell), *arguments, steps=T).backend == "cpu"
    count = len(traces)
    assert_same(outcome(scanning("cpu"), cell, arguments), expected)
    assert_same(outcome(scanning("loop"), cell, arguments), expected)
    assert len(traces) == count or "layers" in name  # a copy of one of torch's layers has a trace of its own
    if name == "no batch":
        return
    mask, reset = torch.rand(T, B) < 0.7, torch.rand(T, B) < 0.2
    mask[2] = False
    for reverse in (False, True):
        flags = {"lengths": [T, 2, 4], "mask": mask, "reset": reset}
        assert_same(
            *(outcome(scanning(each, {"reverse": reverse}, **flags), cell, arguments) for each in ("cpu", "loop"))
        )


@pytest.mark.parametrize("name", ["layers = B", "layers from None", "None", "a number", "attributes"])
@pytest.mark.parametrize("layout", ["batch_first", "packed"])
def test_each_row_gives_what_it_would_alone(name, layout):
    (cell, (x, state)), lengths = made(name), [2, T, 4]
    layer = Scan(copy.deepcopy(cell), layout == "batch_first", True, "cpu")
    if layout == "packed":
        y = pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)[0], True)[0]
    else:
        y = layer(x.transpose(0, 1), state, lengths=lengths)[0]
    for row, length in enumerate(lengths):
        own = state[:, row : row + 1] if isinstance(state, Tensor) else state
        alone = plain_loop(copy.deepcopy(cell), x[:length, row : row + 1].flip(0), own)[0].flip(0)
        assert_close(y[row, :length].flatten(), alone.flatten())
        assert not y[row, length:].any()


def test_a_sum_over_the_rows_leaves_out_those_that_skip_the_step():
    x, lengths = sequence(), torch.tensor([2, 5, 4])
    layer = Scan(lambda x, loss: (x, loss + x.mean() + x.square().sum()), backend="cpu")
    expected = sum(x[time, lengths > time].mean() + x[time, lengths > time].square().sum() for time in range(5))
    assert_close(with_gradients([layer(x, 0.0, lengths=lengths)[1]], [x]), with_gradients([expected], [x]))


def test_a_loss_that_is_added_to_in_place_is_the_callers_tensor():
    (cell, (x, (h, _))), loss = made("a loss"), torch.zeros((), dtype=torch.float64)
    assert Scan(cell, backend="cpu")(x, (h, loss))[1][1] is loss
    assert_close(loss, plain_loop(cell, x, (h, 0.0))[1][1])


def test_several_packed_inputs_are_as_one():
    a, b, h, lengths = sequence(), sequence(), values(B, H), [2, T, 4]
    layer = Scan(lambda x, h: (x["a"] * x["b"] + h).tanh(), backend="cpu")
    packed = {name: pack_padded_sequence(each, lengths, enforce_sorted=False) for name, each in (("a", a), ("b", b))}
    (y, last), expected = layer(packed, h), layer({"a": a, "b": b}, h, lengths=lengths)
    assert_close(*(with_gradients(each, [a, b, h]) for each in ((pad_packed_sequence(y)[0], last), expected)))
    with pytest.raises(ValueError, match="same lengths"):
        layer(packed | {"b": pack_padded_sequence(b, [T, 2, 4], enforce_sorted=False)}, h)


def test_context_as_wide_as_the_batch_is_shared_if_the_cell_uses_it_so():
    def step(x, h, gain, matrix):
        return twice((x * gain + h @ matrix).tanh())

    arguments = values(T, H, H), values(H, H), values(H), values(H, H)
    assert_close(
        *(
            with_gradients(each, arguments)
            for each in (Scan(step, backend="cpu")(*arguments), plain_loop(step, *arguments))
        )
    )


@pytest.mark.parametrize("batch", [1, H])
def test_so_are_many_contexts_that_have_its_size_by_chance(batch):
    def step(x, state, decay, bonus, gain, *heads):
        h = (x * gain + state[0] * decay + state[1] * bonus)[:, None, None]
        h = sum(h * each for each in heads).mean((1, 2)).tanh()
        return h, (h, state[0] + x)

    arguments = values(T, batch, H), tuple(values(2, batch, H)), *values(3, H), *values(3, H, 1, H)
    with separate_traces():
        assert_close(Scan(step, backend="cpu")(*arguments), plain_loop(step, *arguments))


@pytest.mark.filterwarnings("error")
def test_numbers_and_modules_in_the_context_need_no_trace_for_each_call(traces):
    def step(x, h, temperature, mix):
        return twice((x + mix(h) / temperature).tanh())

    for call in range(12):
        arguments = sequence(), values(B, H), 1.0 + call, nn.Linear(H, H).double()
        sources = [*arguments[:2], arguments[3].weight]
        assert_close(
            with_gradients(Scan(step)(*arguments), sources), with_gradients(plain_loop(step, *arguments), sources)
        )
    assert len(traces) <= 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_other_threads", [False, True])
def test_items_of_a_list_go_from_call_to_call(has_other_threads):
    (cell, (x, _)), stop = made("items of a list"), threading.Event()
    twin, other = copy.deepcopy(cell), threading.Thread(target=stop.wait)
    if has_other_threads:
        other.start()
    try:
        for _ in range(2):
            assert_close([Scan(cell, backend="cpu")(x)[0], cell.hidden], [plain_loop(twin, x, None)[0], twin.hidden])
    finally:
        stop.set()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_other_threads", [False, True])
def test_attributes_go_from_call_to_call_with_any_batch(traces, has_other_threads):
    (cell, _), stop = made("attributes"), threading.Event()
    twin, layer, other = copy.deepcopy(cell), Scan(cell), threading.Thread(target=stop.wait)
    if has_other_threads:
        other.start()
    try:
        for rows in (3, 3, 5, 2, 1, 8, 8, 6, 9, 10, 12):
            x = values(T, rows, H)
            with Recorder() as recorder:
                y = layer(x)[0]
            assert any("_scan_step" in each for each in recorder.names)
            assert_close([y, cell.neurons[1].last], [plain_loop(twin, x, None)[0], twin.neurons[1].last])
    finally:
        stop.set()
    assert len(traces) <= 6


def test_explain_counts_the_first_steps_and_changes_nothing():
    cell, arguments = made("attributes")
    assert "until the state settles: 1 step\n" in str(torch_rnn.explain(Scan(cell), *arguments))
    assert cell.neurons[0].memory == {"v": 0.0}
    assert not hasattr(cell.neurons[0], "last")


LOOPS = {
    "outgrow float64": (lambda x, n: (x * (n % 7), n * 1103515245 % 2**31), lambda: 1),
    "keeps changing": (lambda x, past: (x + sum(past), [*past, x]), list),
    "mean mixes the rows": (lambda x, mean: (x - mean, x.mean()), lambda: 0.0),
    "reads": (lambda x, n: (x if n % 2 else -x, n + 1), lambda: 0),
    "other than by a sum": (lambda x, s: (x @ torch.eye(H).double(), (s[0], x[0])), lambda: (torch.zeros(B, H), None)),
}


@pytest.mark.parametrize("reason", LOOPS)
def test_what_else_the_loop_takes_runs_as_the_loop_with_one_warning(reason):
    (step, first), x = LOOPS[reason], sequence()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            torch.testing.assert_close(Scan(step)(x, first()), plain_loop(step, x, first()))
    assert [reason in str(each.message) and "test_forms.py:" in str(each.message) for each in caught] == [True]
    assert reason in torch_rnn.explain(Scan(step), x, first()).reason


@pytest.mark.parametrize("name", ["an LSTM's layers", "a dataclass", "attributes", "a counter", "no input"])
@pytest.mark.filterwarnings("error:Scan")
def test_a_compiled_model_gives_the_same(name):
    def run(cell, x, *rest):
        layer = Scan(cell)
        torch.compiler.reset()
        return torch.compile(lambda: layer(x, *rest, steps=T if x is None else None), backend="eager")()

    cell, arguments = made(name)
    assert_same(outcome(run, cell, arguments), outcome(plain_loop, cell, arguments))


@pytest.mark.parametrize("name", ["an LSTM's layers", "None", "a counter", "times"])
def test_a_plan_says_which_forms_it_lacks(name):
    cell, arguments = made(name)
    with pytest.raises(ValueError, match=r"Plan: .*(must|Python value)"):
        torch_rnn.Plan(Scan(cell).eval(), example=arguments, batch_size=B)


def test_a_plan_freezes_the_context_that_all_rows_share():
    cell, arguments = made("shared context")
    plan = torch_rnn.Plan(Scan(cell).eval(), example=arguments, batch_size=B, max_steps=T)
    with torch.no_grad():
        assert_close(plan.run(*arguments[:2]), plain_loop(cell, *arguments))


@pytest.mark.parametrize(("backend", "lengths"), [("cpu", None), ("cpu", [2, T, 0]), ("loop", [2, T, 0])])
def test_an_attribute_that_no_step_reads_does_not_lead_into_an_earlier_calls_graph(backend, lengths):
    cell, (x, _) = made("attributes")
    layer = Scan(cell, backend=backend)
    for _ in range(3):
        (layer(x, lengths=lengths)[0].sum() + cell.neurons[1].last.sum()).backward()
        for each in cell.neurons:
            each.memory["v"] = each.memory["v"].detach()


def test_a_counter_that_meets_a_pole_in_a_later_call_raises_as_in_the_loop():
    def step(x, state):
        h, n = state
        return h, ((h + x).tanh() / 2 * (1 / (n - 20)), n + 1)

    scan, x, h = Scan(step, backend="cpu"), values(T, B, H), values(B, H)
    assert scan(x, (h, 1))[1][1] == T + 1
    with pytest.raises(ZeroDivisionError):
        scan(x, (h, 16))


@pytest.mark.filterwarnings("ignore:Scan")
@pytest.mark.parametrize(
    ("factor", "backend"),
    [
        (lambda h, n: 0.1 ** ((n >= 2) + (n >= 4)), "cpu"),
        (lambda h, n: h.new_tensor([1, 1, 1, n // 4]), "auto"),
        (lambda h, n: 10 if n in {4} else 1, "auto"),
        (lambda h, n: {4: 10}.get(n, 1), "auto"),
        (lambda h, n: 2 if (n == 4) is True else 1, "auto"),
    ],
)
def test_a_counter_acts_as_pythons_number(factor, backend):
    def step(x, state):
        h, n = state
        return h, (h / 2 + x * factor(h, n), n + 1)

    x, h = values(T, B, H), values(B, H)
    assert_close(Scan(step, backend=backend)(x, (h, 0))[1][0], Scan(step, backend="loop")(x, (h, 0))[1][0])


def test_a_counter_past_the_end_of_a_table_raises_the_loops_error():
    table = values(8, H)
    scan = Scan(lambda x, state: (x, (state[0] + table[state[1]], state[1] + 1)), backend="cpu")
    scan(values(T, B, H), (values(B, H), 0))
    with pytest.raises(IndexError):
        scan(values(T, B, H), (values(B, H), 5))
