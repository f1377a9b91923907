"""Turns the views of one cell into paths from any cell, so that its copies and new closures pass the same guards.

An object is *replaceable* if the guards see all of it that the step can read. Any other of its type then passes, as
long as two paths lead to one object exactly where they did. All else must be the very same object.
"""

import collections
import gc
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_rnn import _C
from torch_rnn._scan.guards import objects
from torch_rnn._scan.guards.bytecode import is_users_module
from torch_rnn._scan.guards.undo_log import Place

_VALUES = (type(None), bool, int, float, complex, str, bytes, range, torch.device, torch.dtype)
_CONTAINERS = (dict, list, set, collections.deque, collections.OrderedDict, collections.defaultdict)
# The attributes that lead from each of these to all that it holds.
_PARTS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
}
_IMMUTABLE = (
    tuple,
    frozenset,
    types.FunctionType,
    types.MethodType,
    partial,
    property,
    staticmethod,
    classmethod,
    weakref.ref,
)
_TRANSPARENT = (object, types.CellType, types.SimpleNamespace, *_CONTAINERS, *_IMMUTABLE)
_HEAP_TYPE = 1 << 9
_MOST_SEARCHED = 100_000


def signature_of(tensor: Tensor) -> tuple[Any, ...]:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return ()
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.device


def is_value(value: Any) -> bool:
    """Whether an equal one will do. csrc/python/guards.cpp compares them."""
    if type(value) is slice:
        return all(each is None or type(each) is int for each in (value.start, value.stop, value.step))
    return type(value) in _VALUES or (type(value) in (tuple, torch.Size) and all(map(is_value, value)))


def _is_global(value: Any) -> bool:
    """Whether it is a module or its dict, or a class or function that a module holds by its name."""
    if type(value) is dict:
        name = value.get("__name__")
        return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is value
    if not isinstance(value, (type, types.FunctionType)):
        return isinstance(value, (types.ModuleType, types.CodeType))
    found: Any = sys.modules.get(str(value.__module__))
    for name in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is value or (isinstance(value, type) and not value.__flags__ & _HEAP_TYPE)


def _hides_nothing(kind: type) -> bool:
    """Whether no compiled class among its bases keeps a state of its own."""
    return kind is not object and all(
        base in _TRANSPARENT
        or (base.__flags__ & _HEAP_TYPE and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))
        for base in kind.__mro__
    )


def _kept_by(owner: Any) -> list[Any]:
    """What a global class or function keeps alive anyway, such as a list of instances, or default arguments."""
    if isinstance(owner, types.FunctionType):
        return [owner.__defaults__, *(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).values()]
    kinds = [each for each in owner.__mro__ if is_users_module(each.__module__)] if isinstance(owner, type) else []
    tables = list(map(objects.dict_of, kinds))
    values = [each.__func__ if isinstance(each, staticmethod) else each for names in tables for each in names.values()]
    functions = [each for each in values if isinstance(each, types.FunctionType)]
    return [*kinds, *tables, *values, *(held for each in functions for held in _kept_by(each))]


def keeps_alive(holder: Any, tensors: Iterable[Tensor]) -> bool:
    """Whether it refers to a module, a parameter or one of these but a constant, other than through what is global."""
    own, seen, level = {id(each) for each in tensors if each.dim() or each.requires_grad}, set[int](), [holder]
    while level:
        if len(seen) > _MOST_SEARCHED or any(
            id(each) in own or issubclass(type(each), (nn.Module, nn.Parameter)) for each in level
        ):
            return True
        found = {id(each): each for each in filter(gc.is_tracked, gc.get_referents(*level))}
        seen.update(id(held) for each in found.values() if _is_global(each) for held in _kept_by(each))
        level = [found[key] for key in found.keys() - seen if not _is_global(found[key])]
        seen.update(found)
    return False


class View(NamedTuple):
    """A partial reads its first argument. Anything else is a container."""

    reader: Any
    entries: list[Any]
    first_slot: int | None = None  # of its tensors. Without one it is passive, and they count by their identity

    @staticmethod
    def now(reader: Any) -> "View":
        return View(reader, _C.entries_of(reader))

    def parts(self) -> tuple[Any, Any, tuple[Any, ...]]:
        """The owner, the function or None, and its further arguments."""
        if type(self.reader) is partial and self.reader.args:
            return self.reader.args[0], self.reader.func, self.reader.args[1:]
        return self.reader, None, ()


