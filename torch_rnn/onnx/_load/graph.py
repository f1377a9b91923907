"""Walks an ONNX model's graphs and functions, and computes those of their values that are constant."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from torch_rnn.onnx._load.constants import OPERATORS, Call
from torch_rnn.onnx._load.file import Array, File

_DEEPEST = 64  # subgraphs and function calls within each other
_MOST_CALLED = 200_000  # nodes and names that function calls add, since a small file can nest them without end
# What NumPy and the operators raise for inputs and attributes that make no sense.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Value(NamedTuple):
    scope: "Scope"  # where the name is used
    name: str


class Scope:
    """The names of one graph, or of one call of a function."""

    def __init__(self, outer: "Scope | None", arguments: Mapping[str, onnx.AttributeProto], depth: int) -> None:
        if depth > _DEEPEST:
            raise ValueError(f"subgraphs or functions are nested more than {_DEEPEST} deep")
        self.outer, self.arguments, self.depth = outer, arguments, depth
        # A stored tensor, a Node, another Value, or None for an input.
        self.sources: dict[str, Any] = {}
        self.absent = {""}

    def find(self, name: str) -> Value:
        """The same value in the scope that defines it."""
        if name in self.sources:
            return Value(self, name)
        if self.outer is None:
            raise ValueError(f"nothing defines the value {name!r}")
        return self.outer.find(name)

    def is_within(self, other: "Scope") -> bool:
        return self is other or (self.outer is not None and self.outer.is_within(other))

    def is_absent(self, name: str) -> bool:
        if name in self.absent:
            return True
        return name not in self.sources and self.outer is not None and self.outer.is_absent(name)


class Node:
    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope = proto, scope
        self.branches: dict[str, list[Value]] = {}  # the outputs of each subgraph

    def __str__(self) -> str:
        return f"the {self.proto.op_type} node {self.proto.name or next(filter(None, self.proto.output), '')!r}"

    def inputs(self) -> list[Value | None]:
        return [None if self.scope.is_absent(name) else Value(self.scope, name) for name in self.proto.input]

    def attribute_protos(self) -> dict[str, onnx.AttributeProto]:
        """Inside a function, an attribute may stand for one of the call's."""
        found = {
            each.name: self.scope.arguments.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in self.proto.attribute
        }
        return {name: each for name, each in found.items() if each is not None}

    def attributes(self) -> dict[str, Any]:
        return {name: _decoded(onnx.helper.get_attribute_value(each)) for name, each in self.attribute_protos().items()}


def _unchanged_by_loop(loop: Node, body: onnx.GraphProto) -> dict[str, Value]:
    """The body's inputs that it hands on as they came. Converters pass weights into a loop this way."""
    copies = {each.output[0]: each.input[0] for each in body.node if each.op_type == "Identity" and each.input}
    carried = zip(loop.inputs()[2:], body.input[2:], body.output[1:], strict=False)
    return {old.name: first for first, old, new in carried if first and old.name in (new.name, copies.get(new.name))}


