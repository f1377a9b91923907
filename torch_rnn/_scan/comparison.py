"""Compares a new program with the cell itself, which catches what the tracer and its passes did not think of.

The program runs one, two and three steps. The cell takes each step from the program's state before it, so errors do
not add up. A difference is excused only as far as the cell's own results move when its arithmetic rounds otherwise,
which allows for cancellation and for a flipped spike.

The cell gets its arguments as the loop would hand them over: in their layouts, with their order of keys, and as one
object where they are one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_rnn._scan.arguments import Arguments, ComparedCall, ResultTrees, Signature
from torch_rnn._scan.examples import ExampleTensors
from torch_rnn._scan.graph import Unsupported, leaves_in, replace_in, side_effect
from torch_rnn._scan.guards.builder import GuardBuilder
from torch_rnn._scan.guards.undo_log import Place
from torch_rnn._scan.guards.watcher import Watcher
from torch_rnn._scan.isolation import as_in_call
from torch_rnn._scan.loop import Positions
from torch_rnn._scan.runtime.program import Program
from torch_rnn._scan.tracing.dry_run import ASSERTS, DryRun, unfused
from torch_rnn._scan.tracing.fixed_noise import fixed_draw, is_random
from torch_rnn._scan.tracing.raising import raise_early
from torch_rnn._torch import recording
from torch_rnn._torch.dispatcher import bind

STEPS = 3
_TRIALS = 24  # of other rounding, which grows from 2 to 16 units in the last place
# These do not round.
_EXACT = {"floor", "ceil", "round", "trunc", "sign", "where", "masked_fill", "cat", "stack", "clone"}


class Sample(NamedTuple):
    inputs: list[Tensor]  # [steps, B, ...]
    states: list[Tensor]
    contexts: list[Tensor]


def sample_of(arguments: Arguments, batch: int) -> Sample | None:
    """The call's first steps, in rows that take them all without a reset. None if it computes nothing.

    Too few steps are repeated, but only on the CPU: on a GPU an index that runs out of range ends the process.
    """
    positions = arguments.positions
    device, active = positions.device, positions.active()
    places = positions.pad(torch.arange(positions.shape.numel(), device=device).view(positions.shape))
    is_real = positions.pad(torch.ones(positions.shape, dtype=torch.bool, device=device) if active is None else active)
    if not is_real.any():
        return None
    times = is_real.any(1).nonzero()[:, 0]
    times = (times.flip(0) if positions.reverse else times)[:STEPS]
    resets = torch.zeros_like(is_real) if positions.reset is None else positions.pad(positions.reset) & is_real
    resets = torch.cat([resets, torch.zeros_like(resets[:1])])[times + positions.reverse]
    goes_on = torch.cat([is_real[times[:1]], is_real[times[1:]] & ~resets[1:]]).cumprod(0).bool()
    count = int(goes_on.any(1).sum())
    rows = torch.arange(batch, device=device) % positions.rows
    rows = torch.where(goes_on[count - 1, rows], rows, goes_on[count - 1].byte().argmax())
    times = times[torch.arange(STEPS if device.type == "cpu" else count, device=device) % count]
    where = (places[times[:, None], rows],) if positions.packed else (times[:, None], rows)
    states, contexts = ([each.detach()[rows] for each in group] for group in (arguments.states, arguments.contexts))
    for each in states:
        each[resets[0, rows]] = 0
    return Sample([each.detach()[where] for each in arguments.inputs], states, contexts)


def made_up_sample(signature: Signature, batch: int, device: torch.device) -> Sample:
    """For a call whose tensors have no values."""
    steps = STEPS if device.type == "cpu" else 1
    groups, generator = dict[str, list[Tensor]](INPUT=[], STATE=[], CONTEXT=[]), torch.Generator()
    for kind, shape, dtype, _ in signature.rows:
        values = torch.rand([steps] * (kind == "INPUT") + [batch, *shape], generator=generator)
        groups[kind].append((values.round() if dtype == torch.bool else values).to(device, dtype))
    return Sample(*groups.values())


def _aliased(tensors: list[Tensor], models: list[Tensor]) -> list[Tensor]:
    """Where two models are one object, so are their tensors, unless a reset has made them differ."""
    firsts: dict[int, Tensor] = {}
    pairs = [(each, firsts.setdefault(id(model), each)) for each, model in zip(tensors, models, strict=True)]
    return [first if first is each or torch.equal(first, each) else each for each, first in pairs]


def _copy_like(tensor: Tensor, model: Tensor) -> Tensor:
    """With the model's order of axes in memory, and with gaps if it has any."""
    if model.dim() != tensor.dim() or model.layout != torch.strided or model.is_contiguous():
        return tensor.clone()
    order = sorted(range(model.dim()), key=model.stride, reverse=True)
    sizes = list(tensor.shape)
    sizes[order[-1]] += not model.permute(order).is_contiguous()
    room = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device)
    return room.narrow(order[-1], 0, tensor.shape[order[-1]]).copy_(tensor)


