"""Tells in each call whether a cell is like the one that was traced, and finds its tensors."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rnn import _C
from torch_rnn._scan.examples import has_values, is_plain
from torch_rnn._scan.graph import leaves_in
from torch_rnn._scan.guards.numbers import mark
from torch_rnn._scan.guards.paths import Paths, signature_of
from torch_rnn._scan.guards.undo_log import Place


class Number(NamedTuple):
    """A variable that holds a Python number, and the tensor that stands for it."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    tensor: Tensor
    kind: type


@contextlib.contextmanager
def as_tensors(numbers: Sequence[Number]) -> Iterator[None]:
    """Meanwhile each variable holds its tensor. What another thread assigns to one stays."""
    values = [each.read() for each in numbers]
    try:
        for each in numbers:
            each.write(mark(each.tensor))
        yield
    finally:
        for each, value in zip(numbers, values, strict=True):
            if each.read() is each.tensor:
                each.write(value)


class GuardCheck:
    """It holds none of the cell's tensors, and takes others of the same sizes in their place."""

    def __init__(self, paths: Paths, pinned: dict[int, Tensor]) -> None:
        """`pinned` has the values that some slots must keep."""
        self._program = paths.reads, "".join(paths.kinds).encode(), paths.expected, paths.constants
        self._slots, self._places, self._types, self._pinned = paths.slots, paths.places, paths.tensor_types, pinned
        pairs = zip(paths.kinds, paths.expected, strict=True)
        values = [each for kind, each in pairs if kind == "c" or (kind == "v" and type(each) in (tuple, torch.Size))]
        self.integers = set(leaves_in(values, int))  # in the cell's variables, alone or in a shape
        self.arguments = paths.arguments  # the slots that stand for numbers
        self.pins_arguments = not pinned.keys().isdisjoint(self.arguments)

    def _is_like(self, value: Any, place: int) -> bool:
        is_tensor = type(value) is self._types[place] or (isinstance(value, Tensor) and is_plain(value))
        return is_tensor and signature_of(value) == self._program[2][place]

    def _objects(self, cell: Any, numbers: list[Any] | None = None) -> list[Any] | None:
        return _C.match_guards(self._program, cell, self._is_like, numbers)

    def tensors(self, cell: Any) -> list[Tensor] | None:
        """What each slot holds now, or None if the trace is not for such a cell."""
        objects = _C.match_guards(self._program, cell, self._is_like, None)
        if objects is None:
            return None
        tensors = [objects[each] for each in self._slots]
        if self._pinned and not all(
            has_values(tensors[slot]) and tensors[slot].equal(values) for slot, values in self._pinned.items()
        ):
            return None
        return tensors

    def places(self, cell: Any) -> list[Place]:
        """Where a cell that has just passed assigns its tensors."""
        if not self._places:
            return []
        if (found := self.contents_if_like(cell)) is None:
            raise RuntimeError("Scan: the cell changed while it ran")
        return found[0]

    def contents_if_like(self, cell: Any) -> tuple[list[Place], list[Any]] | None:
        """Its places, and what its slots hold. None if it differs in more than its numbers."""
        if (objects := self._objects(cell, [])) is None:
            return None
        places = [(objects[owner] if owner >= 0 else self._program[3][~owner], name) for owner, name in self._places]
        return places, [objects[each] for each in self._slots]

    def reached(self, cell: Any) -> set[int]:
        """The ids of the objects that it looks into."""
        return set(map(id, (*(self._objects(cell) or ()), *self._program[3])))

    def numbers(self, cell: Any, slots: Sequence[Tensor] | None = None) -> list[Number] | None:
        """Those that are arguments or have changed. None if the cell differs in more than these.

        With `slots`, the arguments have the tensors that are there.
        """
        found: list[Any] = []
        if self._objects(cell, found) is None:
            return None
        numbers = []
        for index, offset, owner, position in found:
            _, function, further, _ = self._program[0][index]
            if function is getattr:
                read, write = partial(getattr, owner, *further), partial(setattr, owner, *further)
            else:
                owner = vars(owner) if function is _C.attribute_of else owner
                key = further[0] if further else list(owner)[offset // 2] if isinstance(owner, dict) else offset
                read, write = partial(operator.getitem, owner, key), partial(operator.setitem, owner, key)
            if slots is not None and position is not None:
                tensor = slots[self._slots.index(position)]
            else:
                tensor = torch.tensor(read(), dtype=torch.float64, device="cpu")
            numbers.append(Number(read, write, tensor, type(read())))
        return numbers
