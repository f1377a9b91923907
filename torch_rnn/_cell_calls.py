"""Between the nested arguments and results of a user's cell and flat lists of their tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_rnn._torch.recording import flatten, unflatten

_SCALARS = (type(None), bool, int, float, str)


def _shapes(tensors: list[Tensor]) -> str:
    return f"shapes {[list(each.shape) for each in tensors]}"


class Tree:
    """All of a nested value but its tensors."""

    def __init__(self, value: Any, tensors: list[Tensor]) -> None:
        """Appends the tensors to a list."""
        self.structure: Any
        if isinstance(value, Tensor):  # these two save the time that torch's own function takes
            leaves, self.structure = [value], Tensor
        elif type(value) is tuple and all(isinstance(each, Tensor) for each in value):
            leaves, self.structure = list(value), tuple
        else:
            leaves, self.structure = flatten(value)
        self.leaves: list[Any] = [Tensor if isinstance(each, Tensor) else each for each in leaves]
        tensors += [each for each, mark in zip(leaves, self.leaves, strict=True) if mark is Tensor]

    def key(self) -> Any:
        """Equal for equal trees. Leaves that are not plain values count by their identity."""
        return self.structure, [(type(each), each) if type(each) in _SCALARS else id(each) for each in self.leaves]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if each is Tensor else each for each in self.leaves]
        return (
            leaves[0]
            if self.structure is Tensor
            else tuple(leaves)
            if self.structure is tuple
            else unflatten(leaves, self.structure)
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
        rows = int(x.batch_sizes[0]) if self.packed else self.inputs[0].shape[1]
        self.state_tree = Tree(self._initial_state(cell, rows) if state is None else state, self.states)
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

    def _initial_state(self, cell: Any, rows: int) -> Any:
        if not hasattr(cell, "initial_state"):
            raise ValueError(
                f"Scan: state is None, and the {type(cell).__name__} has no method initial_state(x_t) to make one"
            )
        if self.packed:
            first, order = self.inputs[0][:rows], self.packed.unsorted_indices
            return cell.initial_state(first if order is None else first[order])
        return cell.initial_state(
            self.input_tree.filled([each[0] if len(each) else each.new_zeros(each.shape[1:]) for each in self.inputs])
        )

    @property
    def constants(self) -> list[Any]:
        return [*self.input_tree.leaves, *self.state_tree.leaves, *self.context_tree.leaves]

    def rows(self) -> list[tuple[str, tuple[int, ...], Any, bool]]:
        """For each tensor: what it is, the shape of a row, its dtype, and whether it takes a gradient."""
        found = [("INPUT", each.shape[self.axes :], each.dtype, each.requires_grad) for each in self.inputs]
        found += [("STATE", each.shape[1:], each.dtype, True) for each in self.states]
        return found + [("CONTEXT", each.shape[1:], each.dtype, each.requires_grad) for each in self.contexts]  # type: ignore[return-value]

    def key(self) -> Any:
        """All that a trace depends on."""
        return self.rows(), self.input_tree.key(), self.state_tree.key(), self.context_tree.key()


class CellCall:
    """Calls a cell with lists of tensors. It holds no tensor, and remembers the structure of the last results."""

    def __init__(self, cell: Any, arguments: Arguments) -> None:
        self.cell, self.input_tree, self.context_tree = cell, arguments.input_tree, arguments.context_tree
        self.state_tree = self.output_tree = arguments.state_tree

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
