"""What can be told about Python code without running it: whose it is, what it names, and where it writes."""

import collections
import dis
import functools
import inspect
import itertools
import re
import sys
import types
from typing import Any, NamedTuple

_LIBRARIES = ("torch", "torch_rnn", "numpy")
OUR_MACHINERY = ("torch_rnn._scan", "torch_rnn._torch")
# It carries out a call and is no part of a step. Its objects fill caches as they are used.
_MACHINERY = ("torch._", "torch.utils._", "torch.overrides", "torch.fx", "torch.export", "contextlib", *OUR_MACHINERY)
_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in "ATTR SUBSCR SLICE GLOBAL DEREF".split()}  # noqa: SIM905
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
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


class Path(NamedTuple):
    """An operand that is a variable with some attributes, or without any names a constant."""

    names: tuple[str, ...] = ()
    is_global: bool = False
    is_rebound: bool = False  # so that the variable may have held something else


class Summary(NamedTuple):
    globals: list[str]
    attributes: list[str]  # all that it may take, its strings included
    imports: list[str]
    identity_tests: list[tuple[int, Path | None, Path | None]]  # the line and the operands of each `is`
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


def _singly(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Python 3.13 joins two loads or stores of variables into one instruction."""
    found = []
    for each in instructions:
        if "_FAST" not in each.opname or type(each.argval) is not tuple:
            found.append(each)
            continue
        for kind, name in zip(re.findall("LOAD_FAST|STORE_FAST", each.opname), each.argval, strict=True):
            found.append(each._replace(opname=kind, opcode=dis.opmap[kind], argval=name))
    return found


def _operand(instructions: list[dis.Instruction], end: int, rebound: set[str]) -> tuple[int, Path | None]:
    """Where the expression before `end` starts, and its path. One with a branch gives 0, where no other can end."""
    start, depth = end, 0
    while depth < 1:
        if start == 0 or instructions[start].is_jump_target:
            return 0, None
        start -= 1
        depth += dis.stack_effect(instructions[start].opcode, instructions[start].arg, jump=False)
    first, *rest = (each for each in instructions[start:end] if each.opname != "EXTENDED_ARG")
    if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT") and not rest:
        return start, Path()
    if not first.opname.startswith(_VARIABLES) or any(each.opname != "LOAD_ATTR" for each in rest):
        return start, None
    names = tuple(each.argval for each in (first, *rest))
    return start, Path(names, first.opname == "LOAD_GLOBAL", first.argval in rebound)


def _rebound(code: types.CodeType, instructions: list[dis.Instruction]) -> set[str]:
    """The variables that may get more than one value in one call."""
    jumps = [each for each in instructions if each.opcode in (*dis.hasjrel, *dis.hasjabs)]
    loops = [range(each.argval, each.offset) for each in jumps]
    arguments = inspect.getargs(code)
    counts = collections.Counter([*arguments.args, arguments.varargs, arguments.varkw, *code.co_freevars])
    for each in instructions:
        if each.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")):
            counts[each.argval] += 1 + (each.opname == "STORE_GLOBAL" or any(each.offset in loop for loop in loops))
    return {str(name) for name, count in counts.items() if count > 1}


def _identity_tests(code: types.CodeType, given: list[dis.Instruction]) -> list[tuple[int, Path | None, Path | None]]:
    instructions, found = _singly(given), []
    rebound = _rebound(code, instructions)
    for index, each in enumerate(instructions):
        if each.opname == "IS_OP":
            start, right = _operand(instructions, index, rebound)
            line = next(line for first, end, line in code.co_lines() if first <= each.offset < end)
            found.append((line or code.co_firstlineno, _operand(instructions, start, rebound)[1], right))
    return found


@functools.lru_cache(4096)
def summary_of(code: types.CodeType) -> Summary:
    instructions = list(dis.get_instructions(code))
    constants = [each for group in code.co_consts for each in (group if type(group) in (tuple, frozenset) else [group])]
    attributes = list(dict.fromkeys([*code.co_names, *(each for each in constants if isinstance(each, str))]))
    used = [each.argval for each in instructions if each.opname.endswith("_GLOBAL")]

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
        _identity_tests(code, instructions),
        not _ASKERS.isdisjoint(used),
        not _LISTERS.isdisjoint(code.co_names) or not all(_is_spelt_out(instructions[each + 1 :]) for each in askers),
        offsets(is_store),
        offsets(lambda each: names_setter and each.opname.startswith("CALL")),
    )


def nested_in(code: types.CodeType) -> list[types.CodeType]:
    """With itself, all the code that it can make functions of."""
    return [code, *(each for inner in code.co_consts if isinstance(inner, types.CodeType) for each in nested_in(inner))]
