"""From a cell and the signature of a call to a `Program` that can be trusted, or to the reason why there is none."""

import contextlib
import functools
import hashlib
import math
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_rnn._scan.adapted import users_cell
from torch_rnn._scan.arguments import Arguments, CellCall, ChangedArgument, ResultTrees, Signature
from torch_rnn._scan.comparison import Comparison, made_up_sample, sample_of
from torch_rnn._scan.examples import ExampleTensors, has_values
from torch_rnn._scan.graph import (
    CPU,
    Constant,
    Graph,
    Level,
    Node,
    Pointwise,
    Source,
    Unsupported,
    replace_in,
    side_effect,
)
from torch_rnn._scan.guards.assumptions import Assumptions
from torch_rnn._scan.guards.builder import GuardBuilder
from torch_rnn._scan.guards.bytecode import is_users, summary_of
from torch_rnn._scan.guards.check import GuardCheck, Number, as_tensors
from torch_rnn._scan.guards.undo_log import Place
from torch_rnn._scan.guards.watcher import Watcher
from torch_rnn._scan.isolation import isolated
from torch_rnn._scan.padding import operators
from torch_rnn._scan.padding.masking import NEEDS_LENGTH, masked
from torch_rnn._scan.padding.program import PaddedProgram
from torch_rnn._scan.runtime.conditions import Conditions, quotients_of
from torch_rnn._scan.runtime.program import Program
from torch_rnn._scan.runtime.shared import SharedProgram
from torch_rnn._scan.tracing.branches import Branches
from torch_rnn._scan.tracing.call_log import (
    DEPENDS_ON_BATCH,
    CallLog,
    LogChecker,
    LogWriter,
    are_alike,
    forward_calls,
    have_same_bounds,
)
from torch_rnn._scan.tracing.custom_functions import CustomFunctions
from torch_rnn._scan.tracing.dry_run import DryRun, example_tensor
from torch_rnn._scan.tracing.index_maps import ANY_ROW, GraphBuilder
from torch_rnn._scan.tracing.screening import LEAST_SCREENED, SCREENED_ROWS, Screening
from torch_rnn._scan.tracing.shared_values import SharingTracer
from torch_rnn._scan.tracing.symbolic_sizes import SymbolicRun, symbolic_len
from torch_rnn._torch import recording

PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61)
ANY_BATCH = range(2, 1 << 40)  # what a symbol stands for, as in Dynamo
EXPORTED_BATCH = range(1, ANY_BATCH.stop)  # an exported graph also takes one row
_MOST_TRIED_SIZES = 1024
_MANY_ROWS, _NARROW = 1024, 128  # and the units of all states
_SAMPLED_ROWS = 4  # where a program serves many sizes
_HIDES_ROWS = (
    "a tensor with rows that the cell holds goes to something other than torch's functions. Pass it as context"
)
_FIELDS = """name width dtype arguments keywords shape constant epsilon draw slot index groups blocks matrix
bias gain shift shares result common is_linear lacks_derivative"""


@dataclass
class _Trace:
    graph: Graph
    results: list[Tensor]
    rowless: list[int]
    call: CellCall
    log: CallLog
    assignments: list[Place]
    assigned: list[Tensor]

    @functools.cached_property
    def fingerprint(self) -> Any:
        return _fingerprint(self.graph), self.call.output_tree, self.call.state_tree


@dataclass
class CacheEntry:
    """The outcome of compiling a cell, which holds for as long as `check` passes. It is `Compiled` or has a reason."""

    check: GuardCheck
    place: str  # the cell's file and line
    reads_batch: bool
    unsupported: Unsupported | None = None
    history: object = None  # of the scan that made it
    own_batches: set[int] = field(default_factory=set)  # the sizes that have needed a trace of their own
    conditions: Conditions | None = None  # if the cell has branched on its own tensors

    def slots(self, cell: Any) -> list[Tensor] | None:
        """What each slot holds now, or None if the entry is out of date."""
        slots = self.check.tensors(cell)
        return slots if slots is None or self.conditions is None or self.conditions.hold_for(slots) else None


