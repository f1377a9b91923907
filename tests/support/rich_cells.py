"""Cells with matrices, attention, convolutions, calls of ATen and narrow values. Each has an input of 5 numbers."""

import functools
import importlib.util
import sys

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import shared_file

RICH = {}
SHARED = ["DeltaNet", "MLstm", "AttentionDecoder", "Crf", "ConvLstm", "Selective", "Biquad"]


class Function(nn.Module):
    def __init__(self, step, states, weights, contexts):
        super().__init__()
        self.step, self.states, self.contexts = step, states, contexts
        self.weights = nn.ParameterList(torch.randn(shape) / max(shape, default=1) ** 0.5 for shape in weights)

    def example(self, steps, batch):
        states, contexts = ([torch.rand(batch, *shape) for shape in each] for each in (self.states, self.contexts))
        return torch.randn(steps, batch, 5), tuple(states), *contexts

    def forward(self, x, state, *contexts):
        y, *state = self.step(x, *state, *contexts, *self.weights)
        return y, tuple(state)


def cell(states, weights, contexts=()):
    """From the shapes. The function takes x, the states, the contexts and the weights, and gives y and the states."""

    def register(step):
        RICH[step.__name__] = functools.partial(Function, step, states, weights, contexts)
        return step

    return register


def make(name, hidden=16):
    torch.manual_seed(0)
    if name in RICH:
        return RICH[name]()
    for module in ("user_cells", "rich_cells"):
        if module not in sys.modules:
            spec = importlib.util.spec_from_file_location(module, shared_file(f"{module}.py"))
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
    return getattr(sys.modules["rich_cells"], name)(5, hidden)


@cell([(2, 16, 16)], [(5, 128), (2, 16, 1)])
def decaying_memory(x, memory, project, bonus):
    r, k, v, decay = (x @ project).view(-1, 4, 2, 16).unbind(1)
    new = k[..., None] @ v[..., None, :]
    return (r[..., None, :] @ (memory + bonus * new)).flatten(1), memory * decay.sigmoid()[..., None] + new


@cell([(3, 7, 5)], [(5, 51)])
def odd_memory(x, memory, project):
    """It is read along both axes, and no size fills a vector."""
    k, v, q = (x @ project).view(-1, 3, 17).split([7, 5, 5], 2)
    memory = 0.9 * memory + torch.einsum("bhk,bhv->bhkv", k.tanh(), v - torch.einsum("bhkv,bhk->bhv", memory, k) / 9)
    return torch.einsum("bhkv,bhv->bhk", memory, q), memory


@cell([(6, 6)], [(5, 6)])
def transposing(x, memory, project):
    return memory.diagonal(0, 1, 2), (memory.mT + (x @ project)[:, None]).tanh().mT.flip(1).mT


@cell([(32, 32)], [(5, 32), (32, 32)])
def large_matrices(x, memory, project, shift):
    memory = ((memory + shift) @ memory.mT / 32 + (x @ project)[:, None]).tanh()
    return memory.mean(1), memory


@cell([(2, 33, 35)], [(5, 2 * 9 * 101)])
def chunked_attention(x, memory, project):
    q, k, v = (x @ project / 4).sin().view(-1, 2, 9, 101).split([33, 33, 35], 3)
    v = v - k @ memory / 8
    return (q @ memory + (q @ k.mT).tril() @ v).mean(2), memory + k.mT @ v / 8


@cell([(16,)], [(5, 16), (16, 16)], [(2, 33, 8), (2, 33, 8), (33,)])
def masked_attention(x, h, keys, values, flags, embed, query):
    asked = (h @ query + x @ embed).view(-1, 2, 1, 8)
    mask = (flags > 0.3) & (flags[:, :1] > 0.3)  # so some rows see nothing
    h = (h + F.scaled_dot_product_attention(asked, keys, values, mask[:, None, None]).flatten(1)).tanh()
    return h, h


@cell([(4, 8)], [(5, 8), (8, 24)])
def slots(x, memory, embed, project):
    q, k, v = ((memory + (x @ embed)[:, None]) @ project).view(-1, 4, 3, 2, 4).permute(2, 0, 3, 1, 4)
    causal = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)
    plain = F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], scale=0.3)
    return plain, causal.transpose(1, 2).flatten(2).tanh()


@cell([(40,), (16,)], [(6, 1, 7), (6, 16), (16, 1), (21, 16)], [(40, 16)])
def located_attention(x, weights, h, source, taps, spread, score, mix):
    features = F.conv1d(weights[:, None], taps, padding=3).mT @ spread
    weights = ((features + source + h[:, None]).tanh() @ score).squeeze(2).softmax(1)
    h = (torch.cat([x, (weights[:, :, None] * source).sum(1)], 1) @ mix).tanh()
    return (h, weights), weights, h


@cell([(9,)], [(5, 9), (9, 9)])
def viterbi(x, best, emit, transitions):
    best, last = (best[:, :, None] + transitions).max(1)
    return last, best + x @ emit


