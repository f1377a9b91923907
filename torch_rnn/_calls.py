"""Turns Python's forms of the arguments into the operators', and their results back. All checks are in C++."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torch_rnn import _fx
from torch_rnn._library import BUILD, LAYER_OPERATORS, STEP_OPERATORS

Activation = str | tuple[str] | tuple[str, float] | tuple[str, float, float]
Activations = Activation | Sequence[Activation] | Sequence[Sequence[Activation]]
Lengths = Any  # B integers: a sequence, an array or a tensor
State = Tensor | Sequence[Tensor]

is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_exporting_to_onnx() -> bool:
    return bool(_onnx_export().is_exporting())


def activations_text(activations: Activations | None) -> str:
    """The operators' spelling: "HardSigmoid(0.2, 0.5), Tanh, Tanh"."""
    if activations is None or isinstance(activations, str):
        return activations or ""
    if not isinstance(activations, (tuple, list)) or not activations:
        raise ValueError(f"activations must hold names or tuples (name, alpha, beta), got {activations!r}")
    name, *numbers = activations
    if isinstance(name, str) and numbers and all(isinstance(number, Real) for number in numbers):
        return f"{name}({', '.join([f'{number}' for number in numbers])})"
    return ", ".join([activations_text(each) for each in activations])


def _holds_sizes(lengths: Lengths) -> bool:
    """Under TorchScript's tracer a size is a tensor, and under torch.export a symbol."""
    return isinstance(lengths, (list, tuple)) and any(isinstance(each, (Tensor, torch.SymInt)) for each in lengths)


def lengths_tensor(lengths: Lengths, name: str = "lengths") -> Tensor | None:
    if lengths is None or isinstance(lengths, Tensor):
        return lengths
    try:
        if (is_jit_tracing() or torch.compiler.is_exporting()) and _holds_sizes(lengths):
            # as_tensor would freeze them.
            return torch.stack([each if isinstance(each, Tensor) else torch.full((), each) for each in lengths])
        # An array is copied because torch refuses negative strides.
        return torch.as_tensor(lengths.copy() if hasattr(lengths, "strides") else lengths, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a sequence, an array or a tensor of integers, got {lengths!r}") from error


def add_build(keywords: dict[str, Any]) -> None:
    """Puts the library's version into a traced graph, since the compile cache cannot see a change in C++."""
    if torch.compiler.is_compiling():
        keywords["_build"] = BUILD


def positional_arguments(
    cell: str, input: Tensor | PackedSequence, hx: State | None, keywords: dict[str, Any]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Returns the operator's `input` and `hx`, and completes `keywords`."""
    if "lengths" in keywords:
        keywords["lengths"] = lengths_tensor(keywords["lengths"])
    add_build(keywords)
    hx = _unstacked(cell, input, hx)
    states: Sequence[Any] = [] if hx is None else hx if isinstance(hx, (tuple, list)) else [hx]
    if isinstance(input, PackedSequence):
        keywords["batch_sizes"], keywords["sorted_indices"] = input.batch_sizes, input.sorted_indices
        return input.data, states
    return input, states


def _unstacked(cell: str, input: Any, hx: Any) -> Any:
    """torch.nn only indexes the LSTM's pair, so one tensor may hold both states."""
    if cell != "lstm" or not isinstance(hx, Tensor):
        return hx
    rank = 3 if isinstance(input, PackedSequence) else getattr(input, "ndim", 0)
    return hx.unbind() if hx.dim() == rank + 1 else hx


def as_state(tensors: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _call_layer(cell: str, input: Any, hx: State | None, weights: Sequence[Tensor], **keywords: Any) -> Any:
    """`run_layer` as an fx graph holds it."""
    return run_layer(cell, input, hx, weights, keywords)


def _onnx_export() -> Any:
    """For calls under TorchScript's tracer. It cannot be imported above, since it is built on this module."""
    from torch_rnn.onnx import _export

    return _export


def run_layer(
    cell: str, input: Tensor | PackedSequence, hx: State | None, weights: Sequence[Tensor], keywords: dict[str, Any]
) -> Any:
    """Returns (output, state), and with `return_states` (output, state, state sequence)."""
    if _fx.is_tracing() and (node := _fx.record(_call_layer, cell, input, hx, weights, **keywords)) is not None:
        return node
    operator = LAYER_OPERATORS[cell]
    if is_jit_tracing():
        if isinstance(input, PackedSequence) and is_exporting_to_onnx():
            return _onnx_export().run_packed(cell, input, hx, weights, keywords)
        operator = _onnx_export().for_tracer(operator)
    data, states = positional_arguments(cell, input, hx, keywords)
    output, *rest = operator(data, states, weights, **keywords)
    if isinstance(input, PackedSequence):
        output = PackedSequence(output, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
    if keywords.get("return_states"):
        return output, as_state(rest[: len(rest) // 2]), as_state(rest[len(rest) // 2 :])
    return output, as_state(rest)


def _call_cell(cell: str, input: Tensor, hx: State | None, weights: Sequence[Tensor], **keywords: Any) -> Any:
    """`run_cell` as an fx graph holds it."""
    return run_cell(cell, input, hx, weights, keywords)


def run_cell(cell: str, input: Tensor, hx: State | None, weights: Sequence[Tensor], keywords: dict[str, Any]) -> Any:
    """Returns the next state."""
    if _fx.is_tracing() and (node := _fx.record(_call_cell, cell, input, hx, weights, **keywords)) is not None:
        return node
    operator = STEP_OPERATORS[cell]
    if is_jit_tracing():
        operator = _onnx_export().for_tracer(operator)
    data, states = positional_arguments(cell, input, hx, keywords)
    return as_state(operator(data, states, weights, **keywords))
