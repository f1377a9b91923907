"""The calls of torch that a step makes, to tell at little cost whether it does the same for another batch size.

Two sizes give each integer among the arguments and shapes as a + b × batch. A size for which the cell makes just the
calls that this predicts uses it for nothing but shapes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rnn._compiler.graph import Refusal, leaves_in

_PLAIN = (type(None), bool, float, complex, str, torch.dtype, torch.device, torch.memory_format, torch.layout)
_SIZE_QUERIES = {"__len__", "size", "shape", "numel", "nelement", "stride", "nbytes"}
DEPENDS_ON_BATCH = "what the cell computes depends on the size of the batch"


class Line(NamedTuple):
    """A call's arguments, or its results."""

    form: Any  # all but the integers and which tensors it has
    integers: list[int]
    tensors: list[int]  # by their numbers


def _form_of(value: Any, integers: list[int]) -> Any:
    if isinstance(value, Tensor):
        integers += value.shape
        return value.dim(), value.dtype
    if type(value) is int:
        return integers.append(value)
    if isinstance(value, slice):
        return slice, _form_of((value.start, value.stop, value.step), integers)
    if isinstance(value, (tuple, list, dict)):
        return [_form_of(each, integers) for each in (value.items() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, _PLAIN) else value.tobytes() if hasattr(value, "tobytes") else type(value)


@dataclass
class Script:
    batch: int
    lines: list[Line] = field(default_factory=list)
    slots: dict[int, int] = field(default_factory=dict)  # of the cell's own tensors, by their numbers
    reads_size: bool = False


class Writer:
    def __init__(self, batch: int, slot_of: Callable[[Tensor], int | None]) -> None:
        self.script, self._slot_of = Script(batch), slot_of
        self._numbers: dict[int, int] = {}
        self._tensors: list[Tensor] = []  # alive, so that no two have had one id

    def line(self, function: Any, value: Any, *, is_result: bool = False) -> None:
        numbers, integers = [], list[int]()
        for tensor in leaves_in(value, Tensor):
            if is_result or id(tensor) not in self._numbers:  # one size may get its argument back, and another a copy
                if not is_result and (slot := self._slot_of(tensor)) is not None:
                    self.script.slots[len(self._tensors)] = slot
                self._numbers[id(tensor)] = len(self._tensors)
                self._tensors.append(tensor)
            numbers.append(self._numbers[id(tensor)])
        self.script.lines.append(Line((function, _form_of(value, integers)), integers, numbers))
        name = getattr(function, "__name__", "")
        if (function.__self__.__name__ if name == "__get__" else name) in _SIZE_QUERIES:
            self.script.reads_size |= any(each % self.script.batch == 0 for each in integers if each > 0)


def are_alike(first: Script, second: Script) -> bool:
    return [(each.form, each.tensors) for each in first.lines] == [(each.form, each.tensors) for each in second.lines]


class Prompter:
    """Takes a `Writer`'s place, and raises a `Refusal` at the first line that two alike scripts do not predict."""

    def __init__(self, first: Script, second: Script, batch: int, slots: Sequence[Tensor]) -> None:
        self._lines = zip(first.lines, second.lines, strict=True)
        self._span, self._distance = second.batch - first.batch, batch - first.batch
        self._tensors = {number: slots[slot] for number, slot in second.slots.items()}

    def line(self, function: Any, value: Any, *, is_result: bool = False) -> None:  # noqa: ARG002
        integers: list[int] = []
        first, second = next(self._lines, (None, None))
        if first is None or second is None or (function, _form_of(value, integers)) != first.form:
            raise Refusal(DEPENDS_ON_BATCH)
        triples = zip(integers, first.integers, second.integers, strict=True)
        pairs = zip(first.tensors, leaves_in(value, Tensor), strict=True)
        if any((now - a) * self._span != (b - a) * self._distance for now, a, b in triples) or any(
            self._tensors.setdefault(number, tensor) is not tensor for number, tensor in pairs
        ):
            raise Refusal(DEPENDS_ON_BATCH)