class Model:
    def __init__(self, file: File) -> None:
        self.file, self._called = file, 0
        self._functions = {(each.domain, each.name, each.overload): each for each in file.model.functions}
        self._arrays: dict[Value, Array] = {}
        # In graph order. Those of a subgraph or a function follow the node that holds or calls it.
        self.nodes = list(self._walk_graph(file.model.graph, Scope(None, {}, 0), called=False))

    def _walk_graph(self, graph: onnx.GraphProto, scope: Scope, called: bool) -> Iterator[Node]:
        self._count(called * (1 + len(graph.input) + len(graph.initializer) + len(graph.sparse_initializer)))
        inputs = {each.name: scope.sources.get(each.name) for each in graph.input}
        stored = {each.name: each for each in graph.initializer}
        sparse = {each.values.name: each for each in graph.sparse_initializer}
        # An initializer is the default of the model's input of that name. A subgraph's inputs are always given.
        scope.sources = {**stored, **sparse, **inputs} if scope.outer else {**inputs, **stored, **sparse}
        yield from self._walk_nodes(graph, scope, called)

    def _walk_nodes(self, body: onnx.GraphProto | onnx.FunctionProto, scope: Scope, called: bool) -> Iterator[Node]:
        for proto in body.node:
            self._count(called * (1 + len(proto.input) + len(proto.output) + len(proto.attribute)))
            node = Node(proto, scope)
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                yield from self._walk_call(node, function)
                continue
            scope.sources.update(dict.fromkeys(proto.output, node))
            yield node
            for name, attribute in node.attribute_protos().items():
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    inner = Scope(scope, scope.arguments, scope.depth + 1)
                    if is_standard(proto) and proto.op_type == "Loop":
                        inner.sources = _unchanged_by_loop(node, graph)
                    node.branches[name] = [Value(inner, each.name) for each in graph.output]
                    yield from self._walk_graph(graph, inner, called)

    def _walk_call(self, node: Node, function: onnx.FunctionProto) -> Iterator[Node]:
        self._count(len(function.input) + len(function.attribute_proto))
        defaults = {each.name: each for each in function.attribute_proto}
        inner = Scope(None, defaults | node.attribute_protos(), node.scope.depth + 1)
        inner.sources = {name: value for name, value in zip(function.input, node.inputs(), strict=False) if value}
        inner.absent |= set(function.input) - set(inner.sources)
        for outside, inside in zip(node.proto.output, function.output, strict=False):
            node.scope.sources[outside] = Value(inner, inside)
        yield from self._walk_nodes(function, inner, called=True)

    def _count(self, items: int) -> None:
        self._called += items
        if self._called > _MOST_CALLED:
            raise ValueError(f"the model's functions expand to more than {_MOST_CALLED:,} nodes and names")

    def constant(self, value: Value) -> Array:
        """Keeps a stack of its own, because a chain of nodes may be deeper than Python's."""
        first = value.scope.find(value.name)
        if first in self._arrays:
            return self._arrays[first]
        pending = {first: self._compute(first)}
        while pending:
            needed = next(next(reversed(pending.values())), None)
            if needed is None:
                pending.popitem()
            elif (needed := needed.scope.find(needed.name)) in pending:
                raise ValueError(f"the value {needed.name!r} depends on itself")
            elif needed not in self._arrays:
                pending[needed] = self._compute(needed)
        return self._arrays[first]

    def _known(self, value: Value) -> Array:
        return self._arrays[value.scope.find(value.name)]

    def _compute(self, value: Value) -> Iterator[Value]:
        """Yields each value that it needs first."""
        source = value.scope.sources[value.name]
        if source is None:
            raise ValueError(f"it is not constant, since it depends on the input {value.name!r}")
        if isinstance(source, Node) and is_standard(source.proto) and source.proto.op_type == "If":
            condition = Value(source.scope, source.proto.input[0])
            yield condition
            branch = source.branches["then_branch" if self._known(condition).item() else "else_branch"]
            source = branch[list(source.proto.output).index(value.name)]
        if isinstance(source, Value):
            yield source
            self._arrays[value] = self._known(source)
        elif isinstance(source, Node):
            yield from filter(None, source.inputs())
            self._run(source)
        else:
            self._arrays[value] = self.file.array(source)

    def _run(self, node: Node) -> None:
        operator = OPERATORS.get(node.proto.op_type) if is_standard(node.proto) else None
        if operator is None:
            raise ValueError(f"it comes from {node}, which is not among the operators that are evaluated as constants")
        inputs = [each and self._known(each) for each in node.inputs()]
        try:
            with np.errstate(all="ignore"):
                results = operator(Call(inputs, node.attributes(), len(node.proto.output), self.file))
            for name, array in zip(node.proto.output, results if isinstance(results, list) else [results], strict=True):
                self._arrays[Value(node.scope, name)] = np.asarray(array)
        except MALFORMED as error:
            detail = f"the attribute {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"in {node}, {detail}") from error
