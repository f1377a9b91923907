"""All that a cell can reach, as it was when traced: to undo a trace, and to tell later whether it still holds."""

import argparse
import array
import collections
import contextvars
import copy
import ctypes
import dis
import functools
import gc
import io
import itertools
import operator
import os
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_rnn import _C
from torch_rnn._compiler.graph import Refusal
from torch_rnn._compiler.stand_ins import has_values, is_plain
from torch_rnn._torch import recording

MOST_ENTRIES = 50_000
NUMBERS = (int, float, str, bytes, bool, complex)
_ABSENT = object()
# Each stands for the one container that it refers to.
_VIEWS = (types.MappingProxyType, types.BuiltinMethodType, types.MethodWrapperType, collections.abc.MappingView)
_BUFFERS: Any = (array.array, bytearray, memoryview, ctypes.Array, ctypes.c_int.__base__)
_MACHINERY = ("logging", "torch._", "torch_rnn._")  # whose objects fill caches as they are used


def is_users(names: dict[str, Any]) -> bool:
    """Whether these are the globals of code that is neither Python's, nor torch's, nor ours."""
    return _is_users_module(names.get("__name__") or "__main__")


def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in ("torch", "torch_rnn", "numpy") and (
        package == "__main__" or package not in sys.stdlib_module_names
    )


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return ()
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.device


class _Entry:
    """One variable, as a live container of one value."""

    def __init__(self, name: str, read: Any, write: Any) -> None:
        self.name, self.read, self.write = name, read, write

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        try:
            yield self.read()
        except (LookupError, AttributeError, ValueError):
            yield _ABSENT


