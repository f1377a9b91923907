"""Runs any cell that is written in Python over a sequence."""

import contextlib
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torch_rnn._calls import Lengths, is_jit_tracing
from torch_rnn._cell_calls import Arguments, CellCall
from torch_rnn._compiler.compiling import Compiled, compile_cell
from torch_rnn._compiler.graph import Refusal
from torch_rnn._compiler.guards import Guards, is_users
from torch_rnn._loop import Positions, run_loop
from torch_rnn._torch import recording

__all__ = ["Scan"]

_BACKENDS = ("auto", "cpu", "loop")
_MOST_TRACES = 8
_TRANSFORMED = "torch.func and forward-mode AD need torch's own operators"


@dataclass
class _Memory:
    """What a layer has compiled, the latest first. It lies outside the layer, where no copy, pickle or trace meets it."""

    traces: list[tuple[Any, Compiled]] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)


_MEMORIES: "weakref.WeakKeyDictionary[Scan, _Memory]" = weakref.WeakKeyDictionary()


class Scan(nn.Module):
    """`y, state = Scan(cell)(x, state, *context)` gives what a loop of `y_t, state = cell(x_t, state, *context)` gives.

    The cell is traced and fused. One that cannot be runs as that loop, with a warning; `torch_rnn.explain` says why.
    docs/cells.md has the rest.
    """

    def __init__(
        self, cell: Callable[..., Any], batch_first: bool = False, reverse: bool = False, backend: str = "auto"
    ) -> None:
        super().__init__()
        if not callable(cell):
            raise TypeError(f"Scan: cell must be a module or another callable, got {type(cell).__name__}")
        self.cell, self.batch_first, self.reverse, self.backend = cell, batch_first, reverse, backend
        self._check_options()

    def _check_options(self) -> None:
        for name in ("batch_first", "reverse"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"Scan: {name} must be a bool, got {getattr(self, name)!r}")
        if self.backend not in _BACKENDS:
            raise ValueError(f"Scan: backend must be 'auto', 'cpu' or 'loop', got {self.backend!r}")

    def extra_repr(self) -> str:
        defaults = {"batch_first": False, "reverse": False, "backend": "auto"}
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name, default in defaults.items() if getattr(self, name) != default
        )

    def forward(
        self,
        x: Any,
        state: Any = None,
        *context: Any,
        lengths: Lengths = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._run)(x, state, context, lengths, mask, reset)  # type: ignore[no-any-return]
        return self._run(x, state, context, lengths, mask, reset)

    def _prepare(
        self, x: Any, state: Any, context: tuple[Any, ...], lengths: Lengths, mask: Any, reset: Any
    ) -> tuple[Arguments, Positions]:
        self._check_options()
        arguments = Arguments(self.cell, x, state, context, self.batch_first)
        return arguments, Positions(
            arguments.inputs[0], arguments.packed, self.batch_first, self.reverse, lengths, mask, reset
        )

    def _run(
        self, x: Any, state: Any, context: tuple[Any, ...], lengths: Lengths, mask: Any, reset: Any
    ) -> tuple[Any, Any]:
        arguments, positions = self._prepare(x, state, context, lengths, mask, reset)
        compiled, slots = self._compiled_for(arguments)
        if isinstance(compiled, Compiled):
            assert compiled.program is not None and compiled.call is not None
            call, count = compiled.call, len(compiled.program.graph.outputs)
            with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
                results = compiled.program.run(arguments.inputs, arguments.states, arguments.contexts, slots, positions)
            outputs, states = results[:count], results[count:]
        else:
            self._warn_once(compiled)
            call = CellCall(self.cell, arguments)
            outputs, states = _run_cell_in_loop(call, arguments, positions)
            self._accept_own_changes(compiled, arguments)
        if (packed := arguments.packed) is not None:
            outputs = [PackedSequence(each, *packed[1:]) for each in outputs]  # type: ignore[misc]
        elif self.batch_first:
            outputs = [each.transpose(0, 1) for each in outputs]
        return call.output_tree.filled(outputs), call.state_tree.filled(states)

    def _compiled_for(self, arguments: Arguments) -> tuple[Compiled | Refusal, list[Tensor]]:
        """A program with the cell's tensors, or why the loop must run."""
        found, slots = (
            (Refusal("backend='loop' asks for it"), []) if self.backend == "loop" else self._look_up(arguments)
        )
        if isinstance(found, Refusal) and self.backend == "cpu":
            raise RuntimeError(f"Scan: backend='cpu' cannot run: {found}")
        return found, slots

    def _look_up(self, arguments: Arguments) -> tuple[Compiled | Refusal, list[Tensor]]:
        if obstacle := _obstacle_in(arguments):
            return Refusal(obstacle), []
        memory = _MEMORIES.get(self) or _MEMORIES.setdefault(self, _Memory())
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = arguments.key(), id(self.cell), torch.is_grad_enabled(), autocast, torch.get_default_dtype()
        for its_key, compiled in memory.traces:
            if its_key == key and (slots := compiled.check.tensors()) is not None:
                return compiled.refusal or compiled, slots
        compiled = compile_cell(self.cell, arguments)
        memory.traces = [(key, compiled), *memory.traces[: _MOST_TRACES - 1]]
        slots = compiled.check.tensors()
        if slots is None and compiled.refusal is None:
            return Refusal("the cell changed while it was traced"), []
        return compiled.refusal or compiled, slots or []

    def _accept_own_changes(self, refusal: Refusal, arguments: Arguments) -> None:
        """A cell that changes itself in every call would be traced for each. One that fills a cache is refused only once."""
        traces = _MEMORIES[self].traces if self in _MEMORIES else []
        if len(traces) > 1 and traces[0][1].refusal is refusal and str(traces[1][1].refusal) == str(refusal):
            traces[0][1].check = Guards(self.cell, arguments.constants).frozen()

    def _warn_once(self, refusal: Refusal) -> None:
        if self.backend == "loop" or refusal.reason == _TRANSFORMED or torch.compiler.is_compiling():
            return
        given = _MEMORIES.setdefault(self, _Memory()).warnings
        if str(refusal) not in given:
            given.add(str(refusal))
            warnings.warn(
                f"Scan: the cell runs as a plain Python loop, because {refusal}. backend='loop' asks for that without a warning",
                stacklevel=_frames_to_user(),
            )


def _frames_to_user() -> int:
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next((count for count, (frame, _) in frames if is_users(frame.f_globals)), 1)


def _obstacle_in(arguments: Arguments) -> str | None:
    if torch.compiler.is_compiling() or is_jit_tracing():
        return "the call is being traced"
    if recording.is_transformed():
        return _TRANSFORMED
    for each in (*arguments.inputs, *arguments.states, *arguments.contexts):
        if not each.is_cpu:
            return f"cells are fused on the CPU only, and an argument is on {each.device}"
        if type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided:
            return f"an argument is a {type(each).__name__} that is not a plain, dense tensor"
    return None


def _run_cell_in_loop(call: CellCall, arguments: Arguments, positions: Positions) -> tuple[list[Tensor], list[Tensor]]:
    if positions.steps > 0:
        return run_loop(
            lambda inputs, states: call(inputs, states, arguments.contexts),
            arguments.inputs,
            arguments.states,
            positions,
        )
    # Only a step can tell the shapes of the outputs.
    outputs, _ = call(
        [each.new_zeros(each.shape[1:]) for each in arguments.inputs],
        [each.clone() for each in arguments.states],
        arguments.contexts,
    )
    return [each[None][:0] for each in outputs], arguments.states
