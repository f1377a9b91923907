"""How int32 and int64 tensors enter and leave a step: as the unsigned 16-bit words that they have in memory.

This is arithmetic and not a view, so that ONNX can express it.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_rnn._compiler.integers import BASE


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def count_of(dtype: torch.dtype) -> int:
    """1 if a float holds each value of the dtype."""
    return max(dtype.itemsize // 2, 1) if is_integer(dtype) else 1


def word_of(whole: Tensor, index: int) -> Tensor:
    return (whole if index == 0 else whole // BASE**index).remainder(BASE).float()


def joined(words: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    *lower, last = (each.to(dtype) for each in words)
    signed = torch.where(last < BASE // 2, last, last - BASE)
    return functools.reduce(lambda total, word: torch.add(word, total, alpha=BASE), reversed(lower), signed)