class Guards:
    def __init__(self, *roots: Any) -> None:
        self._views: list[Any] = []  # live
        self._entries: list[Any] = []  # what they held, one after another
        self._lengths: list[int] = []
        self._undo: list[tuple[Any, Any]] = []
        self._seen: dict[Any, Any] = {}
        self._spaces: dict[int, dict[str, Any]] = {}  # the attributes of objects that are watched by name
        self._attributes: dict[str, None] = {}  # those names
        self._values_of: dict[int, Any] = {}  # each dict's view
        self._slots: dict[int, int] = {}  # by the tensor's id
        self._places: list[int] = []  # of each slot, among the entries
        self._twins: list[tuple[int, int]] = []  # slots that held one tensor
        self._pinned: dict[int, Tensor] = {}
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []  # NumPy's, each with its state
        self.obstacle: Refusal | None = None
        if random := getattr(sys.modules.get("numpy"), "__dict__", {}).get("random"):
            self._inside(random.get_bit_generator())
        self._walk([*roots, *recording.global_hooks()])

    def slot_of(self, tensor: Tensor) -> int | None:
        return self._slots.get(id(tensor))

    def capture(self, tensor: Tensor) -> int:
        """For a tensor that was found nowhere, such as one that shares an array's memory."""
        self._walk([(tensor,)])
        return self._slots[id(tensor)]

    def pin(self, slot: int) -> None:
        self._pinned[slot] = self._entries[self._places[slot]].detach().clone()

    def sizes(self) -> set[int]:
        tensors = [_signature(each) for each in self._entries if isinstance(each, Tensor)]
        return {size for each in tensors if each for size in each[0]} | {
            each for each in self._entries if type(each) is int
        }

    def watch_names(self, code: types.CodeType, names: dict[str, Any]) -> None:
        """The globals that the user's code uses, the modules that it imports, and the attributes that it may take."""
        if not self._is_new((id(names), code, len(sys.modules)), names):  # it may have imported one since
            return
        instructions = list(dis.get_instructions(code))
        attributes = dict.fromkeys([*code.co_names, *(each for each in code.co_consts if isinstance(each, str))])
        used = [each.argval for each in instructions if each.opname.endswith("_GLOBAL")]
        found = self._watch_named(names, attributes if "globals" in used else used)
        for name in (each.argval for each in instructions if each.opname == "IMPORT_NAME"):
            relative = f"{names.get('__package__')}.{name}".removesuffix(".")
            found += [sys.modules.get(each) for each in (name, name.partition(".")[0], relative)]
        self._attributes |= attributes
        self._walk(found + [each for space in self._spaces.values() for each in self._watch_named(space, attributes)])

    def watch_method(self, frame: types.FrameType) -> None:
        """The attributes that a method of Python's or of torch's may take from an object that the cell reaches."""
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and (space := self._spaces.get(id(frame.f_locals.get("self")))):
            self._walk(self._watch_named(space, code.co_names))

    def _watch_named(self, space: dict[str, Any], names: Iterable[str]) -> list[Any]:
        found = []
        for name in names:
            if name in space and self._is_new((id(space), name), space):
                read, write = functools.partial(space.__getitem__, name), functools.partial(space.__setitem__, name)
                found += self._watch_entry(name, read, write)
        return found

    def _watch_by_name(self, value: Any) -> list[Any]:
        """Only what the step's code names, since an optimiser, say, holds much that changes and does not matter."""
        self._spaces[id(value)] = vars(value)
        return self._watch_named(vars(value), self._attributes)

    def watch_environment(self) -> None:
        self._walk([vars(os.environ)])

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = value  # which keeps its id its own
        return True

    def _watch(self, view: Any) -> list[Any]:
        values = list(view)
        for place, value in enumerate(values, len(self._entries)):
            if isinstance(value, Tensor):
                if (first := self._slots.setdefault(id(value), len(self._places))) != len(self._places):
                    self._twins.append((first, len(self._places)))
                self._places.append(place)
        self._views.append(view)
        self._lengths.append(len(values))
        self._entries += values
        return values

    def _watch_entry(self, name: str, read: Any, write: Any) -> list[Any]:
        entry = _Entry(name, read, write)
        values = self._watch(entry)
        self._undo.append((entry, values))
        return values

    def _walk(self, roots: list[Any]) -> None:
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if isinstance(value, Tensor):
                waiting += self._watch_by_name(value) if vars(value) else []
            elif value is not None and not isinstance(value, NUMBERS) and self._is_new(id(value), value):
                waiting += self._inside(value)
            if len(self._entries) > MOST_ENTRIES:
                self.obstacle = Refusal(
                    f"the cell refers to more than {MOST_ENTRIES} objects, too many to check in each call"
                )
                return

    def _inside(self, value: Any) -> list[Any]:
        """Watches an object, and returns those that it refers to."""
        kind, found = type(value), []
        if isinstance(value, nn.RNNBase):
            recording.refresh_weight_list(value)
        if isinstance(value, dict):
            self._undo.append((value, list(value.items())))
            found = self._watch(self._values_of.setdefault(id(value), value.values()))
            if found:
                found += self._watch(value.keys())
        elif isinstance(value, (tuple, frozenset)) and not any(isinstance(each, Tensor) for each in value):
            found = list(value)
        elif isinstance(value, (list, set, collections.deque, tuple, frozenset)):
            found = self._watch(value)
            self._undo.append((value, found))
        elif isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        elif isinstance(value, _VIEWS):
            return gc.get_referents(value)
        elif isinstance(value, weakref.ref):
            return [value()]
        elif isinstance(value, types.ModuleType):
            return self._watch_by_name(value) if is_users(vars(value)) else []
        elif isinstance(value, contextvars.ContextVar):
            return self._watch_entry(value.name, value.get, value.set)
        elif isinstance(value, _BUFFERS):
            self._watch(_Entry(kind.__name__, functools.partial(bytes, value), None))
        elif isinstance(value, (staticmethod, classmethod, property)):
            return [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._is_new(id(cell), cell)
                found += self._watch_entry(
                    name,
                    functools.partial(getattr, cell, "cell_contents"),
                    functools.partial(setattr, cell, "cell_contents"),
                )
            return [*found, value.__defaults__, value.__kwdefaults__, *([vars(value)] if vars(value) else [])]
        elif isinstance(value, type):
            if not _is_users_module(value.__module__ or ""):
                return []
            self._undo.append((value, list(vars(value).items())))
            named = dict(zip(vars(value), self._watch(vars(value).values()), strict=True))
            return [*value.__bases__, *(each for name, each in named.items() if name != "__annotations__")]
        elif kind.__module__.startswith("numpy.random"):
            bits = getattr(value, "bit_generator", getattr(value, "_bit_generator", value))
            self._generators.append((bits, pickle.dumps(bits.state)))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):  # the watcher sees a file's use
            self.obstacle = Refusal(f"the cell refers to a {kind.__name__}, whose every use may give something else")
        elif any(base.__name__ == "ndarray" for base in kind.__mro__):
            self._arrays.append((value, value.copy()))
            found = list(value.flat) if value.dtype == object else []
        if isinstance(value, nn.Module) and recording.has_backward_hooks(value):
            self.obstacle = Refusal(f"a {kind.__name__} in the cell has a backward hook, which must run in every step")
        if isinstance(value, torch.jit.ScriptModule):
            self.obstacle = Refusal(
                "the cell holds a module of TorchScript, whose changes cannot be seen; use the plain one"
            )
        is_holder = isinstance(
            value, (nn.Module, types.SimpleNamespace, argparse.Namespace)
        ) or kind.__module__.startswith("torch.nn")
        if is_holder or _is_users_module(kind.__module__):
            found = [*found, kind, getattr(value, "__dict__", None)]
            for name, member in ((name, member) for base in kind.__mro__ for name, member in vars(base).items()):
                if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                    found += self._watch_entry(
                        name, functools.partial(member.__get__, value), functools.partial(member.__set__, value)
                    )
        elif type(getattr(value, "__dict__", None)) is dict and not kind.__module__.startswith(_MACHINERY):
            found = [*found, *self._watch_by_name(value)]
        return found

    def assigned_tensors(self) -> list[tuple[dict[Any, Any], Any]]:
        """The dicts, such as a module's attributes, and their keys that hold another tensor than they did."""
        return [
            (owner, name)
            for owner, saved in self._undo
            if isinstance(owner, dict)
            for name, value in owner.items()
            if isinstance(value, Tensor) and not any(each is value for key, each in saved if key == name)
        ]

    def restore(self, owner: dict[Any, Any], name: Any) -> None:
        saved = dict(next(saved for each, saved in self._undo if each is owner))
        owner.pop(name) if name not in saved else owner.update({name: saved[name]})

    def undo(self) -> str | None:
        """Puts back whatever has changed since it was first seen, and returns the name of one such thing."""
        changed = None
        for owner, saved in self._undo:
            is_named = isinstance(owner, (dict, type))
            now = list((vars(owner) if isinstance(owner, type) else owner).items()) if is_named else list(owner)
            if len(now) == len(saved) and all(
                map(operator.is_, *(itertools.chain(*each) if is_named else each for each in (now, saved)))
            ):
                continue
            if is_named:
                before, after = dict(saved), dict(now)
                names = [name for name in before | after if before.get(name, _ABSENT) is not after.get(name, _ABSENT)]
                changed = repr(names[0]) if names else "the order of a dict"
                for name in names if isinstance(owner, type) else ():
                    setattr(owner, name, before[name]) if name in before else delattr(owner, name)
                if isinstance(owner, dict):
                    owner.clear()
                    owner.update(saved)
            elif isinstance(owner, _Entry):
                changed = repr(owner.name)
                owner.write(saved[0])
            else:
                changed = f"a {type(owner).__name__}"
                owner.clear()
                (owner.update if isinstance(owner, set) else owner.extend)(saved)
        for each, saved in self._arrays:
            if each.tobytes() != saved.tobytes():
                changed, each[...] = "an array", saved
        for bits, state in self._generators:
            if pickle.dumps(bits.state) != state:
                changed, bits.state = "a generator of NumPy", pickle.loads(state)
        return changed

    def frozen(self, ignored: Sequence[tuple[dict[Any, Any], Any]] = ()) -> "Check":
        """`ignored` are keys of dicts that may hold anything."""
        starts = dict(zip(map(id, self._views), itertools.accumulate([0, *self._lengths]), strict=False))
        places = {
            starts[id(self._values_of[id(owner)])] + list(owner).index(name) for owner, name in ignored if name in owner
        }
        return Check(self, places)


