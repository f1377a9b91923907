"""Random cells, made of all kinds of operation, give what the plain loop gives.

SCAN_SEEDS=first:last tries other seeds.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_rnn
from tests.support import partitioned
from tests.support.scan_loop import as_leaves, assert_same_outcome, loop

# The last ones have found faults.
SEEDS = [*range(*map(int, os.environ.get("SCAN_SEEDS", "0:60").split(":"))), 202, 366, 771, 32020]
WIDTHS = [1, 2, 3, 4, 6, 6, 6, 12, 18]


class Leaky(torch.autograd.Function):
    """Its derivative is not that of its value."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a.tanh() + b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b.cos(), grad / (1 + a * a)


def assigned(a, b):
    a = a.clone()
    a[:, ::2] = b[:, ::2].sin()
    a[:, :1] *= 0.5
    return a


# None has a jump or a kink where a product's rounding could put its argument on the other side.
UNARY = [torch.tanh, torch.sigmoid, torch.sin, F.softplus, F.silu, F.elu, torch.neg, torch.clone, torch.detach]
UNARY += [lambda a: 1 - a, lambda a: a * 0.5, lambda a: a.clone().mul_(0.7).add_(1), lambda a: (-a * a).exp()]
UNARY += [lambda a: a.clamp(-0.61, 0.73), lambda a: a.flip(1), lambda a: a.roll(1, 1), torch.ones_like]
BINARY = [torch.add, torch.add, torch.sub, torch.mul, torch.mul, Leaky.apply, assigned, lambda a, b: a / (1 + b * b)]
BINARY += [lambda a, b: torch.maximum(a, b + 0.137), lambda a, b: torch.where(a > 0.137, a, b)]
BINARY += [lambda a, b: torch.lerp(a, b, b.sigmoid()), lambda a, b: torch.stack([a, b]).mean(0)]
OVER_GROUPS = [lambda a: a.softmax(-1), lambda a: a.log_softmax(1), lambda a: a.cumsum(-1), lambda a: a.mT]
OVER_GROUPS += [lambda a: F.layer_norm(a, a.shape[-1:], eps=0.1), lambda a: F.rms_norm(a, a.shape[1:], eps=0.1)]
OVER_GROUPS += [lambda a: a.sum(1), lambda a: a.mean(-1), lambda a: a.logsumexp(-1), lambda a: a - a.mean(1, True)]
OVER_GROUPS += [lambda a: (a + 0.0137 * torch.arange(a.shape[-1])).amax(-1), lambda a: (a @ a.mT).tanh()[:, 0]]


