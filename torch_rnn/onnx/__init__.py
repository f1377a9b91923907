"""ONNX's LSTM, GRU and RNN operators, which DirectML shares, as differentiable functions; and layers from a file.

Inputs and keywords have the specification's names, shapes and defaults; docs/onnx.md lists them. Two keywords are not
ONNX's: `outputs` is "both", "sequence" or "single", and a result that was not asked for is None; `backend` is as in the
layers.
"""

from torch_rnn.onnx import _export
from torch_rnn.onnx._load import load
from torch_rnn.onnx._operators import _run, gru, lstm, rnn  # noqa: F401  (pickled fx graphs name `_run` here)

__all__ = ["gru", "load", "lstm", "rnn"]

_export.register()
