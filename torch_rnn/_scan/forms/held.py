"""Tensors with rows that a cell holds, as in a closure or an attribute, such as an encoder's output or a dropout mask.

An adapter passes them as context. Other threads may be reading the cell, so its variables stay as they are, and the
tensors are replaced on their way into torch's functions.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_rnn._scan.graph import replace_in


class Substitution(TorchFunctionMode):
    def __init__(self, held: Sequence[Tensor], replacements: Sequence[Tensor]) -> None:
        super().__init__()
        self._by_id = dict(zip(map(id, held), replacements, strict=True))

    def of(self, value: Any) -> Any:
        return self._by_id.get(id(value), value)

    def call(self, cell: Any, *arguments: Any) -> Any:
        if not self._by_id:
            return cell(*arguments)
        with self:
            return cell(*arguments)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replace_in((args, kwargs or {}), Tensor, self.of)
        return function(*args, **kwargs)