class RandomCell(nn.Module):
    """A list of instructions, each of which makes a value [B, width] from earlier ones."""

    argument_widths = WIDTHS

    def __init__(self, seed):
        super().__init__()
        self.weights, self.instructions = nn.ParameterList(), []
        choose = random.Random(seed)
        self.sizes = [
            choose.choices(self.argument_widths, k=choose.randint(*counts)) for counts in [(1, 2), (1, 3), (0, 1)]
        ]
        self.widths = [width for each in self.sizes for width in each]
        for _ in range(choose.randint(1, 12)):
            choose.choice(self.kinds())(choose)
        self.nexts = [self.value(choose, width) for width in self.sizes[1]]
        self.outputs = [self.value(choose) for _ in range(choose.randint(1, 3))]

    def kinds(self):
        kinds = [self.unary, self.binary, self.binary, self.binary, self.product, self.product, self.blocks]
        return [*kinds, self.sliced, self.gates, self.joined, self.grouped, self.weighted, self.normed]

    def forward(self, x, state, *context):
        values = [*x, *state, *context]
        for function, operands, weights in self.instructions:
            values.append(function(*(values[each] for each in operands), *(self.weights[each] for each in weights)))
        return {"y": [values[each] for each in self.outputs]}, tuple(values[each] for each in self.nexts)

    def example(self, steps, batch):
        x, state, context = (
            tuple(torch.randn(*rows, width) for width in widths)
            for rows, widths in zip([(steps, batch), (batch,), (batch,)], self.sizes, strict=True)
        )
        return x, state, *context

    def add(self, function, operands, *shapes, frozen=False):
        weights = [nn.Parameter(torch.randn(shape) * 0.4, not frozen) for shape in shapes]
        self.widths.append(function(*(torch.zeros(2, self.widths[each]) for each in operands), *weights).shape[1])
        self.instructions.append((function, operands, range(len(self.weights), len(self.weights) + len(weights))))
        self.weights.extend(weights)
        return len(self.widths) - 1

    def value(self, choose, width=None):
        """Most often a late one. If none has the width, a product makes one."""
        fitting = [index for index, each in enumerate(self.widths) if width in (None, each)]
        if not fitting or (width and choose.random() < 0.2):
            return self.product(choose, width)
        return choose.choice(fitting[-2:] if choose.random() < 0.6 else fitting)

    def groups(self, choose, value):
        return choose.choice([count for count in (1, 2, 3, 4) if self.widths[value] % count == 0])

    def unary(self, choose):
        self.add(choose.choice(UNARY), [self.value(choose)])

    def binary(self, choose):
        function, a = choose.choice(BINARY), self.value(choose)
        b = self.value(choose, choose.choice([self.widths[a]] * 4 + [1]))
        self.add(lambda a, b: function(a, b.expand_as(a)), [a, b])

    def weighted(self, choose):
        function, a = choose.choice([torch.add, torch.mul, lambda a, w: w.sigmoid() - a]), self.value(choose)
        shape = choose.choice([(), (1,), (self.widths[a],), (1, self.widths[a])])
        self.add(function, [a], shape, frozen=choose.random() < 0.2)

    def product(self, choose, width=None):
        a, width = self.value(choose), width or choose.choice(WIDTHS)
        function, *shapes = choose.choice(
            [
                (F.linear, (width, self.widths[a]), (width,)),
                (torch.mm, (self.widths[a], width)),
                (lambda a, w: (w[1:] @ a.T).T, (width + 1, self.widths[a])),
                (lambda a, w: a @ w + a.tanh() @ w, (self.widths[a], width)),
            ]
        )
        return self.add(function, [a], *shapes, frozen=choose.random() < 0.2)

    def blocks(self, choose):
        a = self.value(choose)
        count, form = self.groups(choose, a), choose.choice(["bhi,hij->bhj", "bhi,hij->bjh", "bhi,hij->bj"])
        shape = count, self.widths[a] // count, choose.choice([1, 2, 3, 6])
        self.add(lambda a, w: torch.einsum(form, a.unflatten(1, (count, -1)), w).flatten(1), [a], shape)

    def sliced(self, choose):
        a = self.value(choose)
        first = choose.randrange(self.widths[a])
        where = slice(first, choose.randint(first + 1, self.widths[a]), choose.choice([1, 1, 2]))
        where = choose.choice([where, where, choose.choices(range(self.widths[a]), k=choose.choice(WIDTHS))])
        self.add(lambda a: a[:, where], [a])

    def gates(self, choose):
        count, width = choose.randint(2, 3), choose.choice(WIDTHS[:5])
        a = self.add(torch.add, [self.product(choose, count * width), self.product(choose, count * width)])
        parts = [self.add(lambda a, k=k: a.chunk(count, 1)[k], [a]) for k in range(count)]
        self.add(lambda a, b: a.sigmoid() * b.tanh(), choose.choices(parts, k=2))

    def joined(self, choose):
        self.add(lambda *each: torch.cat(each, 1), [self.value(choose) for _ in range(choose.randint(2, 3))])

    def grouped(self, choose):
        function, a = choose.choice(OVER_GROUPS), self.value(choose)
        count = self.groups(choose, a)
        self.add(lambda a: function(a.unflatten(1, (count, -1))).flatten(1), [a])

    def normed(self, choose):
        a = self.value(choose)
        shape = [self.widths[a]]
        self.add(lambda a, *weights: F.layer_norm(a, shape, *weights, eps=0.1), [a], *[shape] * choose.randint(0, 2))


def solved(a):
    identity = torch.eye(a.shape[1], dtype=a.dtype)
    return torch.linalg.solve(a @ a.mT + identity, a)


OVER_AXES = [torch.sum, torch.mean, torch.logsumexp, torch.softmax, lambda a, axis: a.detach().amax(axis)]
OVER_AXES += [lambda a, axis: a.sigmoid().cumprod(axis), lambda a, axis: a.logcumsumexp(axis)]
OVER_AXES += [lambda a, axis: a - a.mean(axis, True), lambda a, axis: a.detach().topk(1, axis).values]
OF_MATRICES = [solved, lambda a: a.mT @ a, lambda a: F.scaled_dot_product_attention(*[a[:, None]] * 3, is_causal=True)]


