"""The modules' options: their defaults and their types. Ranges and combinations are checked in C++."""

import numbers
import operator
from typing import Any, TypedDict

from torch_rnn._calls import Activations
from torch_rnn._torch.modules import submodules

# These are the operators' defaults too.
OF_TORCH: dict[str, Any] = {
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0.0,
    "bidirectional": False,
    "proj_size": 0,
    "nonlinearity": "tanh",
}
DEFAULTS: dict[str, Any] = {
    **OF_TORCH,
    "backend": "auto",
    "reverse": False,
    "layer_norm": False,
    "zoneout": 0.0,
    "weight_dropout": 0.0,
    "recurrent_dropout": 0.0,
    "activations": None,
    "clip": None,
    "forget_bias": None,
    "peephole": False,
    "input_forget": False,
    "reset_after": True,
}

# As a constructor's default, it leaves the option to the class, where a subclass may have set it.
UNSET: Any = type("Unset", (), {"__repr__": lambda _: "<default>"})()


class CellOptions(TypedDict, total=False):
    backend: str
    layer_norm: bool
    activations: Activations | None
    clip: float | None


class LayerOptions(CellOptions, total=False):
    reverse: bool
    zoneout: float
    weight_dropout: float
    recurrent_dropout: float


class Default:
    """An option's value on a module that was given none.

    A plain class attribute would hide a subclass's submodule of the same name, such as `self.layer_norm`.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is not None and self.name in submodules(module):
            return submodules(module)[self.name]
        return DEFAULTS[self.name]


def as_int(title: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{title}: {name} must be an int, got {value!r}") from None


def checked(title: str, name: str, value: Any) -> Any:
    """`value` as the plain type that the operators take."""
    default = DEFAULTS[name]
    if name == "activations" or (value is None and default is None):
        return value
    if isinstance(default, bool):
        # torch.nn is strict about those two only.
        if isinstance(value, bool) or (name not in ("bias", "batch_first") and value in (0, 1, None)):
            return bool(value)
        expected = "a bool"
    elif isinstance(default, int):
        return as_int(title, name, value)
    elif isinstance(default, str):
        if isinstance(value, str):
            return value
        expected = "a str"
    else:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return float(value)
        expected = "a number"
    error = ValueError if name == "dropout" else TypeError  # as from torch.nn
    raise error(f"{title}: {name} must be {expected}, got {value!r}")
