"""A call that is like an earlier one takes a short way through C++, and gives what the long way gives."""

import collections
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.scan.test_cells import NAMES, prepared
from tests.support import Recorder, assert_close, assert_identical, flat, values, with_gradients
from tests.support.scan_loop import plain_loop
from torch_rnn import Scan
from torch_rnn._scan import call
from torch_rnn._scan.runtime.program import Program
from torch_rnn._torch.recording import flatten

Pair = collections.namedtuple("Pair", "h c")


@pytest.fixture
def long_calls(monkeypatch):
    found, way_of = [], call._way_of
    monkeypatch.setattr(call, "_way_of", lambda *each: found.append(1) or way_of(*each))
    return found


@pytest.mark.parametrize("name", NAMES)
def test_repeated_calls_give_the_first_ones_bits_for_new_weights_too(name):
    layer, arguments, sources = prepared(name)
    sources = [each for each in flatten(sources)[0] if torch.is_tensor(each) and each.requires_grad]

    def run(trains):
        torch.manual_seed(1)
        with torch.set_grad_enabled(trains):
            results = flatten(layer(*arguments))[0]
        return with_gradients([each for each in results if each.requires_grad], sources) if trains else results

    for trains in (False, True):
        expected = run(trains)
        for _ in range(4):
            assert_identical(run(trains), expected)
        kept = [each.detach().clone() for each in layer.parameters()]
        for each in layer.parameters():
            each.data.mul_(0.5)
        actual = run(trains)
        with Recorder():  # which takes the long way
            assert_close(actual, run(trains))
        for each, before in zip(layer.parameters(), kept, strict=True):
            each.data.copy_(before)


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 4), 1.0

    def forward(self, x, state):
        h, c = state.values() if isinstance(state, dict) else state
        h = self.linear(torch.cat([x, h], 1)).tanh() * self.gain + c
        return h, dict(zip(state, (h, c / 2), strict=True)) if isinstance(state, dict) else Pair(h, c / 2)


def test_whatever_differs_takes_effect(long_calls):
    scan, x, state = Scan(Sliced(), backend="cpu"), torch.randn(3, 3, 4), Pair(*torch.randn(2, 3, 4))

    def check(x=x, state=state):
        expected = Scan(scan.cell, scan.batch_first, scan.reverse, "loop")(x, state)
        for _ in range(5):
            before, actual = len(long_calls), scan(x, state)
            assert flatten(actual)[1] == flatten(expected)[1]
            assert_close(flatten(actual)[0], flatten(expected)[0], 1e-5)
        assert len(long_calls) == before

    with torch.no_grad():
        check()
        check(x[:2])
        check(x.transpose(0, 1))
        check(state=Pair(state.h, state.h))
        check(state={"a": state.h, "b": state.c})
        check(state={"b": state.h, "a": state.c})
        for scan.cell.gain in (2.0, 3.0):
            check()
        scan.cell.linear.weight = nn.Parameter(torch.randn(8, 4).t())
        check()
        scan.batch_first = True
        check()
        scan.reverse = True
        check()
        scan.cell = Sliced()
        check()
    check()
    assert all(each.requires_grad for each in flat(scan(x, state)[0]))


def test_an_index_out_of_range_still_raises():
    table = torch.randn(9, 4)
    scan = Scan(lambda x, n: (x + nn.functional.embedding(n, table), n + 1), backend="cpu")
    with torch.no_grad():
        for _ in range(6):
            scan(torch.zeros(3, 2, 4), torch.tensor([0, 2]))
        with pytest.raises(IndexError):
            scan(torch.zeros(3, 2, 4), torch.tensor([0, 8]))


def test_each_call_draws_new_noise():
    scan = Scan(lambda x, h: (x + torch.randn_like(h), h), backend="cpu")
    with torch.no_grad():
        assert len({scan(torch.zeros(2, 1, 4), torch.zeros(1, 4))[0].sum().item() for _ in range(8)}) == 8


@pytest.mark.parametrize("use", ["whole", "second derivative", "unused result", "checkpoint"])
def test_a_training_call_from_the_tape_has_the_loops_gradients(use, monkeypatch):
    weight, head, x, h = values(8, 4), values(4), values(3, 2, 4), values(2, 4)

    def step(x, h):
        h = (torch.cat([x, h], 1) @ weight.sin()).tanh() + h * weight[0].detach()
        return (h, h * head), h

    def gradients(run):
        run = partial(checkpoint, run, use_reentrant=False) if use == "checkpoint" else run
        (y, read), last = run(x, h)
        loss = y.square().sum() + last.sum() + (0 if use == "unused result" else read.sum())
        if use == "second derivative":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return torch.autograd.grad(loss, [weight, x, h, head], allow_unused=True)

    scan, expected = Scan(step, backend="cpu"), gradients(partial(plain_loop, step))
    for _ in range(4):
        scan(x, h)
    with monkeypatch.context() as patch:
        patch.setattr(Program, "run", lambda *_: pytest.fail("it has not replayed the tape"))
        scan(x, h)
    for _ in range(2):
        torch.testing.assert_close(gradients(scan), expected)
