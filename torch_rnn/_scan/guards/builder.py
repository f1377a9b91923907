"""All that a cell can read, as it was when traced, to tell later whether the trace still holds.

A user's objects are watched whole. A *namespace*, which is a Python module, an `nn.Module`, or a class or object of a
library, is watched for the names in the code that really ran. What only a library's own code names may be a cache,
so it is *passive*: it is read when the trace has ended, and never undone. csrc/python/views.h says what a view is.
"""

import argparse
import array
import builtins
import collections
import contextvars
import ctypes
import gc
import inspect
import io
import mmap
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_rnn import _C
from torch_rnn._scan.adapted import Adapted, Attributes, held_rows_of
from torch_rnn._scan.graph import Unsupported
from torch_rnn._scan.guards import objects
from torch_rnn._scan.guards.bytecode import is_machinery, is_users, is_users_module, nested_in, summary_of
from torch_rnn._scan.guards.check import GuardCheck, Number
from torch_rnn._scan.guards.paths import Paths, View, is_value, signature_of
from torch_rnn._scan.guards.undo_log import ABSENT, Place, UndoLog
from torch_rnn._torch import recording

MOST_ENTRIES = 50_000
MOST_PASSIVE_ENTRIES = 1_000  # of one container
NUMBERS = (int, float, str, bytes, bool, complex)
_CONTAINERS = (dict, list, set, collections.deque)
# Each stands for the one container that it refers to.
_VIEWS = (types.MappingProxyType, types.BuiltinMethodType, types.MethodWrapperType, collections.abc.MappingView)
_BUFFERS: Any = (array.array, bytearray, memoryview, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)
# They take any name, which the code that calls them has.
_ACCESSORS = (nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__)
_FORMATTERS = {"format", "format_map"}  # a field of the template may name an attribute
_ASKERS = (getattr, hasattr, vars, dir)
_CALLED = ("forward", "training")  # of a module, whatever code runs


class _Several(list[Any]):
    """Objects to walk, in a list that is none of the cell's."""


class _Namespace(NamedTuple):
    owner: Any  # a dict, or an object whose attributes differ from thread to thread
    is_passive: bool
    is_librarys: bool  # a module in which only what the user's code names is not passive


def _too_many() -> Unsupported:
    reason = "the cell refers to tens of thousands of objects, too many to check in each call"
    return Unsupported(f"{reason}. Give it only the values that it needs")


def _is_cache(kind: type) -> bool:
    return str(kind.__module__).startswith(("logging", "torch_rnn"))


def _is_seen_whole(value: Any) -> bool:
    """Whether the walk leads to all of it that a step can read. No step reads the traces of a scan."""
    kind = type(value)
    if isinstance(value, nn.Module) or kind in (Adapted, Attributes) or kind.__module__ == "torch_rnn._scan.cache":
        return True
    has_hidden_slots = not is_users_module(kind.__module__) and any(
        vars(each).get("__slots__") for each in kind.__mro__
    )
    return not (_is_cache(kind) or is_machinery(kind.__module__) or has_hidden_slots or value is sys.modules)


