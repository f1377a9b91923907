"""From a cell and the signature of a call to a `Program`, or to the reason why there is none."""

import concurrent.futures
import contextlib
import contextvars
import functools
import gc
import hashlib
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_rnn._cell_calls import CellCall, Signature
from torch_rnn._compiler.graph import Constant, Graph, Level, Node, Refusal, Source, replace_in
from torch_rnn._compiler.guards import Check, Guards, is_users
from torch_rnn._compiler.program import Program
from torch_rnn._compiler.stand_ins import StandIns
from torch_rnn._compiler.tracer import Tracer
from torch_rnn._compiler.watcher import Watcher
from torch_rnn._torch import recording

PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61)
_FIELDS = """name width dtype operands arguments keywords shape constant epsilon draw slot index groups blocks matrix
bias gain shift shares result"""
_LOCK = threading.RLock()  # a trace may change a cell for a moment

# A dict, such as a module's attributes, and its key, to which each step assigns a tensor that no later step reads.
Note = tuple[dict[Any, Any], Any]


@dataclass
class Compiled:
    """It holds for as long as `check` passes. Its program's last states, which start as zeros, are the `notes`."""

    check: Check
    signature: Signature
    program: Program | None = None
    call: CellCall | None = None  # which has seen the structure of the results
    refusal: Refusal | None = None
    notes: list[Note] = field(default_factory=list)
    backend: str = "loop"

    @functools.cached_property
    def digest(self) -> str:
        """Equal for programs that compute the same from their slots, and return it in the same structure."""
        assert self.program is not None
        assert self.call is not None
        trees = [vars(each) for each in (self.call.output_tree, self.call.state_tree)]
        results = [(each.shape, each.dtype) for each in self.program.results]
        whole = _outline(self.program.graph), self.program.step.text, trees, results
        return hashlib.sha256(repr(whole).encode()).hexdigest()


@dataclass
class _Trace:
    graph: Graph
    results: list[Tensor]
    call: CellCall
    notes: list[Note]
    noted: list[Tensor]


class _Compiler:
    def __init__(self, cell: Any, signature: Signature, guards: Guards) -> None:
        self.cell, self.signature, self.guards = cell, signature, guards
        self.stand_ins = StandIns(signature.device, signature.is_open)
        self.state_dtypes = [dtype for kind, _, dtype, _ in signature.rows if kind == "STATE"]

    def batches(self) -> Iterator[int]:
        """Sizes that cannot be taken for anything else."""
        sizes = self.guards.sizes() | {size for row in self.signature.rows for size in row[1]}
        return (prime for prime in PRIMES if all(size % prime for size in sizes if 0 < size < 1 << 24))

    def sources(self, tracer: Tracer) -> dict[Level, list[Tensor]]:
        sources: dict[Level, list[Tensor]] = {Level.INPUT: [], Level.STATE: [], Level.CONTEXT: []}
        for kind, shape, dtype, has_gradient in self.signature.rows:
            level = Level[kind]
            if level == Level.STATE:  # a state's gradient goes from step to step, whether or not the first has one
                dtype = self.state_dtypes[len(sources[level])]
                has_gradient = dtype.is_floating_point
            if dtype.is_complex or 0 in shape:
                raise Refusal(f"the {kind.lower()} has a tensor that is complex or empty")
            row = torch.empty(shape, dtype=dtype, requires_grad=has_gradient)
            sources[level].append(tracer.source(row, level, len(sources[level])))
        return sources

    @contextlib.contextmanager
    def watching(self, tracer: Tracer) -> Iterator[None]:
        dtype = self.signature.autocast
        with torch.autocast("cpu", dtype, dtype is not None, False), recording.operator_mode(tracer.handle), tracer:
            collects = gc.isenabled()
            gc.disable()  # its callbacks and finalizers would pass for the cell's code
            sys.setprofile(Watcher(tracer))
            try:
                yield
            finally:
                sys.setprofile(None)
                if collects:
                    gc.enable()

    def trace(self, batch: int, after: _Trace | None = None) -> _Trace:
        """`after` is the step before, whose notes this one finds."""
        inputs = sum(row[0] == "INPUT" for row in self.signature.rows)
        tracer, call = Tracer(batch, self.guards, self.stand_ins, inputs), CellCall(self.cell, self.signature)
        sources = self.sources(tracer)
        try:
            for (owner, name), tensor in zip(after.notes, after.noted, strict=True) if after else ():
                owner[name] = tensor
            with self.watching(tracer):
                outputs, states = call(*sources.values())
            notes = [(owner, name) for owner, name in self.guards.assigned_tensors() if tracer.has_rows(owner[name])]
            noted = [owner[name] for owner, name in notes]
            for note in notes:
                self.guards.restore(*note)
        finally:
            changed = self.guards.undo()
        if changed is not None:
            raise _changes(changed, self.cell)
        if (where := tracer.contents.first_changed()) is not None:
            raise Refusal("a tensor is written to by compiled code that is none of torch's operators", where)
        graph = tracer.graph
        tracer.shadows.where = _place_of(self.cell)
        graph.outputs = [tracer.columns_of(each, "each output") for each in outputs]
        graph.next_states = [tracer.columns_of(each, "each state") for each in states]
        if [each.shape for each in states] != [each.shape for each in sources[Level.STATE]]:
            raise Refusal("the next state has other shapes than the state")
        for each in noted:
            columns, index = tracer.columns_of(each, "each attribute that is assigned"), len(graph.next_states)
            graph.add(Source(name="state", width=len(columns), dtype=each.dtype, level=Level.STATE, index=index))
            graph.next_states.append(columns)
        results = [torch.empty(each.shape[1:], dtype=each.dtype) for each in (*outputs, *states, *noted)]
        return _Trace(graph, results, call, notes, noted)

    def steady_trace(self, batch: int) -> _Trace:
        """As all steps from the second on are."""
        trace = self.trace(batch)
        dtypes = [each.dtype for each in trace.results[len(trace.graph.outputs) :][: len(self.state_dtypes)]]
        if dtypes != self.state_dtypes:
            if self.signature.autocast is None and any(
                old.is_floating_point and torch.promote_types(old, new) != new
                for old, new in zip(self.state_dtypes, dtypes, strict=True)
            ):
                raise Refusal("the next state has a narrower dtype than the state")
            self.state_dtypes = dtypes
            trace = self.trace(batch)
        if trace.notes:
            try:
                is_same = _outline(self.trace(batch, trace).graph) == _outline(trace.graph)
            except Refusal:
                is_same = False
            if not is_same:
                raise _changes(repr(trace.notes[0][1]), self.cell)
        return trace

    def compile(self) -> _Trace:
        """Two batch sizes must give one graph. A third is tried in case a size of the cell's was a multiple of one."""
        failure = Refusal("the cell's sizes leave no batch size to trace it with")
        traces: list[_Trace] = []
        with torch.set_grad_enabled(self.signature.has_gradients):
            for attempt, batch in zip(range(3), self.batches(), strict=False):
                try:
                    trace = self.steady_trace(batch)
                except Refusal as refusal:
                    if attempt > 0:
                        raise
                    failure = refusal
                    continue
                if any(_outline(trace.graph) == _outline(other.graph) for other in traces):
                    return trace
                traces.append(trace)
                failure = Refusal("what the cell computes depends on the size of the batch, or on chance")
        raise failure


