"""What can be told about Python code without running it: whose it is, what it names, and where it writes."""

import dis
import functools
import itertools
import sys
import types
from typing import Any, NamedTuple

_LIBRARIES = ("torch", "torch_rnn", "numpy")
# It carries out a call and is no part of a step. Its objects fill caches as they are used.
_MACHINERY = ("torch._", "torch.utils._", "torch.overrides", "torch.fx", "torch.export", "torch_rnn._compiler")
_MACHINERY += ("torch_rnn._torch", "torch_rnn._cell_calls", "torch_rnn._loop", "contextlib")  # type: ignore[assignment]
_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in "ATTR SUBSCR SLICE GLOBAL DEREF".split()}  # noqa: SIM905
_ASKERS = {"getattr", "hasattr"}
_LISTERS = {"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
_SETTERS = {"__setattr__", "__delattr__", "__setitem__", "__delitem__"}


def is_users(names: dict[str, Any]) -> bool:
    """Whether these are the globals of code that is neither Python's, nor torch's, nor ours."""
    return is_users_module(names.get("__name__") or "__main__")


@functools.lru_cache(1024)
def is_users_module(name: Any) -> bool:
    package = str(name).partition(".")[0]
    return package not in _LIBRARIES and (package == "__main__" or package not in sys.stdlib_module_names)


@functools.lru_cache(1024)
def is_machinery(module: Any) -> bool:
    return str(module).startswith(_MACHINERY)


def users_line() -> str:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_globals):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Summary(NamedTuple):
    globals: list[str]
    attributes: list[str]  # all that it may take, its strings included
    imports: list[str]
    integers: set[int]
    asks: bool  # whether an attribute is there
    computes_names: bool  # of attributes, so that it may take any
    stores: set[int]  # the offsets of instructions that may write to an object
    setter_calls: set[int]  # those of calls, if it names a method such as `__setattr__`, which runs without any event


def _is_spelt_out(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after `getattr` load an object, a constant name and perhaps a default, and call it."""
    loads = list(itertools.takewhile(lambda each: each.opname.startswith("LOAD_"), following))
    name = next(itertools.dropwhile(lambda each: each.opname == "LOAD_ATTR", loads[1:]), None)
    is_called = len(following) > len(loads) and "CALL" in following[len(loads)].opname
    return is_called and name is not None and name.opname == "LOAD_CONST" and len(loads) - loads.index(name) <= 2


@functools.lru_cache(4096)
def summary_of(code: types.CodeType) -> Summary:
    instructions = list(dis.get_instructions(code))
    constants = [each for group in code.co_consts for each in (group if type(group) in (tuple, frozenset) else [group])]
    attributes = list(dict.fromkeys([*code.co_names, *(each for each in constants if isinstance(each, str))]))
    used = [each.argval for each in instructions if each.opname.endswith("_GLOBAL")]
    integers = {each.argval for each in instructions if each.opname == "LOAD_SMALL_INT"}

    def offsets(is_wanted: Any) -> set[int]:
        """An instruction's event comes at the first of its prefixes."""
        found, prefixes = set(), []
        for each in instructions:
            prefixes.append(each.offset)
            if is_wanted(each):
                found.update(prefixes)
            if each.opname != "EXTENDED_ARG":
                prefixes = []
        return found

    def is_store(each: dis.Instruction) -> bool:
        is_in_place = each.opname.startswith("INPLACE_") or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        return each.opname in _STORES or is_in_place

    askers = [
        index for index, each in enumerate(instructions) if each.opname == "LOAD_GLOBAL" and each.argval in _ASKERS
    ]
    names_setter = not _SETTERS.isdisjoint(code.co_names)
    return Summary(
        attributes if "globals" in used else list(dict.fromkeys(used)),
        attributes,
        [each.argval for each in instructions if each.opname == "IMPORT_NAME"],
        integers | {each for each in constants if type(each) is int},
        not _ASKERS.isdisjoint(used),
        not _LISTERS.isdisjoint(code.co_names) or not all(_is_spelt_out(instructions[each + 1 :]) for each in askers),
        offsets(is_store),
        offsets(lambda each: names_setter and each.opname.startswith("CALL")),
    )


def nested_in(code: types.CodeType) -> list[types.CodeType]:
    """With itself, all the code that it can make functions of."""
    return [code, *(each for inner in code.co_consts if isinstance(inner, types.CodeType) for each in nested_in(inner))]
