"""Finds the compiled program for a cell and a call: by its guards, or else by compiling and comparing a new one."""

import collections
import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_rnn._calls import exporter, is_jit_tracing
from torch_rnn._scan.adapted import users_cell
from torch_rnn._scan.arguments import Arguments, Signature
from torch_rnn._scan.compiler import ANY_BATCH, EXPORTED_BATCH, CacheEntry, Compiled, compile_cell, place_of
from torch_rnn._scan.forms.form import Form, Match, arguments_of, root_of
from torch_rnn._scan.forms.given import Given
from torch_rnn._scan.forms.probe import find_form
from torch_rnn._scan.graph import Unsupported
from torch_rnn._scan.guards.builder import GuardBuilder
from torch_rnn._scan.guards.check import as_tensors
from torch_rnn._scan.guards.paths import keeps_alive
from torch_rnn._scan.padding.buckets import Buckets
from torch_rnn._scan.shortcuts import Shortcuts
from torch_rnn._scan.tracing.call_log import DEPENDS_ON_BATCH
from torch_rnn._torch import recording

_MOST_TRACES = 8  # that one scan keeps
_MOST_SHARED, _MOST_CODES = 48, 64  # traces of one code, and codes
_MOST_BATCHES = 4  # for which one cell gets a trace of its own
_MOST_DEBT = 8
_REPAID_BY_A_CALL = 0.25  # of a trace
_FIRST_WAIT = 32  # calls
_FLAGS = (type(None), bool, str)
_KEEPS_CHANGING = (
    "it needs a new trace in call after call. Keep the shapes of its rows fixed, and pass what changes as a tensor"
)
_MOSTLY_CALLS = (
    "in so large a batch of narrow rows, its calls of ATen take most of the time, and the loop is faster. "
    "Pass backend='cpu' to fuse it anyway"
)

# A program with the tensors in the cell's slots, or why the loop must run.
Found = tuple[Compiled | Unsupported, list[Tensor]]
Traces = list[tuple[Any, CacheEntry]]  # with their keys, the latest first


@dataclass(eq=False)
class Budget:
    """For traces, or for probes."""

    debt: float = 0  # those that later calls have not yet paid for
    waited: int = 0  # the calls that ran as the loop since the last one, because of that

    def affords_trace(self) -> bool:
        """A cell that has been given up gets further tries, ever more rarely."""
        self.waited += 1
        return self.debt < _MOST_DEBT or self.waited > _FIRST_WAIT * 2 ** (self.debt - _MOST_DEBT)


@dataclass(eq=False)
class History(Budget):
    """Of the scans of one module, or of all functions with one code."""

    needs_numbers: bool = False  # a tensor in the place of one has been tried, and does not do the same
    warnings: set[str] = field(default_factory=set)  # the reasons that the user has been told
    probes: Budget = field(default_factory=Budget)
    buckets: Buckets = field(default_factory=Buckets)
    has_forms: bool = False  # some call has gone to an adapter
    context: list[Any] | None = None  # the numbers in the first call's, and the ids of its other objects
    binds_context: bool = False  # they have changed since, so an adapter holds them

    def note_context(self, objects: list[Any]) -> None:
        """A plain call has a trace for each, which suits flags and names."""
        now = [each if type(each) in (int, float) else (id(each),) for each in objects if type(each) not in _FLAGS]
        self.context = now if self.context is None else self.context
        self.binds_context |= len(now) == len(self.context) and now != self.context


_lock = threading.Lock()
_shared: collections.OrderedDict[Any, Traces] = collections.OrderedDict()  # by code. None keeps a model alive
_histories: dict[int, tuple[Any, History]] = {}  # by the id of a module or of code, with a weak reference to it


def _origin(cell: Any) -> Any:
    """What stays when a cell is made anew: a function's code, or else the object that is called."""
    if isinstance(cell := users_cell(cell), functools.partial):
        return _origin(cell.func)
    if isinstance(cell, types.MethodType):
        return cell.__self__
    return cell.__code__ if isinstance(cell, types.FunctionType) else cell


