"""A compiled cell, and what one call of it does around the engine."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rnn._calls import exporter, is_jit_tracing
from torch_rnn._scan.arguments import autocast_on
from torch_rnn._scan.graph import (
    Columns,
    Graph,
    Level,
    Node,
    Source,
    Unsupported,
    Weight,
    closure,
)
from torch_rnn._scan.isolation import isolated
from torch_rnn._scan.loop import Positions, run_loop
from torch_rnn._scan.lowering.folding import fold, folded, gains_by_folding, lanes_for, unfold
from torch_rnn._scan.lowering.placement import Placement
from torch_rnn._scan.lowering.scheduling import Scheduler
from torch_rnn._scan.lowering.slicing import LEAST_CONSTANT, Slicer
from torch_rnn._scan.lowering.values import WeightSlice
from torch_rnn._scan.lowering.words import joined, words_of
from torch_rnn._scan.runtime.assertions import checked
from torch_rnn._scan.runtime.backward import Backward, requires_grad, with_missing_derivatives
from torch_rnn._scan.runtime.evaluation import Evaluation, Selections, Take, Weights, taking, whole
from torch_rnn._scan.runtime.liveness import Liveness
from torch_rnn._scan.runtime.tape import Tape
from torch_rnn._torch import recording

_SCAN_STEP = torch.ops.torch_rnn._scan_step.default
_EXPLAIN_STEP = torch.ops.torch_rnn._explain_step.default
# A state of so many units is recomputed from checkpoints, in a call that is so long or would save so many numbers.
_LEAST_MATRIX, _MANY_STEPS, _FEW_STEPS, _MOST_SAVED = 512, 256, 64, 1 << 23


def _taker(taken: WeightSlice) -> Take:
    node = taken.node
    if taken.rows is None:
        return torch.flatten
    if taken.columns is None:
        take = taking(taken.rows, node.width)
        return take if len(node.shape) == 1 else lambda tensor: take(tensor.reshape(-1))
    rows, columns = taking(taken.rows, node.shape[0], 0), taking(taken.columns, node.shape[1], 1)
    return columns if rows is whole else rows if columns is whole else lambda tensor: rows(columns(tensor))


def _flat(tensor: Tensor, axes: int) -> Tensor:
    return tensor if tensor.dim() == axes + 1 else tensor.reshape(*tensor.shape[:axes], math.prod(tensor.shape[axes:]))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _only_where(flags: Tensor, rows: Tensor) -> Tensor:
    """Zeros elsewhere. ONNX Runtime cannot select among bools."""
    return rows & flags if rows.dtype == torch.bool else rows.masked_fill(~flags, 0)


def _shaped(tensor: Tensor, like: Tensor, has_gradient: bool) -> Tensor:
    tensor = _cast(tensor if like.dim() == 1 else tensor.reshape((*tensor.shape[:-1], *like.shape)), like.dtype)
    return tensor if has_gradient or not tensor.requires_grad else tensor.detach()


def _whole(words: list[Tensor], counts: list[int], dtypes: list[torch.dtype]) -> list[Tensor]:
    found, start = [], 0
    for count, dtype in zip(counts, dtypes, strict=False):
        found.append(words[start] if count == 1 else joined(words[start : start + count], dtype))
        start += count
    return found


def _is_repeatable(node: Node) -> bool:
    """Whether, as a weight, it has the same value and derivative when its operators run a second time."""
    if not isinstance(node, Weight):
        return True
    return not node.is_custom and torch.Tag.nondeterministic_seeded not in getattr(node.function, "tags", ())


class Variant(NamedTuple):
    """One of the ways to lower a graph. The default serves any call on any device."""

    lanes: int = 1  # the rows that are folded into one
    has_constants: bool = False  # wide contexts are read in place, which a reset would spoil
    calls_all: bool = False  # ATen also before and after the steps, so that a plan needs no Python


_PLAIN = Variant()


class Program:
    """`results` holds a row of each output and then of each next state, for its shape and dtype.

    In a batch of one row, the outputs whose numbers are in `rowless` lack its axis.
    """

    def __init__(
        self,
        graph: Graph,
        results: Sequence[Tensor],
        is_autocast: bool,
        rowless: Sequence[int] = (),
        variant: Variant = _PLAIN,
    ) -> None:
        self.graph, self.results, self.rowless, self.selections = graph, list(results), rowless, Selections(graph)
        self.placement, self.is_autocast = Placement(graph, variant.calls_all), is_autocast
        self.first_results: list[Tensor] = []  # of a call with one step, if they differ
        self.output_count = len(graph.outputs)  # among the results of `run`
        self.is_open = False  # as `Signature` has it
        self._pruned: dict[frozenset[int], Program] = {}
        dtype = self.placement.engine_dtype()
        self.dtype = torch.float32 if is_autocast and dtype != torch.float64 else dtype
        self.engine_outputs, self.assertions = self.placement.engine_outputs(), self.placement.assertions
        outputs = self.engine_outputs + [each.columns for each in self.assertions]
        self.step = Scheduler(
            Slicer(self.placement, self.dtype, not is_autocast, variant.has_constants), outputs
        ).write()
        self.output_starts = [0, *itertools.accumulate(self.step.output_words)]  # among the step's
        self._output_dtypes = [graph.node_of(each[0]).dtype for each in self.engine_outputs]
        self._state_dtypes = [each.dtype for each in self.results[len(graph.outputs) :]]
        self.has_words = max(self.step.state_words + self.step.output_words) > 1
        self.takers = [(taken.node, _taker(taken)) for taken in self.step.weights]
        self.sources = [node for node in graph.nodes if isinstance(node, Source)]
        self.noise = [node for node in self.sources if node.draw is not None]
        self.output_places = [
            None if self.placement.is_of_torch(each) else self.engine_outputs.index(each) for each in graph.outputs
        ]
        self.given_to_torch = [
            (index, node)
            for index, each in enumerate(self.engine_outputs)
            if each == (node := graph.node_of(each[0])).columns and node.level == Level.STATE
        ]
        self.in_torch = [
            node
            for node in graph.ancestors(*self.step.inputs, *self.step.contexts)
            if not isinstance(node, (Source, Weight))
        ]
        self.has_epilogue = None in self.output_places or bool(self.placement.late_assertions)
        self.computes_in_torch = self.has_epilogue or any(node.level == Level.INPUT for node in self.in_torch)
        self.has_gradients = [any(node.differentiable for node in graph.nodes_in(each)) for each in graph.outputs]
        self.has_gradients += [True] * len(graph.next_states)  # a row that takes no step keeps its first state
        inputs = {node.columns: node.index for node in self.sources if node.level == Level.INPUT}
        self.input_places = [inputs.get(each) for each in self.step.inputs]  # where it is one of the call's, whole
        self.is_direct = None not in self.input_places and self.output_places == list(range(len(self.engine_outputs)))
        self.is_direct &= not (self.has_epilogue or self.step.contexts)
        self.variant, self._twins = variant, dict[Variant, "Program | None"]()
        self._may_fold = variant == _PLAIN and gains_by_folding(graph)
        wide = [each for each in self.step.inputs if len(each) >= LEAST_CONSTANT]
        self._has_wide_context = variant == _PLAIN and Level.CONTEXT in map(graph.level_of, wide)
        widest = max(map(len, graph.next_states))
        self._has_matrix = self.step.has_views and widest >= max(_LEAST_MATRIX, 8 * max(self.step.output_units))
        self.lacks_derivatives = any(node.lacks_derivative for node in graph.nodes)
        self.is_repeatable = not graph.changes_weights and all(map(_is_repeatable, graph.nodes))
        self._weights_tape = Tape() if self.is_repeatable else None
        self.slots = [node.slot for node in graph.nodes if isinstance(node, Weight) and node.slot is not None]

    @functools.cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.graph)

    @functools.cached_property
    def operand_nodes(self) -> list[Node]:
        """Those of the inputs, the states, the contexts and the cell's tensors."""
        order = Level.INPUT, Level.STATE, Level.CONTEXT
        sources = sorted(self.sources, key=lambda node: (order.index(node.level), node.index))
        return [*sources, *(node for node in self.graph.nodes if isinstance(node, Weight) and node.slot is not None)]

    @functools.cached_property
    def _lost_in_export(self) -> set[Node]:
        """The operands without a gradient in the trace, and those behind a custom backward, which the export drops."""
        custom = [node for node in self.graph.nodes if isinstance(node, Weight) and node.is_custom]
        lost = {each for node in custom for each in self.liveness.behind(node.columns)}
        floats = [node for node in self.operand_nodes if node.dtype.is_floating_point]
        return {node for node in floats if node in lost or not (self.is_open or node.differentiable)}

    def start_with(self, dtypes: Sequence[torch.dtype]) -> None:
        """Those of the first step's results, if the first state has other dtypes than the next."""
        self.first_results = [each.to(dtype) for each, dtype in zip(self.results, dtypes, strict=False)]
        for index, dtype in enumerate(dtypes[: len(self.graph.outputs)]):  # as torch.stack joins them
            self.results[index] = self.results[index].to(torch.promote_types(self.results[index].dtype, dtype))

    def backend_on(self, device: torch.device) -> str:
        """Has the engine read the step, and on a GPU try it."""
        try:
            with recording.unseen(device):
                backend, reason = _EXPLAIN_STEP(torch.empty(0, dtype=self.dtype, device=device), self.step.text)
        except ValueError as error:
            raise Unsupported(str(error).removeprefix("Scan: ")) from error
        if reason:
            raise Unsupported(reason)
        return str(backend)

    def weights_in_torch(self) -> list[Node]:
        """Those that the step's weights are computed by."""
        found = closure([taken.node for taken in self.step.weights], Weight.made_from)
        return [node for node in self.graph.nodes if node in found and node.slot is None]

    def draw_noise(self, positions: Positions) -> list[Tensor]:
        """The inputs that follow the call's own."""
        noise = []
        for node in self.noise:
            fill, parameters = node.draw
            empty = torch.empty(*positions.shape, node.width, dtype=node.dtype, device=positions.device)
            noise.append(fill(empty, *parameters))
        return noise

    def by_source(
        self, inputs: Sequence[Tensor], states: Sequence[Tensor], contexts: Sequence[Tensor]
    ) -> dict[Node, Tensor]:
        by_level = {Level.INPUT: inputs, Level.STATE: states, Level.CONTEXT: contexts}
        return {node: by_level[node.level][node.index] for node in self.sources if by_level[node.level]}

    def run(self, groups: Sequence[list[Tensor]], slots: Any, positions: Positions, **keywords: Any) -> list[Tensor]:
        """Returns the sequences of the outputs, and then the final states. `slots` has the cell's tensors by number.

        `groups` are the inputs, the states and the contexts, and `keywords` are the operator's.
        """
        if autocast_on(device := positions.device) is not None:  # the graph has its casts
            with torch.autocast(device.type, enabled=False):
                return Program.run(self, groups, slots, positions, **keywords)
        flat = self.flat_operands(groups, slots, positions)
        operands, backward = [each for group in flat for each in group], None
        if torch.is_grad_enabled() and any(map(requires_grad, operands)) and self._needs_own_backward(operands[0]):
            backward = Backward(self, positions, keywords, list(map(len, flat)))
            if (gated := backward.before(operands)) is not operands:
                flat = backward.grouped(gated)
        results = self.run_fused(*flat, positions=positions, keywords=keywords)
        results = self.shaped(backward.after(results, operands) if backward else results, positions)
        lost = self._lost_in_export if torch.compiler.is_exporting() and recording.is_fake(operands[0]) else set()
        if (self.lacks_derivatives or lost) and not exporter.is_active():
            results = with_missing_derivatives(self, positions, results, operands, lost)
        return results

    def flat_operands(self, groups: Sequence[list[Tensor]], slots: Any, positions: Positions) -> list[list[Tensor]]:
        """For `run_fused`. It draws the noise."""
        inputs = [_flat(each, len(positions.shape)) for each in groups[0]]
        inputs += self.draw_noise(positions) if self.noise else ()
        states, contexts = [_flat(each, 1) for each in groups[1]], [_flat(each, 1) for each in groups[2]]
        for like in self.results[len(self.graph.outputs) + len(states) :]:
            states.append(torch.zeros(positions.rows, like.numel(), dtype=like.dtype, device=positions.device))
        return [inputs, states, contexts, list(map(slots.__getitem__, self.slots))]

    def shaped(self, results: list[Tensor], positions: Positions) -> list[Tensor]:
        """From those of `run_fused` to the cell's own shapes and dtypes."""
        is_only_step = self.first_results and type(positions.steps) is int and positions.steps == 1
        results = list(map(_shaped, results, self.first_results if is_only_step else self.results, self.has_gradients))
        for index in () if positions.packed else self.rowless:
            results[index] = results[index].squeeze(1)
        return results

    def _needs_own_backward(self, like: Tensor) -> bool:
        """A compiled graph has no second derivatives, and an exported one no backward pass of its own."""
        return not recording.is_fake(like) or not (self.liveness.is_always_whole or torch.compiler.is_exporting())

    def twin_for(self, positions: Positions) -> "Program":
        """The variant that runs such a call fastest. What is exported must serve others too."""
        if (
            not (self._may_fold or self._has_wide_context)
            or positions.device.type != "cpu"
            or positions.reset is not None
        ):
            return self
        if torch.compiler.is_exporting() or exporter.is_active() or is_jit_tracing():
            return self
        is_dense = positions.lengths is None and positions.mask is None and positions.packed is None
        lanes = lanes_for(positions.rows) if self._may_fold and is_dense and type(positions.rows) is int else 1
        variant = Variant(lanes, self._has_wide_context)
        if variant != _PLAIN and variant not in self._twins:
            with isolated():
                self._twins[variant] = self._lowered_as(variant, positions.device)
        return self._twins.get(variant) or self

    def _lowered_as(self, variant: Variant, device: torch.device) -> "Program | None":
        graph = self.graph if variant.lanes == 1 else folded(self.graph, variant.lanes)
        try:
            twin = Program(graph, self.results, self.is_autocast, self.rowless, variant)
            return twin if twin.backend_on(device) == "cpu" else None
        except Unsupported:  # it has grown past a limit
            return None

    def recomputes(self, positions: Positions) -> bool:
        """Whether training keeps checkpoints without being asked. Few steps would save little that way."""
        steps, rows = positions.steps, positions.rows
        if not (self._has_matrix and type(steps) is int and type(rows) is int):
            return self._has_matrix
        return steps >= _MANY_STEPS or (steps >= _FEW_STEPS and steps * rows * self.step.saved > _MOST_SAVED)

    def run_fused(self, *operands: list[Tensor], positions: Positions, keywords: dict[str, Any]) -> list[Tensor]:
        """From flat inputs, states and contexts, and the cell's tensors, to flat results."""
        inputs, states, contexts, parameters = operands
        if (twin := self.twin_for(positions)) is not self:
            if (lanes := twin.variant.lanes) == 1:
                return twin.run_fused(*operands, positions=positions, keywords=keywords)
            groups = [[fold(each, lanes) for each in group] for group in operands[:3]]
            fewer = Positions(groups[0][0], groups[1][0].shape[0], reverse=positions.reverse)
            results = twin.run_fused(*groups, parameters, positions=fewer, keywords=keywords)
            return [unfold(each, lanes, positions.rows) for each in results]
        taken = self._taped_weights(parameters, positions.device)
        if taken is None or not self.is_direct:
            weights = self._weights(parameters, positions.device)
            taken = self._taken_from(weights) if taken is None else taken
        if self.is_direct:
            given = [inputs[each] for each in self.input_places]  # type: ignore[index]
            return self._run_engine(given, states, taken, positions, keywords)
        around = AroundEngine(self, inputs, self.by_source((), (), contexts), weights, positions)
        results = self._run_engine(around.prologue(), states, taken, positions, keywords, around.constants())
        outputs = around.epilogue(results)
        for index, place in enumerate(self.output_places):  # each may be changed in place
            if place is None or place in self.output_places[:index]:
                outputs[index] = outputs[index].clone(memory_format=torch.contiguous_format)
        return outputs + results[len(self.engine_outputs) :]

    def _weights(self, parameters: list[Tensor], device: torch.device) -> Weights:
        return Weights(self.graph, dict(zip(self.slots, parameters, strict=True)), device)

    def _taken_from(self, weights: Weights) -> list[Tensor]:
        return [_cast(take(weights[node]), self.dtype) for node, take in self.takers]

    def _taped_weights(self, parameters: list[Tensor], device: torch.device) -> list[Tensor] | None:
        if (tape := self._weights_tape) is None:
            return None
        if (taken := tape.replay(parameters)) is None and tape.is_due(parameters, device):
            tape.record(lambda given: self._taken_from(self._weights(given, device)), parameters)
        return taken

    def without(self, dead: frozenset[int]) -> "Program":
        """The same, with these outputs and next states detached."""
        if dead not in self._pruned:
            with isolated():
                graph = self.graph.copy()
                graph.assertions = []
                for columns, first in ((graph.outputs, 0), (graph.next_states, len(graph.outputs))):
                    for index in (each for each in range(len(columns)) if first + each in dead):
                        if any(node.differentiable for node in graph.nodes_in(columns[index])):
                            columns[index] = graph.detached(columns[index]).columns
                self._pruned[dead] = Program(graph, self.results, self.is_autocast, self.rowless)
        return self._pruned[dead]

    def outputs_from(self, given: Sequence[Tensor]) -> list[Tensor]:
        """From the step's outputs to `engine_outputs`. It raises where the cell would have."""
        given = list(given)
        flags = [given[start] for start in self.output_starts[len(self.engine_outputs) : -1]]
        given[0] = checked(given[0], self.assertions, flags)
        return _whole(given, self.step.output_words, self._output_dtypes)

    def _run_engine(
        self,
        inputs: list[Tensor],
        states: list[Tensor],
        weights: list[Tensor],
        positions: Positions,
        keywords: dict[str, Any],
        constants: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        dtype, packed = self.dtype, positions.packed
        if self._has_matrix and self.recomputes(positions):
            keywords = keywords | {"recompute": True}
        if self.has_words:
            states = [
                word
                for each, count, kind in zip(states, self.step.state_words, self._state_dtypes, strict=True)
                for word in ([each] if count == 1 else words_of(_cast(each, kind)))
            ]
        results: list[Tensor] = _SCAN_STEP(
            [each if index and each.dtype is torch.bool else _cast(each, dtype) for index, each in enumerate(inputs)],
            [each if each.dtype is dtype else each.to(dtype) for each in (*states, *constants)],
            weights,
            self.step.text,
            positions.lengths,
            positions.mask,
            positions.reset,
            *((packed.batch_sizes, packed.sorted_indices) if packed else ()),
            reverse=positions.reverse,
            **keywords,
        )
        if constants:
            del results[-len(constants) :]
        if not (self.has_words or self.assertions):
            return results
        outputs, final = results[: self.output_starts[-1]], results[self.output_starts[-1] :]
        return self.outputs_from(outputs) + _whole(final, self.step.state_words, self._state_dtypes)

    def run_in_loop(self, *operands: list[Tensor], positions: Positions) -> list[Tensor]:
        """The same with torch's operators, a step at a time."""
        inputs, states, contexts, parameters = operands
        weights = self._weights(parameters, positions.device)
        states = list(map(_cast, states, self._state_dtypes))

        def advance(inputs: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            known = self.by_source(inputs, states, contexts)
            step = Evaluation(self.selections, weights, known, whole, [positions.rows], positions.rows)
            return list(map(step.columns, self.graph.outputs)), list(map(step.columns, self.graph.next_states))

        outputs, final = run_loop(advance, inputs, states, positions)
        return outputs + final


class AroundEngine:
    """What torch computes before and after the steps of one call, of a scan or of a plan."""

    def __init__(
        self,
        program: Program,
        inputs: list[Tensor],
        known: dict[Node, Tensor],
        weights: Weights,
        positions: Positions,
        context_rows: int | None = None,
    ) -> None:
        """`known` has nodes of the context's level. Those may have one row for all, if `context_rows` says so."""
        self._program, self._inputs = program, inputs
        tokens = self._tokens = Tokens(positions, program.computes_in_torch)
        known = known | program.by_source([tokens.take(each) for each in inputs], (), ())
        spread = (lambda row: tokens.spread(row.expand(positions.rows, -1))) if context_rows == 1 else tokens.spread
        rows = positions.rows if context_rows is None else context_rows
        self.evaluation = Evaluation(program.selections, weights, known, spread, tokens.shape, rows)

    def _sequence(self, columns: Columns) -> Tensor:
        if not columns:  # the step has no input but one that counts the steps
            positions = self._tokens.positions
            return torch.zeros(1, device=positions.device).expand(*positions.shape, 1)
        return self._tokens.put(self.evaluation.columns(columns))

    def prologue(self) -> list[Tensor]:
        """The step's inputs."""
        pairs = zip(self._program.step.inputs, self._program.input_places, strict=True)
        return [self._sequence(columns) if place is None else self._inputs[place] for columns, place in pairs]

    def constants(self) -> list[Tensor]:
        """The step's last states."""
        return [self.evaluation.columns(each, Level.CONTEXT) for each in self._program.step.contexts]

    def epilogue(self, results: list[Tensor]) -> list[Tensor]:
        """From the program's `engine_outputs` to the cell's outputs."""
        program = self._program
        for index, node in program.given_to_torch if program.has_epilogue else ():
            self.evaluation.known[node] = _cast(self._tokens.take(results[index]), node.dtype)
        pairs = zip(program.graph.outputs, program.output_places, strict=True)
        outputs = [self._sequence(columns) if place is None else results[place] for columns, place in pairs]
        if late := program.placement.late_assertions:
            flags = [self._tokens.put(self.evaluation.node(each.node)) for each in late]
            outputs = [checked(outputs[0] if outputs else results[0], late, flags), *outputs[1:]][: len(outputs)]
        return outputs


class Tokens:
    """The positions that torch works on. If it computes anything, skipped ones are left out, with their NaN.

    A trace or a GPU cannot wait to learn how many those are. There a real token takes the place of each.
    """

    def __init__(self, positions: Positions, computes: bool) -> None:
        self.positions, self.count = positions, math.prod(positions.shape)
        self.index: Tensor | None = None
        self.active: Tensor | None = None  # [count, 1], if skipped tokens are replaced
        active = positions.active() if computes else None
        if active is not None and active.is_cpu and not (recording.is_fake(active) or is_jit_tracing()):
            self.index = active.flatten().nonzero()[:, 0]
        elif active is not None and self.count > 0:
            self.active, places = active.reshape(-1, 1), torch.arange(self.count, device=active.device)
            self.index = torch.where(self.active[:, 0], places, self.active.byte().argmax())
        self.shape = positions.shape if self.index is None else self.index.shape

    def take(self, sequence: Tensor) -> Tensor:
        rows = sequence if self.index is None else sequence.flatten(0, -2).index_select(0, self.index)
        return rows if self.active is None else _only_where(self.active.any(), rows)

    def put(self, rows: Tensor) -> Tensor:
        if self.index is None:
            return rows
        if self.active is None:
            rows = rows.new_zeros(self.count, rows.shape[-1]).index_copy_(0, self.index, rows)
        else:
            rows = _only_where(self.active, rows)
        return rows.reshape(*self.positions.shape, rows.shape[-1])

    def spread(self, context: Tensor) -> Tensor:
        if self.index is None and not self.positions.packed:
            return context.expand(*self.shape, -1)
        if self.positions.packed:
            rows = self.positions.places() % self.positions.rows
        else:  # ONNX export has no remainder by a symbolic size
            rows = torch.arange(self.positions.rows, device=context.device).repeat(self.positions.steps)
        return context.index_select(0, rows if self.index is None else rows[self.index])
