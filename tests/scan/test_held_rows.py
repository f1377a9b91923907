"""A cell may hold tensors with rows, or the size of its batch, as a loop's body does."""

import gc
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_rnn
from tests.support import assert_close, values
from tests.support.scan_loop import assert_same_outcome, loop, plain_loop
from torch_rnn import Scan
from torch_rnn._scan import cache

T, H = 4, 6


def read(source, h, is_padding=None):
    scores = torch.bmm(source, h[..., None])
    scores = scores if is_padding is None else scores.masked_fill(is_padding[..., None], -math.inf)
    return (scores.softmax(1) * source).sum(1)


class Decoder(nn.Module):
    """Each method takes a source [B, S, H], and gives a step that holds it, and a first state."""

    def __init__(self):
        super().__init__()
        self.core, self.stack, self.key = nn.GRUCell(H, H), nn.GRU(H, H, 2), nn.Linear(H, H)
        self.norm = nn.BatchNorm1d(H).eval()

    def closure(self, source):
        is_padding = torch.arange(source.shape[1]) > torch.arange(len(source))[:, None]
        return lambda x, h: (h := self.core(x + read(source, h, is_padding), h), h), source[:, 0]

    def dropout_mask(self, source):
        keep = source[:, 0] > 0
        return lambda x, h: (h := self.core(x, self.norm(h) * keep), h), source[:, 0]

    def time_first(self, source):
        memory = source.transpose(0, 1).contiguous()

        def step(x, h):
            weights = (memory * h[-1]).sum(2, keepdim=True).softmax(0)
            y, h = self.stack((x + (weights * memory).sum(0))[None], h)
            return y[0], h

        return step, source[:, 0].repeat(2, 1, 1)

    def attributes(self, source):
        self.memory = {"pair": (source, self.key(source))}
        return self._reads_attributes, source[:, 0]

    def _reads_attributes(self, x, h):
        h = self.core(x + read(self.memory["pair"][0], h) + read(self.memory["pair"][1], h), h)
        return h, h

    def first_step_fills_a_cache(self, source):
        self.keys = self.earlier = None

        def step(x, h):
            if self.keys is None:
                self.keys, self.earlier = self.key(source), torch.zeros_like(h)
            self.earlier = read(self.keys, h + self.earlier)
            return (h := self.core(x + self.earlier, h)), h

        return step, source[:, 0]

    def also_the_first_state_and_a_result(self, source):
        first = source[:, 0] * 2
        return lambda x, s: ((h := self.core(x + first, s[0] + s[1]), first), (h, first)), (first, first)

    def knows_its_batch(self, source):
        batch = len(source)

        def step(x, h):
            keys = source.view(batch, -1, 2, H // 2).transpose(1, 2)
            h = self.core(x + F.scaled_dot_product_attention(h.view(batch, 2, 1, -1), keys, keys).view(batch, H), h)
            return h, h

        return step, source[:, 0].clone()


FORMS = [name for name in vars(Decoder) if not name.startswith("_")]


def compare(name, decoder, batch, length):
    x, source = values(T, batch, H), values(batch, length, H)
    step, state = getattr(decoder, name)(source)
    actual = Scan(step, backend="cpu")(x, state)
    step, state = getattr(decoder, name)(source)
    assert_same_outcome(actual, plain_loop(step, x, state), [x, source, *decoder.parameters()])


@pytest.mark.parametrize("name", FORMS)
def test_what_a_cell_holds_is_fused_and_gets_its_gradient(name):
    decoder = Decoder().double()
    for batch, length in [(3, 5), (3, 5), (H, H), (2, 9), (1, 8)]:
        compare(name, decoder, batch, length)


@pytest.mark.parametrize("name", ["closure", "dropout_mask", "time_first", "attributes", "first_step_fills_a_cache"])
def test_other_batches_and_lengths_need_no_probe_and_no_trace(name, monkeypatch):
    decoder = Decoder().double()
    for length in (5, 8):
        compare(name, decoder, 3, length)
    for each in ("find_form", "compile_cell"):
        monkeypatch.setattr(cache, each, lambda *_: pytest.fail("it has looked at the cell again"))
    for batch, length in [(4, 9), (2, 10), (7, 7)]:
        compare(name, decoder, batch, length)


def test_a_stack_of_states_needs_no_probe_for_another_length_of_its_context(monkeypatch):
    stack = nn.GRU(H, H, 2).double()

    def step(x, h, source):
        y, h = stack((x + read(source, h[-1]))[None], h)
        return y[0], h

    for length in (5, 8, 9):
        x, h, source = values(T, 3, H), values(2, 3, H), values(3, length, H)
        assert_same_outcome(Scan(step, backend="cpu")(x, h, source), plain_loop(step, x, h, source), [x, h, source])
        monkeypatch.setattr(cache, "find_form", lambda *_: pytest.fail("it has probed the cell again"))


def test_a_mask_and_a_reset_leave_what_it_holds_as_it_is():
    decoder, x, source = Decoder().double(), values(T, 3, H), values(3, 5, H)
    mask, reset = torch.rand(2, T, 3) < 0.6
    step, h = decoder.attributes(source)
    actual = Scan(step, backend="cpu")(x, h, mask=mask, reset=reset)

    def given_context(x, h, source):
        return decoder.attributes(source)[0](x, h)

    assert_same_outcome(actual, loop(given_context, x, h, source, active=mask, reset=reset), [x, source])


def test_its_rows_keep_their_order_beside_packed_input():
    x, scale, lengths = values(T, 3, H), values(3, H), [2, T, 3]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, _ = Scan(lambda x, h: (h := x * scale + h, h), backend="cpu")(packed, torch.zeros_like(scale))
    is_real = torch.arange(T)[:, None] < torch.tensor(lengths)
    assert_close([pad_packed_sequence(y)[0]], [(x * scale).cumsum(0) * is_real[..., None]])


@pytest.mark.parametrize("backend", ["cpu", "loop"])
def test_a_sum_over_the_rows_leaves_out_those_that_skip(backend):
    x, scale, mask = values(T, 3, H), values(3, H), torch.tensor([[1, 0, 1], [1, 1, 0], [0, 1, 1], [1, 1, 1]]).bool()
    scan = Scan(lambda x, s: (h := x * scale, (h, s[1] + h.sum())), backend=backend)
    _, (_, total) = scan(x, (torch.zeros_like(scale), 0.0), mask=mask)
    assert_close([total], [(x * scale)[mask].sum()])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[1], gradient * context.saved_tensors[0]


def test_one_that_goes_to_a_custom_function_keeps_its_gradient_in_the_loop():
    x, h, scale = values(T, 3, H), values(3, H), values(3, H)

    def step(x, h):
        return (h := Product.apply(scale, h) + x), h

    with pytest.warns(UserWarning, match="plain Python loop"):
        assert_same_outcome(Scan(step)(x, h), plain_loop(step, x, h), [x, h, scale])


def test_one_that_the_step_changes_in_place_is_changed_in_each_step():
    x, total = values(T, 3, H).detach(), torch.zeros(3, H).double()
    with pytest.warns(UserWarning, match="plain Python loop"):
        y, _ = Scan(lambda x, h: (h := total.add_(x) + 0 * h, h))(x, torch.zeros_like(total))
    assert_close([y, total], [x.cumsum(0), x.sum(0)])


def test_a_held_batch_size_alone_gets_a_trace_for_each():
    for batch in (3, 4, 3):
        x, h = values(T, batch, H), values(batch, H)

        def step(x, h, batch=batch):
            return (h := (x + h).view(batch, 2, -1).softmax(2).view(batch, H)), h

        assert_same_outcome(Scan(step, backend="cpu")(x, h), plain_loop(step, x, h), [x, h])


def test_another_thread_sees_the_cells_own_tensor_during_a_trace():
    decoder, x, source, seen = Decoder().double(), values(T, 3, H), values(3, 5, H), set()
    step, h = decoder.attributes(source)
    is_done = threading.Event()

    def look():
        while not is_done.wait(0.001):
            seen.add(decoder.memory["pair"][0].shape)

    (thread := threading.Thread(target=look)).start()
    assert torch_rnn.explain(Scan(step), x, h).backend == "cpu"
    is_done.set()
    thread.join()
    assert seen == {source.shape}


def test_the_traces_do_not_keep_it_alive():
    decoder, source = Decoder().double(), values(3, 5, H)
    step, h = decoder.closure(source)
    scan = Scan(step, backend="cpu")
    scan(values(T, 3, H), h)
    scan.cell, reference = None, weakref.ref(source)
    del step, h, source
    gc.collect()
    assert reference() is None


class Model(Decoder):
    def forward(self, x, source):
        step, h = self.closure(source * 2)
        return Scan(step)(x, h)[0]


@pytest.mark.parametrize("way", ["compile", "export"])
def test_a_graph_follows_what_the_cell_holds(way):
    model, first = Model().double(), (values(T, 3, H), values(3, 5, H))
    traced = (
        torch.compile(model, backend="aot_eager") if way == "compile" else torch.export.export(model, first).module()
    )
    for x, source in (first, (values(T, 3, H), values(3, 5, H))):
        step, h = model.closure(source * 2)
        assert_same_outcome(traced(x, source), plain_loop(step, x, h)[0], [x, source])


def test_a_first_call_with_one_row_does_not_decide_for_later_ones():
    memory = {}

    def step(x, h):
        if memory["scale"] is None:
            memory["scale"] = h.sin()
        return (h := x + h * memory["scale"]), h

    for batch in (1, 3, 4):
        x, h, memory["scale"] = values(T, batch, H), values(batch, H), None
        actual, memory["scale"] = Scan(step, backend="cpu")(x, h), None
        assert_same_outcome(actual, plain_loop(step, x, h), [x, h])


def test_a_loop_warns_once_whatever_its_sizes():
    def run(batch):
        scale = nn.Parameter(values(batch, H))
        return Scan(lambda x, h: x + h * scale)(values(T, batch, H), values(batch, H))

    with pytest.warns(UserWarning, match="must come as context") as caught:
        list(map(run, (2, 3, 4)))
    assert len(caught) == 1


def test_a_first_batch_as_large_as_the_state_tells_rows_from_the_statistics_of_a_norm():
    norms, x, h = nn.Sequential(*(nn.BatchNorm1d(H) for _ in range(3))).double().eval(), values(T, H, H), values(H, H)
    keep = torch.rand(H, H) < 0.5

    def step(x, h):
        return (h := (x + norms(h) * keep).tanh()), h

    assert_same_outcome(Scan(step, backend="cpu")(x, h), plain_loop(step, x, h), [x, h])
