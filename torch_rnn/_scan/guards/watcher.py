"""Follows Python's own calls while a cell runs: for what its code reads, and for its side effects."""

import contextlib
import inspect
import re
import sys
import types
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torch_rnn import _C
from torch_rnn._scan.graph import Unsupported
from torch_rnn._scan.guards import numbers
from torch_rnn._scan.guards.assumptions import Assumptions
from torch_rnn._scan.guards.builder import GuardBuilder
from torch_rnn._scan.guards.bytecode import OUR_MACHINERY, is_machinery, is_users, summary_of, users_line
from torch_rnn._torch import recording

# The compiled functions of these packages depend on their arguments alone, and change at most those. Any other might
# read or do what no check can see.
_WRITERS = {"builtins", "_operator", "_heapq", "_bisect", "_collections", "collections", "array", "_contextvars"}
_PURE = _WRITERS | {"math", "cmath", "itertools", "_functools", "functools", "_abc", "_sre", "re", "_struct", "_string"}
_PURE |= {"_weakref", "weakref", "_warnings", "_typing", "typing", "types", "unicodedata", "_json", "_statistics"}
_PURE |= {"numpy", "optree", "torch", "torch_rnn"}
_ALSO_PURE = {
    *("acquire", "release", "_is_owned", "__enter__", "__exit__"),  # of locks
    *("_getframe", "_getframemodulename", "exc_info", "intern"),
}
_EFFECTS = {"print", "open", "input", "breakpoint"}
# Most events come from this machinery. Only its entries from and to the cell tell where a custom function has ended.
_QUIET = (*OUR_MACHINERY, *recording.DISPATCHING_MODULES)
_LANDMARKS = ("__torch_function__", "__call__")
_HASH = torch.Tensor.__hash__.__code__
_GETTER = re.compile(r"_?(get|is_|are_)")
_SETTER = re.compile(r"_?set_(?!grad_enabled|fwd_grad|autocast|multithreading|view_replay)")


def _package_of(callee: Any) -> str:
    owner = getattr(callee, "__self__", None)
    kinds = () if owner is None else (owner if isinstance(owner, type) else type(owner)).__mro__
    module = getattr(callee, "__module__", None) or next(
        (each.__module__ for each in kinds if callee.__name__ in vars(each)), "builtins" if kinds else "torch"
    )
    return "numpy.random" if module.startswith("numpy.random") else str(module).partition(".")[0]


def _serves_machinery(frame: FrameType) -> bool:
    """torch.export copies a record for each module, and `copy`'s tables would lead the guards through all of SymPy."""
    while frame.f_globals.get("__name__") in ("copy", "copyreg") and frame.f_back is not None:
        frame = frame.f_back
    return is_machinery(frame.f_globals.get("__name__"))


def _imports_or_warns(frame: FrameType) -> bool:
    shows_warning = frame.f_code.co_name == "_showwarnmsg" and not is_users(frame.f_globals)
    return shows_warning or frame.f_code.co_filename == "<frozen importlib._bootstrap>"


