"""Layers from an ONNX file. Only this folder's other modules need the onnx package."""

import os
from pathlib import Path

from torch_rnn.layers import GRU, LSTM, RNN


def load(path: str | os.PathLike[str], *, max_bytes: int = 2**30) -> dict[str, LSTM | GRU | RNN]:
    """A trainable layer for each LSTM, GRU and RNN node of an ONNX file, by node name and in graph order.

    Subgraphs and functions are searched too. Weights may be computed from constants, or be external data inside the
    model's folder. A node's initial state and lengths are not part of its layer, but arguments of a call.

    A warning names each recurrence that is no such node, and each initial state or lengths that the file holds.

    Args:
        max_bytes: the limit for all tensors that are read or computed on the way, taken together. It holds again
            for the layers' parameters.

    Raises:
        ValueError: for a damaged or foreign file, weights that are not constant, or constants past the limit.
    """
    try:
        from torch_rnn.onnx._load import layers
    except ModuleNotFoundError as error:
        raise ImportError(f"onnx.load needs the onnx package: run `pip install onnx` ({error})") from error
    return layers.load(Path(path), max_bytes)
