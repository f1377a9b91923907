"""RNNBase's list of weights, `_flat_weights`, which code in the wild reads and writes.

torch.nn always keeps one, and on CUDA moves its tensors into one storage. That breaks deepcopy after a
parametrization, and safetensors. Here a list is kept only if somebody has put other tensors into it. As in torch.nn,
it then holds until one of the module's weights is replaced, or the module is moved.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from torch_rnn._torch import require


class _LentList(list[Any]):
    """Becomes the module's list when it is written to."""

    def __init__(self, weights: Sequence[Any], module: "WeightList") -> None:
        super().__init__(weights)
        self._module = module

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self._module._flat_weights = self

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return list, (list(self),)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all([a is b for a, b in zip(first, second, strict=True)])  # noqa: C419


class WeightList(nn.RNNBase):
    _assigned: tuple[list[Any], list[Any]] | None = None  # the list, and the attributes at that time

    def _weight_attributes(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    def _assigned_weights(self) -> list[Any] | None:
        if self._assigned is None or not _are_same(self._assigned[1], self._weight_attributes()):
            return None
        return self._assigned[0]

    @property
    def _flat_weights(self) -> list[Any]:
        assigned = self._assigned_weights()
        return _LentList(self._weight_attributes(), self) if assigned is None else assigned

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        self._init_flat_weights()
        if not _are_same(weights, attributes := self._weight_attributes()):
            self._assigned = weights, attributes

    @property  # type: ignore[override]
    def _flat_weight_refs(self) -> list[Callable[[], Any] | None]:
        return [None if each is None else weakref.ref(each) for each in self._weight_attributes()]

    @_flat_weight_refs.setter
    def _flat_weight_refs(self, _references: Any) -> None:
        """They always follow the attributes."""

    def _init_flat_weights(self) -> None:
        vars(self).pop("_assigned", None)

    def _update_flat_weights(self) -> None:
        weights = self._assigned_weights()
        if self._assigned is not None and (weights is None or any(each is None for each in weights)):
            self._init_flat_weights()

    def flatten_parameters(self) -> None:
        """Does nothing: weights are packed on each call."""

    def __getstate__(self) -> dict[str, Any]:
        self._update_flat_weights()
        state: dict[str, Any] = nn.Module.__getstate__(self)
        if self._assigned is not None:
            state["_assigned"] = list(self._assigned[0]), self._assigned[1]
        return state

    def _replicate_for_data_parallel(self) -> Any:
        return require(nn.Module, "_replicate_for_data_parallel", "DataParallel")(self)


def take_list(layer: nn.RNNBase) -> list[Any] | None:
    """Removes the list from one of torch.nn's layers. Returns it, unless a weight has been replaced since."""
    is_stale = require(layer, "_weights_have_changed", "convert")()
    weights: list[Any] = require(layer, "_flat_weights", "convert")
    for name in ("_flat_weights", "_flat_weight_refs"):
        vars(layer).pop(name, None)
    return None if is_stale else weights


def give_list(layer: nn.RNNBase, weights: list[Any] | None) -> None:
    """Sets the list of a layer that has changed its class: to `weights`, or else to its attributes."""
    require(layer, "_init_flat_weights", "revert")()
    if weights is not None:
        layer._flat_weights = weights
