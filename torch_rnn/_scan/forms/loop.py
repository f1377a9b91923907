"""The loop of a user's cell, which defines what a scan gives.

Lengths, masks and resets act on the tensors that have rows, in the state and in the attributes that a form knows.
Python values advance in every step. Where the cell may sum over the rows, it gets the active rows alone.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_rnn._scan.arguments import Tree, split_result
from torch_rnn._scan.examples import has_values
from torch_rnn._scan.forms.form import WHOLE, Carried, Match, restore, values_at
from torch_rnn._scan.forms.given import Axis, Given, first_axis, is_number
from torch_rnn._scan.forms.held import Substitution
from torch_rnn._scan.loop import Positions, along_rows, with_real_values
from torch_rnn._torch.recording import example_shape

_LATE_START = (
    "Scan: the state gets its tensors in the first step, which some rows skip, and the rows share a value that "
    "changes from step to step. Pass a first state that has those tensors"
)


def _select(leaves: Sequence[Any], axes: Sequence[Axis], rows: Tensor) -> list[Any]:
    return [each if axis is None else each.index_select(axis, rows) for each, axis in zip(leaves, axes, strict=True)]


def _widened(tensor: Tensor, axis: Axis, rows: Tensor, batch: int) -> Tensor:
    if axis is None:
        return tensor
    return tensor.new_zeros(*tensor.shape[:axis], batch, *tensor.shape[axis + 1 :]).index_copy(axis, rows, tensor)


class Loop:
    """It hands the cell the very objects that a plain loop would, unless a mask or a reset has changed them.

    Others may take the `remaining` steps in its place, and hand their outputs to `result`.
    """

    def __init__(self, cell: Any, given: Given, match: Match | None, device: torch.device) -> None:
        self.cell, self.given, self.state, self._match = cell, given, given.state, match
        self.layout = layout = match and match.form.layout
        self.places = [match.places[each] for each in layout.places] if match and layout else []
        states = [each for each in self.carried().leaves if isinstance(each, Tensor)]
        self._size = match.batch if match and layout else given.likely_batches(states)[0]
        self._axes = dict(zip(layout.carried_tree.paths(), layout.carried, strict=True)) if layout else {}
        self._input_axes = (
            layout.inputs
            if layout
            else [0 if example_shape(each)[1:2] == (self._size,) else None for each in given.inputs]
        )
        self.batch = self._traced_size()
        self.positions = positions = given.positions(self.batch, device)
        self.output_tree, self.inputs = layout.output_tree if layout else None, given.inputs
        self._active, self._reset = positions.active(), positions.reset
        if self._active is not None and self._reset is not None:
            self._reset = self._reset & self._active
        self._outputs: list[list[Tensor]] = []  # of the first steps in time
        self._early: list[tuple[Tensor, list[Tensor]]] = []  # of each row's own first steps, with their positions
        self._sums_rows = layout.sums_rows if layout else any(first_axis(each, self._size) is None for each in states)

    def _traced_size(self) -> int:
        """Of the batch, as a tensor has it. It may be a symbol."""
        for each, axis in zip(self.given.inputs, self._input_axes, strict=True):
            if axis is not None and axis != WHOLE:
                return each.shape[axis + 1]
        pairs = zip((now := self.carried()).leaves, self._axes_of(now), strict=True)
        return next((each.shape[axis] for each, axis in pairs if axis is not None), self._size)

    def carried(self) -> Carried:
        return Carried(self.state, values_at(self.places))

    def put(self, tree: Tree, leaves: list[Any]) -> None:
        self.state, values = tree.filled(leaves)
        restore(self.places, values)

    def _axis_of(self, leaf: Any, known: Axis | str, size: int) -> Axis:
        if not isinstance(leaf, Tensor) or known is None or known == WHOLE:
            return None
        if isinstance(known, int) and example_shape(leaf)[known : known + 1] == (size,):
            return known
        return first_axis(leaf, size)

    def _axes_of(self, carried: Carried, size: int | None = None) -> list[Axis]:
        pairs = zip(carried.leaves, carried.tree.paths(), strict=True)
        return [self._axis_of(each, self._axes.get(path, "any"), size or self._size) for each, path in pairs]

    def _output_axes(self, outputs: list[Tensor], size: int, first: int = 0) -> list[Axis]:
        """Of tensors that have `first` further axes in front."""
        known: Sequence[Any] = self.layout.outputs if self.layout else ()
        known = known if len(known) == len(outputs) else ["any"] * len(outputs)
        likes = [each.new_empty(each.shape[first:], device="meta") for each in outputs] if first else outputs
        return [self._axis_of(each, axis, size) for each, axis in zip(likes, known, strict=True)]

    def _call(self, inputs: list[Tensor], context: tuple[Any, ...], cell: Any = None) -> list[Tensor]:
        result = (self.cell if cell is None else cell)(self.given.input_tree.filled(inputs), self.state, *context)
        y, self.state = split_result(self.cell, result, self.state, self.given.order)
        outputs: list[Tensor] = []
        self.output_tree = Tree(y, outputs)
        return outputs

    def _zero(self, flags: Tensor) -> None:
        now = self.carried()
        pairs = zip(now.leaves, self._axes_of(now), strict=True)
        self.put(
            now.tree,
            [each if axis is None else each.masked_fill(along_rows(flags, each, axis), 0) for each, axis in pairs],
        )

    def _call_on(self, rows: Tensor, inputs: list[Tensor], old: Carried, axes: list[Axis]) -> list[Tensor]:
        """With these rows alone. The others' results are zeros."""
        given, count = self.given, len(rows)
        known: Sequence[Any] = self.layout.contexts if self.layout else ["any"] * len(given.contexts)
        context_axes = [self._axis_of(each, axis, self._size) for each, axis in zip(given.contexts, known, strict=True)]
        has_rows = any(each is not None for each in context_axes)
        context = given.context_tree.filled(_select(given.contexts, context_axes, rows)) if has_rows else given.context
        self._axes = dict(zip(old.tree.paths(), axes, strict=True)) | self._axes
        self.put(old.tree, _select(old.leaves, axes, rows))
        held = self._match.in_slots if self._match else []
        substitution = Substitution(held, _select(held, self.layout.held[: len(held)] if self.layout else [], rows))
        outputs = self._call(_select(inputs, self._input_axes, rows), context, partial(substitution.call, self.cell))
        new = self.carried()
        self.put(
            new.tree,
            [_widened(*each, rows, self.batch) for each in zip(new.leaves, self._axes_of(new, count), strict=True)],
        )
        return [
            _widened(*each, rows, self.batch) for each in zip(outputs, self._output_axes(outputs, count), strict=True)
        ]

    def _step_of(self, active: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        old = self.carried()
        if self.layout and not self.steps_taken():  # these may belong to an earlier call's graph
            for index, path in enumerate(old.tree.paths()):
                if path in self.layout.unread and isinstance(old.leaves[index], Tensor):
                    old.leaves[index] = old.leaves[index].detach()
        axes = self._axes_of(old)
        if self._sums_rows and has_values(active) and 0 < len(rows := active.nonzero()[:, 0]) < self._size:
            outputs = self._call_on(rows, inputs, old, axes)
        else:  # a skipped row's gradients are zeros, or NaN where the cell has no slope at its state. Neither may go on
            leaves = [
                torch.where(along_rows(active, each, axis), each, each.detach()) if isinstance(each, Tensor) else each
                for each, axis in zip(old.leaves, axes, strict=True)
            ]
            self.put(old.tree, leaves)
            outputs = self._call(inputs, self.given.context)
        new, earlier = self.carried(), dict(zip(old.tree.paths(), old.leaves, strict=True))
        leaves = []
        for each, axis, path in zip(new.leaves, self._axes_of(new), new.tree.paths(), strict=True):
            if isinstance(each, Tensor):
                kept: Any = earlier.get(path)
                kept = kept if is_number(kept) or (isinstance(kept, Tensor) and self._may_stand_for(kept, each)) else 0
                each = torch.where(
                    along_rows(active, each, axis), each, kept if isinstance(kept, Tensor) else each.new_full((), kept)
                )
            leaves.append(each)
        self.put(new.tree, leaves)
        pairs = zip(outputs, self._output_axes(outputs, self._size), strict=True)
        return [each.masked_fill(~along_rows(active, each, axis), 0) for each, axis in pairs]

    def _may_stand_for(self, old: Tensor, new: Tensor) -> bool:
        """In a row that skips a step. Only a state that has not yet settled may be dropped."""
        sizes = zip(example_shape(old)[::-1], example_shape(new)[::-1], strict=False)
        fits = all(size in (1, other) for size, other in sizes)
        if fits or self.layout is not None or old.numel() == 0:
            return fits
        raise ValueError(
            f"Scan: a state that goes from shape {list(old.shape)} to {list(new.shape)} cannot skip a step. "
            "Give it a fixed size, or leave out lengths and masks"
        )

    def _step(self, inputs: list[Tensor], active: Tensor | None, reset: Tensor | None) -> list[Tensor]:
        """In reverse, a reset follows its step."""
        if reset is not None and not self.given.reverse:
            self._zero(reset)
        outputs = self._call(inputs, self.given.context) if active is None else self._step_of(active, inputs)
        if reset is not None and self.given.reverse:
            self._zero(reset)
        return outputs

    def _real_inputs(self) -> list[Tensor]:
        if self._active is None:
            return self.inputs
        return [
            with_real_values(each[:, None], self._active.any(1, keepdim=True))[:, 0]
            if axis is None
            else with_real_values(each.movedim(axis + 1, 1), self._active).movedim(1, axis + 1)
            for each, axis in zip(self.inputs, self._input_axes, strict=True)
        ]

    def _take(self, times: Sequence[int], steps: Sequence[Any]) -> None:
        """`steps` has each input by time."""
        for time in times:
            active = None if self._active is None else self._active[time]
            reset = None if self._reset is None or (self.given.reverse and time == 0) else self._reset[time]
            self._outputs.append(self._step([each[time] for each in steps], active, reset))

    def _take_each_rows_first(self) -> None:
        """So that a row which starts late also starts from the first state."""
        assert self._active is not None
        steps, rows = self.given.steps, torch.arange(self.batch, device=self._active.device)
        flags = self._active.byte()
        times = steps - 1 - flags.flip(0).argmax(0) if self.given.reverse else flags.argmax(0)
        pairs = zip(self._real_inputs(), self._input_axes, strict=True)
        inputs = [each.movedim((axis or 0) + 1, 1)[times, rows].movedim(0, axis or 0) for each, axis in pairs]
        reset = None if self._reset is None else self._reset[times, rows] & ((times > 0) | (not self.given.reverse))
        taken = (torch.arange(steps, device=rows.device)[:, None] == times) & self._active
        self._early.append((taken, self._step(inputs, self._active[times, rows], reset)))
        self._active = self._active & ~taken
        self._reset = None if self._reset is None else self._reset & ~taken

    def _lacks_rows(self) -> bool:
        """Whether the next steps may add tensors with rows to the state."""
        now = self.carried()
        if self.layout is None:
            return (
                not self._early
                and None not in self._input_axes
                and any(each is None for each in Tree(self.state, []).others)
            )
        paths = self.layout.carried_tree.paths()
        held = {path for path, axis in zip(now.tree.paths(), self._axes_of(now), strict=True) if axis is not None}
        return any(paths[each] not in held for each in self.layout.rows)

    def _starts_late(self, steps: int) -> bool:
        if self._active is None or not self._lacks_rows():
            return False
        if has_values(self._active) and (self._active[-steps:] if self.given.reverse else self._active[:steps]).all():
            return False
        if self.layout and self.layout.varies:
            raise ValueError(_LATE_START)
        return True

    def settle(self) -> bool:
        """Takes the steps after which the form's layout holds. Returns whether it does, with steps to spare."""
        match, given = self._match, self.given
        count = min(match.form.settling_steps if match and self.layout else 1, example_shape(given.steps))
        if count > 0 and not (match and match.is_steady(self.state)):
            starts_late = self._starts_late(count)
            for _ in range(count if match and self.layout else starts_late):
                if starts_late:
                    self._take_each_rows_first()
                else:
                    done = len(self._outputs)
                    self._take([given.steps - 1 - done if given.reverse else done], self._real_inputs())
                if match and match.is_steady(self.state):
                    break
        return match is not None and match.is_steady(self.state)

    def steps_taken(self) -> int:
        return len(self._outputs) + len(self._early)

    def steps_left(self) -> int:
        return self.given.steps - len(self._outputs)

    def remaining(self) -> tuple[list[Tensor], Positions]:
        """The inputs and the positions of the steps that have not been taken."""
        if not (self._outputs or self._early):
            return self.inputs, self.positions
        part = slice(self.steps_left()) if self.given.reverse else slice(len(self._outputs), None)
        mask, reset = (None if each is None else each[part] for each in (self._active, self._reset))
        like = torch.empty(self.steps_left(), self.batch, 0, device=self.positions.device)
        return [each[part] for each in self.inputs], Positions(
            like, self.batch, None, False, self.given.reverse, None, mask, reset
        )

    def finish(self) -> tuple[Any, Any]:
        """Takes the remaining steps, and returns what the scan does."""
        if self.given.steps == 0:  # only a step can tell the shapes of the outputs
            first, copy = self.state, self.carried()
            self.put(copy.tree, [each.clone() if isinstance(each, Tensor) else each for each in copy.leaves])
            outputs = self._call([each.new_zeros(each.shape[1:]) for each in self.inputs], self.given.context)
            self.state = first
            return self.result([each[None][:0] for each in outputs])
        left = self.steps_left()
        times = range(left)[::-1] if self.given.reverse else range(len(self._outputs), self.given.steps)
        self._take(times, [each.unbind() for each in self._real_inputs()])
        return self.result(None)

    def result(self, rest: list[Tensor] | None) -> tuple[Any, Any]:
        """`rest` has the stacked outputs of the remaining steps, if there were any."""
        taken = self._outputs[::-1] if self.given.reverse else self._outputs
        sequences = [torch.stack(each) for each in zip(*taken, strict=True)]
        if rest is not None:
            pairs = zip(*((rest, sequences) if self.given.reverse else (sequences, rest)), strict=True)
            sequences = [torch.cat(each) for each in pairs] if taken else rest
        axes = self._output_axes(sequences, self._size, 1)
        for positions, outputs in self._early:
            sequences = [
                torch.where(
                    along_rows(positions, whole.movedim((axis or 0) + 1, 1)).movedim(1, (axis or 0) + 1), each, whole
                )
                for each, whole, axis in zip(outputs, sequences, axes, strict=True)
            ]
        assert self.output_tree is not None
        outputs = [self.given.laid_out(each, axis, self._size) for each, axis in zip(sequences, axes, strict=True)]
        return self.output_tree.filled(outputs), self.state