class _Unfused(TorchFunctionMode):
    """Our own layers draw their noise with torch's operators only in this form."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return unfused(function, args, kwargs or {})


class _Arithmetic:
    """Handles operators: with fixed noise, and with operands that are off by up to `units` in the last place."""

    def __init__(self) -> None:
        self.units, self._generator = 0.0, torch.Generator()
        self.watcher: Watcher | None = None
        self.answers: list[bool] = []  # the truth values that the cell has read in its last exact step
        self.unread: Iterator[bool] = iter(())  # other rounding must not fail the cell's checks, so it gets those

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.watcher is None:
            return self._run(operator, args, kwargs)
        with self.watcher.paused:
            return self._run(operator, args, kwargs)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_random(operator) and (result := fixed_draw(operator, bind(operator, args, kwargs))) is not None:
            return result
        if self.units and recording.name_of(operator) == ASSERTS:
            return None
        result = operator(*args, **kwargs)
        if type(result) is bool and self.units:
            return next(self.unread, result)
        self.answers += [result] if type(result) is bool else []
        if self.units == 0 or recording.name_of(operator) in _EXACT or recording.returns_view(operator):
            return result
        results = [each for each in leaves_in(result, Tensor) if each.is_floating_point()]
        if recording.name_of(operator) == "_to_copy":  # a gradient may be summed before or after it is narrowed
            return self._disturbed(result) if result.dtype.itemsize < args[0].dtype.itemsize else result
        if recording.written_by(operator):
            for each in results:
                each.copy_(self._disturbed(each))
        elif results:
            result = operator(*replace_in(args, Tensor, self._disturbed), **kwargs)
            result = replace_in(result, Tensor, self._disturbed)
        return result

    def _disturbed(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        noise = torch.rand(tensor.shape, dtype=torch.float64, generator=self._generator).to(tensor.device) * 2 - 1
        return torch.empty_like(tensor).copy_(tensor * (1 + noise * self.units * _epsilon(tensor)))


def _epsilon(tensor: Tensor) -> float:
    is_tf32 = tensor.dtype == torch.float32 and recording.may_round_products(tensor.device)
    return torch.finfo(torch.bfloat16 if is_tf32 else tensor.dtype).eps


def _distance(ours: Tensor, theirs: Tensor) -> Tensor:
    """Integers that differ are infinitely far apart. Where the loop has NaN, its reason may be an accident."""
    if not (ours.is_floating_point() or theirs.is_floating_point()):
        return torch.where(ours == theirs, 0.0, torch.inf)
    ours, theirs = ours.detach().double(), theirs.detach().double()
    return (ours - theirs).abs().nan_to_num(torch.inf, torch.inf).masked_fill((ours == theirs) | theirs.isnan(), 0)


def _rounding(theirs: Tensor) -> float:
    """What any two ways to compute a tensor may differ by."""
    if not theirs.is_floating_point() or theirs.numel() == 0:
        return 0
    epsilon = _epsilon(theirs)
    return float(4 * epsilon ** (2 / 3) * theirs.detach().double().nan_to_num(0, 0, 0).abs().max() + 8 * epsilon)


class Comparison:
    """Make it in the caller's state of torch, and run it in isolation.

    With `examples` both sides run on the CPU, with made-up values for those of the cell's tensors that have none.
    """

    def __init__(
        self,
        cell: Any,
        signature: Signature,
        slots: list[Tensor],
        keywords: dict[str, Any],
        examples: ExampleTensors | None,
    ) -> None:
        self.cell, self.signature, self.slots, self.examples = cell, signature, list(slots), examples
        self.keywords = {} if examples else keywords
        self.function_modes = [*(() if examples else recording.default_device_modes()), *signature.modes]
        self.operator_modes = recording.users_operator_modes()
        self.arithmetic = _Arithmetic()

    def run(
        self, program: Program, traced: ResultTrees, assignments: list[Place], sample: Sample, given: Arguments | None
    ) -> bool:
        """Raises an `Unsupported` at a difference. Returns False if the data made both raise at once."""
        origin, self.variant = given or sample, program.twin_for(given.positions).variant if given else None
        rows = [*origin.contexts, *origin.states]
        steps = [each[0] if given is None or not given.packed else each for each in origin.inputs]
        self.models, self.earlier = [*steps, *rows], None  # of the inputs, contexts and states; and the last state
        sample = self._with_aliases(sample)
        self.program, self.traced, self.assignments = program, traced, assignments
        self.guards = GuardBuilder(self.cell, self.signature.constants, self.operator_modes)
        flags = iter(has_gradient and dtype.is_floating_point for _, _, dtype, has_gradient in self.signature.rows)
        first = Sample(*([each.requires_grad_(next(flags)) for each in group] for group in sample))
        for slot in program.slots if self.examples else ():
            self.slots[slot] = self.examples.of(self.slots[slot])  # type: ignore[union-attr]
        # Reaching a hook, or the graph behind a weight, would leave a mark. A custom function bypasses `examples`.
        weights = [
            self.slots[each] for each in program.slots if not (self.examples and program.graph.has_custom_functions)
        ]
        sources = [each for group in first for each in group] + weights * all(map(recording.is_bare_leaf, weights))
        sources = [each for each in sources if each.requires_grad and self.signature.has_gradients]
        sources = [] if self.operator_modes else sources  # which may not be there when backward runs
        states = first.states
        for time in range(len(first.inputs[0])):
            arguments = [each[time] for each in first.inputs], states, first.contexts
            if (found := self._compare_step(first, time, arguments, [] if time else sources)) is None:
                return time > 0
            states = [each.detach() for each in found[program.output_count :][: len(states)]]
            self.models, self.earlier = self.following
            states = self._with_aliases(first._replace(states=states)).states
        return True

    def _with_aliases(self, sample: Sample) -> Sample:
        rows = _aliased([*sample.contexts, *sample.states], self.models[len(sample.inputs) :])
        return Sample(sample.inputs, rows[len(sample.contexts) :], rows[: len(sample.contexts)])

    def _compare_step(self, sample: Sample, time: int, arguments: Any, sources: list[Tensor]) -> list[Tensor] | None:
        """Returns the program's results, or None if it raises as the cell does."""
        ours, self.arithmetic.answers = _outcome(self._of_program, sample, time + 1), []
        theirs = _outcome(self._of_cell, arguments, isinstance(ours, Exception))
        if isinstance(ours, Exception) and isinstance(theirs, Exception):
            return None
        for who, outcome in (("its program", ours), ("the cell", theirs)):
            if isinstance(outcome, Exception):
                reason = f"{type(outcome).__name__}: {outcome}".partition("\n")[0]
                raise Unsupported(f"in a comparison of the cell with its program, only {who} raised {reason}")
        assert isinstance(ours, list)
        assert isinstance(theirs, list)
        if [each.shape for each in ours] != [each.shape for each in theirs]:
            raise _differ("shapes", time)
        for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            is_stacked = time > 0 and index < self.program.output_count  # with the first step's
            first = (
                self.program.first_results[index].dtype if is_stacked and self.program.first_results else other.dtype
            )
            if mine.dtype != torch.promote_types(first, other.dtype):
                if self.signature.autocast is None or mine.is_cpu or not other.is_floating_point():
                    raise _differ("dtypes", time)
                self.program.results[index] = self.program.results[index].to(other.dtype)  # CUDA has its own rules
        ours_all, theirs_all = (each + self._gradients(each, sources) for each in (ours, theirs))
        for index in range(len(ours), len(ours_all)):  # an infinite slope makes NaN of all that it meets
            theirs_all[index] = theirs_all[index].nan_to_num(torch.nan, torch.nan, torch.nan)
        excess = [_distance(a, b) - _rounding(b) for a, b in zip(ours_all, theirs_all, strict=True)]
        trials = iter(range(_TRIALS))
        while any(differs := [bool((each > 0).any()) for each in excess]):
            if (trial := next(trials, None)) is None:
                raise _differ("values" if any(differs[: len(ours)]) else "gradients", time)
            excess = self._excused(excess, theirs_all, arguments, sources, 2 ** (1 + 3 * trial / _TRIALS))
        return ours

    def _excused(self, excess: list[Tensor], theirs: list[Tensor], arguments: Any, sources: Any, units: float) -> Any:
        self.arithmetic.units, self.arithmetic.unread = units, iter(self.arithmetic.answers)
        try:
            if isinstance(moved := _outcome(self._of_cell, arguments), Exception):
                return excess
            moved += self._gradients(moved, sources)
        finally:
            self.arithmetic.units = 0
        return [
            each.masked_fill(each <= 4 * _distance(other, exact), 0)
            for each, other, exact in zip(excess, moved, theirs, strict=True)
        ]

    def _of_program(self, sample: Sample, steps: int) -> list[Tensor]:
        """The last step's outputs, and the final states."""
        inputs = [each[:steps] for each in sample.inputs]
        nowhere = torch.zeros(inputs[0].shape[:2], dtype=torch.bool, device=inputs[0].device)
        for flags in ({}, {"mask": ~nowhere}, {"reset": nowhere}):  # whichever leads to the call's own variant
            positions = Positions(inputs[0], inputs[0].shape[1], **flags)  # type: ignore[arg-type]
            if self.variant in (None, self.program.twin_for(positions).variant):
                break
        modes = [recording.operator_mode(self.arithmetic)] if self.program.noise else []
        with as_in_call(self.signature._replace(has_gradients=self.signature.has_gradients and steps == 1), (), modes):
            results = self.program.run(sample._replace(inputs=inputs), self.slots, positions, **self.keywords)
        count = self.program.output_count
        return [each[-1] for each in results[:count]] + results[count:]

    def _of_cell(self, arguments: Sequence[list[Tensor]], may_raise: bool = False) -> list[Tensor]:
        """An error that it `may_raise` is cut short, since the way there may have effects, such as a `print`."""
        call, undo_log = ComparedCall(self.cell, self.signature, self.earlier), self.guards.undo_log
        watcher = self.arithmetic.watcher = Watcher(self.guards)
        watcher.listeners += [raise_early] * may_raise
        tensors = zip((*arguments[0], *arguments[2], *arguments[1]), self.models, strict=True)
        copy_of = {id(each): _copy_like(each, model) for each, model in tensors}
        copies = [[copy_of[id(each)] for each in group] for group in arguments]
        function_modes = [*[_Unfused()] * bool(self.program.noise), *self.function_modes]
        if self.examples:
            function_modes = [DryRun(self.signature, watcher, self.examples, None), *self.function_modes]
        try:
            with as_in_call(
                self.signature, function_modes, [recording.operator_mode(self.arithmetic), *self.operator_modes]
            ):
                outputs, states = watcher.run(call, *copies)
            assigned = [owner[name] for owner, name in self.assignments]
        finally:
            self.arithmetic.watcher, changed = None, undo_log.undo(self.assignments)
        if changed is not None and not self.operator_modes:  # which may keep a record of what they see
            raise side_effect(changed)
        if (call.output_tree, call.state_tree) != (self.traced.output, self.traced.state):
            raise Unsupported("the cell and its program differ in the Python values that they return")
        if any(
            (_distance(before, after) > 0).any()
            for before, after in zip(leaves_in(list(arguments), Tensor), leaves_in(copies, Tensor), strict=True)
        ):
            raise Unsupported("the cell changes an argument in place")
        self.following = [*self.models[: len(copies[0])], *copies[2], *states], call.returned
        return [*outputs, *states, *assigned]

    def _gradients(self, results: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        """Of a fixed random mix of the results."""
        if not sources:
            return []
        generator = torch.Generator()
        seeds = [(torch.randint(1, 9, each.shape, generator=generator) / 8).to(each.device) for each in results]
        pairs = [(each, seed.to(each.dtype)) for each, seed in zip(results, seeds, strict=True) if each.requires_grad]
        if not pairs:
            return list(map(torch.zeros_like, sources))
        modes = [recording.operator_mode(self.arithmetic)] if self.arithmetic.units else []
        with torch.enable_grad():  # torch would import SymPy to check seeds that it is given
            losses = [(each * seed).sum() for each, seed in pairs]
        with as_in_call(self.signature._replace(autocast=None), (), modes):
            found = _outcome(partial(torch.autograd.grad, materialize_grads=True), losses, sources)
        if isinstance(found, Exception):  # as the user's own backward pass will, if there is one
            return [torch.full_like(each, torch.nan) for each in sources]
        return [each.to_dense() for each in found]


def _outcome(function: Any, *arguments: Any) -> list[Tensor] | Exception:
    try:
        return list(function(*arguments))
    except Exception as error:
        return error


def _differ(what: str, time: int) -> Unsupported:
    return Unsupported(f"the cell and its program differ in their {what}, in step {time + 1} of a comparison")