@dataclass(kw_only=True)
class Compiled(CacheEntry):
    """Its `assignments` name where each step assigns a tensor that no later step reads: the program's last states."""

    signature: Signature
    batch: int | None  # the one size that it was traced for, or None if it was for two others
    batches: "_Batches | None"
    lengths: "_Lengths | None"  # if the signature has padding
    program: Program
    trees: ResultTrees
    assignments: list[str]
    assumptions: Assumptions | None  # if the trace has any
    logs: tuple[CallLog, CallLog]  # of its two sizes, or twice that of the one
    backend: str = "loop"
    compared: set[Any] = field(default_factory=set)  # the forms on which it has agreed; None for made-up data

    @functools.cached_property
    def digest(self) -> str:
        """Equal for programs that compute the same from their slots, and return it in the same structure."""
        trees = vars(self.trees.output), vars(self.trees.state), self.trees.updates_state
        results = [(each.shape, each.dtype) for each in self.program.results], self.program.rowless
        whole = _fingerprint(self.program.graph), self.program.step.text, trees, results
        return hashlib.sha256(repr(whole).encode()).hexdigest()

    def run(self, cell: Any, arguments: Arguments, slots: list[Tensor], keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Returns what the scan does. `keywords` are the operator's."""
        places = self.check.places(cell)
        results = self.program.run(arguments.groups(), slots, arguments.positions, **keywords)
        for owner, name in reversed(places):
            owner[name] = results.pop()
        return self.trees.filled(results, arguments.packed, arguments.state, arguments.batch_first)

    def serves(self, cell: Any, slots: list[Tensor], batch: int | range) -> bool:
        if self.batches is None:
            return batch == self.batch
        if (known := self.batches.served.get(batch)) is not None:
            return known
        with as_tensors((self.check.arguments and self.check.numbers(cell, slots)) or []):
            return self.batches.serves(cell, slots, batch)

    def serves_length(self, cell: Any, slots: list[Tensor], length: int) -> bool:
        assert self.lengths is not None
        if length not in self.lengths.served:
            with as_tensors((self.check.arguments and self.check.numbers(cell, slots)) or []), isolated():
                self.lengths.served[length] = self.lengths.serves(cell, slots, length)
        return self.lengths.served[length]

    def loses_to_loop(self, rows: int) -> bool:
        """Each call of ATen copies its padded rows in and out, and runs again for its gradient."""
        if rows < _MANY_ROWS or self.backend != "cpu" or sum(map(len, self.program.graph.next_states)) >= _NARROW:
            return False
        return any(node.name not in ("convolution", "embedding") for node in self.program.placement.calls)

    def has_steps_of(self, other: "Compiled") -> bool:
        """Whether it can take the place of a trace in another grad mode."""
        return not (self.unsupported or self.assumptions) and forward_calls(*self.logs) == forward_calls(*other.logs)

    def form_of(self, arguments: Arguments) -> Any:
        """It is compared once for each. A padded program is so for each length."""
        shapes = tuple(each.shape[1:] for each in arguments.contexts) if self.lengths else ()
        return arguments.form(), self.program.twin_for(arguments.positions).variant, shapes

    def compare(
        self, cell: Any, arguments: Arguments, slots: list[Tensor], batch: int | range, recompute: bool
    ) -> Unsupported | None:
        """With the cell, unless they have agreed on such arguments. If those have no values, some are made up."""
        form = self.form_of(arguments) if has_values(arguments.inputs[0]) else None
        has_agreed = bool(self.compared) if form is None else form in self.compared
        if has_agreed and not recording.users_operator_modes():
            return None
        # The verdict outlives the layer's choice of backend. So few steps follow the fixed rule, and are not timed.
        keywords = {"recompute": True} if recompute and self.backend != "cpu" else {}
        is_real = form is not None
        device, own = self.signature.device, [slots[each] for each in self.program.slots]
        can_run = is_real or device.type == "cpu" or any(each.device == device for each in own)
        can_run = can_run and all(map(has_values, own))
        is_real, examples = is_real and can_run, None if can_run else ExampleTensors(device, self.signature.is_open)
        comparison = Comparison(cell, self.signature, slots, keywords, examples)
        try:
            with isolated():
                rows = batch if isinstance(batch, int) else batch[:_SAMPLED_ROWS][-1]
                if is_real:
                    sample, given = sample_of(arguments, rows), arguments
                else:
                    sample, given = made_up_sample(self.signature, max(rows, 1), device if can_run else CPU), None
                agrees = sample is not None and comparison.run(
                    self.program, self.trees, self.check.places(cell), sample, given
                )
        except Unsupported as unsupported:
            unsupported = unsupported.located(self.place)
            self.unsupported = self.unsupported if comparison.operator_modes else unsupported
            return unsupported
        if agrees and not comparison.operator_modes:
            self.compared.add(form if is_real else None)
        return None


class _Batches:
    """The sizes for which a cell does what it did for two others."""

    def __init__(self, compiler: "_Compiler", first: CallLog, second: CallLog) -> None:
        self._signature, self._logs, self._dtypes = compiler.signature, (first, second), compiler.state_dtypes
        self._code, self._hides_inference = dict(compiler.guards.ran), compiler.hides_inference
        self.served: dict[int | range, bool] = {0: True, first.batch: True, second.batch: True}
        users_code = compiler.guards.users_code if second.reads_size else {}
        named = [(names, set(summary_of(self._code[key]).globals)) for key, names in users_code.items()]
        self._len_users = [names for names, used in named if "len" in used]
        self._takes_symbols = not any({"type", "int"} <= used for _, used in named)  # type(size) is int

    def serves(self, cell: Any, slots: list[Tensor], batch: int | range) -> bool:
        hides_inference = self._hides_inference or torch.is_inference_mode_enabled()
        with isolated():
            serves = self._serves_size if isinstance(batch, int) else self._serves_range
            known = serves(lambda: _Compiler(cell, self._signature, hides_inference, self._dtypes), slots, batch)  # type: ignore[arg-type]
        self.served[batch] = known
        return known

    def _serves_range(self, make: Callable[[], "_Compiler"], slots: list[Tensor], batches: range) -> bool:
        """torch treats an axis of size 1 in its own ways, so the first sizes are tried. So is each, if symbols fail."""
        first, rest = batches[: 3 - batches.start], batches[3 - batches.start :]
        make_once = functools.cache(make)
        if not all(self._serves_size(make_once, slots, each) for each in first):
            return False
        if rest and self._takes_symbols and have_same_bounds(*self._logs, rest):
            with symbolic_len(self._len_users):  # a third size also tests that the sizes are linear in the batch
                if self._follows(make(), slots, self._logs[0].batch + 1, functools.partial(SymbolicRun, rest)):
                    return True
        return len(rest) <= _MOST_TRIED_SIZES and all(self._serves_size(make_once, slots, each) for each in rest)

    def _serves_size(self, make: Callable[[], "_Compiler"], slots: list[Tensor], batch: int) -> bool:
        if batch not in self.served:
            has_bounds = have_same_bounds(*self._logs, range(batch, batch + 1))
            self.served[batch] = has_bounds and self._follows(make(), slots, batch, DryRun)
        return self.served[batch]

    def _follows(self, compiler: "_Compiler", slots: list[Tensor], batch: int, kind: Callable[..., DryRun]) -> bool:
        checker = LogChecker(*self._logs, batch, slots)
        try:
            compiler.run_dry(kind(self._signature, compiler.watcher(), compiler.examples, checker), batch)
        except (Unsupported, Exception):
            return False
        return compiler.guards.users_code.keys() <= self._code.keys()


class _Lengths:
    """The lengths for which a cell does what it did for the padded one."""

    def __init__(self, compiler: "_Compiler", log: CallLog) -> None:
        self._signature, self._log, self._dtypes = compiler.signature, log, compiler.state_dtypes
        self._code, self._hides_inference = dict(compiler.guards.ran), compiler.hides_inference
        self._padded: tuple[list[operators.Call], Any] | None = None
        self.served: dict[int, bool] = {}

    def serves(self, cell: Any, slots: list[Tensor], length: int) -> bool:
        assert self._signature.padding is not None
        size = self._signature.padding.size
        try:
            self._padded = self._padded or self._step(cell, slots, size)
            calls, trees = self._step(cell, slots, length)
        except (Unsupported, Exception):
            return False
        return trees == self._padded[1] and operators.are_alike(calls, length, self._padded[0], size)

    def _step(self, cell: Any, slots: list[Tensor], length: int) -> tuple[list[operators.Call], Any]:
        """With the structure of its results, and the numbers of their tensors."""
        hides_inference = self._hides_inference or torch.is_inference_mode_enabled()
        compiler = _Compiler(cell, self._signature.with_length(length), hides_inference, self._dtypes)
        run = compiler.dry_run_of(self._log.batch, functools.partial(operators.OperatorLog, self._log.answers))
        compiler.run_dry(run, self._log.batch)
        has_same_tensors = all(run.log.tensors[number] is slots[slot] for number, slot in self._log.slots.items())
        if not (has_same_tensors and compiler.guards.users_code.keys() <= self._code.keys()):
            raise Unsupported(NEEDS_LENGTH)
        return run.calls, [(each.form, each.tensors) for each in run.log.log.entries]


class _Compiler:
    def __init__(
        self, cell: Any, signature: Signature, hides_inference: bool, state_dtypes: list[torch.dtype] | None = None
    ) -> None:
        self.cell, self.signature, self.hides_inference = cell, signature, hides_inference
        self.guards, self.examples = (
            GuardBuilder(cell, signature.constants),
            ExampleTensors(signature.device, signature.is_open),
        )
        self.state_dtypes = state_dtypes or [dtype for kind, _, dtype, _ in signature.rows if kind == "STATE"]
        self.first_dtypes: list[torch.dtype] = []  # of the first step's results, if later ones differ
        self.reads_batch, self.assumptions = False, Assumptions()
        self.branches, self.graph = Branches(), Graph()  # of the latest trace

    def batches(self) -> Iterator[int]:
        """Sizes that cannot be taken for anything else."""
        for prime in PRIMES:  # each trace may show more of them
            sizes = self.guards.sizes() | {size for row in self.signature.rows for size in row[1]}
            if all(size % prime for size in sizes if 0 < size < 1 << 24):
                yield prime

    def sources(self, make: Any) -> list[list[Tensor]]:
        """The inputs, the states and the contexts, each from make(shape, dtype, has_gradient, level, index)."""
        sources: dict[Level, list[Tensor]] = {Level.INPUT: [], Level.STATE: [], Level.CONTEXT: []}
        for kind, shape, dtype, has_gradient in self.signature.rows:
            level = Level[kind]
            if level == Level.STATE:  # a state's gradient goes from step to step, whether or not the first has one
                dtype = self.state_dtypes[len(sources[level])]
                has_gradient = dtype.is_floating_point
            if dtype.is_complex or 0 in shape or dtype in (torch.uint16, torch.uint32, torch.uint64):
                raise Unsupported(f"the {kind.lower()} has a tensor that is complex, empty or of a wide unsigned dtype")
            has_gradient &= self.signature.has_gradients
            sources[level].append(make(shape, dtype, has_gradient, level, len(sources[level])))
        return list(sources.values())

    def watcher(self) -> Watcher:
        return Watcher(self.guards, hides_inference=self.hides_inference)

    def run_dry(self, dry_run: DryRun, batch: int) -> None:
        places = []
        sources = self.sources(lambda shape, dtype, has_gradient, *_: example_tensor(batch, shape, dtype, has_gradient))
        try:
            places = dry_run.run(CellCall(self.cell, self.signature), sources)[2]
        finally:
            changed = self.guards.undo_log.undo(places)
        if changed is not None:
            raise side_effect(changed)

    def dry_run_of(self, batch: int, kind: Callable[..., Any]) -> Any:
        return kind(self.signature, self.watcher(), self.examples, LogWriter(batch, self.guards.slot_of))

    def screen(self) -> None:
        if sum(math.prod(row[1]) for row in self.signature.rows) >= LEAST_SCREENED:
            with contextlib.suppress(Exception):  # a trace will explain it
                self.run_dry(self.dry_run_of(SCREENED_ROWS, Screening), SCREENED_ROWS)

    def conditions(self, numbers: Sequence[Number]) -> Conditions | None:
        slots, shared = {self.guards.slot_of(each.tensor) for each in numbers} - {None}, self.graph.shared
        sources = {*shared.inputs, *shared.totals} if shared else set()
        found, finite = self.branches.conditions(), quotients_of(self.graph, lambda node: node.slot in slots, sources)
        return Conditions(self.graph, found, finite) if found or finite else None

    def trace(self, batch: int, is_exact: bool, after: _Trace | None = None) -> _Trace:
        """`after` is the step before, whose assignments this one finds."""
        padding = self.signature.padding
        while True:
            try:
                return self._trace(GraphBuilder(batch, is_exact, padding and padding.size), after)
            except Exception as error:
                if not self.branches.turn_after(error):
                    raise

    def _trace(self, builder: GraphBuilder, after: _Trace | None) -> _Trace:
        batch, self.graph = builder.batch, builder.graph
        undo_log, call, assignments = self.guards.undo_log, CellCall(self.cell, self.signature), []
        writer = LogWriter(batch, self.guards.slot_of)
        tracer = SharingTracer(
            self.signature, self.watcher(), self.examples, writer, builder, self.assumptions, self.branches
        )
        tracer.watcher.listeners.append(CustomFunctions(tracer))
        sources = self.sources(tracer.source)
        try:
            for place, tensor in zip(after.assignments, after.assigned, strict=True) if after else ():
                undo_log.assign(place, tensor)
            outputs, states, places = tracer.run(call, sources)
            assignments = [(owner, name) for owner, name in places if tracer.has_rows(owner[name])]
            assigned = [owner[name] for owner, name in assignments]
        except ChangedArgument as error:
            raise side_effect(f"a list or a dict in its {error}") from None
        finally:
            changed, self.reads_batch = undo_log.undo(assignments), self.reads_batch or writer.log.reads_size
        if changed is not None:
            raise side_effect(changed)
        if (where := tracer.hidden_writes.first_changed()) is not None:
            raise Unsupported("a tensor is written to by compiled code that is none of torch's operators", where)
        if not call.state_tree.has_values_of(self.signature.state_tree):
            raise side_effect("a Python value in its state")
        self.assumptions.check_results(states, [*sources[2], *assigned], self.guards.tensors())
        self.branches.settle(builder, functools.partial(self.dry_run_of, batch), lambda run: self.run_dry(run, batch))
        graph = tracer.graph
        tracer.builder.where = place_of(self.cell)
        with torch.set_grad_enabled(self.signature.has_gradients):
            outputs = tracer.outputs_with_rows(outputs)
            rowless = [index for index, each in enumerate(outputs) if batch == 1 and each.shape[:1] != (1,)]
            outputs = [each[None] if index in rowless else each for index, each in enumerate(outputs)]
            graph.outputs = [tracer.columns_of(each, "each output") for each in outputs]
            graph.next_states = [tracer.columns_of(each, "each state") for each in states]
            if [each.shape for each in states] != [each.shape for each in sources[1]]:
                raise Unsupported("the next state has other shapes than the state")
            for each in assigned:
                columns, index = tracer.columns_of(each, "each attribute that is assigned"), len(graph.next_states)
                graph.add(Source(name="state", width=len(columns), dtype=each.dtype, level=Level.STATE, index=index))
                graph.next_states.append(columns)
        results = [torch.empty(each.shape[1:], dtype=each.dtype) for each in (*outputs, *states, *assigned)]
        return _Trace(graph, results, rowless, call, writer.log, assignments, assigned)

    def steady_trace(self, batch: int, is_exact: bool) -> _Trace:
        """As all steps from the second on are."""
        trace = self.trace(batch, is_exact)
        if (dtypes := self._next_dtypes(trace)) != self.state_dtypes:
            self._check_widening(trace.graph, dtypes)
            self.state_dtypes, self.first_dtypes = dtypes, [each.dtype for each in trace.results]
            if self._next_dtypes(trace := self.trace(batch, is_exact)) != dtypes:
                raise Unsupported("the dtypes of the state keep changing from step to step")
        if trace.assignments:
            try:
                is_same = self.trace(batch, is_exact, trace).fingerprint == trace.fingerprint
            except Unsupported:
                is_same = False
            if not is_same:
                raise side_effect(repr(trace.assignments[0][1]))
        return trace

    def _next_dtypes(self, trace: _Trace) -> list[torch.dtype]:
        return [each.dtype for each in trace.results[len(trace.graph.outputs) :][: len(self.state_dtypes)]]

    def _check_widening(self, graph: Graph, dtypes: list[torch.dtype]) -> None:
        """The first state is converted before the steps, so the first step must not tell the difference."""
        for state, new in zip(graph.states(), dtypes, strict=False):
            if state.dtype.is_floating_point:
                is_under_autocast = self.signature.autocast is not None and new.is_floating_point
                if torch.promote_types(state.dtype, new) != new and not is_under_autocast:
                    raise Unsupported("the next state has a narrower dtype than the state")
            elif state.dtype != new and not all(
                isinstance(node, Pointwise) and node.dtype == new
                for node in graph.nodes
                if state in graph.used_by(node)
            ):
                raise Unsupported(f"the first step computes in {state.dtype}, and later ones in {new}")

    def general_trace(self) -> tuple[_Trace, _Trace]:
        """Two batch sizes must give one graph. A third is tried in case a size of the cell's was a multiple of one."""
        failure = Unsupported("the cell's sizes leave no batch size to trace it with")
        traces: list[_Trace] = []
        for attempt, batch in zip(range(3), self.batches(), strict=False):
            try:
                trace = self.steady_trace(batch, False)
            except Unsupported as unsupported:
                if attempt > len(traces) or attempt == 2:
                    raise
                failure = unsupported
                continue
            for other in traces:
                if trace.fingerprint == other.fingerprint and are_alike(trace.log, other.log):
                    return other, trace
            traces.append(trace)
            failure = Unsupported(DEPENDS_ON_BATCH)
        raise failure

    def program_of(self, trace: _Trace, batch: int | None) -> Program:
        rest, padding = (trace.results, self.signature.autocast is not None, trace.rowless), self.signature.padding
        if padding is None:
            return (Program if trace.graph.shared is None else SharedProgram)(trace.graph, *rest)
        sizes = [size for row in self.signature.with_length(1).rows for size in row[1]]
        if trace.assignments or any(
            each % padding.size == 0 for each in (*self.guards.sizes(), *sizes, batch or 1) if each
        ):
            raise Unsupported(NEEDS_LENGTH)
        shapes = [row[:2] for row in self.signature.rows], [each.shape for each in trace.results]
        return PaddedProgram(padding, masked(trace.graph, padding.size, *shapes), *rest)  # type: ignore[arg-type]

    def exact_trace(self, batch: int) -> _Trace:
        if batch >= ANY_ROW:
            raise Unsupported(f"{DEPENDS_ON_BATCH}, which is too large to trace")
        trace = self.steady_trace(batch, True)
        if self.steady_trace(batch, True).fingerprint != trace.fingerprint:
            raise Unsupported("two steps from the same state compute or return different things")
        return trace


def _fingerprint(graph: Graph) -> list[Any]:
    """All of a graph that another batch size, or another cell, could change."""
    plain = [[getattr(node, name, None) for name in _FIELDS.split()] for node in graph.nodes]
    for function in (getattr(node, "function", None) for node in graph.nodes):
        if isinstance(function, types.FunctionType):
            plain.append([function.__defaults__, *(each.cell_contents for each in function.__closure__ or ())])

    if (shared := graph.shared) is not None:
        plain.append([list(shared.totals.items()), shared.feeds, shared.results])
    errors = [(each.node.first, each.error.__qualname__) for each in graph.assertions]

    def spelt(each: Any) -> str:
        return repr(each.values if isinstance(each, Constant) else getattr(each, "first", each))

    operands = [node.operands for node in graph.nodes]
    return [replace_in(plain, (Constant, Node, float), spelt), operands, graph.outputs, graph.next_states, errors]


def place_of(cell: Any) -> str:
    cell = users_cell(cell)
    code = getattr(getattr(cell, "forward", cell), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def as_unsupported(error: Exception, batch: int | None) -> Unsupported:
    where, frame = "", error.__traceback__
    while frame is not None:
        if is_users(frame.tb_frame.f_globals):
            where = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}"
        frame = frame.tb_next
    what = f"raised {type(error).__name__}: {error}".partition("\n")[0]
    advice = "A tensor with a row for each row of the batch must come as context"
    return Unsupported(f"one step {what}" if batch else f"one step on a batch of another size {what}. {advice}", where)


def compile_cell(cell: Any, signature: Signature, batch: int | None, numbers: Sequence[Number] = ()) -> CacheEntry:
    """For one batch size, or with None for all that do the same as two primes. `numbers` hold tensors."""
    hides_inference, place, failure = torch.is_inference_mode_enabled(), place_of(cell), None
    with isolated():
        compiler = _Compiler(cell, signature, hides_inference)
        try:
            if compiler.guards.unsupported or not recording.can_record():
                raise compiler.guards.unsupported or Unsupported("this torch has no way to record a cell's operators")
            compiler.screen()
            first, trace = compiler.general_trace() if batch is None else [compiler.exact_trace(batch)] * 2
            batches = _Batches(compiler, first.log, trace.log) if batch is None else None
            if compiler.guards.unsupported:
                raise compiler.guards.unsupported
            program, tensors = compiler.program_of(trace, batch), compiler.guards.tensors()
            if any(id(tensors[each]) in compiler.guards.held_rows for each in program.slots):
                raise Unsupported(_HIDES_ROWS)
            lengths = _Lengths(compiler, trace.log) if signature.padding else None
            program.start_with(compiler.first_dtypes)
            program.is_open = signature.is_open
        except (Unsupported, Exception) as error:
            failure = (error if isinstance(error, Unsupported) else as_unsupported(error, batch)).located(place)
    if failure is not None:
        check = compiler.guards.build((), numbers)
        return CacheEntry(check, place, compiler.reads_batch, failure, conditions=compiler.conditions(numbers))
    compiled = Compiled(
        compiler.guards.build(trace.assignments, numbers),
        place,
        compiler.reads_batch,
        conditions=compiler.conditions(numbers),
        signature=signature,
        batch=batch,
        batches=batches,
        lengths=lengths,
        program=program,
        trees=trace.call.result_trees(),
        assignments=[name for _, name in trace.assignments],
        assumptions=compiler.assumptions or None,
        logs=(first.log, trace.log),
    )
    try:  # under the caller's fake tensors, if the device exists only for those
        compiled.backend = program.backend_on(signature.device)
    except Unsupported as unsupported:
        compiled.unsupported = unsupported.located(place)
    return compiled
