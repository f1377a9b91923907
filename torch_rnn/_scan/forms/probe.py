"""Finds the form of a call, by a few steps on copies of its arguments. It leaves no mark on the cell.

The steps show when the state settles, and which attributes are assigned. One more step, on a batch of another size,
tests a guess at the axes of the rows.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_rnn._C import is_same_entry
from torch_rnn._scan.arguments import Signature, Tree, autocast_on, has_same_containers, split_result
from torch_rnn._scan.compiler import PRIMES, as_unsupported, place_of
from torch_rnn._scan.examples import ExampleTensors
from torch_rnn._scan.forms.form import (
    BATCH,
    WHOLE,
    Carried,
    Form,
    Layout,
    Pattern,
    arguments_of,
    leaves_of_others,
    root_of,
    values_at,
)
from torch_rnn._scan.forms.given import Axis, Given, first_axis, is_number
from torch_rnn._scan.forms.held import Substitution
from torch_rnn._scan.graph import CPU, Unsupported, leaves_in, side_effect
from torch_rnn._scan.guards.builder import GuardBuilder
from torch_rnn._scan.guards.undo_log import Place
from torch_rnn._scan.guards.watcher import Watcher
from torch_rnn._scan.isolation import as_in_call, isolated
from torch_rnn._scan.tracing.dry_run import DryRun
from torch_rnn._scan.tracing.refusals import CautiousRun
from torch_rnn._torch import recording

MOST_SETTLING_STEPS = 8
_MOST_GUESSES = 24
_MOST_UNITS_OF_ONE_ROW = 4096  # in a call without a batch
_HARMLESS_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
_NEVER_SETTLES = (
    "its state keeps changing in structure, in shape or in a Python value other than a number. "
    "Give it tensors of a fixed size, and return what grows in y_t"
)


class _ProbingRun(CautiousRun):
    """A cell that reads values is not fused, but its loop needs the axes too. First steps are not traced."""

    def __init__(self, made: set[int], read: set[int], used: set[int], shapes: set[Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._made, self._read, self._used, self._shapes = made, read, used, shapes

    def _operate(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not recording.name_of(operator).endswith("_like"):
            self._read.update(map(recording.storage_of, leaves_in((args, kwargs), Tensor)))
        results = super()._operate(operator, args, kwargs)
        self._shapes.update(map(recording.example_shape, leaves_in(results, Tensor)))
        return results

    def _before(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        slots = map(self.guards.slot_of, leaves_in((args, kwargs), Tensor))
        self._used.update(each for each in slots if each is not None)
        sets_flag = name == "__set__" and function.__self__.__name__ == "requires_grad"
        is_harmless = name in _HARMLESS_READS or (sets_flag and self.guards.slot_of(args[0]) is None)
        (DryRun if is_harmless else CautiousRun)._before(self, function, name, args, kwargs)


class _Moment(NamedTuple):
    """Between two steps."""

    state: Any
    values: dict[tuple[int, Any], Any]  # of the places that have been assigned so far


def _copy(value: Any) -> Any:
    """With containers of its own."""
    tensors: list[Tensor] = []
    return Tree(value, tensors).filled(tensors)


def _choices(options: list[list[Axis]], contexts: range) -> Iterator[list[Axis]]:
    """One of each list. Those with the fewest departures from the first ones come first.

    So that a size which several contexts have by chance does not exhaust the guesses, all of them are tried as shared
    early on: first those that do not begin with it.
    """
    firsts = [each[0] for each in options]
    yield firsts
    for kept in (0, None):
        yield [None if index in contexts and each != kept else each for index, each in enumerate(firsts)]
    open_ones = [index for index, each in enumerate(options) if len(each) > 1]
    for count in range(1, len(open_ones) + 1):
        for departing in itertools.combinations(open_ones, count):
            lists = [each[1:] if index in departing else each[:1] for index, each in enumerate(options)]
            yield from map(list, itertools.product(*lists))


class _Probe:
    def __init__(self, cell: Any, given: Given, hides_inference: bool, signature: Signature) -> None:
        self.cell, self.given, self._hides_inference, self._signature = cell, given, hides_inference, signature
        self.root, self._examples = root_of(cell, given), ExampleTensors(signature.device, False)
        self.guards, self._made = GuardBuilder(self.root, signature.constants), set[int]()
        self.places: list[Place] = []
        self._originals: list[Any] = []
        self._read, self._unread = set[int](), list[int]()  # storages; and numbers of carried leaves
        self._used = set[int]()  # the slots whose tensors the steps have passed to torch
        self._shapes = set[tuple[int, ...]]()  # of the operators' results
        self.held: list[Any] = []  # what the cell holds that may have rows: first in slots, and then in places

    def _example(self, value: Any, *, may_change: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        if recording.is_fake(value):  # whose sizes must stay symbols
            value = torch.empty(recording.example_shape(value), dtype=value.dtype, device="meta")
        example = self._examples.of(value).detach().clone()
        self._made.update([recording.storage_of(example)] * may_change)
        return example

    def _step(self, cell: Any, inputs: list[Tensor], state: Any, contexts: list[Any]) -> tuple[Any, Any]:
        x, context = (
            self.given.input_tree.filled([each.clone() for each in inputs]),
            self.given.context_tree.filled(contexts),
        )
        watcher = Watcher(self.guards, hides_inference=self._hides_inference)
        run = _ProbingRun(
            self._made, self._read, self._used, self._shapes, self._signature, watcher, self._examples, None
        )
        with as_in_call(self._signature, [run, *self._signature.modes], [recording.operator_mode(run.handle)]):
            result = watcher.run(cell, x, state, *context)
        return split_result(self.cell, result, state, self.given.order)

    def _carried(self, moment: _Moment, places: Sequence[int] | None = None) -> Carried:
        pairs = zip(self.places, self._originals, strict=True)
        values = [moment.values.get((id(owner), key), original) for (owner, key), original in pairs]
        return Carried(moment.state, values if places is None else [values[each] for each in places])

    def _patterns(self, moments: list[_Moment], free: Sequence[int] = ()) -> list[Pattern]:
        return [Pattern.of([each.tree], each.leaves, None, free) for each in map(self._carried, moments)]

    def settle(self) -> None:
        """Takes steps until one changes nothing but the values of tensors and of counters."""
        given, tensors = self.given, list[Tensor]()
        self.inputs = list(map(self._first_step, given.inputs))
        self.contexts = list(map(self._example, given.contexts))
        state = Tree(given.state, tensors).filled([self._example(each, may_change=True) for each in tensors])
        self.moments = [_Moment(_copy(state), {})]
        for _ in range(MOST_SETTLING_STEPS + 2):
            before = self._carried(self.moments[-1]).leaves
            versions = [(each, recording.version_of(each)) for each in before if isinstance(each, Tensor)]
            try:
                self.y, following = self._step(self.cell, self.inputs, state, self.contexts)
            except IndexError:  # a counter may have run past what the call would reach
                if len(self.moments) < 3:
                    raise
                break
            self.changed = {id(each) for each, version in versions if recording.version_of(each) != version}
            self.updates_state, state = has_same_containers(following, state), following
            assigned = self.guards.undo_log.assignments()
            self.places, self._originals = [place for place, _ in assigned], [_copy(each) for _, each in assigned]
            pairs = zip(self.places, values_at(self.places), strict=True)
            self.moments.append(_Moment(_copy(state), {(id(owner), key): _copy(each) for (owner, key), each in pairs}))
            if operator.eq(*self._patterns(self.moments[-2:])):
                break
        leaves = enumerate(zip(*(each.leaves for each in self._patterns(self.moments[-2:])), strict=False))
        self.counters = [index for index, (old, new) in leaves if is_number(new[0]) and old != new]
        patterns = self._patterns(self.moments, self.counters)
        self.settling_steps = next(
            (count + 1 for count in reversed(range(len(patterns))) if patterns[count] != patterns[-1]), 0
        )
        if self.settling_steps > min(MOST_SETTLING_STEPS, len(patterns) - 2):
            raise Unsupported(_NEVER_SETTLES)

    def _first_step(self, sequence: Tensor) -> Any:
        """No operator may see a fake tensor here."""
        if recording.is_fake(sequence):
            return self._example(
                torch.empty(recording.example_shape(sequence)[1:], dtype=sequence.dtype, device="meta")
            )
        return self._example(sequence[-1 if self.given.reverse else 0])

    def _is_renewed(self, index: int) -> bool:
        """Whether the last step has put other tensors or numbers in a place."""
        old, new = (self._carried(each._replace(state=None), [index]) for each in self.moments[-2:])
        return not all(map(is_same_entry, old.leaves, new.leaves)) or any(
            id(each) in self.changed for each in new.leaves
        )

    def layout(self) -> tuple[Layout, int]:
        """With the size of the batch."""
        renewed = [index for index in range(len(self.places)) if self._is_renewed(index)]
        before, carried = (self._carried(each, renewed) for each in self.moments[-2:])
        outputs: list[Tensor] = []
        output_tree = Tree(self.y, outputs)
        tensors = self.guards.tensors()
        slots = [each for each in sorted(self._used) if not isinstance(tensors[each], nn.Parameter)]
        self.held = [*(tensors[each] for each in slots), *leaves_of_others(self.places, renewed)]
        batch, axes = self._axes(before, renewed, outputs)
        numbers = {index: each for index, each in enumerate(carried.leaves) if is_number(each)}
        counters = {
            index: type(each) for index, each in numbers.items() if not is_same_entry(each, before.leaves[index])
        }
        inputs, contexts, states, held, output_axes = axes
        with_rows = [index for index in range(len(slots)) if held[index] is not None]
        layout = Layout(
            self.given.input_tree,
            self.given.context_tree,
            carried.tree,
            output_tree,
            inputs,
            contexts,
            states,
            output_axes,
            renewed,
            counters,
            {index: each for index, each in numbers.items() if index not in counters},
            [index for index, each in enumerate(before.leaves) if id(each) in self.changed],
            [path for index, path in enumerate(carried.tree.paths()) if path[0] and index in self._unread],
            self.updates_state,
            self.given.order,
            self.given.state_paths,
            [slots[each] for each in with_rows],
            [*(held[each] for each in with_rows), *held[len(slots) :]],
        )
        self.held = [*(self.held[each] for each in with_rows), *self.held[len(slots) :]]
        self.loses_change = any(carried.leaves[each] is not before.leaves[each] for each in layout.in_place)
        return layout, batch

    def _guesses(self, carried: Carried, has_held_rows: bool) -> Iterator[tuple[int, list[list[Axis]]]]:
        """A batch size, and the axes of the inputs, the contexts, the carried leaves and the held ones.

        States of one shape agree.
        """
        shapes = list(dict.fromkeys(each.shape for each in carried.leaves if isinstance(each, Tensor)))
        held = self.held if has_held_rows else [None] * len(self.held)
        others = [
            recording.example_shape(each) if isinstance(each, Tensor) else ()
            for each in (*self.inputs, *self.contexts, *held)
        ]
        for batch in self.given.likely_batches([each for each in carried.leaves if isinstance(each, Tensor)]):
            options: list[list[Axis]] = []
            for index, shape in enumerate((*shapes, *others)):
                axes: list[Axis] = [axis for axis, size in enumerate(shape) if size == batch]
                if self.given.batch_first and 0 <= index - len(shapes) < len(self.inputs):
                    axes = [each for each in axes if each == 0]
                options.append(axes if axes and index < len(shapes) and len(shape) > 1 else [*axes, None])
            for index, each in enumerate(held, len(options) - len(held)):
                if isinstance(each, Tensor) and each.dim() == 1 and each.is_floating_point():  # more often of units
                    options[index].reverse()
            first = len(shapes) + len(self.inputs)
            choices = itertools.islice(_choices(options, range(first, first + len(self.contexts))), _MOST_GUESSES)
            for choice in dict.fromkeys(map(tuple, choices)):
                states = [
                    choice[shapes.index(each.shape)] if isinstance(each, Tensor) else None for each in carried.leaves
                ]
                rest = iter(choice[len(shapes) :])
                inputs, contexts, own = ([next(rest) for _ in each] for each in (self.inputs, self.contexts, held))
                has_rows = any(each is not None for each in (own if has_held_rows else choice))
                lacks_input = any(each.dim() for each in self.inputs) and all(each is None for each in inputs)
                if has_rows and not (has_held_rows and lacks_input):
                    yield batch, [inputs, contexts, states, own]

    def _axes(self, carried: Carried, renewed: list[int], outputs: list[Tensor]) -> tuple[int, list[list[Axis]]]:
        """The first guess with which a step takes another batch. If there is none, the trace will say why."""
        tensors = [
            each for each in (*self.inputs, *self.contexts, *carried.leaves, *outputs) if isinstance(each, Tensor)
        ]
        sizes = self.guards.sizes() | {size for each in tensors for size in each.shape}
        prime = next((each for each in PRIMES if each not in sizes), PRIMES[-1])
        guesses, with_held = (
            list(itertools.islice(self._guesses(carried, each), 2 * _MOST_GUESSES)) for each in (False, True)
        )
        states = [each for each in carried.leaves if isinstance(each, Tensor)]
        for batch, axes in filter(None, itertools.chain(*itertools.zip_longest(guesses, with_held))):
            has_rows = any(each is not None for each in axes[2]) or not any(each.dim() for each in states)
            if (
                has_rows
                and batch > 0
                and (found := self._outputs_for(prime, batch, axes, carried, renewed)) is not None
            ):
                return batch, [*axes, [first_axis(each, prime) for each in found]]
        is_plain = bool(guesses and self.inputs and states) and all(each == 0 for each in guesses[0][1][0])
        is_plain = is_plain and all(each.shape[:1] == (guesses[0][0],) for each in states)
        is_small = sum(each.numel() for each in states) <= _MOST_UNITS_OF_ONE_ROW
        may_be_one_row = not (self.given.skips or self.given.batch_first) and all(
            each.dim() < 2 for each in self.inputs
        )
        if may_be_one_row and is_small and not (is_plain and any(each.dim() > 1 for each in states)):
            groups = self.inputs, [None] * len(self.contexts), carried.leaves, [None] * len(self.held), outputs
            return 1, [[WHOLE if isinstance(each, Tensor) else None for each in group] for group in groups]
        if not guesses:
            raise Unsupported("no tensor of the call has the rows of a batch. Give the state an axis for them")
        batch, axes = next((each for each in with_held if each[0] == guesses[0][0]), guesses[0])
        return batch, [*axes, [first_axis(each, batch) for each in outputs]]

    def _outputs_for(
        self, size: int, batch: int, axes: list[list[Axis]], carried: Carried, renewed: list[int]
    ) -> list[Tensor] | None:
        """Of a step with this many rows. None if it fails, or changes the state's shapes."""
        rows = torch.arange(size, device=CPU) % batch
        inputs, contexts, leaves = (
            [
                self._example(each if axis is None else self._example(each).index_select(axis, rows), may_change=True)
                for each, axis in zip(group, group_axes, strict=True)
            ]
            for group, group_axes in zip((self.inputs, self.contexts, carried.leaves), axes, strict=False)
        )
        pairs = [(each, axis) for each, axis in zip(self.held, axes[3], strict=True) if axis is not None]
        replacements = [self._example(each).index_select(axis, rows) for each, axis in pairs]
        substitution = Substitution([each for each, _ in pairs], replacements)
        state, values = carried.tree.filled(leaves)
        places, outputs = [self.places[each] for each in renewed], list[Tensor]()
        for place, value in zip(places, values, strict=True):
            self.guards.undo_log.assign(place, value)
        self._read.clear()
        self._shapes.clear()
        try:
            y, state = self._step(partial(substitution.call, self.cell), inputs, state, contexts)
        except (Unsupported, Exception):
            return None
        if batch == 1 and any(each.count(size) > 1 for each in self._shapes):  # an axis of 1 was one of a broadcast
            return None
        following, _ = Carried(state, values_at(places)), Tree(y, outputs)
        shapes = ([each.shape for each in group if isinstance(each, Tensor)] for group in (leaves, following.leaves))
        if next(shapes) != next(shapes):
            return None
        read = self._read.union(map(recording.storage_of, leaves_in([outputs, following.leaves], Tensor)))
        storages = {index: recording.storage_of(each) for index, each in enumerate(leaves) if isinstance(each, Tensor)}
        self._unread = [index for index, each in storages.items() if each not in read]
        return outputs

    def symbols(self, layout: Layout, batch: int) -> dict[int, int]:
        """For the sizes that may differ in a call of the same form: the batch, and such as a source's length."""
        if WHOLE in (*layout.inputs, *layout.carried):
            return {}
        pairs = zip((*self.contexts, *self.held), (*layout.contexts, *layout.held), strict=True)
        sizes = {size for each, axis in pairs if axis is not None for size in recording.example_shape(each)}
        symbols = {size: -size for size in sizes if size > 1}
        return symbols | {batch: BATCH} if batch > 1 else symbols  # one row cannot be told from a broadcast

    def patterns(self, symbols: dict[int, int]) -> tuple[Pattern, Pattern]:
        """Of the first state and of the steady one. A tensor that the first steps replace may have any shape."""
        first, last = self._carried(self.moments[0]), self._carried(self.moments[-1])
        shapes = {path: getattr(each, "shape", None) for path, each in zip(last.tree.paths(), last.leaves, strict=True)}
        counters = [last.tree.paths()[each] for each in self.counters]
        free = [
            index
            for index, (path, each) in enumerate(zip(first.tree.paths(), first.leaves, strict=True))
            if (shapes.get(path) != each.shape if isinstance(each, Tensor) else path in counters)
        ]
        return Pattern.of([first.tree], first.leaves, symbols, free), Pattern.of(
            [last.tree], last.leaves, symbols, self.counters
        )


