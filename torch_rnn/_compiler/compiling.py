"""From a cell and one step's arguments to a `Program`, or to the reason why there is none."""

import concurrent.futures
import contextvars
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_rnn._cell_calls import Arguments, CellCall
from torch_rnn._compiler.graph import Graph, Level, Node, Refusal, replace_in
from torch_rnn._compiler.guards import Check, Guards, is_users
from torch_rnn._compiler.program import Program
from torch_rnn._compiler.tracer import Tracer
from torch_rnn._compiler.watcher import Watcher
from torch_rnn._loop import Positions
from torch_rnn._torch import recording

PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61)
_LOCK = threading.RLock()  # a trace may change a cell for a moment


@dataclass
class Compiled:
    """It holds for as long as `check` passes."""

    check: Check
    program: Program | None = None
    call: CellCall | None = None  # which has seen the structure of the results
    refusal: Refusal | None = None


@dataclass
class _Trace:
    graph: Graph
    results: list[Tensor]
    call: CellCall


class _Compiler:
    def __init__(self, cell: Any, arguments: Arguments, guards: Guards) -> None:
        self.cell, self.arguments, self.guards = cell, arguments, guards
        self.has_gradients, self.is_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        self.autocast_dtype = torch.get_autocast_dtype("cpu")
        self.state_dtypes = [each.dtype for each in arguments.states]

    def batches(self) -> Iterator[int]:
        """Sizes that cannot be taken for anything else."""
        sizes = self.guards.sizes() | {size for row in self.arguments.rows() for size in row[1]}
        return (prime for prime in PRIMES if all(size % prime for size in sizes if 0 < size < 1 << 24))

    def trace(self, batch: int) -> _Trace:
        tracer, call = Tracer(batch, self.guards, len(self.arguments.inputs)), CellCall(self.cell, self.arguments)
        sources: dict[Level, list[Tensor]] = {Level.INPUT: [], Level.STATE: [], Level.CONTEXT: []}
        for kind, shape, dtype, has_gradient in self.arguments.rows():
            level = Level[kind]
            if level == Level.STATE:  # a state's gradient goes from step to step, whether or not the first has one
                dtype = self.state_dtypes[len(sources[level])]
                has_gradient = dtype.is_floating_point
            if dtype.is_complex or 0 in shape:
                raise Refusal(f"the {kind.lower()} has a tensor that is complex or empty")
            sources[level].append(
                tracer.source(torch.empty(shape, dtype=dtype, requires_grad=has_gradient), level, len(sources[level]))
            )
        random = getattr(sys.modules.get("numpy"), "__dict__", {}).get("random")
        generator: Any = random and random.get_state()
        try:
            with (
                torch.autocast("cpu", self.autocast_dtype, self.is_autocast, cache_enabled=False),
                recording.operator_mode(tracer.handle),
                tracer,
            ):
                sys.setprofile(Watcher(tracer))
                try:
                    outputs, states = call(*sources.values())
                finally:
                    sys.setprofile(None)
        finally:
            changed = self.guards.undo()
            if random and (random.get_state()[1].tobytes(), *random.get_state()[2:]) != (
                generator[1].tobytes(),
                *generator[2:],
            ):
                changed = "NumPy's generator"
                random.set_state(generator)
        if changed is not None:
            raise Refusal(f"the cell changes {changed}, which must happen in every step", _place_of(self.cell))
        graph = tracer.graph
        tracer.shadows.where = _place_of(self.cell)
        graph.outputs = [tracer.columns_of(each, "each output") for each in outputs]
        graph.next_states = [tracer.columns_of(each, "each state") for each in states]
        if [each.shape for each in states] != [each.shape for each in sources[Level.STATE]]:
            raise Refusal("the next state has other shapes than the state")
        return _Trace(graph, [torch.empty(each.shape[1:], dtype=each.dtype) for each in (*outputs, *states)], call)

    def steady_trace(self, batch: int) -> _Trace:
        """With the dtypes that the states have from the second step on."""
        trace = self.trace(batch)
        if (dtypes := [each.dtype for each in trace.results[len(trace.graph.outputs) :]]) != self.state_dtypes:
            if not self.is_autocast and any(
                old.is_floating_point and torch.promote_types(old, new) != new
                for old, new in zip(self.state_dtypes, dtypes, strict=True)
            ):
                raise Refusal("the next state has a narrower dtype than the state")
            self.state_dtypes = dtypes
            return self.trace(batch)
        return trace

    def compile(self) -> tuple[Program, CellCall]:
        """Two batch sizes must give one graph. A third is tried in case a size of the cell's was a multiple of one."""
        failure = Refusal("the cell's sizes leave no batch size to trace it with")
        traces: list[_Trace] = []
        with torch.set_grad_enabled(self.has_gradients):
            for attempt, batch in zip(range(3), self.batches(), strict=False):
                try:
                    trace = self.steady_trace(batch)
                except Refusal as refusal:
                    if attempt > 0:
                        raise
                    failure = refusal
                    continue
                if any(_outline(trace.graph) == _outline(other.graph) for other in traces):
                    return Program(trace.graph, trace.results, self.is_autocast), trace.call
                traces.append(trace)
                failure = Refusal("what the cell computes depends on the size of the batch, or on chance")
        raise failure


def _outline(graph: Graph) -> list[Any]:
    """All of a graph that another batch size could change."""
    fields = ("name", "width", "operands", "arguments", "keywords", "constant", "epsilon", "draw", "slot")
    plain = [[getattr(node, name, None) for name in fields] for node in graph.nodes]
    numbered = replace_in(
        plain,
        (Tensor, Node, float),
        lambda each: repr(each.tolist() if isinstance(each, Tensor) else getattr(each, "first", each)),
    )
    return [numbered, graph.outputs, graph.next_states]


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


def _check_limits(program: Program, arguments: Arguments, slots: list[Tensor]) -> None:
    """Has the engine read the step, by a call with no rows."""
    inputs = [each.new_empty(0, 0, *each.shape[arguments.axes :]) for each in arguments.inputs]
    states, contexts = (
        [each.new_empty(0, *each.shape[1:]) for each in tensors] for tensors in (arguments.states, arguments.contexts)
    )
    try:
        with torch.no_grad():
            program.run(inputs, states, contexts, slots, Positions(inputs[0], None, False, False, None, None, None))
    except ValueError as error:
        raise Refusal(str(error).removeprefix("Scan: ")) from error


def compile_cell(cell: Any, arguments: Arguments) -> Compiled:
    """In a thread of its own, which has none of the caller's modes, hooks and profilers."""
    with _LOCK, concurrent.futures.ThreadPoolExecutor(1) as pool:
        guards = Guards(cell, arguments.constants)
        compiler = _Compiler(cell, arguments, guards)

        def work() -> Compiled:
            try:
                if guards.obstacle or not recording.can_record():
                    raise guards.obstacle or Refusal("this torch has no way to record a cell's operators")
                program, call = compiler.compile()
                if guards.obstacle:
                    raise guards.obstacle
                compiled = Compiled(guards.frozen(), program, call)
                _check_limits(program, arguments, compiled.check.tensors() or [])
            except (Refusal, Exception) as error:
                refusal = error if isinstance(error, Refusal) else _as_refusal(error)
                return Compiled(guards.frozen(), refusal=Refusal(refusal.reason, refusal.where or _place_of(cell)))
            return compiled

        return pool.submit(contextvars.copy_context().run, work).result()