class Check:
    """It holds none of the cell's tensors, and takes others of the same sizes in their place."""

    def __init__(self, guards: Guards, ignored: set[int]) -> None:
        """`ignored` are places among the entries."""
        self._views, self._lengths = list(guards._views), list(guards._lengths)
        kinds = ["t" if isinstance(each, Tensor) else "o" for each in guards._entries]  # see csrc/python/guards.cpp
        self._kinds = "".join(each.upper() if place in ignored else each for place, each in enumerate(kinds)).encode()
        self._expected = [_signature(each) if isinstance(each, Tensor) else each for each in guards._entries]
        self._types = {place: type(guards._entries[place]) for place in guards._places}
        self._twins = [pair for pair in guards._twins if ignored.isdisjoint(guards._places[each] for each in pair)]
        self._pinned, self._arrays = guards._pinned, copy.copy(guards._arrays)
        self.watched = set(guards._seen)  # the ids of the objects that it looks into, among other keys

    def _is_like(self, value: Any, place: int) -> bool:
        is_tensor = type(value) is self._types[place] or (isinstance(value, Tensor) and is_plain(value))
        return is_tensor and _signature(value) == self._expected[place]

    def tensors(self) -> list[Tensor] | None:
        """What each slot holds now, or None if the trace is out of date."""
        tensors = _C.current_tensors(self._views, self._lengths, self._kinds, self._expected, self._is_like)
        if tensors is None or not (self._twins or self._pinned or self._arrays):
            return tensors
        is_current = (
            all(tensors[first] is tensors[second] for first, second in self._twins)
            and all(has_values(tensors[slot]) and tensors[slot].equal(values) for slot, values in self._pinned.items())
            and all(each.tobytes() == saved.tobytes() for each, saved in self._arrays)
        )
        return tensors if is_current else None
