"""One call of a `Scan`: flatten its arguments, select a program, and run that or else the loop.

A call is *plain* if all its tensors begin with the batch and its state keeps its form. Any other takes its first steps
as the loop, until the state has settled, and the rest as a plain call of an adapter.
"""

import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from torch_rnn._calls import add_build, exporter, is_jit_tracing
from torch_rnn._scan.arguments import Arguments, NotPlainError, Tree, initial_state
from torch_rnn._scan.cache import Found, TraceCache
from torch_rnn._scan.compiler import Compiled, place_of
from torch_rnn._scan.examples import has_values, is_plain
from torch_rnn._scan.forms.adapter import PlainCall
from torch_rnn._scan.forms.form import Match, restore, values_at
from torch_rnn._scan.forms.given import Given
from torch_rnn._scan.forms.loop import Loop
from torch_rnn._scan.graph import Unsupported
from torch_rnn._scan.guards.bytecode import is_users
from torch_rnn._scan.isolation import is_examining
from torch_rnn._scan.runtime.assertions import FailedCheckError
from torch_rnn._scan.tracing.call_log import DEPENDS_ON_BATCH
from torch_rnn._torch import recording

_GPU_BACKENDS = ("stepwise", "persistent")
_BACKENDS = ("auto", "cpu", *_GPU_BACKENDS, "loop")
_NESTED = "it is part of another scan's step"
_TRANSFORMED = "torch.func and forward-mode AD need torch's own operators"
_NO_STEPS = "the call has no steps"
_ASKED = "backend='loop' asks for it"
_UNSETTLED = "its state does not settle as it did in an earlier call. Pass a first state that has its final structure"
_SHARES = (
    "its rows share a value that changes from step to step, which a traced graph cannot follow. "
    "Give that value a row for each row of the batch"
)


class Layer(Protocol):
    """All that a call reads of a `Scan`."""

    cell: Any
    batch_first: bool
    reverse: bool
    backend: str
    recompute: bool
    _cache: TraceCache


class Plain(NamedTuple):
    arguments: Arguments
    compiled: Compiled
    slots: list[Tensor]


class General(NamedTuple):
    """Without a reason, what follows the loop's first steps may be fused."""

    loop: Loop
    match: Match | None
    reason: Unsupported | None
    arguments: Arguments | None = None  # if the reason is that of a plain call


def run(layer: Layer, x: Any, state: Any, context: tuple[Any, ...], *flags: Any) -> tuple[Any, Any]:
    """`flags` are lengths, mask, reset and steps."""
    state = initial_state(layer.cell, x, layer.batch_first) if state is None else state
    cache, nested = layer._cache, (x, state, context)
    options = layer.batch_first, layer.reverse, layer.backend, layer.recompute
    is_whole = flags[0] is None and flags[1] is None and flags[2] is None and flags[3] is None
    if is_whole and (repeated := cache.shortcuts.run(layer.cell, nested, options)) is not None:
        cache.repay()
        return repeated
    way = _way_of(layer, x, state, context, flags)
    if isinstance(way, General):
        return _run_general(layer, way)
    if is_whole and not way.compiled.signature.modes:
        cache.shortcuts.add(nested, options, way.compiled, way.arguments, keywords_of(layer))
    results = _run_fused(layer.cell, way, keywords_of(layer))
    if not isinstance(results, Exception):
        return results
    given = Given(x, state, context, layer.batch_first, layer.reverse, *flags)
    return _after_failed_check(layer, Loop(layer.cell, given, None, _device_of(layer, given)), way.compiled, results)


def _run_fused(cell: Any, plain: Plain, keywords: dict[str, Any]) -> tuple[Any, Any] | Exception:
    """Returns the error if one of the cell's own checks fails."""
    arguments, compiled, slots = plain
    try:
        if not compiled.signature.modes:
            return compiled.run(cell, arguments, slots, keywords)
        with recording.without_function_modes():  # the trace holds what they do
            return compiled.run(cell, arguments, slots, keywords)
    except Exception as error:
        if not isinstance(error.__cause__, FailedCheckError):
            raise
        return error


