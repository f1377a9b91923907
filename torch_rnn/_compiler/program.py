"""A compiled cell, and what one call of it does around the engine."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rnn._calls import is_jit_tracing
from torch_rnn._cell_calls import Arguments, autocast_on
from torch_rnn._compiler.evaluation import Evaluation, Selections, Take, Weights, taking, whole
from torch_rnn._compiler.graph import Graph, Level, Node, Refusal, Source, Weight, leaves_in
from torch_rnn._compiler.phases import Scheduler
from torch_rnn._compiler.pieces import Pieces, Taken
from torch_rnn._compiler.sorting import Sorting, is_integer
from torch_rnn._loop import Positions, run_loop
from torch_rnn._torch import recording

_SCAN_STEP = torch.ops.torch_rnn._scan_step.default
_EXPLAIN_STEP = torch.ops.torch_rnn._explain_step.default
_requires_grad = operator.attrgetter("requires_grad")


def _widest_dtype(graph: Graph) -> torch.dtype:
    """That of the engine's tensors. It holds whole numbers exactly as long as they can matter."""
    nodes = graph.ancestors(*graph.next_states, *graph.outputs)
    if any(is_integer(node.dtype) for node in graph.nodes_in(*graph.next_states)):
        return torch.float64
    kinds = {node.dtype for node in graph.nodes_in(*graph.next_states, *graph.outputs)}
    kinds |= {node.dtype for node in nodes if isinstance(node, Source) and node.level == Level.STATE}
    floats = [each for each in kinds if each.is_floating_point]
    has_integers = any(is_integer(node.dtype) and node.level == Level.STATE for node in nodes)
    if len(floats) == 1 and (floats[0].itemsize >= 4 or not has_integers):
        return floats[0]
    return torch.float64 if torch.float64 in floats else torch.float32


def _taker(taken: Taken) -> Take:
    node = taken.node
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


