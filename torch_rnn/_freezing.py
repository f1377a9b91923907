"""Reads the options and the weights that a module would use in its next call in eval mode, for a plan."""

import warnings
from typing import Any

import torch
from torch import Tensor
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


def weights_of(layer: OperatorModule) -> list[Tensor]:
    before, after = forward_hooks(layer, "Plan")
    other_hooks = [each for each in before if not isinstance(each, _WEIGHT_HOOKS)]
    own_forward = not getattr(layer.forward, "__module__", "").startswith("torch_rnn.")
    if other_hooks or after or own_forward:
        skipped = "its own forward" if own_forward else "its hooks"
        warnings.warn(
            f"Plan: a plan runs only the recurrence of {type(layer).__name__}, and not {skipped}", stacklevel=3
        )

    modes = {module: module.training for module in layer.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for hook in before:
                if isinstance(hook, _WEIGHT_HOOKS):
                    hook(layer, ())
            return layer._weights()
    finally:
        for module, mode in modes.items():
            module.training = mode
