"""Between the nested arguments and results of a user's cell and flat lists of their tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_rnn._calls import Lengths
from torch_rnn._loop import Positions
from torch_rnn._torch.recording import flatten, is_fake, unflatten

_CPU = torch.device("cpu")
_SCALARS = (type(None), bool, int, float, str)


def _shapes(tensors: list[Tensor]) -> str:
    return f"shapes {[list(each.shape) for each in tensors]}"


class _Leaf:
    """Any other than a tensor. Those that are not plain values count by their identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Leaf):
            return False
        ours, theirs = self.value, other.value
        return ours is theirs or (type(ours) is type(theirs) and type(ours) in _SCALARS and ours == theirs)

    def __repr__(self) -> str:
        return repr(self.value)


def _taken_apart(value: Any, tensors: list[Tensor], others: list[Any]) -> Any:
    """None for a tensor, a `_Leaf`, or a container's kind, its keys and its items. torch's own walk is far slower."""
    kind, keys = type(value), None
    if isinstance(value, Tensor):
        return tensors.append(value)
    if kind is dict:
        keys, value = tuple(value), value.values()
    elif kind is not list and kind is not tuple and not (isinstance(value, tuple) and hasattr(kind, "_make")):
        leaves, structure = ([value], None) if kind in _SCALARS else flatten(value)
        if len(leaves) == 1 and leaves[0] is value:
            others.append(value)
            return _Leaf(value)
        kind, keys, value = None, structure, leaves  # type: ignore[assignment]
    return kind, keys, [_taken_apart(each, tensors, others) for each in value]


