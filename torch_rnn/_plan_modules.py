"""Finds the modules that a plan puts into eval mode. A cell need not own those that it calls."""

import functools
import gc
import sys
from collections import deque
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

_HOLDERS = (nn.Module, dict, list, tuple, set, frozenset, deque, SimpleNamespace, CellType, MethodType)
_WRAPPERS = (functools.partial, property, staticmethod, classmethod)


def _is_users(module_name: Any) -> bool:
    package = str(module_name).partition(".")[0]
    return package == "__main__" or package not in {"torch", "torch_rnn", "numpy", *sys.stdlib_module_names}


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _named_in(scope: dict[str, Any], names: set[str]) -> Iterator[Any]:
    """The values of these names, also as attributes of the user's Python modules among them."""
    scopes = [scope]
    for each in scopes:
        for value in map(each.get, names):
            if not isinstance(value, ModuleType):
                yield value
            elif _is_users(value.__name__) and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if _is_users(value.__globals__.get("__name__")):
            held += _named_in(value.__globals__, _names_in(value.__code__))
        return held
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else []
    is_open = issubclass(kind, _HOLDERS + _WRAPPERS) or _is_users(kind.__module__)
    return gc.get_referents(value) if is_open else []


def modules_reached_by(root: nn.Module) -> list[nn.Module]:
    """Through attributes, containers, bound methods, closures and the globals that the user's code names."""
    found, waiting = {id(root): root}, [root]
    while waiting:
        for value in _held_by(waiting.pop()):
            if id(value) not in found:
                found[id(value)] = value
                waiting.append(value)
    return [each for each in found.values() if issubclass(type(each), nn.Module) and "training" in vars(each)]
