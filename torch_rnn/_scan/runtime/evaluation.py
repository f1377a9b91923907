"""Computes nodes of a graph with torch, under ordinary autograd."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_rnn._scan.graph import (
    CPU,
    Columns,
    Constant,
    Custom,
    Graph,
    Level,
    Node,
    Opaque,
    Operand,
    Pointwise,
    Product,
    Reduction,
    Weight,
    as_range,
    closure,
    replace_in,
)
from torch_rnn._scan.lowering.views import view_of
from torch_rnn._torch import recording

Take = Callable[[Tensor], Tensor]

_LEAST_PERMUTED = 32  # units


def whole(tensor: Tensor) -> Tensor:
    return tensor


def _taking_by_axes(units: Columns, size: int) -> Take | None:
    """Of the last axis, as slices and a permutation of finer ones. There `index_select` is ten times as slow."""
    if len(units) < _LEAST_PERMUTED or (view := view_of(units)) is None or min(view.strides) < 1:
        return None
    strides = sorted({*view.strides, 1}, reverse=True)
    counts = dict(zip(view.strides, view.sizes, strict=True))
    shape = [outer // inner for outer, inner in itertools.pairwise([size, *strides])]
    if len(counts) < len(view.strides) or math.prod(shape) != size:
        return None
    starts = [view.first // stride % extent for stride, extent in zip(strides, shape, strict=True)]
    slices = [slice(start, start + counts.get(stride, 1)) for start, stride in zip(starts, strides, strict=True)]
    if any(each.stop > extent for each, extent in zip(slices, shape, strict=True)):
        return None
    order = [strides.index(each) for each in dict.fromkeys([*view.strides, 1])]

    def take(tensor: Tensor) -> Tensor:
        leading = tensor.dim() - 1
        taken = tensor.reshape(*tensor.shape[:-1], *shape)[(*[slice(None)] * leading, *slices)]
        return taken.permute(*range(leading), *(leading + each for each in order)).flatten(leading)

    return take


def taking(units: Columns, size: int, axis: int = -1) -> Take:
    """These indices along an axis of that size, as a view if they allow one."""
    if len(units) > 1 and len(set(units)) == 1:
        first = taking(units[:1], size, axis)
        return lambda tensor: first(tensor).expand(
            *[len(units) if each == axis % tensor.dim() else -1 for each in range(tensor.dim())]
        )
    if (evenly := as_range(units)) is None:
        if axis == -1 and (take := _taking_by_axes(units, size)):
            return take
        with recording.real_tensors():
            index = Constant(torch.tensor(units, device="cpu"))
        return lambda tensor: tensor.index_select(axis, index.on(tensor.device))
    where = (*([...] if axis < 0 else [slice(None)] * axis), slice(evenly.start, evenly.stop, evenly.step))
    return whole if len(evenly) == size else operator.itemgetter(where)


class Selection:
    """How to get some columns from their nodes."""

    def __init__(self, graph: Graph, columns: Columns) -> None:
        self.runs = [(node, taking(units, node.width)) for node, units in graph.runs(columns)]
        self.level = graph.level_of(columns)


class Selections(dict[int, Selection]):
    """By the id of a tuple that the graph or the step holds: hashing a long one takes longer than a whole call."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def of(self, columns: Columns) -> Selection:
        if id(columns) not in self:
            self[id(columns)] = Selection(self.graph, columns)
        return self[id(columns)]


class Weights(dict[Weight, Tensor]):
    """Each is computed when it is first asked for."""

    def __init__(self, graph: Graph, slots: Any, device: torch.device = CPU) -> None:
        super().__init__()
        self.slots, self.device = slots, device
        for node in graph.nodes if graph.changes_weights else ():
            if isinstance(node, Weight):
                self[node]

    def __missing__(self, node: Weight) -> Tensor:
        for each in node.lineage:
            if each not in self:
                self[each] = self.compute(each)
        return self[node]

    def compute(self, node: Weight) -> Tensor:
        if node.slot is not None:
            value: Tensor = self.slots[node.slot]
            if value.device != self.device:
                value = value.to(self.device)
        elif node.lacks_derivative:
            value = node.function(*replace_in(self.filled(node.arguments), Tensor, Tensor.detach), **node.keywords)
        elif node.is_of_first_argument:
            value = node.function(self[node.arguments[0]], *node.arguments[1:])
        else:
            arguments, keywords = self.filled((node.arguments, node.keywords))
            value = node.function(*arguments, **keywords)
        return value

    def filled(self, arguments: Any, operands: Sequence[Tensor] = ()) -> Any:
        """A node's arguments, as this call has them."""

        def of_this_call(each: Any) -> Any:
            if isinstance(each, Operand):
                return operands[each.index]
            return (
                self[each]
                if isinstance(each, Weight)
                else each.on(self.device)
                if isinstance(each, Constant)
                else self.device
            )

        return replace_in(arguments, (Operand, Weight, Constant, torch.device), of_this_call)