def _after_failed_check(layer: Layer, loop: Loop, compiled: Compiled, failure: Exception) -> tuple[Any, Any]:
    """The loop raises the cell's own error, unless other rounding or other noise lets it pass."""
    if not compiled.program.noise:
        return _run_loop(layer, loop, Unsupported("one of its checks fails only in the fused step", compiled.place))
    loop.finish()
    raise failure


def _way_of(layer: Layer, x: Any, state: Any, context: tuple[Any, ...], flags: tuple[Any, ...]) -> Plain | General:
    """It raises where the loop would have to run and may not."""
    check_options(layer)
    cache, cell, given, arguments, reason = layer._cache, layer.cell, None, None, None
    history = cache.history_of(cell)
    if history.has_forms or flags[3] is not None:
        given = Given(x, state, context, layer.batch_first, layer.reverse, *flags)
        match = (
            None if _unsupported_reason(layer, given.tensors, may_mix_devices=True) else cache.known_form(cell, given)
        )
        if match and match.form.unsupported is None and (history.binds_context or not match.form.is_plain):
            return General(Loop(cell, given, match, _device_of(layer, given)), match, None)
    try:
        arguments = Arguments(None, x, state, context, layer.batch_first, layer.reverse, *flags[:3])
    except NotPlainError:
        pass
    else:
        if others := arguments.context_tree.others:
            history.note_context(others)
        if not (others and history.binds_context and recording.is_plain_call() and arguments.positions.steps):
            found, slots = find_plain(layer, cell, arguments)
            if isinstance(found, Compiled):
                return Plain(arguments, found, slots)
            reason = found
    given = given or Given(x, state, context, layer.batch_first, layer.reverse, *flags)
    device, barred = _device_of(layer, given), _unsupported_reason(layer, given.tensors, may_mix_devices=True)
    form: Match | Unsupported
    if barred is not None and not (barred is _ASKED and given.skips and not _unsupported_reason(None, given.tensors)):
        form = Unsupported(barred, "" if barred in (_ASKED, _NESTED, _TRANSFORMED) else place_of(cell))
    elif recording.example_shape(given.steps) == 0:
        form = Unsupported(_NO_STEPS)
    else:  # a mask needs the form, whatever that costs
        may_give_up = layer.backend == "auto" and not given.skips
        form = cache.known_form(cell, given) or cache.new_form(cell, given, device, may_give_up)
    match = form if isinstance(form, Match) else None
    failure = form if isinstance(form, Unsupported) else form.form.unsupported
    if match and failure is None and barred is None and not (reason and match.form.is_plain):
        history.has_forms = True
        return General(Loop(cell, given, match, device), match, None)
    reason = reason or (Unsupported(barred) if barred and match else failure)
    assert reason is not None
    _check_loop(layer, reason)
    return General(Loop(cell, given, match, device), match, reason, arguments)


def _device_of(layer: Layer, given: Given) -> torch.device:
    """A tensor without axes may be on the CPU in any call."""
    if given.tensors:
        return next((each for each in given.tensors if each.dim() > 0), given.tensors[0]).device
    first = next(layer.cell.parameters(), None) if isinstance(layer.cell, nn.Module) else None
    return torch.get_default_device() if first is None else first.device


def _find_adapted(layer: Layer, way: General, is_steady: bool) -> tuple[PlainCall, Plain] | Unsupported:
    """For the steps that remain. Call it when the loop has settled."""
    loop, match = way.loop, way.match
    assert match is not None
    assert loop.layout is not None
    if not is_steady:
        return Unsupported(_UNSETTLED, match.form.place)
    call = PlainCall(loop, match)
    with call.emptied():
        found, slots = find_plain(layer, call.cell, call.arguments)
    if isinstance(found, Unsupported):
        return _with_counter(found, loop)
    if loop.layout.sums_rows and found.batch is not None and call.arguments.positions.active() is not None:
        return Unsupported(f"{DEPENDS_ON_BATCH}, of which a step may skip some rows. Use mean()", found.place)
    if not call.counts_exactly(found.program):
        return Unsupported("a Python integer that it carries may outgrow float64. Keep that in a tensor", found.place)
    if call.changes_alias(slots):
        return Unsupported("the cell changes in place a state that shares its memory with another tensor", found.place)
    call.cut_unused_gradients(found.program)
    return call, Plain(call.arguments, found, slots)


