"""Puts one LSTM, GRU or RNN node into the graph that either of torch's ONNX exporters is tracing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rnn._calls import is_jit_tracing
from torch_rnn._library import NODE_OPERATORS
from torch_rnn._torch.tracer import absent_input, untraced

# The TorchScript exporter takes an attribute's type as a suffix of its name.
_SUFFIXES = {int: "_i", float: "_f", str: "_s"}


class Weights(NamedTuple):
    W: Tensor
    R: Tensor
    B: Tensor | None
    P: Tensor | None


def fixed_size(tensor: Tensor, axis: int) -> int:
    with untraced():
        return int(tensor.shape[axis])


class _TracedNode(torch.autograd.Function):
    """The TorchScript exporter runs the model on real values, and then asks `symbolic` for the node."""

    @staticmethod
    def forward(_context: Any, cell: str, attributes: Mapping[str, Any], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        with untraced():
            results = NODE_OPERATORS[cell](*inputs, **attributes)
        return tuple(each.clone() for each in results)  # the tracer must see something make them

    @staticmethod
    def symbolic(graph: Any, cell: str, attributes: Mapping[str, Any], *inputs: Any) -> Any:
        absent = absent_input(graph)
        typed = {
            name + _SUFFIXES[type(value[0] if isinstance(value, list) else value)]: value
            for name, value in attributes.items()
        }
        inputs = tuple(absent if each is None else each for each in inputs)
        return graph.op(cell.upper(), *inputs, **typed, outputs=3 if cell == "lstm" else 2)


def _emit(cell: str, x: Tensor, others: list[Tensor | None], attributes: dict[str, Any]) -> Sequence[Tensor]:
    while others[-1] is None:
        others.pop()
    if is_jit_tracing():
        results: Sequence[Tensor] = _TracedNode.apply(cell, attributes, x, *others)
        return results
    state = [2 if attributes["direction"] == "bidirectional" else 1, x.shape[1], attributes["hidden_size"]]
    shapes = [[x.shape[0], *state], *[state] * (2 if cell == "lstm" else 1)]
    return torch.onnx.ops.symbolic_multi_out(
        cell.upper(), [x, *others], attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
    )


def run_node(
    cell: str,
    x: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
) -> tuple[Tensor, list[Tensor]]:
    """Returns Y and the final states, in layout 0. For a row of length 0 they are all zero, on any runtime.

    `initial` holds h and c, as far as they are given. Attributes that are None are left out.
    """
    attributes = {name: value for name, value in attributes.items() if value is not None}
    h, c = [*initial, None, None][:2]
    lengths = None if lengths is None else lengths.to(x.device, torch.int32)
    # ONNX Runtime's RNN mishandles a length of 0, so there such a row takes one step, which is dropped.
    steps = torch.where(lengths == 0, 1, lengths) if lengths is not None and cell == "rnn" else lengths
    y, *final = _emit(cell, x, [weights.W, weights.R, weights.B, steps, h, c, weights.P], attributes)
    if lengths is None:
        return y, final
    has_steps = (lengths > 0).unsqueeze(1)
    y = torch.where(has_steps, y, 0) if cell == "rnn" else y
    return y, [torch.where(has_steps, state, 0) for state in final]
