"""Every use of a private API of torch, and nothing else.

Any release of torch may drop one, so none is needed for an import. A feature whose API is missing raises when it is
used. One that torch reaches without a call of ours, such as its compiler, warns when that part of torch is imported.
"""

import importlib
import warnings
from typing import Any

import torch

from torch_rnn._imports import when_imported


def _complaint(name: str, feature: str) -> str:
    return f"torch_rnn: {feature} needs torch's {name}, which torch {torch.__version__} lacks"


def find(module: str, name: str) -> Any:
    """None if the module or its attribute is missing."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def require(owner: Any, name: str, feature: str) -> Any:
    """An attribute of one of torch's modules, classes or objects."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise RuntimeError(_complaint(name, feature)) from None


def warn_of_missing(name: str, feature: str, with_module: str) -> None:
    """Warns as soon as `with_module` has been imported."""
    when_imported(with_module, lambda _: warnings.warn(_complaint(name, feature), stacklevel=1))
