"""A step's pointwise operations as ONNX's operators, with torch's results at infinities and NaN too."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_rnn.onnx._scan.graph import TYPE_CODES, Graph, Value


class Operation(NamedTuple):
    arity: int
    write: Callable[..., Value]  # takes the graph and the arguments


def _plain(operator: str, arity: int, **attributes: int) -> Operation:
    return Operation(arity, lambda graph, *arguments: graph.add(operator, *arguments, **attributes))


def _rounding(dtype: torch.dtype) -> Operation:
    def write(graph: Graph, a: Value) -> Value:
        if dtype == graph.dtype:
            return a
        return graph.cast(graph.add("Cast", a, to=TYPE_CODES[dtype]), graph.dtype)

    return Operation(1, write)


def _sign(graph: Graph, a: Value) -> Value:
    """ONNX leaves the sign of NaN open, and torch's is 0."""
    return graph.add("Where", graph.add("IsNaN", a), 0.0, graph.add("Sign", a))


def _expm1(graph: Graph, a: Value) -> Value:
    """tanh(a / 2) (eᵃ + 1), in which nothing cancels."""
    return graph.add("Mul", graph.add("Tanh", graph.add("Mul", a, 0.5)), graph.add("Add", graph.add("Exp", a), 1.0))


def _log1p(graph: Graph, a: Value) -> Value:
    """Near 0, what rounding took from 1 + a is added again, times the logarithm's slope."""
    total = graph.add("Add", a, 1.0)
    lost = graph.add("Div", graph.add("Sub", a, graph.add("Sub", total, 1.0)), total)
    is_small = graph.add("Less", graph.add("Abs", a), 0.5)
    return graph.add("Add", graph.add("Log", total), graph.add("Where", is_small, lost, 0.0))


def _trunc(graph: Graph, a: Value) -> Value:
    return graph.add("Where", graph.add("Less", a, 0.0), graph.add("Ceil", a), graph.add("Floor", a))


def _atan2(graph: Graph, a: Value, b: Value) -> Value:
    def has_minus(value: Value) -> Value:  # as -0 has
        return graph.add("Less", graph.add("Add", value, graph.add("Reciprocal", value)), 0.0)

    rise, run = graph.add("Abs", a), graph.add("Abs", b)
    # 0 / 0 counts as 0, and ∞ / ∞ as 1.
    slope = graph.add("Where", graph.add("Equal", rise, run), graph.add("Sign", rise), graph.add("Div", rise, run))
    angle = graph.add("Atan", slope)
    angle = graph.add("Where", has_minus(b), graph.add("Sub", math.pi, angle), angle)
    return graph.add("Where", has_minus(a), graph.add("Neg", angle), angle)


def _sigmoid_grad(graph: Graph, a: Value, b: Value) -> Value:
    return graph.add("Mul", graph.add("Mul", a, graph.add("Sub", 1.0, b)), b)


def _tanh_grad(graph: Graph, a: Value, b: Value) -> Value:
    return graph.add("Mul", a, graph.add("Sub", 1.0, graph.add("Mul", b, b)))


def _differs(graph: Graph, a: Value, b: Value | float) -> Value:
    return graph.add("Not", graph.add("Equal", a, b))


_SAME_NAME = "neg abs sqrt exp log sin cos tan tanh sigmoid erf atan asin acos sinh cosh asinh acosh atanh floor ceil"
# These give bools, and `where` takes one.
COMPARISONS = {
    "lt": _plain("Less", 2),
    "le": _plain("LessOrEqual", 2),
    "eq": _plain("Equal", 2),
    "ne": Operation(2, _differs),
}
OPERATIONS = {
    **{name: _plain(name.title(), 1) for name in (*_SAME_NAME.split(), "round", "relu")},
    **{name: _plain(name.title(), 2) for name in ("add", "sub", "mul", "div", "pow")},
    **{f"to_{name}": _rounding(getattr(torch, name)) for name in ("float32", "float16", "bfloat16")},
    **COMPARISONS,
    "minimum": _plain("Min", 2),
    "maximum": _plain("Max", 2),
    "fmod": _plain("Mod", 2, fmod=1),
    "where": _plain("Where", 3),
    "sign": Operation(1, _sign),
    "expm1": Operation(1, _expm1),
    "log1p": Operation(1, _log1p),
    "erfc": Operation(1, lambda graph, a: graph.add("Sub", 1.0, graph.add("Erf", a))),
    "trunc": Operation(1, _trunc),
    "atan2": Operation(2, _atan2),
    "sigmoid_grad": Operation(2, _sigmoid_grad),
    "tanh_grad": Operation(2, _tanh_grad),
}
