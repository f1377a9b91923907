"""Runs a call that is just like an earlier one of the same scan, without taking its arguments apart in Python."""

import itertools
from typing import Any

import torch
from torch import Tensor

from torch_rnn import _C
from torch_rnn._scan.arguments import Arguments
from torch_rnn._scan.compiler import Compiled
from torch_rnn._scan.graph import replace_in
from torch_rnn._scan.isolation import is_examining
from torch_rnn._scan.runtime.assertions import FailedCheckError
from torch_rnn._scan.runtime.backward import Backward
from torch_rnn._scan.runtime.program import Program
from torch_rnn._scan.runtime.tape import Tape
from torch_rnn._scan.tracing.fixed_noise import is_random
from torch_rnn._torch import recording

_MOST_SHORTCUTS = 64  # each length and batch size has its own


def _rehearse(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Gives zeros in place of the steps, which a GPU would compile anew without gradients, and in place of noise."""
    if operator is torch.ops.torch_rnn._scan_step.default:
        results = operator(
            *replace_in(arguments, Tensor, lambda each: torch.empty_like(each, device="meta")), **keywords
        )
        return [torch.zeros_like(each, device=arguments[0][0].device) for each in results]
    return arguments[0].zero_() if is_random(operator) else operator(*arguments, **keywords)


class _Shortcut:
    """It runs the long way's program, and soon records that on a tape."""

    def __init__(self, compiled: Compiled, arguments: Arguments, keywords: dict[str, Any]) -> None:
        self.compiled, self._program, self._positions = compiled, compiled.program, arguments.positions
        self._keywords, self._batch_first = keywords, arguments.batch_first
        self._sizes = list(map(len, arguments.groups()))
        self._tape = Tape() if compiled.program.is_repeatable and not compiled.signature.autocast else None

    def _split(self, tensors: list[Tensor]) -> tuple[list[list[Tensor]], list[Tensor]]:
        """Into the inputs, the states and the contexts, and what the slots hold."""
        rest = iter(tensors)
        groups = [[next(rest) for _ in range(size)] for size in self._sizes]
        groups[0] = [each.transpose(0, 1) for each in groups[0]] if self._batch_first else groups[0]
        return groups, list(rest)

    def _run(self, tensors: list[Tensor]) -> list[Tensor]:
        return self._program.run(*self._split(tensors), self._positions, **self._keywords)

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        if (tape := self._tape) is None:
            return self._run(tensors)
        if (results := tape.replay(tensors)) is not None:
            return results
        return tape.record(self._run, tensors) if tape.is_due(tensors, self._positions.device) else self._run(tensors)


class _TrainingShortcut(_Shortcut):
    """Its tape ends where the backward pass begins, and also gives the operands that this needs."""

    def __init__(self, compiled: Compiled, arguments: Arguments, keywords: dict[str, Any]) -> None:
        super().__init__(compiled, arguments, keywords)
        program, self._counts = compiled.program, list[int]()
        if type(program) is not Program or program.has_epilogue or program.in_torch or program.lacks_derivatives:
            self._tape = None

    def _run_fused(self, tensors: list[Tensor]) -> list[Tensor]:
        flat = self._program.flat_operands(*self._split(tensors), self._positions)
        self._counts = list(map(len, flat))
        results = self._program.run_fused(*flat, positions=self._positions, keywords=self._keywords)
        return [*results, *itertools.chain(*flat)]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        program, tape = self._program, self._tape
        if tape is None or program.liveness.has_been_partial:
            return self._run(tensors)
        if (found := tape.replay(tensors)) is None:
            if tape.is_due(tensors, self._positions.device):
                tape.record(self._run_fused, tensors, _rehearse)
            return self._run(tensors)
        backward, count = Backward(program, self._positions, self._keywords, self._counts), len(program.results)
        return program.shaped(backward.after(found[:count], found[count:]), self._positions)


class Shortcuts:
    """For calls without lengths, masks or resets. `options` are all of the scan's."""

    def __init__(self) -> None:
        self._known: dict[Any, _Shortcut] = {}

    def add(
        self,
        given: tuple[Any, ...],
        options: tuple[Any, ...],
        compiled: Compiled,
        arguments: Arguments,
        keywords: dict[str, Any],
    ) -> None:
        """`given` are x, the state and the context, on which `compiled` has just run."""
        if compiled.assumptions or compiled.assignments or arguments.packed:
            return
        if compiled.program.noise and compiled.program.graph.assertions:  # a second run would draw other noise
            return
        if (found := _C.key_of_call(*given)) is not None and compiled.form_of(arguments) in compiled.compared:
            if len(self._known) >= _MOST_SHORTCUTS:
                self._known = {}
            kind = _TrainingShortcut if compiled.signature.has_gradients else _Shortcut
            self._known[found[0], options] = kind(compiled, arguments, keywords)

    def run(self, cell: Any, given: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """None unless the call and the cell are like an earlier one. `batch_first` is the first option."""
        found = _C.key_of_call(*given) if self._known else None
        if found is None or (known := self._known.get((found[0], options))) is None:
            return None
        compiled = known.compiled
        if compiled.unsupported or is_examining() or recording.is_transformed() or not recording.is_plain_call():
            return None
        if (slots := compiled.slots(cell)) is None:
            return None
        try:
            results = known.run([*found[1], *found[2], *found[3], *slots])
        except Exception as error:
            if isinstance(error.__cause__, FailedCheckError):
                return None  # the long way finds the cell's own error
            raise
        return compiled.trees.filled(results, None, given[1], options[0])
