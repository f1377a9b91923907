"""TorchScript's tracer, and the graph of its ONNX exporter."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torch_rnn._torch import require

_FEATURE = "ONNX export with dynamo=False"


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Pauses the tracer. Sizes are then plain numbers too."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        yield
        return
    state = require(torch._C, "_get_tracing_state", _FEATURE)()
    set_state = require(torch._C, "_set_tracing_state", _FEATURE)
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


def absent_input(graph: Any) -> Any:
    """Stands for an optional input that a node is not given."""
    absent = graph.op("prim::Constant")
    absent.setType(require(torch._C, "OptionalType", _FEATURE).ofTensor())
    return absent


class RearrangesTracedCalls(nn.Module):
    """Lets a module rearrange the arguments of its `forward` under the tracer, at no cost to other calls."""

    def _traced_arguments(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The TorchScript exporter for ONNX gives a bare layer even its keywords by position."""
        raise NotImplementedError

    def _slow_forward(self, *arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = self._traced_arguments(arguments, keywords)
        return super()._slow_forward(*arguments, **keywords)  # type: ignore[no-untyped-call]