class Paths:
    """The reads and the expected entries that csrc/python/guards.cpp describes. Each read follows its owner."""

    def __init__(
        self,
        cell: Any,
        views: list[View],
        replaceable: set[int],
        assigned: list[Place],
        numbers: dict[int, type],
        free: set[int],
    ) -> None:
        """`assigned` may hold anything, and anything may take the place of a tensor whose id is in `free`.

        `numbers` has, by a tensor's id, the type of the number that it stands for.
        """
        self.reads: list[tuple[int, Any, tuple[Any, ...], int]] = []
        self.kinds: list[str] = []
        self.expected: list[Any] = []
        self.constants: list[Any] = []
        self.tensor_types: dict[int, type] = {}  # by the entry's place
        self.arguments: list[int] = []
        self._replaceable, self._numbers, self._free = set(replaceable), numbers, free
        self._assigned = {(id(owner), name) for owner, name in assigned}
        self._views: dict[int, list[View]] = collections.defaultdict(list)  # those still to read, by their owner's id
        self._numbering: dict[int, int] = {}  # among the objects or, if negative, the constants
        self._objects: list[Any] = []
        self._slots: dict[int, int] = {}
        self._waiting: collections.deque[Any] = collections.deque()
        for view in views:
            self._views[id(view.parts()[0])].append(view)
        self._expect(cell, is_in_constant=False)
        # What no path reaches belongs to something that must stay the same.
        for owner in (cell, *(view.parts()[0] for view in views), *(owner for owner, _ in assigned)):
            self._add_constant(owner)
            while self._waiting:
                self._read(self._waiting.popleft())
        self.slots = [self._slots[each] for each in range(len(self._slots))]  # among the objects
        self.places = [(self._numbering[id(owner)], name) for owner, name in assigned]

    def _add_constant(self, value: Any) -> None:
        if id(value) not in self._numbering:
            self._numbering[id(value)] = ~len(self.constants)
            self.constants.append(value)
            self._waiting.append(value)

    def _links(self, owner: Any) -> Iterator[View]:
        """The reads that lead on to what an object holds for good, and which no guard would otherwise need."""
        is_replaceable = id(owner) in self._replaceable
        if is_replaceable or isinstance(owner, (property, staticmethod, classmethod)):
            for kind, names in _PARTS.items():
                yield from (View.now(partial(getattr, owner, name)) for name in names if isinstance(owner, kind))
            if type(owner) is types.FunctionType and owner.__closure__:
                self._replaceable.add(id(owner.__closure__))
            if isinstance(owner, (tuple, frozenset)) and not any(
                each.reader is owner for each in self._views[id(owner)]
            ):
                yield View.now(owner)
        if isinstance(owner, weakref.ref):
            yield View.now(partial(weakref.ref.__call__, owner))
        getter = objects.dict_of if isinstance(owner, type) else vars
        names = _C.entries_of(partial(getter, owner))[0]
        if self._views.get(id(names)) or (is_replaceable and id(names) in self._replaceable):
            self._replaceable.add(id(names))
            yield View(partial(getter, owner), [names])

    def _read(self, owner: Any) -> None:
        index = self._numbering[id(owner)]
        links = list(self._links(owner)) if index >= 0 else []
        for view in (*self._views.pop(id(owner), ()), *links):
            _, function, further = view.parts()
            self.reads.append((index, function, further, len(view.entries)))
            slot = view.first_slot
            for offset, value in enumerate(view.entries):
                place = self._place_of(view, offset)
                has_slot = slot is not None and isinstance(value, Tensor)
                if place is not None and type(place[1]) in (str, int) and (id(place[0]), place[1]) in self._assigned:
                    self._add_object("*", None, [value])
                elif has_slot:
                    self._expect_tensor(value)
                elif type(value) in (int, float) and slot is not None and self._is_variable(view, offset):
                    self._add_entry("c", value)
                else:
                    self._expect(value, index < 0)
                if slot is not None and has_slot:
                    self._slots[slot] = self.expected[-1] if self.kinds[-1] == "k" else len(self._objects) - 1
                    self.arguments += [slot] * (id(value) in self._numbers)
                    slot += 1

    @staticmethod
    def _place_of(view: View, offset: int) -> Place | None:
        owner, function, further = view.parts()
        if function is _C.attribute_of:
            return objects.table_with(owner, *further), further[0]
        if function is dict.get:
            return owner, further[0]
        if function is None and type(owner) is list:
            return owner, offset
        return (
            (owner, view.entries[offset - 1]) if function is None and isinstance(owner, dict) and offset % 2 else None
        )

    def _is_variable(self, view: View, offset: int) -> bool:
        """Whether `GuardCheck.numbers` can assign it. A class would not notice a change of its dict."""
        owner, function, further = view.parts()
        if type(owner) is not list and (place := self._place_of(view, offset)) is not None:
            return "__module__" not in place[0] and (function is not _C.attribute_of or place[0] is vars(owner))
        return type(owner) is list or (function is getattr and further == ("cell_contents",))

    def _add_entry(self, kind: str, expected: Any) -> None:
        self.kinds.append(kind)
        self.expected.append(expected)

    def _add_object(self, kind: str, expected: Any, value: Any) -> None:
        self._add_entry(kind, expected)
        self._numbering[id(value)] = len(self._objects)
        self._objects.append(value)
        self._waiting.append(value)

    def _expect_tensor(self, tensor: Tensor) -> None:
        index = self._numbering.get(id(tensor), -1)
        if index >= 0:
            self._add_entry("k", index)
        elif id(tensor) in self._free:
            self._add_object("*", None, tensor)
        elif id(tensor) in self._numbers:
            self._add_object("a", self._numbers[id(tensor)], tensor)
        else:
            self.tensor_types[len(self.kinds)] = type(tensor)
            self._add_object("t", signature_of(tensor), tensor)

    def _expect(self, value: Any, is_in_constant: bool) -> None:
        kind, index = type(value), self._numbering.get(id(value))
        is_wrapper = isinstance(value, (property, staticmethod, classmethod))
        if is_value(value):
            self._add_entry("v", value)
        elif index is not None:
            self._add_entry(*(("k", index) if index >= 0 else ("v", value)))
        elif _is_global(value) or (is_in_constant and (is_wrapper or kind is types.FunctionType)):
            self._add_entry("v", value)
        elif isinstance(value, Tensor) and id(value) in self._replaceable:
            self._expect_tensor(value)
        elif is_wrapper or (id(value) in self._replaceable and _hides_nothing(kind)):
            # The class of an instance has a read of its own, so a local one need not be kept alive.
            is_read = any(view.parts()[1] is type for view in self._views.get(id(value), ()))
            self._add_object("i" if isinstance(value, _IMMUTABLE) else "m", None if is_read else kind, value)
        elif kind.__weakrefoffset__:
            self._add_object("w", weakref.ref(value), value)
        else:
            self._add_entry("v", value)