class GuardBuilder:
    def __init__(self, cell: Any, *others: Iterable[Any]) -> None:
        self._cell = cell
        self.held_rows = set(map(id, held_rows_of(cell)))  # which may have any shape
        self.undo_log = UndoLog()
        self.ran: dict[int, types.CodeType] = {}  # by id, but for the machinery
        self.users_code: dict[int, dict[str, Any]] = {}  # the globals of that of it which is the user's
        self.entered: list[tuple[types.CodeType, dict[str, Any]]] = []  # all of it in order, with its globals
        self._unsupported: Unsupported | None = None
        self._views: list[View] = []
        self._entries: list[Any] = []  # what they held, one after another
        self._replaceable: set[int] = set()  # the ids of what is watched as far as the step can see
        self._watched_modules: list[nn.Module] = []
        self._lists_modules = False  # some code computes names, which may be those of a module's attributes
        self._has_captured = False
        self._passive: list[Any] = []  # views
        self._seen: dict[Any, Any] = {}
        self._namespaces: list[_Namespace] = []
        self._names: dict[str, bool] = dict.fromkeys(
            ("__call__", *_CALLED), False
        )  # each with whether the user's code has it
        self._functions: dict[int, list[Any]] = {}  # by the id of their code, or of code that is nested in it
        self._asks = self._computes_names = False  # as `Summary` has them, of any code of the user's
        self._bare: list[dict[str, Any]] = []  # the attributes of tensors and functions that have none
        self._registries: list[tuple[str, Any]] = []
        self._cached_functions: list[Any] = []
        self._compiled: dict[str, str] = {}  # the kinds of what cannot be watched, by the names that hold them
        self._slots: dict[int, int] = {}  # by the tensor's id
        self._places: list[int] = []  # of each slot, among the entries
        self._pinned: dict[int, Tensor] = {}
        self._glance(Tensor)
        self._walk([cell, *map(_Several, others), *recording.global_hooks()])
        for code, names in cell.args[-1].code if isinstance(cell, Adapted) else ():
            self.watch_code(code, names)

    @property
    def unsupported(self) -> Unsupported | None:
        name = next((each for each in self._compiled if self._names.get(each)), None)
        if self._unsupported is None and name is not None:
            return Unsupported(f"the cell uses {name!r}, a compiled {self._compiled[name]} that cannot be watched")
        return self._unsupported

    def slot_of(self, tensor: Tensor) -> int | None:
        return self._slots.get(id(tensor))

    def capture(self, tensor: Tensor) -> int:
        """For a tensor that was found nowhere, such as one that shares an array's memory."""
        self._has_captured = True
        self._walk([(tensor,)])
        return self._slots[id(tensor)]

    def pin(self, slot: int) -> None:
        self._pinned[slot] = self._entries[self._places[slot]].detach().clone()

    def tensors(self) -> list[Tensor]:
        """By their slots."""
        return [self._entries[place] for place in self._places]

    def sizes(self) -> set[int]:
        """All that the cell holds, also in modules that no code has named yet."""
        modules = {each for module in self._watched_modules for each in nn.Module.modules(module)}
        held = self._entries + [
            each for module in modules for table in recording.tables_of(module) for each in table.values()
        ]
        signatures = [
            signature_of(each) for each in held if isinstance(each, Tensor) and id(each) not in self.held_rows
        ]
        sizes = [size for each in signatures if each for size in each[0]]
        if any(type(each) is not int for each in sizes):
            raise Unsupported("the cell holds a tensor whose size is dynamic. Pass that as context")
        return {*sizes, *(each for each in held if type(each) is int)}

    def reaches(self, code: types.CodeType) -> bool:
        """Whether a function with this code is watched, and so is the way to it."""
        return id(code) in self._functions

    def watch_code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        """Of code that runs: its globals, the modules that it imports, and the attributes that it may take."""
        if not self._is_new((id(names), id(code), len(sys.modules)), (names, code)):  # it may have imported one since
            return
        self.entered.append((code, names))
        self.ran[id(code)], summary, is_deep = code, summary_of(code), is_users(names)
        found = [self._watch_name(names, name, is_deep) for name in summary.globals if is_deep or name in names]
        if is_deep:
            self.users_code[id(code)] = names
            self.undo_log.add(names)
            self._asks |= summary.asks
            self._computes_names |= summary.computes_names
            found += [self._watch_name(vars(builtins), name, False) for name in summary.globals if name not in names]
            for name in summary.imports:
                parts = str(names.get("__package__")).split(".")  # a relative import may start from any of these
                relative = [".".join([*parts[: count + 1], name]).removesuffix(".") for count in range(len(parts))]
                found += [
                    sys.modules.get(each) for each in (name, name.partition(".")[0], *relative[-1 if not name else 0 :])
                ]
        if code in _ACCESSORS:
            self._walk(found)
            return
        used = [*summary.attributes, *code.co_freevars, code.co_name, *[str(names.get("__name__"))] * is_deep]
        self._names.update({name: is_deep or self._names.get(name, False) for name in used})
        found += self._named_registries()
        takes_any = summary.computes_names or (is_deep and not _FORMATTERS.isdisjoint(code.co_names))
        if takes_any and not str(names.get("__name__")).startswith("torch.distributions"):  # which takes its own
            found += self._list_modules()
        found += [each for module in list(self._watched_modules) for each in self._watch_attributes(module, used)]
        self._walk(found + [each for space in list(self._namespaces) for each in self._watch_names(space, used)])

    def watch_function(self, function: Any) -> None:
        self._walk([function])

    def watch_after_import(self) -> None:
        self._walk([each for space in list(self._namespaces) for each in self._watch_names(space, self._names)])

    def watch_getter(self, getter: Callable[[], Any]) -> None:
        """A compiled function that tells a setting."""
        if self._is_new((id(getter), "called"), getter):
            self._passive.append(partial(objects.spelt, getter) if isinstance(getter(), dict) else partial(getter))

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = value  # which keeps its id its own
        return True

    def _watch(self, view: Any) -> list[Any]:
        values = _C.entries_of(view)
        self._views.append(View(view, values, len(self._places)))
        for place, value in enumerate(values, len(self._entries)):
            if isinstance(value, Tensor):
                self._slots.setdefault(id(value), len(self._places))
                self._places.append(place)
        self._entries += values
        return values

    def _watch_variable(self, name: str, read: Any, write: Callable[[Any], Any]) -> Any:
        self.undo_log.add(read, name, write)
        (value,) = self._watch(read)
        self._note_if_compiled(name.strip("'"), value)
        return value

    def _note_if_compiled(self, name: Any, value: Any) -> None:
        if type(name) is str and not isinstance(value, (*NUMBERS, *_CONTAINERS, Tensor)) and objects.is_compiled(value):
            self._compiled[name] = type(value).__name__

    def _watch_name(self, owner: Any, name: str, is_deep: bool) -> Any:
        """Returns the value if it is to be walked."""
        if (id(owner), name, True) in self._seen or not self._is_new((id(owner), name, is_deep), owner):
            return None
        if not isinstance(owner, dict):
            return self._watch_variable(
                repr(name), partial(getattr, owner, name), partial(objects.set_or_delete, owner, name)
            )
        if recording.is_torchs_cache(owner, name):
            return None
        view = partial(dict.get, owner, name, ABSENT)
        if not is_deep:
            if not (isinstance(view(), types.ModuleType) or name in ("__name__", "__dict__")):  # these stay
                self._passive.append(view)
            return self._glance(view())
        (value,) = self._watch(view)
        self._note_if_compiled(name, value)
        return value

    def _watch_names(self, space: _Namespace, names: Iterable[str]) -> list[Any]:
        owner, is_passive, is_librarys = space
        if self._computes_names and not (is_passive or is_librarys):
            held = (owner if isinstance(owner, dict) else vars(owner)).items()
            names = [*names, *(name for name, each in held if not (name[:2] == "__" or inspect.ismodule(each)))]
        return [
            self._watch_name(owner, name, not is_passive and (not is_librarys or self._names[name]))
            for name in list(names)
            if (name in owner if isinstance(owner, dict) else objects.is_plain_attribute(owner, name))
        ]

    def whole(self) -> "GuardBuilder":
        """Without a trace to say which attributes of its modules count, all do."""
        self._walk(self._list_modules())
        return self

    def _list_modules(self) -> list[Any]:
        was_listing, self._lists_modules = self._lists_modules, True
        return (
            []
            if was_listing
            else [each for module in self._watched_modules for each in self._watch_attributes(module, ())]
        )

    def _is_listed(self, module: nn.Module) -> bool:
        """The machinery reads our own modules and torch's wrappers unwatched."""
        return self._lists_modules or any(
            _is_cache(each) or is_machinery(each.__module__) for each in type(module).__mro__
        )

    def _watch_attributes(self, module: nn.Module, names: Iterable[str]) -> list[Any]:
        held = {name: None for table in recording.tables_of(module) for name in table}
        found = []
        for name in held if self._is_listed(module) else filter(held.__contains__, list(names)):
            if self._is_new((id(module), name), module):
                found += self._watch(partial(_C.attribute_of, module, name))
                self._note_if_compiled(name, found[-1])
        return found

    def _add_namespace(self, owner: Any, *, is_passive: bool = False, is_librarys: bool = False) -> list[Any]:
        if not self._is_new((id(owner), is_passive), owner):
            return []
        self._namespaces.append(space := _Namespace(owner, is_passive, is_librarys))
        if isinstance(owner, dict) and not (is_passive or is_librarys):
            self.undo_log.add(owner)
        return self._watch_names(space, self._names)

    def _add_function(self, function: Any) -> None:
        for code in nested_in(function.__code__):
            self._functions.setdefault(id(code), []).append(function)

    def _glance(self, value: Any, *, looks_inside: bool = True) -> Any:
        """Watches what a library's code has named. Returns that of it which is the user's, and must be walked."""
        kind = type(value)
        if kind in (staticmethod, classmethod, types.MethodType, property):
            return self._glance(value.fget if kind is property else value.__func__)
        module = value.__module__ if kind is types.FunctionType or isinstance(value, type) else kind.__module__
        if isinstance(value, types.ModuleType):
            module = vars(value).get("__name__")
        if is_users(value.__globals__) if kind is types.FunctionType else is_users_module(module):
            return value
        if value is None or kind in NUMBERS or not self._is_new((id(value), "passive"), value):
            return None
        if kind is types.FunctionType:
            return self._add_function(value)
        if isinstance(value, _CONTAINERS):
            if not looks_inside or id(value) in self._seen or value is sys.modules or len(value) > MOST_PASSIVE_ENTRIES:
                return None
            self._passive.append(value)
            self._replaceable.add(id(value))
            return _Several(self._glance(each, looks_inside=False) for each in _C.entries_of(value))
        if not looks_inside or (is_machinery(module) and not isinstance(value, type)):
            return None
        if isinstance(value, type):
            bases = [self._glance(each) for each in value.__bases__ if each is not object]
            return _Several((*bases, *self._add_namespace(objects.dict_of(value), is_passive=True)))
        names = getattr(value, "__dict__", None)
        return _Several(self._add_namespace(names, is_passive=True)) if type(names) is dict else None

    def _walk(self, roots: list[Any]) -> None:
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if type(value) is _Several:
                waiting += value
            elif type(value) in weakref.ProxyTypes:
                waiting.append(value.__repr__.__self__)
            elif isinstance(value, Tensor):
                self._replaceable.update([id(value)] * (id(value) in self._slots))
                waiting += self._add_namespace(vars(value)) if vars(value) else []
                self._bare += [] if vars(value) else [vars(value)]
            elif not is_value(value) and self._is_new(id(value), value):
                self._replaceable.update([id(value)] * _is_seen_whole(value))
                waiting += self._contents_of(value) + self._attributes_of(value)
            if len(self._entries) > MOST_ENTRIES:
                self._unsupported = _too_many()
                return

    def _contents_of(self, value: Any) -> list[Any]:
        """Watches what an object holds other than as attributes, and returns that."""
        kind = type(value)
        if value is sys.modules:
            return self._add_namespace(value, is_librarys=True)
        if isinstance(value, (operator.attrgetter, operator.methodcaller)) or any(value is each for each in _ASKERS):
            self._computes_names = True
            return self._list_modules() + self._named_registries()
        if isinstance(value, _CONTAINERS) and len(value) > MOST_ENTRIES // 2:  # each call would pay for reading it
            self._unsupported = _too_many()
            self._passive.append(partial(len, value))
            self._replaceable.discard(id(value))
            return []
        if isinstance(value, _CONTAINERS):
            self.undo_log.add(value)
            found = self._watch(value)
            for name, each in zip(found[::2], found[1::2], strict=True) if isinstance(value, dict) else ():
                self._note_if_compiled(name, each)
            return [*found, getattr(value, "default_factory", None)] if kind is collections.defaultdict else found
        if isinstance(value, (tuple, frozenset)):
            return self._watch(value) if any(isinstance(each, Tensor) for each in value) else list(value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, _VIEWS):
            return [each for each in gc.get_referents(value) if not isinstance(each, types.ModuleType)]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, (staticmethod, classmethod, property)):
            return [value.fget, value.fset] if isinstance(value, property) else [value.__func__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, contextvars.ContextVar):
            return [self._watch_variable(repr(value.name), partial(kind.get, value), value.set)]
        if isinstance(value, types.FunctionType):
            return self._inside_function(value)
        if isinstance(value, _BUFFERS):
            self._watch_variable(f"a {kind.__name__}", partial(bytes, value), partial(objects.write_bytes, value))
        elif str(kind.__module__).startswith("numpy.random"):
            bits = getattr(value, "bit_generator", getattr(value, "_bit_generator", value))
            read, write = partial(objects.pickled_state, bits), partial(objects.unpickle_state, bits)
            self.undo_log.add(read, "a generator of NumPy", write, unseen=True)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):  # the watcher sees a file's use
            self._unsupported = Unsupported(
                f"the cell refers to a {kind.__name__}, whose every use may give something else"
            )
        elif any(base.__name__ == "ndarray" for base in kind.__mro__):
            self._watch_variable("an array", partial(kind.tobytes, value), partial(objects.write_array, value))
            return list(value.flat) if value.dtype == object else []
        return []

    def _inside_function(self, function: types.FunctionType) -> list[Any]:
        self._add_function(function)
        found = [function.__defaults__, function.__kwdefaults__, vars(function) or None]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new(id(cell), cell):
                self._replaceable.add(id(cell))
                read, write = (partial(each, cell, "cell_contents") for each in (getattr, objects.set_or_delete))
                found.append(self._watch_variable(repr(name), read, write))
        if is_users(function.__globals__):
            self.undo_log.add(vars(function))
            self._bare += [] if vars(function) else [vars(function)]
        return found

    def _attributes_of(self, value: Any) -> list[Any]:
        kind, names = type(value), getattr(value, "__dict__", None)
        if isinstance(value, types.ModuleType):
            name = str(vars(value).get("__name__"))
            found = [value.get_bit_generator()] if name == "numpy.random" else []
            if is_machinery(name):
                return []
            return [*found, kind, *self._add_namespace(vars(value), is_librarys=not is_users(vars(value)))]
        if isinstance(value, type):
            return self._inside_class(value)
        if isinstance(value, threading.local):
            return [kind, *self._add_namespace(value)]
        if kind is types.FunctionType or kind is types.MethodType or is_machinery(kind.__module__):
            return []
        if isinstance(value, nn.Module):
            return self._inside_module(value) + self._inside_object(value)
        if is_users_module(kind.__module__) or isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
            return self._inside_object(value)
        if type(names) is not dict or (not names and isinstance(value, _CONTAINERS)):
            return []
        if str(kind.__module__).startswith("torch.nn"):
            return [kind, names]
        if "__wrapped__" in names and hasattr(value, "cache_info"):  # which may hide that the function ran
            self._passive.append(partial(objects.cache_size, value))
            self._cached_functions.append(names["__wrapped__"])
        wrapped = self._watch_name(names, "__wrapped__", True) if "__wrapped__" in names else None
        return [kind, wrapped, *self._add_namespace(names, is_passive=_is_cache(kind))]

    def _inside_class(self, kind: type) -> list[Any]:
        if not is_users_module(kind.__module__):
            return [self._glance(kind)]
        names = objects.dict_of(kind)
        self.undo_log.add(names, write=partial(objects.set_or_delete, kind))
        self._is_new(id(names), names)
        self._watch(names)
        self._passive.append(partial(getattr, kind, "__bases__"))
        for name, each in names.items():
            self._note_if_compiled(name, each)
        self._registries += [(name, each) for name, each in names.items() if objects.is_registry(each)]
        held = [each for name, each in names.items() if name != "__annotations__" and not objects.is_registry(each)]
        return [*kind.__bases__, type(kind), *held, *self._named_registries()]

    def _named_registries(self) -> list[Any]:
        """A class's list of its instances leads to other models, so it counts only once some code names it."""
        return [each for name, each in self._registries if self._computes_names or name in self._names]

    def _inside_object(self, value: Any) -> list[Any]:
        kind = self._watch_variable("its class", partial(type, value), partial(object.__setattr__, value, "__class__"))
        has_dict = hasattr(value, "__dict__") and not isinstance(value, nn.Module)
        found = [kind, *(self._watch(partial(vars, value)) if has_dict else [])]
        for base in kind.__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) or base is kind else ():
                if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                    read, write = partial(objects.slot_of, value, member), partial(objects.write_slot, member, value)
                    found.append(self._watch_variable(repr(name), read, write))
        return found

    def _inside_module(self, module: nn.Module) -> list[Any]:
        self._watched_modules.append(module)
        if isinstance(module, nn.RNNBase):  # first, or it would pass for the step's doing
            recording.refresh_weight_list(module)
        for table in recording.side_tables_of(module):
            self._is_new(id(table), table)
            self._replaceable.add(id(table))
        for table in recording.tables_of(module):
            self.undo_log.add(table)
        if recording.has_backward_hooks(module):
            kind = type(module).__name__
            self._unsupported = Unsupported(f"a {kind} in the cell has a backward hook, which must run in every step")
        if isinstance(module, torch.jit.ScriptModule):
            self._unsupported = Unsupported(
                "the cell holds a module of TorchScript, whose changes cannot be seen; use the plain one"
            )
        return self._watch_attributes(module, self._names) + [
            self._watch_variable(f"the cached {name!r}", read, write)
            for name, read, write in recording.cached_weights_of(module)
        ]

    def build(self, assigned: Sequence[Place] = (), numbers: Sequence[Number] = ()) -> GuardCheck:
        """Call it in the caller's own state of torch. `assigned` may hold anything, and `numbers` hold tensors."""
        for function in self._cached_functions:
            if isinstance(function, types.FunctionType):
                self.watch_code(function.__code__, function.__globals__)
        late = [*self._passive, *self._late_views(assigned)]
        for module in self._watched_modules:
            for owner, name in assigned:
                if owner is objects.table_with(module, name):
                    late.append(partial(objects.table_with, module, name))
                    self._replaceable.add(id(owner))
        # A cell that goes by an object's identity, or that has a tensor from nowhere, is like no other.
        is_unique = self._has_captured or bool(self._names.get("id") or self._names.get("hash"))
        replaceable = self._replaceable.intersection(self._slots) if is_unique else self._replaceable
        views = self._views + list(map(View.now, late))
        kinds = {id(each.tensor): each.kind for each in numbers}
        return GuardCheck(Paths(self._cell, views, replaceable, list(assigned), kinds, self.held_rows), self._pinned)

    def _late_views(self, assigned: Sequence[Place]) -> Iterator[Any]:
        """That the functions which ran keep their code, and that no namespace gains a name which that code has."""
        for function in {id(each): each for code in self.ran for each in self._functions.get(code, ())}.values():
            names = ["__code__", *["__defaults__", "__kwdefaults__"] * is_users(function.__globals__)]
            yield from (partial(getattr, function, name) for name in names)
        yield from self._bare if self._asks or self._computes_names else ()
        named = frozenset(self._names)
        for module in self._watched_modules:
            counted = None if self._is_listed(module) else named
            own = frozenset(name for owner, name in assigned if owner is vars(module))  # which a step may add
            yield (
                partial(objects.count_others, module, counted, own)
                if own
                else partial(_C.count_attributes, module, counted)
            )
        for owner, is_passive, is_librarys in self._namespaces:
            if not isinstance(owner, dict) or (is_passive and "__module__" not in owner):  # a class has that
                continue
            if is_passive or (self._computes_names and not is_librarys):
                yield partial(len, owner)
            elif self._asks or not is_librarys:
                yield partial(objects.lacks, owner, frozenset(self._names.keys() - owner.keys()))
