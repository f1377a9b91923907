"""The insides of torch's two ONNX exporters, which have no public way to write a node that holds a graph."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_rnn._imports import when_imported
from torch_rnn._torch import find, require, warn_of_missing

_FEATURE = "ONNX export of a Scan node"
_EXPORTER = "torch.onnx._internal.exporter"
_TRANSLATIONS = f"{_EXPORTER}._torchlib.ops"

Shape = Sequence[int | None] | None


def translate_with(operator: Any, write: Callable[[int, Any, Any], tuple[list[Any], Any]]) -> None:
    """Has the default exporter call write(opset, arguments, keywords) for the operator's nodes and results."""

    def translation(*arguments: Any, **keywords: Any) -> Any:
        recorder = require(sys.modules[f"{_EXPORTER}._core"], "current_tracer", _FEATURE)
        nodes, results = write(recorder.opset.version, arguments, keywords)
        recorder.nodes.extend(nodes)
        return results

    def register(_translations: Any) -> None:
        if (add := find(f"{_EXPORTER}._torchlib._torchlib_registry", "onnx_impl")) is None:
            warn_of_missing("onnx_impl", _FEATURE, with_module=_TRANSLATIONS)
        else:
            add(operator, no_compile=True)(translation)

    when_imported(_TRANSLATIONS, register)


def is_exported_itself(module: nn.Module) -> bool:
    """Within its `forward`: whether the module is the model that the TorchScript exporter was given."""
    scope: str = require(torch._C, "_get_tracing_state", _FEATURE)().current_scope()
    return scope.endswith(f"{type(module).__name__}::") and "/" not in scope


def set_type(value: Any, dtype: torch.dtype, shape: Shape) -> None:
    """Of a value in a TorchScript graph."""
    kind = require(torch._C, "TensorType", _FEATURE).get().with_dtype(dtype)
    value.setType(kind if shape is None else kind.with_sizes(list(shape)))


def _suffix(attribute: Any) -> str:
    """TorchScript's letter for an attribute's type. Our lists hold integers."""
    return "t" if isinstance(attribute, Tensor) else {float: "f", str: "s"}.get(type(attribute), "i")


class ScriptBody:
    """A TorchScript graph that becomes an attribute. No pass of the exporter looks into it."""

    def __init__(self) -> None:
        self.graph, self._count = require(torch._C, "Graph", _FEATURE)(), 0

    def _named(self, value: Any) -> Any:
        """Unlike any in the graph around it."""
        self._count += 1
        return value.setDebugName(f"step_value_{self._count}")

    def add_input(self, dtype: torch.dtype, shape: Shape) -> Any:
        set_type(value := self._named(self.graph.addInput()), dtype, shape)
        return value

    def add_output(self, value: Any, dtype: torch.dtype, shape: Shape) -> None:
        set_type(value, dtype, shape)
        self.graph.registerOutput(value)

    def add_node(self, operator: str, inputs: list[Any], outputs: int, attributes: Mapping[str, Any]) -> list[Any]:
        node = self.graph.insertNode(self.graph.create(f"onnx::{operator}", inputs, outputs))
        for name, each in attributes.items():
            getattr(node, _suffix(each) + "s" * isinstance(each, list) + "_")(name, each)
        return [self._named(each) for each in node.outputs()]


class ScriptGraph:
    """The graph that a `symbolic` method is given."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def add_node(self, operator: str, inputs: list[Any], outputs: int, attributes: Mapping[str, Any]) -> list[Any]:
        if operator != "Scan":
            typed = {f"{name}_{_suffix(each)}": each for name, each in attributes.items()}
            results = self._context.op(operator, *inputs, **typed, outputs=outputs)
            return [results] if outputs == 1 else list(results)
        # Its `op` takes no graph.
        node = self._context.block.addNode("onnx::Scan", inputs)
        for _ in range(1, outputs):
            node.addOutput()
        for name, each in attributes.items():
            if isinstance(each, ScriptBody):
                node.g_(name, each.graph)
            else:
                getattr(node, "is_" if isinstance(each, list) else "i_")(name, each)
        return list(node.outputs())


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norm = v.norm(2, [axis for axis in range(v.dim()) if axis != dim], keepdim=True) if v.dim() > 1 else v.abs()
    return v * (g / norm), norm


# A cell's trace holds operators that TorchScript's tracer never records, and that its exporter therefore lacks.
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten._to_copy.default": lambda self, dtype=None, **_: self.to(dtype or self.dtype).clone(),
    "aten._unsafe_view.default": lambda self, size: self.reshape(size),
    "aten._softmax.default": lambda self, dim, *_, **__: self.softmax(dim),
    "aten._log_softmax.default": lambda self, dim, *_, **__: self.log_softmax(dim),
    "aten._weight_norm_interface.default": _weight_norm,
}


def known_to_torchscript(function: Callable[..., Any]) -> Callable[..., Any]:
    return _DECOMPOSITIONS.get(str(function), function)