def _changes(what: str, cell: Any) -> Refusal:
    return Refusal(f"the cell changes {what}, which must happen in every step", _place_of(cell))


def _outline(graph: Graph) -> list[Any]:
    """All of a graph that another batch size, or another cell, could change."""
    plain = [[getattr(node, name, None) for name in _FIELDS.split()] for node in graph.nodes]
    for function in (getattr(node, "function", None) for node in graph.nodes):
        if isinstance(function, types.FunctionType):
            plain.append([function.__defaults__, *(each.cell_contents for each in function.__closure__ or ())])

    def spelt(each: Any) -> str:
        return repr(each.values if isinstance(each, Constant) else getattr(each, "first", each))

    return [replace_in(plain, (Constant, Node, float), spelt), graph.outputs, graph.next_states]


def _place_of(cell: Any) -> str:
    code = getattr(getattr(cell, "forward", cell), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _as_refusal(error: Exception) -> Refusal:
    where, frame = "", error.__traceback__
    while frame is not None:
        if is_users(frame.tb_frame.f_globals):
            where = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}"
        frame = frame.tb_next
    reason = f"one step on a batch of another size raised {type(error).__name__}: {error}".partition("\n")[0]
    return Refusal(f"{reason}. A tensor with a row for each row of the batch must come as context", where)


def compile_cell(cell: Any, signature: Signature) -> Compiled:
    """In a thread of its own, which has none of the caller's modes, hooks and profilers."""
    with _LOCK, concurrent.futures.ThreadPoolExecutor(1) as pool:
        guards = Guards(cell, signature.constants)

        def work() -> Compiled:
            try:
                if guards.obstacle or not recording.can_record():
                    raise guards.obstacle or Refusal("this torch has no way to record a cell's operators")
                trace = _Compiler(cell, signature, guards).compile()
                if guards.obstacle:
                    raise guards.obstacle
                program = Program(trace.graph, trace.results, signature.autocast is not None)
            except (Refusal, Exception) as error:
                refusal = error if isinstance(error, Refusal) else _as_refusal(error)
                return Compiled(
                    guards.frozen(), signature, refusal=Refusal(refusal.reason, refusal.where or _place_of(cell))
                )
            return Compiled(guards.frozen(trace.notes), signature, program, trace.call, notes=trace.notes)

        compiled = pool.submit(contextvars.copy_context().run, work).result()
    try:  # on the caller's stream
        if compiled.program is not None:
            compiled.backend = compiled.program.backend_on(signature.device)
    except Refusal as refusal:
        compiled.refusal = Refusal(refusal.reason, _place_of(cell))
    return compiled
