"""Makes the gradients of a fused call those of the loop, where the engine's own backward pass would differ.

The engine has first derivatives only, and takes zeros for the gradient of a result that the loss does not use.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_rnn._scan.arguments import autocast_on
from torch_rnn._scan.graph import Node, Operand, Pointwise, Weight, replace_in
from torch_rnn._scan.loop import Positions
from torch_rnn._scan.runtime.liveness import Liveness, Reach
from torch_rnn._torch import recording

_MANY_STEPS = 1000  # in place of a symbol
Gradients = Sequence[Tensor | None]
requires_grad = operator.attrgetter("requires_grad")


class Runnable(Protocol):
    """What a backward pass needs of a `Program`."""

    results: list[Tensor]

    @property
    def liveness(self) -> Liveness: ...
    @property
    def operand_nodes(self) -> list[Node]: ...
    def without(self, dead: frozenset[int]) -> "Runnable": ...
    def run_fused(self, *operands: list[Tensor], positions: Positions, keywords: dict[str, Any]) -> list[Tensor]: ...
    def run_in_loop(self, *operands: list[Tensor], positions: Positions) -> list[Tensor]: ...


def _course_of(positions: Positions) -> tuple[int, bool]:
    """The number of steps, and whether a row may skip some."""
    skips = positions.packed is not None or positions.lengths is not None or positions.mask is not None
    return positions.steps if isinstance(positions.steps, int) else _MANY_STEPS, skips


def _applied(node: Node, operand: Tensor) -> Any:
    """A pointwise operator, with this in the place of each of its tensors."""
    assert isinstance(node, (Pointwise, Weight))
    arguments = replace_in(node.arguments, (Operand, Weight), lambda _: operand.clone())
    return node.function(*arguments, **node.keywords) if isinstance(node, Weight) else node.operator(**arguments)


def with_missing_derivatives(
    program: Runnable, positions: Positions, results: list[Tensor], operands: list[Tensor], lost: set[Node]
) -> list[Tensor]:
    """The same values, whose backward pass raises where the loop's would meet an operator without a derivative.

    That operator is applied to none of an operand's elements, so torch itself decides, also in an exported graph.
    The gradients of the operands that are `lost` raise in the same way.
    """
    results, pairs = list(results), list(zip(program.operand_nodes, operands, strict=True))
    zeros = [(each[None][:0] // 1).sum() for node, each in pairs if node in lost]
    for index in range(len(results)):
        culprits = program.liveness.underivable(index, *_course_of(positions))
        for zero in zeros if results[index].is_floating_point() else ():
            results[index] = results[index] - zero
        for node, operand in pairs:
            if node in culprits and (operand.requires_grad or torch.compiler.is_exporting()):
                results[index] = results[index] - _applied(culprits[node], operand[None][:0].to(results[index])).sum()
    return results


class Backward:
    """Of one call. Its *operands* are the inputs, the states, the contexts and the cell's tensors."""

    def __init__(self, program: Runnable, positions: Positions, keywords: dict[str, Any], counts: list[int]) -> None:
        self.program, self.positions, self.keywords, self.counts = program, positions, keywords, counts
        self.is_gated = False  # the operands pass through `_Operands`
        self.pending: tuple[Reach, Callable[[], Gradients]] | None = None  # from the results' end to the operands'

    def grouped(self, operands: Sequence[Tensor]) -> list[list[Tensor]]:
        rest = iter(operands)
        return [[next(rest) for _ in range(count)] for count in self.counts]

    def before(self, operands: list[Tensor]) -> list[Tensor]:
        """What to compute the results from. Most losses reach everything, and then the gate would only cost time."""
        self.is_gated = self.program.liveness.has_been_partial or recording.is_fake(operands[0])
        if not self.is_gated:
            return operands
        places = [place for place, each in enumerate(operands) if each.requires_grad]
        gated = dict(zip(places, _Operands.apply(self, places, *(operands[each] for each in places)), strict=True))
        return [gated.get(place, each) for place, each in enumerate(operands)]

    def after(self, results: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
        return list(_Results.apply(self, *results, *operands)) if any(map(requires_grad, results)) else results

    def reach_of(self, seeds: Gradients) -> Reach:
        return self.program.liveness.of(tuple([each is not None for each in seeds]), *_course_of(self.positions))

    def replayed(self, operands: Sequence[Tensor], seeds: Gradients) -> Gradients:
        """By the traced step in a loop, with the same noise."""
        return self._again(partial(self.program.run_in_loop, positions=self.positions), operands, seeds)

    def recomputed(
        self, reach: Reach, operands: Sequence[Tensor], seeds: Gradients, *, prunes: bool = True
    ) -> Gradients:
        """By a fused call, which if it `prunes` lacks the results that no gradient reaches."""
        program = self.program.without(reach.dead_results) if prunes else self.program
        run = partial(program.run_fused, positions=self.positions, keywords=self.keywords)
        return self.without_idle(reach, self._again(run, operands, seeds))

    def is_poisoned(self, reach: Reach, gradients: Gradients) -> bool:
        return reach.has_gaps and self.positions.steps > 0 and _has_nan(gradients)

    def ungated(self, reach: Reach, operands: Sequence[Tensor], seeds: Gradients) -> Gradients:
        """What the gate would have given, at the price of a second forward pass. Later calls have the gate."""
        self.program.liveness.has_been_partial = True
        gradients = self.recomputed(reach, operands, seeds, prunes=False)
        return self.repaired(reach, operands, seeds) if self.is_poisoned(reach, gradients) else gradients

    def repaired(self, reach: Reach, operands: Sequence[Tensor], seeds: Gradients) -> Gradients:
        if reach.dead_results and not _has_nan(gradients := self.recomputed(reach, operands, seeds)):
            return gradients
        return self.replayed(operands, seeds)

    def without_idle(self, reach: Reach, gradients: Gradients, places: Sequence[int] = ()) -> Gradients:
        nodes = [self.program.operand_nodes[place] for place in places or range(len(gradients))]
        return [None if node in reach.idle else each for node, each in zip(nodes, gradients, strict=True)]

    def _again(self, run: Callable[..., list[Tensor]], operands: Sequence[Tensor], seeds: Gradients) -> Gradients:
        if autocast_on(device := self.positions.device) is not None:  # the graph has its casts
            with torch.autocast(device.type, enabled=False):
                return self._again(run, operands, seeds)
        wants_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            aliases = [each.view_as(each) for each in operands]  # each gets its own gradient, even where two are one
            results = run(*self.grouped(aliases))
        pairs = [
            (result, seed.to(result.dtype))
            for result, seed in zip(results, seeds, strict=True)
            if seed is not None and result.requires_grad
        ]
        if not pairs:
            return [None] * len(operands)
        roots, given = zip(*pairs, strict=True)
        sources = [each for each in aliases if each.requires_grad]
        found = iter(torch.autograd.grad(roots, sources, given, create_graph=wants_graph, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in aliases]


class _Results(torch.autograd.Function):
    """Hands on the fused results. A backward pass that is differentiated or batched takes the loop instead."""

    @staticmethod
    def forward(context: Any, call: Backward, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(call.program.results)
        context.call = call
        context.save_for_backward(*tensors[count:])
        context.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors[:count]))

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> Any:
        call: Backward = context.call
        is_batched = recording.is_transformed() or any(
            each is not None and recording.is_batched(each) for each in seeds
        )
        call.pending, reach = None, None if call.program.liveness.is_always_whole else call.reach_of(seeds)
        if reach and any(each is not None and recording.is_fake(each) for each in seeds):  # a graph cannot look for NaN
            if reach.dead_results:
                return None, *[None] * len(seeds), *call.recomputed(reach, context.saved_tensors, seeds)
            reach = reach._replace(has_gaps=False)
        elif (torch.is_grad_enabled() or is_batched or (reach and reach.needs_loop)) and call.positions.steps > 0:
            return None, *[None] * len(seeds), *call.replayed(context.saved_tensors, seeds)
        if reach and (reach.idle or reach.has_gaps) and any(each is not None for each in seeds):
            if not call.is_gated:
                return None, *[None] * len(seeds), *call.ungated(reach, context.saved_tensors, seeds)
            call.pending = reach, partial(call.repaired, reach, context.saved_tensors if reach.has_gaps else (), seeds)
        return None, *seeds, *[None] * (len(context.needs_input_grad) - 1 - len(seeds))


class _Operands(torch.autograd.Function):
    """Drops the zeros of what is not used. Where 0 × inf may have spoilt the others, it takes those of the loop."""

    @staticmethod
    def forward(context: Any, call: Backward, places: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        context.call, context.places = call, places
        context.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        call: Backward = context.call
        pending, call.pending = call.pending, None
        if pending is None:
            return None, None, *gradients
        reach, repair = pending
        kept = call.without_idle(reach, gradients, context.places)
        if call.is_poisoned(reach, kept):
            repaired = repair()
            kept = [repaired[place] for place in context.places]
        return None, None, *kept


def _has_nan(gradients: Gradients) -> bool:
    """A GPU that records a graph cannot be asked."""
    sums = [each.sum() for each in gradients if each is not None]
    if not sums or sums[0].is_meta or recording.is_capturing(sums[0].device):
        return False
    return bool(torch.stack([each.to(sums[0].device) for each in sums]).isnan().any())
