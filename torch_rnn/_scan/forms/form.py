"""What a probe has found out about a kind of call: where its rows are, and what its steps carry."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torch_rnn._C import is_same_entry
from torch_rnn._scan.arguments import Tree, autocast_on
from torch_rnn._scan.forms.given import Axis, Given, is_number
from torch_rnn._scan.graph import CPU, Unsupported
from torch_rnn._scan.guards.check import GuardCheck
from torch_rnn._scan.guards.undo_log import ABSENT, Place
from torch_rnn._torch.recording import example_shape

WHOLE = -1  # as an axis: the call has no batch, so the tensor is one row
BATCH = -1  # as a size. Any lower one is a symbol for some other size
Sizes = dict[int, int]  # by their symbols


class Carried:
    """A state and the values of some attributes, taken apart into tensors and numbers."""

    def __init__(self, state: Any, values: Sequence[Any]) -> None:
        self.leaves: list[Any] = []
        self.tree = Tree((state, list(values)), self.leaves, is_number)


def values_at(places: Sequence[Place]) -> list[Any]:
    return [owner[key] if type(owner) is list else owner.get(key, ABSENT) for owner, key in places]


def leaves_of_others(places: Sequence[Place], renewed: Sequence[int]) -> list[Any]:
    """The tensors and numbers in the places that only the first steps assign."""
    return Carried(None, values_at([each for index, each in enumerate(places) if index not in renewed])).leaves


def restore(places: Sequence[Place], values: Sequence[Any]) -> None:
    for (owner, key), value in zip(places, values, strict=True):
        if value is ABSENT:
            owner.pop(key, None)
        else:
            owner[key] = value


class Pattern(NamedTuple):
    """The trees of some values, and for each leaf its sizes or its value, or None if any will do, and its type."""

    trees: list[Any]
    leaves: list[tuple[Any, Any]]

    @staticmethod
    def of(
        trees: list[Any], leaves: Sequence[Any], symbols: dict[int, int] | None = None, free: Sequence[int] = ()
    ) -> "Pattern":
        """`symbols` take the place of some sizes. The leaves whose numbers are in `free` keep only their types."""
        found: list[tuple[Any, Any]] = []
        for index, each in enumerate(leaves):
            if isinstance(each, Tensor):
                sizes = tuple((symbols or {}).get(size, size) for size in example_shape(each))
                found.append((None if index in free else sizes, each.dtype))
            else:
                found.append((None if index in free else each, type(each)))
        return Pattern(trees, found)

    def bind(self, trees: list[Any], leaves: Sequence[Any], known: Sizes) -> Sizes | None:
        """Adds what its symbols stand for in these values. None if they do not match."""
        if trees != self.trees:
            return None
        sizes = dict(known)
        for leaf, (expected, kind) in zip(leaves, self.leaves, strict=True):
            if not isinstance(leaf, Tensor):
                if type(leaf) is not kind or not (expected is None or is_same_entry(leaf, expected)):
                    return None
            elif leaf.dtype is not kind or (expected is not None and leaf.dim() != len(expected)):
                return None
            elif expected is not None:
                for size, own in zip(example_shape(leaf), expected, strict=True):
                    if size != (own if own >= 0 else sizes.setdefault(own, size)) or (own < BATCH and size < 2):
                        return None
        return sizes


def arguments_of(given: Given) -> tuple[list[Any], list[Any]]:
    """The trees and leaves of the inputs and the context, for a `Pattern`."""
    device = given.tensors[0].device if given.tensors else CPU
    steps = [each.new_empty(each.shape[1:], device="meta") for each in given.inputs]
    contexts = [each if isinstance(each, Tensor) else None for each in given.contexts]
    return [given.input_tree, given.context_tree, given.batch_first, autocast_on(device)], [*steps, *contexts]


def root_of(cell: Any, given: Given) -> list[Any]:
    """What a form's guards start from."""
    return [cell, *(each for each in given.contexts if not (isinstance(each, Tensor) or is_number(each)))]


@dataclass(eq=False)
class Layout:
    """Of all steps once the state has settled. Its `Carried` has the places that each step assigns anew."""

    input_tree: Tree
    context_tree: Tree
    carried_tree: Tree
    output_tree: Tree
    inputs: list[Axis]
    contexts: list[Axis]
    carried: list[Axis]
    outputs: list[Axis]
    places: list[int]  # among the form's
    counters: dict[int, type]  # the numbers among the carried leaves that change in each step
    constants: dict[int, Any]  # and the others
    in_place: list[int]  # the tensors among them that the cell changes in place, and returns as themselves
    unread: list[tuple[Any, ...]]  # the paths of the tensors in places that a step only assigns
    updates_state: bool  # as `ResultTrees` has it
    order: Any  # as `Given` has these two
    state_paths: list[tuple[Any, ...]]
    held_slots: list[int]  # those of the form's that hold tensors with rows
    held: list[Axis]  # of these, and then of the leaves in the places that only the first steps assign

    def __post_init__(self) -> None:
        self.rows = [index for index, axis in enumerate(self.carried) if axis is not None]
        self.shared = [index for index, axis in enumerate(self.carried) if axis is None and index not in self.constants]
        self.varies = bool(self.shared) or None in self.inputs or None in self.outputs  # something that all rows share
        self.sums_rows = len(self.shared) > len(self.counters) or None in self.outputs  # or may do so


@dataclass(eq=False)
class Form:
    """It is a guess, which the trace of an adapter has to bear out. It holds for the calls that `match`."""

    check: GuardCheck
    arguments: Pattern  # and of what is in the layout's held slots
    first: Pattern  # of the state and all places
    batch: int
    place: str  # the cell's file and line
    unsupported: Unsupported | None = None
    layout: Layout | None = None
    steady: Pattern | None = None
    settling_steps: int = 0
    is_plain: bool = False
    code: list[Any] = field(default_factory=list)  # that ran, each with its globals

    def match(self, root: list[Any], arguments: tuple[list[Any], list[Any]], given: Given) -> "Match | None":
        if arguments[0] != self.arguments.trees or (contents := self.check.contents_if_like(root)) is None:
            return None
        places, held = contents[0], [contents[1][each] for each in (self.layout.held_slots if self.layout else ())]
        if (known := self.arguments.bind(arguments[0], [*arguments[1], *held], {})) is None:
            return None
        paths = given.state_paths
        if self.layout and paths != self.layout.state_paths and set(paths) == set(self.layout.state_paths):
            return None  # the order of the keys tells which tensor is the output
        now = Carried(given.state, values_at(places))
        for pattern in filter(None, (self.steady, self.first)):
            if (sizes := pattern.bind([now.tree], now.leaves, known)) is not None:
                size = sizes.get(BATCH, self.batch)
                if not given.skips or size == self.batch or given.flagged_batch() in (None, size):
                    return Match(self, places, held, size, known | {BATCH: size})
        return None


class Match(NamedTuple):
    form: Form
    places: list[Place]  # in the call's own cell: all that its steps assign
    in_slots: list[Tensor]  # that have rows
    batch: int
    sizes: Sizes

    def held_rows(self) -> list[tuple[Tensor, int]]:
        """Once the state has settled, each with its axis."""
        assert self.form.layout is not None
        leaves = [*self.in_slots, *leaves_of_others(self.places, self.form.layout.places)]
        return [(each, axis) for each, axis in zip(leaves, self.form.layout.held, strict=True) if axis is not None]

    def is_steady(self, state: Any) -> bool:
        now, steady = Carried(state, values_at(self.places)), self.form.steady
        return steady is not None and steady.bind([now.tree], now.leaves, self.sizes) is not None
