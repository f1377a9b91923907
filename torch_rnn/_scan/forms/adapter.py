"""Makes a plain call of the steps that a loop has left: a cell with lists of tensors, whose rows come first.

What all rows share and no step changes is held by the adapter, and so is a weight or a number of its trace. What they
share and a step changes is one more input, and one more output, of which only the first row counts. What the cell
holds and has rows is one more context.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_rnn._C import is_same_entry
from torch_rnn._places import assign
from torch_rnn._scan.adapted import Adapted, Attributes
from torch_rnn._scan.arguments import Arguments, Tree, split_result, written_into
from torch_rnn._scan.examples import is_plain
from torch_rnn._scan.forms.form import WHOLE, Carried, Layout, Match, restore, values_at
from torch_rnn._scan.forms.given import Axis
from torch_rnn._scan.forms.held import Substitution
from torch_rnn._scan.forms.loop import Loop
from torch_rnn._scan.graph import Unsupported, side_effect
from torch_rnn._scan.runtime.program import Program
from torch_rnn._scan.runtime.shared import SharedProgram
from torch_rnn._scan.tracing import sharing
from torch_rnn._torch import recording

_COUNTING, _LARGEST_START = ("add", "sub", "rsub", "neg", "remainder", "_to_copy"), 1 << 52
_OVERWRITES = (
    "the cell changes its state in place, and so what an earlier step has returned. Write h = h + x for h += x"
)


def _rows_first(tensor: Tensor, axis: int, first: int = 0) -> Tensor:
    """After the `first` axes."""
    if axis == WHOLE:
        return tensor.unsqueeze(first)
    return tensor.movedim(first + axis, first) if axis else tensor


def _as_in_cell(tensor: Tensor, axis: int, first: int = 0) -> Tensor:
    if axis == WHOLE:
        return tensor.reshape((*tensor.shape[:first], *tensor.shape[first + 1 :]))
    return tensor.movedim(first, first + axis).contiguous() if axis else tensor


def _check_unchanged(value: Any, tree: Tree, leaves: list[Any], name: str) -> None:
    now: list[Any] = []
    if Tree(value, now, tree.takes) != tree or not all(map(is_same_entry, now, leaves)):
        raise side_effect(f"a list or a dict in its {name}")


def _has_alias(tensor: Tensor, values: list[Any]) -> bool:
    """Among some values, of which it is one."""
    with recording.without_function_modes():
        storages = [recording.storage_of(each) for each in values if isinstance(each, Tensor) and is_plain(each)]
        return storages.count(recording.storage_of(tensor)) > 1


def _step(
    cell: Any,
    layout: Layout,
    _kinds: list[Any],
    held: list[Any],
    held_rows: list[Tensor],
    attributes: Attributes,
    inputs: list[Tensor],
    states: list[Tensor],
    *contexts: Tensor,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last input and the last state are there for calls that have no others. `_kinds` is for the guards."""
    if layout.varies:
        sharing.shared_value(inputs[-1])
    own, shared, rows = inputs[: len(layout.inputs)], inputs[len(layout.inputs) : -1], iter(contexts)
    pairs = zip(own, layout.inputs, strict=True)
    steps = [sharing.shared_value(each) if axis is None else _as_in_cell(each, axis) for each, axis in pairs]
    others = [
        each if axis is None else _as_in_cell(next(rows), axis)
        for each, axis in zip(held, layout.contexts, strict=True)
    ]
    axes = [axis for axis in layout.held if axis is not None]
    substitution = Substitution(held_rows, list(map(_as_in_cell, rows, axes)))
    leaves: dict[int, Any] = dict(layout.constants)
    for index, each in zip(layout.rows, states, strict=False):
        leaves[index] = _as_in_cell(each.clone() if index in layout.in_place else each, layout.carried[index] or 0)
    for index, each in zip(layout.shared, shared, strict=True):
        is_counter = index in layout.counters
        leaves[index] = (
            sharing.shared_number(each, layout.counters[index]) if is_counter else sharing.shared_value(each)
        )
    state, values = layout.carried_tree.filled([leaves[each] for each in sorted(leaves)])
    x, context = layout.input_tree.filled(steps), layout.context_tree.filled(others)
    for (owner, key), value in zip(attributes.places, values, strict=True):
        assign(owner, key, value)
    try:
        y, state = split_result(cell, substitution.call(cell, x, state, *context), state, layout.order)
        following = Carried(state, values_at(attributes.places))
    finally:
        for owner, key in attributes.places:
            assign(owner, key, None)
    _check_unchanged(x, layout.input_tree, steps, "input")
    _check_unchanged(context, layout.context_tree, others, "context")
    outputs: list[Tensor] = []
    if Tree(y, outputs) != layout.output_tree:
        raise Unsupported("the cell returns other Python values from step to step. Return them as tensors")
    if following.tree != layout.carried_tree or not all(
        is_same_entry(following.leaves[index], each) for index, each in layout.constants.items()
    ):
        raise side_effect("a Python value in its state")
    for index in set(layout.in_place).intersection(layout.rows):
        if following.leaves[index] is not leaves[index] or _has_alias(leaves[index], [*outputs, *following.leaves]):
            raise Unsupported(_OVERWRITES)
    results = list(zip(map(substitution.of, outputs), layout.outputs, strict=True))
    found = [_rows_first(each, axis) for each, axis in results if axis is not None]
    found += [sharing.shared_result(inputs[-1], each, False) for each, axis in results if axis is None]
    found += [
        sharing.shared_result(each, following.leaves[index], True)
        for index, each in zip(layout.shared, shared, strict=True)
    ]
    nexts = [_rows_first(substitution.of(following.leaves[index]), layout.carried[index] or 0) for index in layout.rows]
    return found, nexts or states


