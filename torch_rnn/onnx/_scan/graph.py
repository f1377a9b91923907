"""A graph of ONNX's nodes, in a form that can be copied into that of either exporter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

TYPE_CODES = {torch.float32: 1, torch.int64: 7, torch.bool: 9, torch.float16: 10, torch.float64: 11, torch.bfloat16: 16}


@dataclass(eq=False)
class Value:
    """Those that enter or leave a graph or a Scan have a type. A size of None is that of the steps or the batch."""

    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None


class Constant(NamedTuple):
    numbers: Any  # one, or a list
    dtype: torch.dtype


class Node(NamedTuple):
    operator: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    attributes: dict[str, Any]  # numbers, lists of them, a word, a Constant or a Graph


@dataclass(eq=False)
class Graph:
    dtype: torch.dtype  # in which it computes
    opset: int
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    _added: dict[Any, list[Value]] = field(default_factory=dict)

    def add_many(self, operator: str, count: int, *given: Value | float | list[int], **attributes: Any) -> list[Value]:
        """A number stands for a constant of the graph's dtype, and a list for one of int64. No node is added twice."""
        inputs = [each if isinstance(each, Value) else self.constant(each) for each in given]
        key = operator, *inputs, repr(attributes)
        if key not in self._added:
            self._added[key] = [Value() for _ in range(count)]
            self.nodes.append(Node(operator, inputs, self._added[key], attributes))
        return self._added[key]

    def add(self, operator: str, *inputs: Value | float | list[int], **attributes: Any) -> Value:
        return self.add_many(operator, 1, *inputs, **attributes)[0]

    def constant(self, numbers: float | list[int]) -> Value:
        # A number gets an axis, or the TorchScript exporter might choose another dtype for it.
        is_list = isinstance(numbers, list)
        return self.add(
            "Constant", value=Constant(numbers, torch.int64) if is_list else Constant([numbers], self.dtype)
        )

    def index(self, number: int) -> Value:
        return self.add("Constant", value=Constant(number, torch.int64))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self.add("Cast", value, to=TYPE_CODES[dtype])

    def join(self, values: Sequence[Value]) -> Value:
        return values[0] if len(values) == 1 else self.add("Concat", *values, axis=-1)

    def reduce(self, operator: str, value: Value, keepdims: int) -> Value:
        """Over the last axis."""
        if self.opset >= 18 or operator == "ReduceSum":
            return self.add(operator, value, [-1], keepdims=keepdims)
        return self.add(operator, value, axes=[-1], keepdims=keepdims)

    def give(self, value: Value, dtype: torch.dtype, shape: tuple[int | None, ...]) -> None:
        """Adds an output. Each must come from a node of this graph, and from no other output's."""
        if value in self.outputs or not any(value in node.outputs for node in self.nodes):
            self.nodes.append(Node("Identity", [value], [value := Value()], {}))
        value.dtype, value.shape = dtype, shape
        self.outputs.append(value)

    def prune(self) -> set[Value]:
        """Drops the nodes that lead to no output, such as those for backward. Returns the values that are used."""
        used, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs):
                kept.append(node)
                used.update(node.inputs, node.attributes["body"].captured() if "body" in node.attributes else ())
        self.nodes = kept[::-1]
        return used

    def captured(self) -> list[Value]:
        """The values that a body takes from the graph around it."""
        own = {*self.inputs, *(each for node in self.nodes for each in node.outputs)}
        return list(dict.fromkeys(each for node in self.nodes for each in node.inputs if each not in own))