def _with_counter(unsupported: Unsupported, loop: Loop) -> Unsupported:
    """A reason that speaks of a tensor may be about what the user knows as a number."""
    layout = loop.layout
    if not (layout and layout.counters and any(each in unsupported.reason for each in ("reads", "raised", "differ"))):
        return unsupported
    is_attribute, *keys = layout.carried_tree.paths()[min(layout.counters)]
    name = repr(loop.places[keys[0]][1]) if is_attribute else "a Python number in its state"
    reason = f"the cell changes {name} in each step, so a trace has a tensor in its place, and {unsupported.reason}"
    return Unsupported(f"{reason}. Use torch's functions on it, such as torch.where", unsupported.where)


def _untraceable(way: General) -> Unsupported | None:
    layout, match, tensors = way.loop.layout, way.match, way.loop.given.tensors
    if not (layout and match):
        return None
    is_traced = recording.is_faking() or any(map(recording.is_fake, tensors))
    if match.places and is_traced:
        return _assigns(match.places[0][1], match.form.place)
    if layout.varies and (is_traced or not all(map(has_values, tensors))):
        return Unsupported(_SHARES, match.form.place)
    return None


def _run_general(layer: Layer, way: General) -> tuple[Any, Any]:
    loop, found = way.loop, way.reason or _untraceable(way)
    if found is not None:
        _check_loop(layer, found)
        if loop.given.skips:
            loop.settle()
        return _run_loop(layer, loop, found, way.arguments)
    assert way.match is not None
    before, is_steady = values_at(way.match.places), loop.settle()
    if loop.steps_left() == 0:
        return loop.result(None) if loop.given.steps else loop.finish()
    if isinstance(adapted := _find_adapted(layer, way, is_steady), Unsupported):
        if layer.backend != "auto":  # so the call is refused
            restore(way.match.places, before)
        _check_loop(layer, adapted)
        return _run_loop(layer, loop, adapted)
    call, plain = adapted
    with call.emptied():
        results = _run_fused(call.cell, plain, keywords_of(layer) | call.keywords)
    if isinstance(results, Exception):
        return _after_failed_check(layer, loop, plain.compiled, results)
    return call.result(*results)


def outcome(layer: Layer, x: Any, state: Any, context: tuple[Any, ...], *flags: Any) -> tuple[Plain | Unsupported, int]:
    """What `run` would use, and after how many steps of the loop. It changes neither the cell nor the arguments."""
    tensors: list[Tensor] = []
    state = initial_state(layer.cell, x, layer.batch_first) if state is None else state
    way = _way_of(layer, x, state, context, flags)
    if isinstance(way, Plain):
        return way, 0
    if (reason := way.reason or _untraceable(way)) is not None:
        return reason, 0
    assert way.match is not None
    loop, places, device = way.loop, way.match.places, way.loop.positions.device
    values = values_at(places)
    if not way.match.is_steady(state):
        loop.state = Tree(state, tensors).filled([each.clone() for each in tensors])
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            is_steady = loop.settle()
        if loop.steps_left() == 0:
            return Unsupported("the call ends before its state has settled"), 0
        found = _find_adapted(layer, way, is_steady)
    finally:
        restore(places, values)
    if isinstance(found, Unsupported):
        _check_loop(layer, found)
        return found, 0
    return found[1], loop.steps_taken()


def check_options(layer: Layer) -> None:
    for name in ("batch_first", "reverse", "recompute"):
        if not isinstance(getattr(layer, name), bool):
            raise TypeError(f"Scan: {name} must be a bool, got {getattr(layer, name)!r}")
    if layer.backend not in _BACKENDS:
        raise ValueError(
            f"Scan: backend must be 'auto', 'cpu', 'stepwise', 'persistent' or 'loop', got {layer.backend!r}"
        )


def keywords_of(layer: Layer) -> dict[str, Any]:
    """For the operator, those that differ from their defaults."""
    keywords: dict[str, Any] = {"recompute": True} if layer.recompute else {}
    if layer.backend in _GPU_BACKENDS:
        keywords["backend"] = layer.backend
    add_build(keywords)
    return keywords


def prepare(layer: Layer, x: Any, state: Any, context: tuple[Any, ...], *flags: Any) -> Arguments:
    """It raises a `NotPlainError` for a call that needs an adapter."""
    check_options(layer)
    return Arguments(layer.cell, x, state, context, layer.batch_first, layer.reverse, *flags)