def _put_together(structure: Any, tensors: Iterator[Tensor]) -> Any:
    if structure is None:
        return next(tensors)
    if isinstance(structure, _Leaf):
        return structure.value
    kind, keys, parts = structure
    items = [next(tensors) if each is None else _put_together(each, tensors) for each in parts]
    if kind is None or kind is dict:
        return unflatten(items, keys) if kind is None else dict(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind(*items)


class Tree:
    """All of a nested value but its tensors."""

    def __init__(self, value: Any, tensors: list[Tensor]) -> None:
        """Appends the tensors to a list."""
        before = len(tensors)
        self.others: list[Any] = []
        self.structure = _taken_apart(value, tensors, self.others)
        self.count = len(tensors) - before

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and bool(self.structure == other.structure)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return _put_together(self.structure, iter(tensors))


class Signature(NamedTuple):
    """All that a trace depends on, other than the cell. It holds no tensor."""

    # For each tensor: what it is, the shape of a row, its dtype, and whether it takes a gradient.
    rows: list[tuple[str, tuple[int, ...], torch.dtype, bool]]
    input_tree: Tree
    state_tree: Tree
    context_tree: Tree
    device: torch.device
    has_gradients: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    is_open: bool = False  # any parameter may come to take a gradient

    def opened(self) -> "Signature":
        """For a program that is stored, and may then be trained whatever its examples were."""
        rows = [(kind, shape, dtype, dtype.is_floating_point) for kind, shape, dtype, _ in self.rows]
        return self._replace(rows=rows, has_gradients=True, is_open=True)

    @property
    def constants(self) -> list[Any]:
        return [*self.input_tree.others, *self.state_tree.others, *self.context_tree.others]


def autocast_on(device: torch.device) -> torch.dtype | None:
    kind = "cpu" if device == _CPU else device.type  # which is slow to spell out
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def initial_state(cell: Any, x: Any, batch_first: bool) -> Any:
    if not hasattr(cell, "initial_state"):
        raise ValueError(
            f"Scan: state is None, and the {type(cell).__name__} has no method initial_state(x_t) to make one"
        )
    if isinstance(x, PackedSequence):
        return cell.initial_state(
            x.data[: x.batch_sizes[0]] if x.unsorted_indices is None else x.data[x.unsorted_indices]
        )
    inputs: list[Tensor] = []
    tree = Tree(x, inputs)
    inputs = [each.transpose(0, 1) if batch_first else each for each in inputs]
    return cell.initial_state(
        tree.filled([each[0] if each.shape[0] > 0 else each.new_zeros(each.shape[1:]) for each in inputs])
    )


class Arguments:
    """A scan's arguments, checked, with time before the batch."""

    def __init__(self, cell: Any, x: Any, state: Any, context: tuple[Any, ...], batch_first: bool) -> None:
        self.inputs: list[Tensor] = []
        self.states: list[Tensor] = []
        self.contexts: list[Tensor] = []
        self.packed = x if isinstance(x, PackedSequence) else None
        self.axes = 1 if self.packed else 2  # before those of a row
        self.input_tree = Tree(x.data if self.packed else x, self.inputs)
        shapes = [each.shape[: self.axes] for each in self.inputs]
        if not shapes or len(shapes[0]) < self.axes or shapes.count(shapes[0]) < len(shapes):
            axes = "batch, steps" if batch_first else "steps, batch"
            raise ValueError(
                f"Scan: x must hold tensors that all begin with the same ({axes}), got {_shapes(self.inputs)}"
            )
        if batch_first and not self.packed:
            self.inputs = [each.transpose(0, 1) for each in self.inputs]
        self.state_tree = Tree(initial_state(cell, x, batch_first) if state is None else state, self.states)
        if not self.packed:
            rows = self.inputs[0].shape[1]
        else:  # under a trace, the operator compares the two when it runs
            rows = self.states[0].shape[0] if is_fake(x.data) else int(x.batch_sizes[0])
        self.batch, self.batch_first = rows, batch_first
        if not self.states or any(each.shape[:1] != (rows,) for each in self.states):
            raise ValueError(
                f"Scan: state must hold tensors that all begin with the batch, {rows}, got {_shapes(self.states)}"
            )
        self.context_tree = Tree(context, self.contexts)
        if any(each.shape[:1] != (rows,) for each in self.contexts):
            raise ValueError(
                f"Scan: a tensor in context must begin with the batch, {rows}, got {_shapes(self.contexts)}. "
                "The cell itself can hold one that all rows share"
            )

    def positions(self, reverse: bool, lengths: Lengths, mask: Any, reset: Any) -> Positions:
        return Positions(self.inputs[0], self.packed, self.batch_first, reverse, lengths, mask, reset, self.batch)

    def signature(self) -> Signature:
        rows: list[Any] = [("INPUT", each.shape[self.axes :], each.dtype, each.requires_grad) for each in self.inputs]
        rows += [("STATE", each.shape[1:], each.dtype, True) for each in self.states]
        rows += [("CONTEXT", each.shape[1:], each.dtype, each.requires_grad) for each in self.contexts]
        if is_fake(self.inputs[0]):  # only the steps and the batch stay symbols
            rows = [(kind, torch.Size(map(int, shape)), *rest) for kind, shape, *rest in rows]
        device = self.inputs[0].device
        modes = torch.is_grad_enabled(), autocast_on(device), torch.get_default_dtype()
        return Signature(rows, self.input_tree, self.state_tree, self.context_tree, device, *modes)


def nested_results(results: list[Any], output: Tree, state: Tree, x: Any, batch_first: bool) -> tuple[Any, Any]:
    """From the outputs' sequences and the final states, to what a scan of `x` returns."""
    count = len(results) - state.count
    outputs = results[:count]
    if isinstance(x, PackedSequence):
        outputs = [PackedSequence(each, *x[1:]) for each in outputs]
    elif batch_first:
        outputs = [each.transpose(0, 1) for each in outputs]
    return output.filled(outputs), state.filled(results[count:])


class CellCall:
    """Calls a cell with lists of tensors. It holds no tensor, and remembers the structure of the last results."""

    def __init__(self, cell: Any, trees: Arguments | Signature) -> None:
        self.cell, self.input_tree, self.context_tree = cell, trees.input_tree, trees.context_tree
        self.state_tree = self.output_tree = trees.state_tree

    def __call__(
        self, inputs: list[Tensor], states: list[Tensor], contexts: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        state = self.state_tree.filled(states)
        result = self.cell(self.input_tree.filled(inputs), state, *self.context_tree.filled(contexts))
        outputs: list[Tensor] = []
        nexts: list[Tensor] = []
        if isinstance(result, (tuple, list)) and len(result) == 2 and _is_like(result[1], state):
            self.output_tree, self.state_tree = Tree(result[0], outputs), Tree(_in_order_of(result[1], state), nexts)
        elif _is_like(result, state):
            self.state_tree = Tree(_in_order_of(result, state), nexts)
            self.output_tree = Tree(nexts[0], outputs)
        else:
            raise TypeError(
                f"Scan: the cell must return (y, state) or the state alone, in the state's structure, "
                f"{flatten(state)[1]}, got {flatten(result)[1]}"
            )
        return outputs, nexts


def _in_order_of(result: Any, state: Any) -> Any:
    """With each dict's keys in the state's order."""
    if type(state) is dict:
        return {name: _in_order_of(result[name], each) for name, each in state.items()}
    if type(result) in (tuple, list):
        return type(result)(map(_in_order_of, result, state))
    return result


def _is_like(result: Any, state: Any) -> bool:
    """A list may stand for a tuple."""
    if isinstance(state, dict):
        return (
            isinstance(result, dict)
            and result.keys() == state.keys()
            and all(_is_like(result[name], each) for name, each in state.items())
        )
    if isinstance(state, (tuple, list)):
        return isinstance(result, (tuple, list)) and len(result) == len(state) and all(map(_is_like, result, state))
    return (
        isinstance(result, Tensor) if isinstance(state, Tensor) else not isinstance(result, (Tensor, tuple, list, dict))
    )