@cell([(2, 5, 6)], [(5, 30), (4, 3, 3, 3), (4,), (2, 3, 3, 2)])
def gated_frames(x, h, embed, gates, bias, content):
    frame = (x @ embed).view(-1, 1, 5, 6)
    z, r = F.conv2d(torch.cat([frame, h], 1), gates, bias, padding=1).sigmoid().chunk(2, 1)
    h = torch.lerp(h, F.conv2d(torch.cat([frame, r * h], 1), content, padding=1, dilation=(1, 2)).tanh(), z)
    return h, h


@cell([(6, 11)], [(5, 66), (8, 3, 3), (8, 6, 3), (6,)])
def down_and_up(x, h, embed, down, up, bias):
    small = F.conv1d(h + (x @ embed).view(-1, 6, 11), down, stride=2, groups=2).tanh()
    return small, F.conv_transpose1d(small, up, bias, stride=2).tanh()


@cell([(3, 4, 5)], [(5, 3), (6, 1, 3, 2), (6,)])
def depthwise_frames(x, h, embed, taps, bias):
    both = F.conv2d(h, taps, bias, padding=1, dilation=(1, 2), groups=3) + (x @ embed).repeat(1, 2)[..., None, None]
    return F.max_pool2d(both, 2), both[:, ::2].tanh() * both[:, 1::2].sigmoid()


@cell([(8, 6), (8,)], [(5, 9)])
def addressed_memory(x, memory, weights, project):
    key, shift = (x @ project).split([6, 3], 1)
    weights = (weights + F.cosine_similarity(memory, key[:, None], 2)).softmax(1)
    weights = (F.pad(weights[:, None], (1, 1), "circular")[:, 0].unfold(1, 3, 1) * shift.softmax(1)[:, None]).sum(2)
    return (weights[:, None] @ memory)[:, 0], memory + weights[..., None] * key[:, None], weights


@cell([(3,), (3, 3)], [(3, 3), (2, 3)])
def kalman(x, mean, covariance, move, see):
    covariance = move @ (covariance @ covariance.mT) @ move.T + torch.eye(3, dtype=x.dtype)
    spread = see @ covariance @ see.T + torch.eye(2, dtype=x.dtype)
    gain = torch.linalg.solve(spread, see @ covariance).mT
    error = (x[:, :2] - mean @ see.T)[..., None]
    surprise = (error.mT @ torch.linalg.inv(spread) @ error).flatten() + torch.linalg.slogdet(spread)[1]
    return surprise, mean + (gain @ error)[..., 0], torch.linalg.cholesky(covariance - gain @ see @ covariance)


@cell([(12,)], [(5, 12), (12, 12)])
def routed(x, h, embed, mix):
    scores = x @ embed + h @ mix
    top, places = scores.topk(3, 1)
    kept = torch.zeros_like(h).scatter(1, places, top.softmax(1))
    return places, (kept + scores.sort(1).values + h.gather(1, places).repeat(1, 4)).tanh()


@cell([(7,)], [(5, 7)])
def ordered_gates(x, h, embed):
    h = (x @ embed + h).sigmoid().cumprod(1) + h.logcumsumexp(1).tanh() - h.cummax(1).values / 2
    return h, h


@cell([(3, 3), ()], [(5, 9)])
def statistics(x, h, total, embed):
    """Calls that give one number for each row, also two at once, and the inverse of a permutation."""
    h = h + (x @ embed).view(-1, 3, 3)
    flat, (sign, size) = h.flatten(1), torch.linalg.slogdet(h)
    ranks = flat.argsort(1).argsort(1)
    total = total / 2 + sign * size + h.det() + flat.tanh().prod(1) + flat.median(1).values + (flat * ranks).sum(1)
    h = F.instance_norm(h, eps=0.1) + torch.linalg.matrix_exp(h / 4) / 4
    return ranks, h.scatter(2, h.argmin(2, True), h[:, :, :1].sin()), total


@cell([(6,)], [(5, 6), (6, 9), (5000, 6)])
def large_vocabulary(x, h, embed, score, table):
    choice = (h @ score + x[:, :1]).argmax(1) * 600
    return choice, (h + x @ embed + 30 * F.embedding(choice, table, padding_idx=600)).tanh()


@cell([(), ()], [(), (2,)])
def buckets(x, snow, soil, melt, rates):
    melted = torch.minimum(snow, x[:, 0].relu() * melt.exp())
    soil = soil + melted + x[:, 1].square()
    flow = soil * rates[0].sigmoid() + (soil * rates[1]).tanh()
    return flow, snow + x[:, 2].abs() - melted, soil - flow


@cell([(2,), (2, 2)], [(2, 2), (2,)])
def tiny_matrices(x, mean, spread, move, bias):
    spread = (move @ spread @ move.T + mean[:, :, None] * mean[:, None]).tanh()
    mean = F.linear(mean, move, bias) + (spread @ x[:, :2, None])[..., 0]
    return mean.logsumexp(1), mean.sin(), spread