def select(layer: Layer, arguments: Arguments, batches: range | None = None) -> Found:
    """For a plain call. It raises where the loop would have to run and may not."""
    found, slots = find_plain(layer, layer.cell, arguments, batches)
    if isinstance(found, Unsupported):
        _check_loop(layer, found)
    return found, slots


def find_plain(layer: Layer, cell: Any, arguments: Arguments, batches: range | None = None) -> Found:
    """What `TraceCache.find` gives, if the layer's backend and the tracer at hand allow it."""
    backend, first = layer.backend, arguments.inputs[0]
    if reason := _unsupported_reason(layer, (*arguments.inputs, *arguments.states, *arguments.contexts)):
        return Unsupported(reason), []
    found, slots = layer._cache.find(cell, arguments, layer.recompute, batches, may_give_up=backend == "auto")
    if isinstance(found, Compiled):
        if backend != "auto" and (backend in _GPU_BACKENDS) != (found.backend in _GPU_BACKENDS):
            return Unsupported(f"x is on {first.device}"), []
        if found.assignments and recording.is_fake(first):
            return untraceable_assignment(found), []
    return found, slots


def _check_loop(layer: Layer, unsupported: Unsupported) -> None:
    if unsupported.reason in (_NESTED, _NO_STEPS):
        return
    if layer.backend not in ("auto", "loop"):
        raise RuntimeError(f"Scan: backend={layer.backend!r} cannot run: {unsupported}")
    if layer.backend == "auto" and torch.compiler.is_exporting() and exporter.is_active():
        raise exporter.loop_error(unsupported)


def _assigns(name: Any, where: str = "") -> Unsupported:
    return Unsupported(f"the cell assigns {name!r}, which a traced graph cannot", where)


def untraceable_assignment(compiled: Compiled) -> Unsupported:
    return _assigns(compiled.assignments[0])


def _unsupported_reason(layer: Layer | None, tensors: Sequence[Tensor], *, may_mix_devices: bool = False) -> str | None:
    """Why no cell could be fused in this call. Without a layer, why none could be examined."""
    if is_examining():
        return _NESTED
    if layer is not None and layer.backend == "loop":
        return _ASKED
    if is_jit_tracing():
        return "TorchScript is tracing the call"
    if recording.is_transformed():
        return _TRANSFORMED
    device = tensors[0].device if tensors else None
    for each in tensors:
        if each.device != device and not may_mix_devices:
            return f"x is on {device}, and another argument on {each.device}"
        if not is_plain(each):
            return f"an argument is a {type(each).__name__} that is not a plain, dense tensor"
    return None


def _run_loop(
    layer: Layer, loop: Loop, unsupported: Unsupported, arguments: Arguments | None = None
) -> tuple[Any, Any]:
    results = loop.finish()
    if unsupported.reason not in (_NESTED, _NO_STEPS):
        if arguments is not None:
            layer._cache.accept_own_changes(layer.cell, arguments, unsupported)
        tensors: list[Tensor] = []
        Tree(results, tensors)
        if layer.recompute and any(each.requires_grad for each in tensors) and not exporter.is_active():
            if layer.backend == "loop":
                raise RuntimeError("Scan: backend='loop' cannot run: it cannot take recompute=True")
            _warn(f"recompute=True saves no memory in this call, which runs as a loop, because {unsupported}")
        warn_once(layer, unsupported)  # not if the cell raised, which the trace may have met too
    return results


def warn_once(layer: Layer, unsupported: Unsupported) -> None:
    told = layer._cache.history_of(layer.cell).warnings
    kind = f"{re.sub('[0-9]+', '', unsupported.reason)} {unsupported.where}"  # whatever the sizes
    if layer.backend != "loop" and unsupported.reason != _TRANSFORMED and kind not in told:
        told.add(kind)
        advice = "backend='loop' asks for that without a warning"
        _warn(f"the cell runs as a plain Python loop, because {unsupported}. {advice}")


def _warn(message: str) -> None:
    """At the user's line."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    level = next((count for count, (frame, _) in frames if is_users(frame.f_globals)), 1)
    warnings.warn(f"Scan: {message}", stacklevel=level)