def _code_of(cell: Any) -> Any:
    """A key that like cells share. The guards tell them apart."""
    origin = _origin(cell)
    return origin if isinstance(origin, types.CodeType) else (type(origin).__module__, type(origin).__qualname__)


def _share(code: Any, key: Any, entry: Any) -> None:
    with _lock:
        _shared[code] = [(key, entry), *_shared.pop(code, [])[: _MOST_SHARED - 1]]
        if len(_shared) > _MOST_CODES:
            _shared.popitem(last=False)


@contextlib.contextmanager
def separate_traces() -> Iterator[None]:
    """For checks that change what a device is. Scans within share no trace and no history with those outside."""
    shared, histories = _shared.copy(), _histories.copy()
    _shared.clear()
    _histories.clear()
    try:
        yield
    finally:
        _shared.clear()
        _shared.update(shared)
        _histories.clear()
        _histories.update({key: each for key, each in histories.items() if each[0]() is not None})


def _results_in(entry: Compiled) -> list[Any]:
    """The rank and dtype of each tensor with axes that a call in the step has returned."""
    forms = (each.form[1] for each in entry.logs[0].entries if each.form[0] is None)
    return [each for each in forms if type(each) is tuple and each[0] != 0]


class TraceCache:
    """It knows cells and arguments, and nothing of the module that owns it. All caches share their traces."""

    def __init__(self) -> None:
        self.traces: Traces = []
        self._forms: list[Form] = []
        self._history: History | None = None
        self.shortcuts = Shortcuts()

    def history_of(self, cell: Any) -> History:
        if self._history is None:
            origin, history = _origin(cell), History()
            if type(origin).__weakrefoffset__:
                forget = functools.partial(_histories.pop, id(origin))
                history = _histories.setdefault(id(origin), (weakref.ref(origin, forget), history))[1]
            self._history = history
        return self._history

    def known_form(self, cell: Any, given: Given) -> Match | None:
        root, arguments = root_of(cell, given), arguments_of(given)
        shared: list[Any] = _shared.get((_code_of(cell), Form), [])
        for form in dict.fromkeys((*self._forms, *(each for _, each in shared))):
            if (match := form.match(root, arguments, given)) is not None:
                probes = self.history_of(cell).probes
                probes.debt = max(probes.debt - _REPAID_BY_A_CALL, 0)
                return match
        return None

    def new_form(self, cell: Any, given: Given, device: torch.device, may_give_up: bool) -> Match | Unsupported:
        probes = self.history_of(cell).probes
        if may_give_up and not probes.affords_trace():
            return Unsupported(_KEEPS_CHANGING, place_of(cell))
        form = find_form(cell, given, device)
        probes.debt, probes.waited = probes.debt + may_give_up * (1 if form.unsupported is None else 3), 0
        if form.unsupported is None or not torch.compiler.is_exporting():  # or its guards may hold symbolic sizes
            self._forms = [form, *self._forms[: _MOST_TRACES - 1]]
            if not keeps_alive(form, ()):
                _share((_code_of(cell), Form), None, form)
        match = form.match(root_of(cell, given), arguments_of(given), given)
        return match or form.unsupported or Unsupported("the cell changed while it was traced", form.place)

    def find(
        self,
        cell: Any,
        arguments: Arguments,
        recompute: bool,
        batches: range | None = None,
        *,
        may_give_up: bool = False,
    ) -> Found:
        """A program that has agreed with the cell. With `batches` it serves them all, or else the largest alone.

        With `may_give_up`, a plain call is left to the loop once new traces have ceased to pay.
        """
        debt = self.history_of(cell).debt
        is_eager = not batches and recording.is_plain_call() and type(arguments.inputs[0]) is Tensor
        signature, may_give_up = arguments.signature(), may_give_up and is_eager
        try:
            padded = self._find_padded(cell, arguments, signature, recompute, may_give_up) if is_eager else None
            found = padded or self.find_compared(cell, arguments, signature, recompute, batches, may_give_up)
        except Unsupported as unsupported:
            return unsupported.located(place_of(cell)), []
        if self.history_of(cell).debt == debt:
            self.repay()
        if may_give_up and isinstance(compiled := found[0], Compiled) and compiled.loses_to_loop(arguments.batch):
            return Unsupported(_MOSTLY_CALLS, compiled.place), []
        return found

    def _find_padded(
        self, cell: Any, arguments: Arguments, signature: Signature, recompute: bool, may_give_up: bool
    ) -> Found | None:
        """Once the length of a context has changed, a program for a longer one, if that does the same."""
        buckets = self.history_of(cell).buckets
        if not arguments.contexts or is_jit_tracing() or (padded := buckets.padded(signature)) is None:
            return None
        found, slots = self.look_up(cell, padded[0], arguments.batch, may_give_up)
        if (
            isinstance(found, Compiled)
            and not found.assumptions
            and found.serves_length(cell, slots, padded[1])
            and found.compare(cell, arguments, slots, arguments.batch, recompute) is None
        ):
            buckets.failures = 0
            return found, slots
        if isinstance(found, Unsupported) and padded[0].padding:
            buckets.barred.add(padded[0].padding.size)
        buckets.failures += 1
        return None

    def repay(self) -> None:
        """For a call that needed no trace."""
        if self._history is not None and self._history.debt:
            self._history.debt = max(self._history.debt - _REPAID_BY_A_CALL, 0)

    def find_compared(
        self,
        cell: Any,
        arguments: Arguments,
        signature: Signature,
        recompute: bool,
        batches: range | None,
        may_give_up: bool = False,
    ) -> Found:
        """The same, but it raises `Unsupported` if it gives up."""
        rows, is_stored = arguments.batch, torch.compiler.is_exporting() or is_jit_tracing()
        symbol = EXPORTED_BATCH if is_stored else ANY_BATCH
        batch = (batches if batches[1:] else batches[0]) if batches else rows if isinstance(rows, int) else symbol
        found, slots = self.look_up(cell, signature, batch, may_give_up)
        is_too_wide = isinstance(batch, range) and isinstance(found, Unsupported) and found.reason is DEPENDS_ON_BATCH
        if is_too_wide and not is_jit_tracing():  # which could not tell its graph of the size
            batch = batches[-1] if batches else int(rows)  # a symbol becomes a constant
            arguments.batch = rows if batches else batch
            found, slots = self.look_up(cell, signature, batch)
        if isinstance(found, Unsupported):
            return found, slots
        if found.assumptions:
            is_checked = not (batches or is_stored or recording.is_fake(arguments.inputs[0]))
            if (unsupported := found.assumptions.violation_in(arguments, slots, is_checked)) is not None:
                return unsupported, []
        if (unsupported := found.compare(cell, arguments, slots, batch, recompute)) is not None:
            if not found.check.arguments or found.unsupported is None:
                return unsupported, []
            self.history_of(cell).needs_numbers = True
            return self.find_compared(cell, arguments, signature, recompute, batches, may_give_up)
        may_be_trained = torch.compiler.is_exporting() and not (exporter.is_active() or is_jit_tracing())
        if may_be_trained:
            opened, own = self.trace_for(cell, signature.opened(), found.batch)
            if own is None or not isinstance(opened, Compiled) or not opened.has_steps_of(found):
                return found, slots
            if opened.serves(cell, own, batch) and opened.compare(cell, arguments, own, batch, recompute) is None:
                return opened, own
        return found, slots

    def look_up(self, cell: Any, signature: Signature, batch: int | range, may_give_up: bool = False) -> Found:
        """The trace that serves any batch if it serves this one, and otherwise one of its own. It compares nothing."""
        recording.fill_cached_weights(users_cell(cell))
        general, slots = self.trace_for(cell, signature, None, may_give_up)
        found, unsupported = general, general.unsupported
        if unsupported is not None:
            knows_batch = batch in general.check.integers or (general.reads_batch and batch == 1)
            needs_own = batch != 0 and (unsupported.reason is DEPENDS_ON_BATCH or knows_batch)
        else:
            needs_own = slots is not None and isinstance(general, Compiled) and not general.serves(cell, slots, batch)
        if needs_own:
            if isinstance(batch, range):
                return Unsupported(DEPENDS_ON_BATCH, general.place), []
            if batch not in general.own_batches and len(general.own_batches) == _MOST_BATCHES:
                return Unsupported(
                    f"{DEPENDS_ON_BATCH}, which has had more than {_MOST_BATCHES} values", general.place
                ), []
            general.own_batches.add(batch)
            found, slots = self.trace_for(cell, signature, batch, may_give_up)
        if slots is not None and found.unsupported is None and isinstance(found, Compiled):
            return found, slots
        return found.unsupported or Unsupported("the cell changed while it was traced", found.place), []

    def trace_for(
        self, cell: Any, signature: Signature, batch: int | None, may_give_up: bool = False
    ) -> tuple[CacheEntry, list[Tensor] | None]:
        """The one place that keys the entries and compiles new ones. It raises `Unsupported` if it gives up."""
        key, code, history = (signature, batch), _code_of(cell), self.history_of(cell)
        candidates: list[CacheEntry] = []
        for is_own, traces in ((True, self.traces), (False, _shared.get(code, ()))):
            for its_key, entry in traces:
                is_void = entry.unsupported is not None and entry.check.arguments
                if its_key == key and not is_void and not any(entry is each for each in candidates):
                    if (slots := entry.slots(cell)) is not None:
                        if not is_own:
                            self.traces = [(key, entry), *self.traces[: _MOST_TRACES - 1]]
                        return entry, slots
                    candidates += [entry] * (is_own or entry.history is history)
        if may_give_up and not history.affords_trace():
            raise Unsupported(_KEEPS_CHANGING)
        history.debt, history.waited = history.debt + may_give_up, 0
        entry = self._with_arguments(cell, signature, batch, candidates) or compile_cell(cell, signature, batch)
        slots = entry.slots(cell)
        hides_values = torch.compiler.is_exporting() or recording.is_capturing(signature.device)
        if entry.unsupported is None or not hides_values:  # which may be the only reason
            entry.history = history
            self.traces = [(key, entry), *self.traces[: _MOST_TRACES - 1]]
            if slots is not None and not keeps_alive((key, entry), slots):
                _share(code, key, entry)
        return entry, slots

    def _with_arguments(
        self, cell: Any, signature: Signature, batch: int | None, stale: list[CacheEntry]
    ) -> Compiled | None:
        """If only numbers have changed since the latest trace, one that takes them as tensors and does the same."""
        history = self.history_of(cell)
        earlier = next((each for each in stale if isinstance(each, Compiled) and each.unsupported is None), None)
        if earlier is None or history.needs_numbers or torch.compiler.is_exporting():
            return None
        if not (numbers := earlier.check.numbers(cell)):
            return None
        with as_tensors(numbers):
            entry = compile_cell(cell, signature, batch, numbers)
        is_fused = entry.unsupported is None and not entry.check.pins_arguments
        if is_fused and isinstance(entry, Compiled) and _results_in(entry) == _results_in(earlier):
            return entry
        history.needs_numbers = True
        return None

    def accept_own_changes(self, cell: Any, arguments: Arguments, unsupported: Unsupported) -> None:
        """Or a cell that keeps changing itself is traced for each call. One that fills a cache gets a second try."""
        history, shared = self.history_of(cell), _shared.get(_code_of(cell), [])
        traces = self.traces if len(self.traces) > 1 else [each for each in shared if each[1].history is history]
        if (
            len(traces) > 1
            and traces[0][1].unsupported is unsupported
            and str(traces[1][1].unsupported) == str(unsupported)
        ):
            traces[0][1].conditions = None  # whose slots are those of the old check
            traces[0][1].check = GuardBuilder(cell, arguments.signature().constants).whole().build()
