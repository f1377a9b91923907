"""Records the operators that a function of some tensors calls, so that C++ can repeat them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_rnn import _C
from torch_rnn._scan.graph import leaves_in
from torch_rnn._torch import recording

_CALLS_BEFORE = 2  # many a program runs only once
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape:
    """For one function that changes no input, and has no derivative but that of its operators."""

    def __init__(self) -> None:
        self._recorded: _C.Tape | None = None
        self._constants: list[Tensor] = []
        self._calls = 0

    def replay(self, inputs: list[Tensor]) -> list[Tensor] | None:
        """None unless it is recorded for such strides, the call is plain, and each bool that it reads is the same."""
        return None if self._recorded is None else self._recorded.replay(inputs + self._constants)

    def is_due(self, inputs: list[Tensor], device: torch.device) -> bool:
        """True once, when enough plain calls have asked."""
        if self._calls > _CALLS_BEFORE or not _C.key_of_call(inputs, (), ()) or recording.is_capturing(device):
            return False
        self._calls += 1
        return self._calls > _CALLS_BEFORE

    def record(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        inputs: list[Tensor],
        call: Callable[..., Any] = lambda operator, *arguments, **keywords: operator(*arguments, **keywords),
    ) -> list[Tensor]:
        """Runs it without gradients. One that reads a number from a tensor or may change a constant is not kept."""
        calls: list[tuple[Any, Any, Any]] = []

        def run(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            results = call(operator, *arguments, **keywords)
            calls.append((operator, (arguments, keywords), results))
            return results

        inputs = [each.detach() for each in inputs]  # one object for each, whichever are the same in this call
        with torch.no_grad(), recording.operator_mode(run):
            outputs = function(inputs)
        known, constants = set(map(id, inputs)), list[Tensor]()
        for _, given, results in (*calls, (None, outputs, None)):
            constants += [each for each in leaves_in(given, Tensor) if id(each) not in known]
            known.update(map(id, (*constants, *leaves_in(results, Tensor))))
        for operator, _, results in calls:
            reads_number = _READS_VALUES.intersection(operator.tags) and type(results) is not bool
            if reads_number or (constants and recording.written_by(operator)):
                return outputs
        recorded = _C.Tape(inputs + constants)
        for operator, (arguments, keywords), results in calls:
            recorded.add(*recording.qualified_name_of(operator), leaves_in(results, Tensor), *arguments, **keywords)
            if type(results) is bool:
                recorded.expect(results)
        recorded.finish(outputs)
        self._constants, self._recorded = constants, recorded
        return outputs
