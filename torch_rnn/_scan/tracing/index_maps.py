"""Builds a graph from *index maps*: integer tensors that name the unit and the row of each element of a real one.

Whatever only moves elements is simply done to the index maps. So every way of slicing, joining and reshaping is
understood, and any operation that would mix rows shows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rnn._scan.graph import (
    CPU,
    Assertion,
    Columns,
    Constant,
    Graph,
    Level,
    Node,
    Operand,
    Pointwise,
    Product,
    Reduction,
    Unsupported,
    Weight,
    leaves_in,
    replace_in,
)
from torch_rnn._scan.lowering.integers import wrapped
from torch_rnn._torch.dispatcher import bind
from torch_rnn._torch.recording import name_of

aten = torch.ops.aten

# An element of an index map is its column times this, plus its row.
ROW_BITS = 20
ROWS = 1 << ROW_BITS
ANY_ROW = ROWS - 1  # a weight's
MOST_UNITS = 1 << 18
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


def converted(number: float, dtype: torch.dtype) -> float:
    """What a tensor of the dtype makes of a Python number."""
    if dtype.is_floating_point:
        return torch.tensor(number, dtype=torch.float64, device=CPU).to(dtype).item()
    return int(number != 0) if dtype == torch.bool else wrapped(int(number), dtype)


def check_width(what: str, units: int) -> None:
    if units > MOST_UNITS:
        raise Unsupported(f"{what} has {units} numbers for each row, and the limit is {MOST_UNITS}")


def common_dtype(name: str, arguments: dict[str, Any], result: torch.dtype) -> torch.dtype | None:
    """In which a pointwise operator takes its operands, which are index maps, weights and numbers."""
    if name not in COMPARISONS:
        return None if name == "_to_copy" or result == torch.bool else result

    def like(each: IndexMap | Weight) -> Tensor:
        return torch.empty([0] * bool(each.shape if isinstance(each, Weight) else each.ids.shape), dtype=each.dtype)

    return torch.result_type(*replace_in(list(arguments.values()), (IndexMap, Weight), like))


class IndexMap:
    """`dtype` is the real tensor's."""

    def __init__(self, ids: Tensor, dtype: torch.dtype) -> None:
        self.ids, self.dtype = ids, dtype

    def moved(self, move: Any) -> "IndexMap":
        return IndexMap(move(self.ids), self.dtype)

    def settled(self) -> "IndexMap":
        """Each constant among rows joins the row that lies beside it, along the axes on which the row never changes."""
        rows = self.ids & ANY_ROW
        if not (is_free := rows == ANY_ROW).any():
            return self
        known = rows.masked_fill(is_free, -1)
        axes = [
            axis for axis in range(rows.dim()) if ((rows.amin(axis) == (last := known.amax(axis))) | (last == -1)).all()
        ]
        return IndexMap(self.ids - rows + rows.amin(axes, True).where(is_free, rows), self.dtype) if axes else self