class Watcher:
    """A context for one step. It raises an `Unsupported` before a side effect that could not be undone."""

    def __init__(self, guards: GuardBuilder, *, hides_inference: bool = False) -> None:
        """`hides_inference` says that the call is in inference mode, which no trace can be."""
        self.guards, self.undo_log, self._hides_inference = guards, guards.undo_log, hides_inference
        self.unsupported: Unsupported | None = None  # the first, which the cell may have caught
        self.listeners: list[Callable[[FrameType, str], None]] = []
        self.assumptions: Assumptions | None = None
        self.paused = _C.Hook()  # a context in which operators run as they are, and Python's calls go unwatched
        self.importing: FrameType | None = None  # an import, or a warning's display, is no part of a step

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self.paused.start(self._receive, self.undo_log.note, self.undo_log.has_other_threads)
            results = step(*arguments)
        finally:
            self.paused.stop()
        if self.unsupported is not None:
            raise self.unsupported
        return results

    def call_from_event(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Python sends no events from within one, unless it is told to."""

        def call() -> Any:
            with self.paused:  # Python 3.11 looks again whether to send them only as a pause ends
                pass
            return function(*arguments)

        return sys.call_tracing(call, ())

    def _receive(self, frame: FrameType, event: str, callee: Any) -> list[Any] | bool | None:
        """Returns what the next instruction may write to, or False for code whose events never matter."""
        if self.importing is not None:
            if frame is self.importing and event == "return":
                self.undo_log.collect(keeps=False)
                self.guards.watch_after_import()
                self.importing = None
            return None
        if event == "return" and frame.f_trace is _ignore and frame.f_code.co_flags & inspect.CO_GENERATOR:
            frame.f_trace, frame.f_trace_opcodes = None, False  # it may go on after the step; see `Hook::start`
        if event == "opcode":
            return self._written_by_instruction(frame)
        if event == "call" and _imports_or_warns(frame):
            self.importing = frame
            self.undo_log.collect()
            return None
        if str(frame.f_globals.get("__name__")).startswith(_QUIET) and frame.f_code.co_name not in _LANDMARKS:
            return False
        is_watched = not _serves_machinery(frame)
        if self.unsupported is None:  # or the cell is cleaning up
            try:
                self._examine(frame, event, callee, is_watched)
            except Unsupported as unsupported:
                unsupported.where, self.unsupported = unsupported.where or users_line(), unsupported
                raise
        if not (is_watched and self.undo_log.has_other_threads):
            return None
        if event == "call" and any(summary_of(frame.f_code)[-2:]):
            frame.f_trace, frame.f_trace_opcodes = _ignore, True  # Python 3.13 asks for both
        return self._written_by_call(callee) if event == "c_call" else None

    def _examine(self, frame: FrameType, event: str, callee: Any, is_watched: bool) -> None:
        for listener in self.listeners:
            listener(frame, event)
        if self.assumptions is not None and (is_watched or frame.f_code.co_name == "__hash__"):
            with self.paused:
                self.assumptions.see_event(frame, event, callee)
        if event == "call" and frame.f_code is _HASH and numbers.is_number(frame.f_locals.get("self")):
            raise numbers.needs_pythons_own("a dict or a set")
        if event == "call" and (wrapper := recording.wrapper_in(frame)):
            raise Unsupported(f"the cell runs under {wrapper}; apply that to the whole Scan instead")
        if is_watched and event in ("call", "c_call"):
            with self.paused:
                self._enter(frame) if event == "call" else self._call_compiled(callee, is_users(frame.f_globals))

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if module in ("queue", "ctypes", "subprocess") or (module, code.co_name) == ("threading", "current_thread"):
            raise Unsupported(f"the cell uses {module}, which must happen in every step")
        if recording.is_kernel(frame) and getattr(kernel := frame.f_globals.get(code.co_name), "__code__", 0) is code:
            self.guards.watch_function(kernel)  # like a compiled kernel, it is taken to stay registered
        if is_users(frame.f_globals) and not self.guards.reaches(code) and not str(module).startswith("namedtuple_"):
            where = f"{code.co_filename}:{code.co_firstlineno}"
            raise Unsupported(f"the cell reaches {code.co_name} in a way that cannot be watched", where)
        if (module, code.co_name) == ("einops._backends", "get_backend"):  # which fills a table on its first use
            frame.f_globals["get_backend"](frame.f_locals[code.co_varnames[0]])
        self.guards.watch_code(code, frame.f_globals)

    def _call_compiled(self, callee: Any, is_users_call: bool) -> None:
        name, package, owner = callee.__name__, _package_of(callee), getattr(callee, "__self__", None)
        is_free = owner is None or isinstance(owner, types.ModuleType) or "pybind" in type(owner).__module__
        is_free |= type(owner).__name__ == "PyCapsule"
        if name == "is_inference_mode_enabled" and is_users_call and self._hides_inference:
            raise Unsupported("the cell asks for inference mode, which a trace cannot be in")
        if (
            package in ("torch", "numpy", "_thread", "sys")
            and name not in _ALSO_PURE
            and is_free
            and _GETTER.match(name)
        ):
            with contextlib.suppress(TypeError, RuntimeError):  # it takes arguments
                if isinstance(callee(), (int, float, str, dict, torch.dtype)):
                    self.guards.watch_getter(callee)
            return
        is_pure = package in _PURE or (package in ("_thread", "sys") and name in _ALSO_PURE)
        is_effect = name in _EFFECTS or (package == "torch" and is_free and _SETTER.match(name))
        if not is_pure or is_effect or (isinstance(owner, torch.Generator) and name != "get_state"):
            raise Unsupported(f"the cell calls {name}, which must happen in every step")

    def _written_by_instruction(self, frame: FrameType) -> list[Any] | None:
        summary = summary_of(frame.f_code)
        is_setter_call = frame.f_lasti in summary.setter_calls
        if frame.f_lasti in summary.stores or (is_setter_call and is_users(frame.f_globals)):
            return self.undo_log.views()
        if not is_setter_call:
            return None
        # Other threads may run as a call ends, so `Module.__setattr__` answers only for the objects at hand.
        views = [each for value in frame.f_locals.values() for each in (value, getattr(value, "__dict__", None))]
        return list({id(each): each for each in views if self.undo_log.has(each)}.values())

    def _written_by_call(self, callee: Any) -> list[Any] | None:
        owner, package = getattr(callee, "__self__", None), _package_of(callee)
        if self.undo_log.has(owner):
            return [owner]
        if package == "builtins" and callee.__name__ not in ("setattr", "delattr", "extend", "append", "clear", "pop"):
            return None
        return self.undo_log.views() if package in _WRITERS or package == "numpy" else None


def _ignore(*_: Any) -> None:
    return None
