"""What nn.Module keeps to itself: its tables of parameters, submodules and hooks."""

import copy
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as all_modules

from torch_rnn._torch import require

_Model = TypeVar("_Model", bound=nn.Module)

# Keys of a module's attributes.
PARAMETERS = "_parameters"
SUBMODULES = "_modules"

# `nn.Module.__call__` while no tracer has patched it.
PLAIN_CALL = getattr(nn.Module, "_wrapped_call_impl", nn.Module.__call__)


def submodules(module: nn.Module) -> dict[str, Any]:
    """By name. Unlike `named_children`, it has every name of a submodule that has several."""
    return module._modules


def forward_hooks(module: nn.Module, feature: str) -> tuple[list[Any], list[Any]]:
    """Those that run before `forward`, and those that run after it."""
    before, after = (require(module, name, feature) for name in ("_forward_pre_hooks", "_forward_hooks"))
    return list(before.values()), list(after.values())


def has_global_forward_hooks(feature: str) -> bool:
    return any(require(all_modules, name, feature) for name in ("_global_forward_pre_hooks", "_global_forward_hooks"))


def twin_of(module: _Model) -> _Model:
    """Another module with the same Parameters and hooks."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    vars(twin).pop("_compiled_call_impl", None)  # it is bound to the original
    hooks = require(twin, "_load_state_dict_pre_hooks", "converting a bare layer")
    for key, hook in hooks.items():
        if getattr(hook, "with_module", False):  # it holds a weak reference to the original
            hooks[key] = type(hook)(hook.hook, twin)
    return twin