class Rows:
    """How some index maps of one shape fall into rows, along all axes but the last `inner` ones."""

    def __init__(self, batch: int, maps: Sequence[Tensor], what: str, inner: int = 0) -> None:
        self.batch, self.what = batch, what
        self.shape = maps[0].shape[: maps[0].dim() - inner]
        rows = [(each & ANY_ROW).reshape(self.shape.numel(), -1) for each in maps]
        least = [each.amin(1) if each.shape[1] > 1 else each[:, 0] for each in rows]
        self.rows = functools.reduce(torch.minimum, least)
        self.count = len(self.rows) // batch  # of the outer elements in a row
        in_order = torch.arange(batch).view(-1, 1).expand(-1, self.count).flatten()
        self._order = None if torch.equal(self.rows, in_order) else self.rows.argsort(stable=True)
        are_apart = all(((each == self.rows[:, None]) | (each == ANY_ROW)).all() for each in rows)
        if not (are_apart and (self._order is None or torch.equal(self.rows[self._order], in_order))):
            raise Unsupported(f"{what} mixes the rows of the batch")

    @property
    def order(self) -> Tensor:
        """The outer elements, row by row."""
        return torch.arange(len(self.rows)) if self._order is None else self._order

    def first_row(self, ids: Tensor) -> Tensor:
        """[count, inner elements], as columns. All rows must be alike."""
        ids = ids if self._order is None else ids.reshape(len(self.rows), -1)[self._order]
        columns = ids.reshape(self.batch, self.count, -1) >> ROW_BITS
        if not torch.equal(columns[1:], columns[:-1]):
            raise Unsupported(f"{self.what} treats the rows of the batch differently")
        return columns[0]

    def columns(self, ids: Tensor) -> Columns:
        check_width(self.what, ids.numel() // self.batch)
        return tuple(self.first_row(ids).flatten().tolist())

    def index_map(self, node: Node, inner: Sequence[int] = ()) -> IndexMap:
        first_row = torch.arange(node.first * ROWS, (node.first + node.width) * ROWS, ROWS)
        ids = (first_row + torch.arange(self.batch).view(-1, 1)).view(len(self.rows), -1)
        if self._order is not None:
            ids = torch.empty_like(ids).index_copy_(0, self._order, ids)
        return IndexMap(ids.view((*self.shape, *inner)), node.dtype)


class GraphBuilder:
    def __init__(self, batch: int, is_exact: bool, padded_size: int | None = None) -> None:
        """`is_exact` says that the batch is the call's own. Any other is a prime that divides no other size."""
        self.graph, self.batch, self.is_exact, self.padded_size = Graph(), batch, is_exact, padded_size
        self.where = ""  # of the operator at hand
        self._detached: dict[Node, Node] = {}

    def add(self, node: Any, *weights: Weight | None) -> Any:
        """A floating node has a gradient if anything that it uses has."""
        used = [*self.graph.nodes_in(*node.operands), *filter(None, weights)]
        node.differentiable = node.dtype.is_floating_point and any(each.differentiable for each in used)
        node.where = self.where
        return self.graph.add(node)

    def weight(self, function: Any, *arguments: Any, shape: Sequence[int], dtype: Any = None, **more: Any) -> Weight:
        used = leaves_in((arguments, more), Weight)
        name = name_of(function) if hasattr(function, "overloadpacket") else getattr(function, "__name__", "view")
        size = torch.Size(shape)
        node = Weight(
            name=name,
            width=size.numel(),
            dtype=dtype or used[0].dtype,
            shape=size,
            function=function,
            arguments=arguments,
            **more,
        )
        self.add(node, *used)
        return node

    def filled(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Weight:
        keywords = {"dtype": dtype, "device": CPU}
        constant = converted(value, dtype)
        return self.weight(torch.full, shape, value, shape=shape, dtype=dtype, keywords=keywords, constant=constant)

    def constant(self, value: float, dtype: torch.dtype) -> IndexMap:
        return self.of_weight(self.filled((), value, dtype))

    def of_weight(self, node: Weight) -> IndexMap:
        return IndexMap(torch.arange(node.first, node.first + node.width).view(node.shape) * ROWS + ANY_ROW, node.dtype)

    def of_source(self, node: Node, shape: Sequence[int]) -> IndexMap:
        """`shape` has the batch first."""
        ids = torch.arange(node.first, node.first + node.width) * ROWS + torch.arange(self.batch)[:, None]
        return IndexMap(ids.view(shape), node.dtype)

    def batch_axis(self, shape: Sequence[int]) -> int | None:
        """Of a new tensor. A wrong guess makes some operation seem to mix the rows."""
        if self.is_exact:
            return next((axis for axis, size in enumerate(shape) if size == self.batch), None)
        return next((axis for axis, size in enumerate(shape) if size > 0 and size % self.batch == 0), None)

    def with_rows(self, weight: IndexMap, shape: Sequence[int]) -> IndexMap:
        """Spreads a weight over a shape that has the batch."""
        axis = self.batch_axis(shape)
        assert axis is not None
        rows = torch.arange(shape[axis]) // (shape[axis] // self.batch)
        return IndexMap(
            (weight.ids - ANY_ROW).expand(shape) + rows.view(-1, *[1] * (len(shape) - axis - 1)), weight.dtype
        )

    def detached_node(self, node: Node) -> Node:
        if not node.differentiable:
            return node
        if node not in self._detached:
            if isinstance(node, Weight):
                twin: Node = self.weight(aten.detach.default, node, shape=node.shape)
            else:
                twin = self.graph.detached(node.columns)
            twin.differentiable = False
            self._detached[node] = twin
        return self._detached[node]

    def nodes_in(self, index_map: IndexMap) -> list[Node]:
        columns = index_map.ids >> ROW_BITS
        if columns.numel() > 0:
            first, last = (self.graph.node_of(int(each)) for each in columns.aminmax())
            if first is last:
                return [first]
        return self.graph.nodes_in(tuple(columns.unique().tolist()))

    def detached(self, index_map: IndexMap) -> IndexMap:
        ids = index_map.ids
        for node in self.nodes_in(index_map):
            if (twin := self.detached_node(node)) is not node:
                columns = index_map.ids >> ROW_BITS
                ids = ids + ((columns >= node.first) & (columns < node.first + node.width)) * (
                    (twin.first - node.first) * ROWS
                )
        return IndexMap(ids, index_map.dtype)

    def apply(self, operator: Any, *arguments: Any, dtype: torch.dtype | None = None, **keywords: Any) -> IndexMap:
        """A pointwise operator. The result has the dtype of the first index map, unless one is given."""
        return self.pointwise(operator, bind(operator, arguments, keywords), dtype)

    def pointwise(self, operator: Any, arguments: dict[str, Any], dtype: torch.dtype | None) -> IndexMap:
        maps, name = leaves_in(arguments, IndexMap), name_of(operator)
        dtype = dtype or maps[0].dtype
        spread = torch.broadcast_tensors(*(each.ids for each in maps))
        rows, numbers = Rows(self.batch, spread, name), iter(range(len(maps)))
        node = Pointwise(
            name=name,
            width=rows.count,
            dtype=dtype,
            operands=tuple(map(rows.columns, spread)),
            level=Level.CONTEXT,
            operator=operator,
            arguments=replace_in(arguments, IndexMap, lambda _: Operand(next(numbers))),
            common=common_dtype(name, arguments, dtype),
        )
        return rows.index_map(self.add(node))

    def raise_where(self, flags: IndexMap, error: type[Exception], message: str, *, is_cells_own: bool = False) -> None:
        """The call raises if any of these bools is true in a step."""
        columns = tuple(dict.fromkeys(Rows(self.batch, [flags.ids], "a check").columns(flags.ids)))
        node = Reduction(name="amax", width=1, dtype=torch.bool, operands=(columns,), level=Level.STATE, groups=1)
        self.graph.assertions.append(Assertion(self.add(node), error, f"Scan: {message} ({self.where})", is_cells_own))

    def reduce(self, kind: str, index_map: IndexMap, axes: Sequence[int], keep: bool = True, **more: Any) -> IndexMap:
        """`keep` leaves an axis of size 1 for each that is reduced to one number."""
        axes = sorted(axis % index_map.ids.dim() for axis in axes)
        last = list(range(index_map.ids.dim() - len(axes), index_map.ids.dim()))
        ids = index_map.ids.movedim(axes, last)
        rows, shrinks = (
            Rows(self.batch, [ids], kind.replace("_", " "), len(axes)),
            kind in ("sum", "amax", "max", "argmax"),
        )
        columns = rows.columns(ids)
        node = Reduction(
            name=kind,
            width=rows.count if shrinks else len(columns),
            dtype=more.pop("dtype", index_map.dtype),
            operands=(columns,),
            level=Level.CONTEXT,
            groups=rows.count,
            **more,
        )
        self.add(node, node.gain, node.shift)
        if shrinks and not keep:
            return rows.index_map(node)
        return rows.index_map(node, [1] * len(axes) if shrinks else ids.shape[last[0] :]).moved(
            lambda each: each.movedim(last, axes)
        )

    def product(
        self, vectors: IndexMap, matrices: Weight | IndexMap, bias: Weight | None, dtype: torch.dtype
    ) -> IndexMap:
        """[groups, count, depth] times weights [groups, depth, units]. A `Weight` may lack the first axis."""
        rows = Rows(self.batch, [vectors.ids], "a matrix product", 1)
        _, count, depth = vectors.ids.shape
        used = rows.order.view(self.batch, -1) // count  # each vector's matrix
        if isinstance(matrices, Weight):
            if not (used == used[0]).all():
                raise Unsupported("a matrix product has other weights for each row of the batch")
            units, matrix = matrices.shape[-1], self._transposed(matrices, used[0].tolist())
        else:
            columns = matrices.ids // ROWS
            if not all(torch.equal(columns[each], columns[used[0]]) for each in used[1:]):
                raise Unsupported("a matrix product has other weights for each row of the batch")
            units = columns.shape[-1]
            matrix = self._taken(columns[used[0]].transpose(1, 2), (rows.count * units, depth))
        if bias is not None and rows.count > 1:
            bias = self.weight(Tensor.repeat, bias, rows.count, shape=[rows.count * units])
        node = Product(
            name="product",
            width=rows.count * units,
            dtype=dtype,
            operands=(rows.columns(vectors.ids),),
            level=Level.CONTEXT,
            matrix=matrix,
            bias=bias,
            blocks=rows.count,
        )
        return rows.index_map(self.add(node, matrix, bias), [units])

    def _transposed(self, matrices: Weight, used: list[int]) -> Weight:
        *groups, depth, units = matrices.shape
        if not groups and len(used) == 1:
            if matrices.function is aten.t.default:
                return matrices.arguments[0]  # type: ignore[no-any-return]
            return self.weight(aten.t.default, matrices, shape=(units, depth))
        chosen = slice(None) if groups and used == list(range(groups[0])) else Constant(torch.tensor(used))

        def stack_blocks(tensor: Tensor, chosen: Any) -> Tensor:
            return tensor.reshape(-1, depth, units)[chosen].transpose(1, 2).reshape(-1, depth)

        return self.weight(stack_blocks, matrices, chosen, shape=(len(used) * units, depth))

    def _taken(self, columns: Tensor, shape: tuple[int, int]) -> Weight:
        """These units of one weight."""
        node = self.graph.node_of(int(columns.min()))
        if not isinstance(node, Weight) or node is not self.graph.node_of(int(columns.max())):
            raise Unsupported("a matrix product has weights that are joined after they are spread over the batch")
        index = columns - node.first
        start = int(index[0, 0, 0])
        strides = [
            int(index.select(axis, min(1, size - 1)).flatten()[0]) - start for axis, size in enumerate(index.shape)
        ]
        fits = (
            min(strides) >= 0
            and start + sum(a * (b - 1) for a, b in zip(strides, index.shape, strict=True)) < node.width
        )
        is_view = fits and torch.equal(torch.arange(node.width).as_strided(index.shape, strides, start), index)

        sizes = index.shape

        def take_blocks(tensor: Tensor, places: Tensor | None) -> Tensor:
            flat = tensor.contiguous().view(-1)
            return (flat[start:].as_strided(sizes, strides) if places is None else flat[places]).reshape(shape)

        return self.weight(take_blocks, node, None if is_view else Constant(index), shape=shape)