class Program:
    """`results` holds a row of each output and then of each next state, for its shape and dtype."""

    def __init__(self, graph: Graph, results: Sequence[Tensor], is_autocast: bool) -> None:
        self.graph, self.results, self.selections = graph, results, Selections(graph)
        self.sorting = Sorting(graph)
        self.dtype = torch.float32 if is_autocast and _widest_dtype(graph) != torch.float64 else _widest_dtype(graph)
        self.engine_outputs = self.sorting.engine_outputs()
        self.step = Scheduler(Pieces(self.sorting, self.dtype, not is_autocast), self.engine_outputs).write()
        self.takers = [(taken.node, _taker(taken)) for taken in self.step.weights]
        self.sources = [node for node in graph.nodes if isinstance(node, Source)]
        self.noise = [node for node in self.sources if node.draw is not None]
        self.output_places = [
            None if self.sorting.is_of_torch(each) else self.engine_outputs.index(each) for each in graph.outputs
        ]
        self.given_to_torch = [
            (index, node)
            for index, each in enumerate(self.engine_outputs)
            if each == (node := graph.node_of(each[0])).columns and node.level == Level.STATE
        ]
        self.in_torch = [node for node in graph.ancestors(*self.step.inputs) if not isinstance(node, (Source, Weight))]
        self.computes_in_torch = None in self.output_places or any(node.level == Level.INPUT for node in self.in_torch)
        self.has_gradients = [any(node.differentiable for node in graph.nodes_in(each)) for each in graph.outputs]
        self.has_gradients += [True] * len(graph.next_states)  # a row that takes no step keeps its first state
        inputs = {node.columns: node.index for node in self.sources if node.level == Level.INPUT}
        self.input_places = [inputs.get(each) for each in self.step.inputs]  # where it is one of the call's, whole
        self.is_direct = None not in self.input_places and self.output_places == list(range(len(self.engine_outputs)))
        self.slots = [node.slot for node in graph.nodes if isinstance(node, Weight) and node.slot is not None]

    def backend_on(self, device: torch.device) -> str:
        """Has the engine read the step, and on a GPU try it."""
        try:
            with recording.unseen(device):
                backend, obstacle = _EXPLAIN_STEP(torch.empty(0, dtype=self.dtype, device=device), self.step.text)
        except ValueError as error:
            raise Refusal(str(error).removeprefix("Scan: ")) from error
        if obstacle:
            raise Refusal(obstacle)
        return str(backend)

    def weights_in_torch(self) -> list[Node]:
        """Those that the step's weights are computed by."""
        found, waiting = set(), [taken.node for taken in self.step.weights]
        while waiting:
            if (node := waiting.pop()) not in found and node.slot is None:
                found.add(node)
                waiting += leaves_in((node.arguments, node.keywords), Weight)
        return [node for node in self.graph.nodes if node in found]

    def _known(
        self, inputs: Sequence[Tensor], states: Sequence[Tensor], contexts: Sequence[Tensor]
    ) -> dict[Node, Tensor]:
        by_level = {Level.INPUT: inputs, Level.STATE: states, Level.CONTEXT: contexts}
        return {node: by_level[node.level][node.index] for node in self.sources if by_level[node.level]}

    def run(self, arguments: Arguments, slots: Any, positions: Positions) -> list[Tensor]:
        """Returns the sequences of the outputs, and then the final states. `slots` has the cell's tensors by number."""
        if autocast_on(device := positions.device) is not None:  # the graph has its casts
            with torch.autocast(device.type, enabled=False):
                return self.run(arguments, slots, positions)
        inputs = [_flat(each, len(positions.shape)) for each in arguments.inputs]
        for node in self.noise:
            fill, parameters = node.draw
            inputs.append(fill(torch.empty(*positions.shape, node.width, dtype=node.dtype, device=device), *parameters))
        states, contexts = (
            [_flat(each, 1) for each in arguments.states],
            [_flat(each, 1) for each in arguments.contexts],
        )
        for like in self.results[len(self.graph.outputs) + len(states) :]:
            states.append(torch.zeros(positions.rows, like.numel(), dtype=like.dtype, device=device))
        weights = Weights(self.graph, slots, device)
        if self.is_direct:
            results = self._run_engine([inputs[each] for each in self.input_places], states, weights, positions)  # type: ignore[index]
        else:
            results = self._run_with_torch(inputs, states, contexts, weights, positions)
        if torch.is_grad_enabled() and any(map(_requires_grad, results)) and not recording.is_fake(results[0]):
            replay = _Replay(self, positions, len(inputs), len(states), len(contexts))
            results = list(
                _Twice.apply(replay, *results, *inputs, *states, *contexts, *map(slots.__getitem__, self.slots))
            )
        return list(map(_shaped, results, self.results, self.has_gradients))

    def _run_engine(
        self, inputs: list[Tensor], states: list[Tensor], weights: Weights, positions: Positions
    ) -> list[Tensor]:
        dtype, packed = self.dtype, positions.packed
        taken = [take(weights[node]) for node, take in self.takers]
        results: list[Tensor] = _SCAN_STEP(
            [each if index and each.dtype is torch.bool else _cast(each, dtype) for index, each in enumerate(inputs)],
            [each if each.dtype is dtype else each.to(dtype) for each in states],
            [each if each.dtype is dtype else each.to(dtype) for each in taken],
            self.step.text,
            positions.lengths,
            positions.mask,
            positions.reset,
            *((packed.batch_sizes, packed.sorted_indices) if packed else ()),
            reverse=positions.reverse,
        )
        return results

    def _run_with_torch(
        self, inputs: list[Tensor], states: list[Tensor], contexts: list[Tensor], weights: Weights, positions: Positions
    ) -> list[Tensor]:
        tokens = Tokens(positions, self.computes_in_torch)
        known = self._known([tokens.take(each) for each in inputs], (), contexts)
        evaluation = Evaluation(self.selections, weights, known, tokens.spread, tokens.shape, positions.rows)
        given: list[Tensor] = []
        for columns, place in zip(self.step.inputs, self.input_places, strict=True):
            if columns:
                given.append(tokens.put(evaluation.columns(columns)) if place is None else inputs[place])
            else:
                given.append(torch.zeros(1, device=positions.device).expand(*positions.shape, 1))
        results = self._run_engine(given, states, weights, positions)
        if None in self.output_places:
            known.update({node: _cast(tokens.take(results[index]), node.dtype) for index, node in self.given_to_torch})
        outputs = [
            tokens.put(evaluation.columns(columns)).clone(memory_format=torch.contiguous_format)
            if place is None
            else results[place]
            for columns, place in zip(self.graph.outputs, self.output_places, strict=True)
        ]
        for index, place in enumerate(self.output_places):
            if place is not None and place in self.output_places[:index]:
                outputs[index] = outputs[index].clone()  # each may be changed in place
        return outputs + results[len(self.engine_outputs) :]

    def run_in_loop(
        self,
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
        contexts: Sequence[Tensor],
        slots: Any,
        positions: Positions,
    ) -> list[Tensor]:
        """The same with torch's operators, a step at a time."""
        weights = Weights(self.graph, slots, positions.device)

        def advance(inputs: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            step = Evaluation(
                self.selections,
                weights,
                self._known(inputs, states, contexts),
                lambda rows: rows,
                [positions.rows],
                positions.rows,
            )
            return [step.columns(each) for each in self.graph.outputs], [
                step.columns(each) for each in self.graph.next_states
            ]

        outputs, final = run_loop(advance, inputs, list(states), positions)
        return outputs + final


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


class _Replay:
    def __init__(self, program: Program, positions: Positions, *counts: int) -> None:
        self.program, self.positions, self.counts = program, positions, counts

    def gradients(self, operands: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        wants_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(self.positions.device.type, enabled=False):
            aliases = [each.view_as(each) for each in operands]  # each gets its own gradient, even where two are one
            rest = iter(aliases)
            inputs, states, contexts = ([next(rest) for _ in range(count)] for count in self.counts)
            results = self.program.run_in_loop(
                inputs, states, contexts, dict(zip(self.program.slots, rest, strict=True)), self.positions
            )
        pairs = [
            (result, seed.to(result.dtype))
            for result, seed in zip(results, seeds, strict=True)
            if seed is not None and result.requires_grad
        ]
        if not pairs:
            return [None] * len(operands)
        roots, given = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(
                roots,
                [each for each in aliases if each.requires_grad],
                given,
                create_graph=wants_graph,
                allow_unused=True,
            )
        )
        return [next(found) if each.requires_grad else None for each in aliases]


class _Twice(torch.autograd.Function):
    """Hands on the fused results. A backward pass that is differentiated or batched takes the loop instead."""

    @staticmethod
    def forward(context: Any, replay: _Replay, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(replay.program.results)
        context.replay = replay
        context.save_for_backward(*tensors[count:])
        context.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors[:count]))

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> Any:
        is_batched = recording.is_transformed() or any(
            each is not None and recording.is_batched(each) for each in seeds
        )
        if (torch.is_grad_enabled() or is_batched) and context.replay.positions.steps > 0:
            return None, *[None] * len(seeds), *context.replay.gradients(context.saved_tensors, seeds)
        return None, *seeds, *[None] * (len(context.needs_input_grad) - 1 - len(seeds))
