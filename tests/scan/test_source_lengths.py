"""A context whose length changes from call to call needs no trace for each, and still gives what the loop gives."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_rnn
from tests.support.rich_cells import make
from tests.support.scan_loop import as_leaves, assert_same_outcome, loop
from torch_rnn import Scan


class Attending(nn.Module):
    """`attend(cell, h, source, earlier weights, flags)` gives the weights [B, S] and what they read."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.core, self.key = attend, nn.GRUCell(12, 8), nn.Linear(8, 8)
        self.score, self.place = nn.Linear(8, 1), nn.Conv1d(1, 8, 5, padding=2)
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)

    def example(self, length, batch=3):
        flags = torch.arange(length) <= torch.randint(length, [batch, 1])
        state = torch.randn(batch, 8), torch.rand(batch, length)
        return as_leaves((torch.randn(3, batch, 4), state, torch.randn(batch, length, 8), flags))

    def forward(self, x, state, source, flags):
        weights, read = self.attend(self, state[0], source, state[1], flags)
        h = self.core(torch.cat([x, read], 1), state[0])
        return (h, weights), (h, weights)


def dot(h, source):
    return torch.bmm(source, h[..., None]).squeeze(2)


def reading(scores, source):
    weights = scores.softmax(1)
    return weights, torch.bmm(weights[:, None], source).squeeze(1)


def additive(cell, h, source, _, flags):
    scores = cell.score((cell.key(source) + h[:, None]).tanh()).squeeze(2)
    return reading(scores.masked_fill(~flags, -math.inf), source)


def located(cell, h, source, earlier, _):
    return reading(dot(h, source + cell.place(earlier[:, None]).mT) + earlier.cumsum(1), source)


def smoothed(cell, h, source, earlier, _):
    """At a fixed length, so small a convolution would be some multiply-adds."""
    return reading(dot(h, source) + F.conv1d(earlier[:, None], cell.place.weight[:2], padding=2).sum(1), source)


def fused(cell, h, source, earlier, flags):
    each = source.view(len(h), -1, 2, 4).transpose(1, 2)
    return earlier, F.scaled_dot_product_attention(h.view(-1, 2, 1, 4), each, each, flags[:, None, None]).flatten(1)


def with_heads(cell, h, source, _, flags):
    read, weights = cell.heads(h[:, None], source, source, key_padding_mask=~flags)
    return weights[:, 0], read[:, 0]


def windowed(cell, h, source, earlier, _):
    weights = (-(torch.arange(source.shape[1]) - 9 * h[:, :1].sigmoid()).square() / 20).exp()
    chances = dot(h, source).log_softmax(1)
    entropy = (chances.exp() * chances).sum(1, True)
    return weights, (weights[..., None] * source).sum(1) + source.amax(1) + entropy + earlier.logsumexp(1, True)


def recent(cell, h, source, earlier, flags):
    """Beyond the end, the logarithm would be NaN and the index out of range."""
    ages = (flags | ~flags).sum(1, True) - torch.arange(source.shape[1])
    places = F.embedding(ages, cell.key.weight.repeat(4, 1))
    return reading(dot(h, source + places + source[:, :1]) + h[:, :1] * ages.log(), source)


PADDED = [additive, located, smoothed, fused, with_heads, windowed, recent]
NOT_PADDED = {
    "mean": lambda cell, h, source, earlier, _: (earlier, (source * h[:, None]).mean(1)),
    "number": lambda cell, h, source, *_: reading(dot(h, source) / source.shape[1], source),
    "root": lambda cell, h, source, *_: reading(dot(h, source) / math.sqrt(source.shape[1]), source),
    "last": lambda cell, h, source, earlier, _: (earlier, h * source[:, -1]),
    "flip": lambda cell, h, source, *_: reading(dot(h, source).flip(1), source),
    "shift": lambda cell, h, source, earlier, _: reading(F.pad(earlier[:, :-1], (1, 0)) + dot(h, source), source),
    "count": lambda cell, h, source, earlier, _: (earlier, h[:, None].expand_as(source).sum(1)),
    "weights": lambda cell, h, source, earlier, _: (earlier, h * torch.arange(source.shape[1]).sum() / 99),
    "ramp": lambda cell, h, source, *_: reading(dot(h, source) * torch.linspace(0, 1, source.shape[1]), source),
    "norm": lambda cell, h, source, earlier, _: reading(F.layer_norm(dot(h, source), earlier.shape[1:]), source),
    "topk": lambda cell, h, source, earlier, _: (earlier, dot(h, source).topk(8, 1).values),
    "choice": lambda cell, h, source, *_: reading(
        dot(h + (cell.key.bias if source.shape[1] > 16 else cell.place.bias), source), source
    ),
    "view": lambda cell, h, source, earlier, _: (earlier, (source * h[:, None]).mT.reshape(len(h), -1, 8).sum(1)),
    "branch": lambda cell, h, source, *_: reading(dot(h, source) * (2 if source.shape[1] > 16 else 1), source),
}