class PlainCall:
    """Of a loop that has settled. Find its program and run that within `emptied`."""

    def __init__(self, loop: Loop, match: Match) -> None:
        assert loop.layout is not None
        layout, given = loop.layout, loop.given
        self._loop, self._layout, self._carried = loop, layout, loop.carried()
        (sequences, positions), leaves = loop.remaining(), self._carried.leaves
        self._detached: list[int] = []
        steps, batch, device = positions.steps, positions.rows, positions.device

        def sequence(tensor: Tensor, axis: Axis) -> Tensor:
            if axis is None:
                return tensor[:, None].expand(steps, batch, *tensor.shape[1:])
            return _rows_first(tensor, axis, 1)

        inputs = [sequence(*each) for each in zip(sequences, layout.inputs, strict=True)]
        for index in layout.shared:
            first = leaves[index]
            first = torch.tensor(first, dtype=torch.float64, device=device) if index in layout.counters else first
            first = first.clone() if index in layout.in_place else first  # backward needs it as it is now
            inputs.append(first.to(device).expand(steps, batch, *first.shape))
        inputs.append(torch.zeros((), dtype=torch.bool, device=device).expand(steps, batch, 1))
        firsts = {index: leaves[index].clone() if index in layout.in_place else leaves[index] for index in layout.rows}
        states = [_rows_first(each, layout.carried[index] or 0) for index, each in firsts.items()]
        pairs = list(zip(given.contexts, layout.contexts, strict=True))
        held_rows = match.held_rows()
        contexts = tuple(_rows_first(each, axis) for each, axis in (*pairs, *held_rows) if axis is not None)
        trees = layout.input_tree, layout.context_tree, layout.carried_tree
        self.cell = Adapted(
            _step,
            loop.cell,
            layout,
            [each for tree in trees for each in tree.constants()],
            [each if axis is None else None for each, axis in pairs],
            [each for each, _ in held_rows],
            Attributes(loop.places, match.form.code),
        )
        flags = given.reverse, positions.lengths, positions.mask, positions.reset
        self.arguments = Arguments(
            None, inputs, states or [torch.zeros(batch, 1, device=device)], contexts, False, *flags
        )

    @contextlib.contextmanager
    def emptied(self) -> Iterator[None]:
        """Meanwhile the attributes that are states hold None, so that the guards do not depend on their tensors."""
        places = self._loop.places
        values = values_at(places)
        for owner, key in places:
            owner[key] = None
        try:
            yield
        finally:
            restore(places, values)

    def counts_exactly(self, program: Program) -> bool:
        """Whether float64 holds each Python integer in every step, as it does if they add constants or wrap round."""
        layout, leaves = self._layout, self._carried.leaves
        following = program.following.values() if isinstance(program, SharedProgram) else ()
        return all(
            abs(leaves[index]) < _LARGEST_START
            and all(
                not each.function or (each.name in _COUNTING and len(each.made_from()) == 1) for each in node.lineage
            )
            for index, node in zip(layout.shared, following, strict=False)
            if layout.counters.get(index) is int
        )

    def changes_alias(self, slots: list[Tensor]) -> bool:
        """Whether the step could read by another name a tensor that it changes in place."""
        given, leaves = self._loop.given, self._carried.leaves
        values = [*leaves, *given.inputs, *given.contexts, *slots]
        return any(_has_alias(leaves[each], values) for each in self._layout.in_place)

    def cut_unused_gradients(self, program: Program) -> None:
        """An attribute may still belong to an earlier call's graph, which no gradient may enter without a reason."""
        layout, graph, paths = self._layout, program.graph, self._layout.carried_tree.paths()
        for node, index, columns in zip(graph.states(), layout.rows, graph.next_states, strict=False):
            if paths[index][0] and not program.liveness.is_reached(node):
                self.arguments.states[node.index] = self.arguments.states[node.index].detach()
                self._detached += [index] * (not any(each.differentiable for each in graph.nodes_in(columns)))

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """For the program."""
        counters = [index in self._layout.counters for index in self._layout.shared]
        return {"counters": counters} if self._layout.varies else {}

    def result(self, sequences: list[Tensor], states: list[Tensor]) -> tuple[Any, Any]:
        """From the plain call's to the scan's. It assigns the attributes."""
        layout, loop, leaves = self._layout, self._loop, list(self._carried.leaves)
        count = len(layout.outputs) - layout.outputs.count(None)
        own, shared = iter(sequences[:count]), iter(sequences[count:])
        outputs = [next(shared)[:, 0] if axis is None else _as_in_cell(next(own), axis, 1) for axis in layout.outputs]
        for index, each in zip(layout.rows, states, strict=False):
            last = _as_in_cell(each.detach() if index in self._detached else each, layout.carried[index] or 0)
            leaves[index] = leaves[index].copy_(last) if index in layout.in_place and not loop.given.skips else last
        for index, each in zip(layout.shared, shared, strict=True):
            last = each[0 if loop.given.reverse else -1, 0]
            if index in layout.counters:
                leaves[index] = layout.counters[index](last.item())
            else:
                leaves[index] = leaves[index].copy_(last) if index in layout.in_place else last.clone()
        first = loop.state
        loop.put(layout.carried_tree, leaves)
        loop.state = written_into(first, loop.state) if layout.updates_state else loop.state
        loop.output_tree = layout.output_tree
        return loop.result(outputs)
