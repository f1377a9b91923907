"""Puts a `Scan` into Dynamo's graph. Dynamo never sees the cell: it guards on the digest of the cell's program.

The graph holds one call of `_run`, which later tracing follows down to the operator.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_rnn._calls import Lengths, lengths_tensor
from torch_rnn._scan import call
from torch_rnn._scan.arguments import Arguments, NotPlainError, ResultTrees, Signature, initial_state
from torch_rnn._scan.compiler import ANY_BATCH, Compiled
from torch_rnn._scan.runtime.program import Program
from torch_rnn._torch import graph_inputs, recording


@dataclass(frozen=True)
class _Traced:
    signature: Signature
    batch: int | range
    program: Program
    trees: ResultTrees


_TRACED: dict[str, _Traced] = {}  # it holds no cell


class Current:
    """`layer._current[key]` is what a graph needs of a layer in each call: its digest, its entry, and its tensors."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __getitem__(self, key: str) -> tuple[Any, ...]:
        compiled, slots = self.layer._cache.look_up(self.layer.cell, _TRACED[key].signature, _TRACED[key].batch)
        if not isinstance(compiled, Compiled) or compiled.assignments or compiled.assumptions:
            return ("",)
        return compiled.digest, _TRACED[key], *(slots[each] for each in compiled.program.slots)


def _arguments(x: Any, is_packed: bool, *rest: Any) -> Arguments:
    return Arguments(None, PackedSequence(*x) if is_packed else x, *rest)


def _key_for(layer: Any, given: tuple[Any, ...], _backend: str) -> tuple[str, set[Any]] | str:
    """While Dynamo traces, and on its fake tensors. Returns the key and all that the cell reaches, or a reason."""
    call.check_options(layer)
    try:
        arguments = _arguments(*given)
    except NotPlainError as error:
        return f"in a graph {error}"
    compiled, _ = call.find_plain(layer, layer.cell, arguments)
    if not isinstance(compiled, Compiled):  # the call outside the graph warns, unless an adapter is fused
        return str(compiled)
    key = f"{compiled.digest} {len(_TRACED)}"
    batch = arguments.batch if isinstance(arguments.batch, int) else ANY_BATCH
    _TRACED[key] = _Traced(compiled.signature, batch, compiled.program, compiled.trees)
    return key, compiled.check.reached(layer.cell)


def _run(
    key: str, slots: tuple[Tensor, ...], given: tuple[Any, ...], steps: tuple[Any, ...], **keywords: Any
) -> list[Tensor]:
    program, arguments = _TRACED[key].program, _arguments(*given, *steps)
    by_slot = dict(zip(program.slots, slots, strict=True))
    return program.run(arguments.groups(), by_slot, arguments.positions, **keywords)


def trace_call(
    layer: Any, x: Any, state: Any, context: tuple[Any, ...], lengths: Lengths, mask: Any, reset: Any, steps: Any
) -> tuple[Any, Any]:
    """Dynamo traces this. It breaks the graph at a cell that cannot be fused."""
    if state is None:
        state = initial_state(layer.cell, x, layer.batch_first)
    is_packed = isinstance(x, PackedSequence)
    given = tuple(x) if is_packed else x, is_packed, state, context, layer.batch_first
    if recording.users_function_modes():  # Dynamo keeps them from `_key_for`
        key, current = "a TorchFunctionMode is active", None
    elif steps is not None:
        key, current = "it is given steps", None
    else:
        key, current = graph_inputs.of_module(_key_for, "_current", layer, given, layer.backend)
    if current is None:
        graph_inputs.break_graph(f"Scan: the cell is not part of the graph, because {key}")
        return _run_outside(layer, x, state, context, lengths, mask, reset, steps)
    if current[0] != key.partition(" ")[0]:  # reading it makes the guard
        raise RuntimeError("Scan: the cell changed while it was traced")
    flags = layer.reverse, lengths_tensor(lengths), mask, reset
    results = _run(key, current[2:], given, flags, **call.keywords_of(layer))
    return current[1].trees.filled(results, x, state, layer.batch_first)  # type: ignore[no-any-return]


_run_outside = call.run  # of the graph, once Dynamo is there


def _adapt(_dynamo: Any) -> None:
    global _run_outside
    _run_outside = torch.compiler.disable(call.run)
    torch.compiler.allow_in_graph(_run)
    for name in ("__init__", "__getitem__"):  # a compiled frame calls them
        setattr(Current, name, torch.compiler.disable(getattr(Current, name)))


graph_inputs.with_dynamo(_adapt)