def assert_equals_loop(layer, arguments, **keywords):
    expected = loop(layer.cell, *arguments, active=keywords.get("mask"), reset=keywords.get("reset"))
    assert_same_outcome(layer(*arguments, **keywords), expected, [arguments, list(layer.parameters())], 1e-9)


@pytest.mark.parametrize("attend", PADDED)
def test_a_new_length_needs_no_new_trace(attend, traces):
    layer = Scan(cell := Attending(attend).double(), backend="cpu")
    for length in (12, 20, 28, 14, 21, 12, 17, 20, 20):
        assert_equals_loop(layer, cell.example(length))
    mask, reset = torch.rand(2, 3, 3) < 0.7
    assert_equals_loop(layer, cell.example(25), mask=mask | (torch.arange(3) == 0), reset=~reset)
    assert_equals_loop(layer, cell.example(23, 29))
    assert len(traces) == 2
    assert "Padded to: 29" in torch_rnn.explain(layer, *cell.example(24)).details


@pytest.mark.parametrize("name", NOT_PADDED)
def test_a_cell_that_needs_the_true_length_gets_it(name):
    layer = Scan(cell := Attending(NOT_PADDED[name]).double(), backend="cpu")
    for length in (12, 18, 14):
        assert_equals_loop(layer, arguments := cell.example(length))
    assert "Padded" not in torch_rnn.explain(layer, *arguments).details


def test_nan_that_the_cell_clears_stays_cleared_in_the_padding():
    def step(x, h, source):
        source = torch.where(torch.arange(source.shape[1])[:, None] >= 2 + 0 * h[:, None], source, 0)
        return h, x + reading(dot(h, source), source)[1]

    layer, x, h = Scan(step, backend="cpu"), torch.randn(2, 2, 4), torch.randn(2, 4)
    for length, spoilt in (5, 0), (9, 0), (10, 2):
        source = torch.randn(2, length, 4)
        source[:, :spoilt] = torch.nan
        assert_same_outcome(layer(x, h, source), loop(step, x, h, source), [], 1e-5)
    assert "Padded" in torch_rnn.explain(layer, x, h, source).details


def test_a_width_that_a_bucket_divides_only_bars_that_bucket():
    layer, x = (
        Scan(lambda x, h, source: (h, x + reading(dot(h, source), source)[1]), backend="cpu"),
        torch.randn(2, 2, 39),
    )
    for length in (30, 10, 11, 12, 9):
        layer(x, x[0], source := torch.randn(2, length, 39))
    assert "Padded to: 19" in torch_rnn.explain(layer, x, x[0], source).details


def test_inference_repeats_with_other_lengths_and_values():
    cell = make("AttentionDecoder").double()
    layer = Scan(cell)
    with torch.no_grad():
        for cell.source in (9, *[30, 33] * 5, 2, 1, 70):
            arguments = as_leaves(cell.example(2, 2))
            assert_same_outcome(layer(*arguments), loop(cell, *arguments), [])


def test_a_check_sees_only_the_real_positions():
    def step(x, h, source):
        assert (torch.arange(source.shape[1]) < 16 + 0 * h[:, :1]).all()
        return h, x + (source * h[:, None]).sum(1).tanh()

    layer, x, h = Scan(step, backend="cpu"), torch.randn(2, 2, 4), torch.randn(2, 4)
    for length in (3, 15, 16):
        layer(x, h, torch.randn(2, length, 4))
    with pytest.raises(AssertionError):
        layer(x, h, torch.randn(2, 17, 4))
