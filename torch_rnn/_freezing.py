"""Reads the options and the weights that a module would use in its next call in eval mode, for a plan."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torch_rnn import _options
from torch_rnn._module import OperatorModule
from torch_rnn._torch.modules import forward_hooks

# These hooks compute a weight before each call.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def options_of(layer: OperatorModule) -> dict[str, Any]:
    """An option that was assigned after the layer was made may have any type that the operators convert."""

    def plain(name: str, value: Any) -> Any:
        is_flag = _options.TYPES.get(name, "bool") == "bool"
        return bool(value) if is_flag else _options.checked("Plan", name, value)

    return {"cell": layer._cell} | {name: plain(name, value) for name, value in layer._keywords().items()}


@contextlib.contextmanager
def as_in_inference(layer: nn.Module) -> Iterator[None]:
    """Eval mode, without gradients or autocast. Afterwards each submodule has the mode that it had."""
    modes = {module: module.training for module in layer.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def warn_of_what_is_left_out(layer: nn.Module, scans: Iterable[nn.Module] = ()) -> None:
    """`scans` are submodules whose calls the plan leaves out too."""
    hooks = [hook for module in (layer, *scans) for hooks in forward_hooks(module, "Plan") for hook in hooks]
    own_forward = not getattr(layer.forward, "__module__", "").startswith("torch_rnn.")
    if own_forward or not all(isinstance(each, _WEIGHT_HOOKS) for each in hooks):
        skipped = "its own forward" if own_forward else "its hooks"
        warnings.warn(
            f"Plan: a plan runs only the recurrence of {type(layer).__name__}, and not {skipped}", stacklevel=3
        )


def weights_of(layer: OperatorModule) -> list[Tensor]:
    """Call it as in inference."""
    for hook in forward_hooks(layer, "Plan")[0]:
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(layer, ())
    return layer._weights()