class Evaluation:
    """A node's tensor is [rows..., width]. At the context's level it is [B, width], until `spread` gives it those."""

    def __init__(
        self,
        selections: Selections,
        weights: Weights,
        known: dict[Node, Tensor],
        spread: Take,
        rows: Sequence[int],
        batch: int,
    ) -> None:
        self.selections, self.weights, self.known = selections, weights, known
        self.spread, self.rows, self.batch = spread, rows, batch
        self._results: dict[int, Any] = {}  # of each call with several, by the id of the arguments that its nodes share

    def columns(self, columns: Columns, level: Level = Level.INPUT) -> Tensor:
        """With the leading axes of a level."""
        runs = []
        for node, take in self.selections.of(columns).runs:
            if isinstance(node, Weight):
                runs.append(
                    take(self.weights[node].reshape(-1)).expand(
                        *(self.rows if level > Level.CONTEXT else [self.batch]), -1
                    )
                )
            else:
                value = take(self.node(node))
                runs.append(self.spread(value) if node.level == Level.CONTEXT < level else value)
        return runs[0] if len(runs) == 1 else torch.cat(runs, -1)

    def node(self, node: Node) -> Tensor:
        if node not in self.known:
            for each in sorted(closure([node], self._unknown_operands), key=lambda each: each.first):
                operands = [self.columns(columns, each.level) for columns in each.operands]
                self.known[each] = self._compute(each, operands).to(each.dtype)
        return self.known[node]

    def _unknown_operands(self, node: Node) -> list[Node]:
        used = [each for columns in node.operands for each, _ in self.selections.of(columns).runs]
        return [each for each in used if each not in self.known and not isinstance(each, Weight)]

    def _compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        if isinstance(node, Pointwise):
            if node.common is not None:  # an operand that had no axes has them here, and would widen the result
                operands = [
                    each if each.dtype in (torch.bool, node.common) else each.to(node.common) for each in operands
                ]
            if node.lacks_derivative:  # it would raise at the engine's zeros too, so the program does in its place
                operands = list(map(Tensor.detach, operands))
            if node.name == "masked_fill" and isinstance(node.arguments["value"], Operand):  # which must have no axes
                return torch.where(operands[1], operands[2], operands[0])
            return node.operator(**self.weights.filled(node.arguments, operands))  # type: ignore[no-any-return]
        if isinstance(node, Product):
            x, matrix = operands[0].to(node.dtype), self.weights[node.matrix]
            bias = self.weights[node.bias] if node.bias else None
            if node.blocks == 1:
                return F.linear(x, matrix, bias)
            y = torch.einsum(
                "...bd,bud->...bu", x.unflatten(-1, (node.blocks, -1)), matrix.unflatten(0, (node.blocks, -1))
            ).flatten(-2)
            return y if bias is None else y + bias
        if isinstance(node, Reduction):
            return self._reduce(node, operands[0].unflatten(-1, (node.groups, -1))).flatten(-2)
        if isinstance(node, Custom):
            return self._custom(node, operands)
        assert isinstance(node, Opaque)
        rows = operands[0].shape[:-1]
        shaped = [each.reshape(math.prod(rows), *shape) for each, shape in zip(operands, node.shapes, strict=True)]
        results = self._results.get(id(node.arguments)) or node.operator(**self.weights.filled(node.arguments, shaped))
        if node.result is not None:
            self._results[id(node.arguments)] = results
        return (results if node.result is None else results[node.result]).reshape(*rows, node.width)  # type: ignore[no-any-return]

    def _reduce(self, node: Reduction, x: Tensor) -> Tensor:
        if node.name == "layer_norm":
            gain, shift = (
                self.weights[each].flatten().to(x.dtype) if each else None for each in (node.gain, node.shift)
            )
            return F.layer_norm(x, x.shape[-1:], gain, shift, node.epsilon)
        if node.name == "max":
            return x.max(-1, keepdim=True).values
        result: Tensor = getattr(x, node.name)(-1)
        return result if result.dim() == x.dim() else result[..., None]

    def _custom(self, node: Custom, operands: list[Tensor]) -> Tensor:
        """Its backward is made of torch's operators too, so that it can be differentiated."""
        graph, value = self.selections.graph, self.selections.graph.node_of(node.operands[0][0])
        inner: set[Node] = {node.gradient}
        if node.operands[0] == value.columns:  # a saved result has the custom derivative too
            inner.add(value)
        given = set(inner)
        inner.update(each for each in graph.ancestors(*node.shares) if inner.intersection(graph.used_by(each)))
        needed = graph.nodes_in(*node.shares, *(operand for each in inner - given for operand in each.operands))
        known = {each: self.node(each) for each in needed if each not in inner and not isinstance(each, Weight)}

        def shares_for(gradient: Tensor, result: Tensor) -> list[Tensor]:
            values = known | {each: gradient if each is node.gradient else result for each in given}
            backward = Evaluation(self.selections, self.weights, values, self.spread, self.rows, self.batch)
            return [backward.columns(each, node.level) for each in node.shares]

        return _WithGradient.apply(shares_for, *operands)  # type: ignore[no-any-return]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shares_for: Any, value: Tensor, *_: Tensor) -> Tensor:
        context.shares_for = shares_for
        context.save_for_backward(result := value.clone())
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, None, *context.shares_for(gradient, *context.saved_tensors)