def _is_plain(layout: Layout, given: Given) -> bool:
    axes = [axis for axis, each in zip(layout.contexts, given.contexts, strict=True) if isinstance(each, Tensor)]
    axes += [*layout.inputs, *layout.outputs, *(layout.carried[each] for each in (*layout.rows, *layout.shared))]
    needs_adapter = layout.places or layout.in_place or any(each is not None for each in layout.held)
    return bool(layout.inputs and layout.rows) and not needs_adapter and all(each == 0 for each in axes)


def find_form(cell: Any, given: Given, device: torch.device) -> Form:
    state_tree, place = Tree(given.state, []), place_of(cell)
    modes = False, autocast_on(device), torch.get_default_dtype(), recording.users_function_modes()
    signature = Signature([], given.input_tree, state_tree, given.context_tree, device, *modes)
    hides_inference, arguments, layout, failure = torch.is_inference_mode_enabled(), arguments_of(given), None, None
    with isolated():
        probe = _Probe(cell, given, hides_inference, signature)
        try:
            if probe.guards.unsupported or not recording.can_record():
                raise probe.guards.unsupported or Unsupported("this torch has no way to record a cell's operators")
            probe.settle()
            layout, batch = probe.layout()
            if probe.loses_change:
                raise Unsupported("the cell changes its state in place; write h = h + x for h += x")
        except (Unsupported, Exception) as error:
            failure = (error if isinstance(error, Unsupported) else as_unsupported(error, 1)).located(place)
        finally:
            places = [each for each, _ in probe.guards.undo_log.assignments()]
            changed = probe.guards.undo_log.undo(places)
    if changed is not None and failure is None:
        failure = side_effect(changed).located(place)
    if layout is None:
        batch, now = (
            given.likely_batches(given.tensors[len(given.tensors) - state_tree.count :])[0],
            Carried(given.state, values_at(places)),
        )
        first = Pattern.of([now.tree], now.leaves, None, range(len(now.leaves)))
        return Form(probe.guards.build(places), Pattern.of(*arguments, {batch: BATCH}), first, batch, place, failure)
    symbols, in_slots = probe.symbols(layout, batch), probe.held[: len(layout.held_slots)]
    first, steady = probe.patterns(symbols)
    probe.guards.held_rows.update(map(id, in_slots))
    return Form(
        probe.guards.build(probe.places),
        Pattern.of(arguments[0], [*arguments[1], *in_slots], symbols),
        first,
        batch,
        place,
        failure,
        layout,
        steady,
        probe.settling_steps,
        probe.settling_steps == 0 and _is_plain(layout, given),
        probe.guards.entered,
    )