class CellWithAxes(RandomCell):
    """It also sees its values as tensors of two or three axes."""

    argument_widths = (4, 6, 12, 16, 18, 32, 48, 64, 512)

    def kinds(self):
        own = [self.broadcast, self.contracted, self.contracted, self.reduced, self.convolved, self.of_matrices]
        return super().kinds() + 2 * own

    def shape(self, choose, width, axes):
        sizes = []
        for _ in range(axes - 1):
            sizes.append(choose.choice([size for size in range(1, 33) if width % size == 0]))
            width //= sizes[-1]
        return choose.sample([*sizes, width], axes)

    def pair(self, choose):
        """Two values, and how to view them so that they broadcast."""
        a = self.value(choose)
        first = self.shape(choose, self.widths[a], 3)
        second = [choose.choice([size, 1]) if size > 1 else choose.choice([1, 2, 3]) for size in first]
        second = second if self.widths[a] <= 128 else list(map(min, first, second))
        b, order = self.value(choose, math.prod(second)), choose.sample([1, 2, 3], 3)
        return [a, b], lambda a, b: [
            a.reshape(-1, *first).permute(0, *order),
            b.reshape(-1, *second).permute(0, *order),
        ]

    def broadcast(self, choose):
        (operands, views), function = self.pair(choose), choose.choice([torch.add, torch.mul, Leaky.apply])
        self.add(lambda a, b: function(*torch.broadcast_tensors(*views(a, b))).flatten(1), operands)

    def contracted(self, choose):
        (operands, views), kept = self.pair(choose), "".join(choose.sample("ijk", choose.randint(1, 2)))
        self.add(lambda a, b: torch.einsum(f"bijk,bijk->b{kept}", *views(a, b)).flatten(1).tanh(), operands)

    def reduced(self, choose):
        (operands, views), function, axis = self.pair(choose), choose.choice(OVER_AXES), choose.randint(1, 3)
        self.add(lambda a, b: function(torch.add(*views(a, b)), axis).flatten(1), operands)

    def convolved(self, choose):
        a, axes = self.value(choose), choose.randint(1, 2)
        channels, *image = self.shape(choose, self.widths[a], axes + 1)
        groups = choose.choice([count for count in (1, 1, 2, channels) if channels % count == 0])
        kernel, dilation = choose.choices([1, 2, 3], k=axes), choose.randint(1, 2)
        padding = [
            max(choose.randint(0, 1), ((taps - 1) * dilation + 2 - size) // 2)
            for taps, size in zip(kernel, image, strict=True)
        ]
        options, function = (choose.randint(1, 2), padding, dilation, groups), [F.conv1d, F.conv2d][axes - 1]
        filters = groups * choose.randint(1, 3 if self.widths[a] <= 128 else 1)
        shapes = [(filters, channels // groups, *kernel), (filters,)][: choose.randint(1, 2)]

        def convolve(a, weight, bias=None):
            return function(a.reshape(-1, channels, *image), weight, bias, *options).flatten(1).tanh()

        self.add(convolve, [a], *shapes, frozen=choose.random() < 0.2)

    def of_matrices(self, choose):
        a, function = self.value(choose), choose.choice(OF_MATRICES)
        if max(shape := self.shape(choose, self.widths[a], 2)) <= 32:
            self.add(lambda a: function(a.reshape(-1, *shape).tanh()).flatten(1), [a])


class NarrowCell(CellWithAxes):
    """In a large batch it is often folded."""

    argument_widths = (1, 1, 1, 2, 3, 4)

    def product(self, choose, width=None):
        return super().product(choose, width or choose.choice(self.argument_widths))


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(RandomCell, seed) for seed in SEEDS]
    + [(kind, seed) for kind in (CellWithAxes, NarrowCell) for seed in SEEDS[::2]]
    + [(CellWithAxes, 326), (NarrowCell, 1278)],  # these have found faults
)
def test_a_random_cell_equals_the_loop(kind, seed):
    cell, choose = kind(seed).double(), random.Random(-seed)
    batches = [16, 21] if kind is NarrowCell else [1, 2, 3, 7, 9]
    steps, batch, reverse = choose.randint(1, 4), choose.choice(batches), choose.random() < 0.3
    x, *rest = cell.example(steps, batch)
    x, rest = as_leaves(x), as_leaves(rest)
    mask, reset = (torch.rand(steps, batch) < chance if choose.random() < 0.4 else None for chance in (0.7, 0.3))
    if mask is not None:
        mask[:, 0] = True
        for each in x:
            each.detach()[~mask] = torch.nan
    for each in (*x, *rest[0], *rest[1:]):
        each.requires_grad_(choose.random() < 0.8)
    partition = choose.choice([None, (1, choose.randint(1, 3), choose.randint(1, 3))])
    with torch.set_grad_enabled(choose.random() < 0.9), partitioned(partition):
        actual = torch_rnn.Scan(cell, reverse=reverse, backend="cpu")(x, *rest, mask=mask, reset=reset)
        expected = loop(cell, x, *rest, active=mask, reset=reset, reverse=reverse)
        sources = [x, rest, list(cell.parameters())] if torch.is_grad_enabled() else []
        assert_same_outcome(actual, expected, sources, 1e-9)
