"""The ONNX operators through which a weight may come, on NumPy arrays, in the forms of all operator sets.

An operator pays for its result before it makes it. A view of an input is free.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_rnn.onnx._load.file import Array, Budget, File, numpy_dtype

_LONGEST_LIST = 1024  # of axes, sizes or bounds
_PRODUCTS_PER_BYTE = 16  # what a matrix product pays for its time


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Array | None]
    attributes: Mapping[str, Any]
    outputs: int
    file: File

    @property
    def budget(self) -> Budget:
        return self.file.budget

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def __getitem__(self, index: int) -> Array:
        if index >= len(self.inputs) or (array := self.inputs[index]) is None:
            raise ValueError(f"input {index} is missing")
        return array

    def all(self) -> list[Array]:
        return [self[index] for index in range(len(self.inputs))]

    def integers(self, index: int, attribute: str = "") -> list[int]:
        """An input that older operator sets have as an attribute. Empty if it is absent."""
        values = self[index] if self.has(index) else np.asarray(self.attributes.get(attribute, ()))
        if values.size > _LONGEST_LIST:
            raise ValueError(f"input {index} lists {values.size} numbers, and the limit is {_LONGEST_LIST}")
        return [int(value) for value in values.flat]

    def copy(self, array: Array, dtype: Any = None) -> Array:
        dtype = array.dtype if dtype is None else np.dtype(dtype)
        self.budget.spend(array.shape, dtype.itemsize)
        return array.astype(dtype, order="C")

    def reshaped(self, array: Array, shape: Sequence[int]) -> Array:
        return (array if array.flags.c_contiguous else self.copy(array)).reshape(shape)

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        self.budget.spend(shape, array.itemsize)
        return np.broadcast_to(array, shape)


Operator = Callable[[Call], Array | list[Array]]


def _constant(call: Call) -> Array:
    ((name, value),) = call.attributes.items()
    if name in ("value", "sparse_value"):
        return call.file.array(value)
    call.budget.spend(np.shape(value), 8)
    return np.array(value, np.int64 if name.startswith("value_int") else np.float32)


def _constant_of_shape(call: Call) -> Array:
    value = call.file.array(call.attributes["value"]) if "value" in call.attributes else np.zeros((), np.float32)
    return call.broadcast(value.reshape(()), call.integers(0))


def _range(call: Call) -> Array:
    start, limit, delta = (each.item() for each in call.all())
    count = max(math.ceil((limit - start) / delta), 0)
    call.budget.spend([count], 16)
    return np.asarray(start + np.arange(count) * delta, call[0].dtype)


def _eye_like(call: Call) -> Array:
    dtype = numpy_dtype(call.attributes["dtype"]) if "dtype" in call.attributes else call[0].dtype
    call.budget.spend(call[0].shape, dtype.itemsize)
    rows, columns = call[0].shape
    return np.eye(rows, columns, call.attributes.get("k", 0), dtype)


def _reshape(call: Call) -> Array:
    shape = call.integers(1, "shape")
    if not call.attributes.get("allowzero"):
        shape = [size or call[0].shape[axis] for axis, size in enumerate(shape)]
    call.budget.spend([abs(size) for size in shape] if call[0].size == 0 else [], 1)
    return call.reshaped(call[0], shape)


def _flatten(call: Call) -> Array:
    shape, axis = call[0].shape, call.attributes.get("axis", 1)
    return call.reshaped(call[0], [math.prod(shape[:axis]), math.prod(shape[axis:])])


def _slice(call: Call) -> Array:
    starts, ends = call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = call.integers(3, "axes") or range(len(starts)), call.integers(4) or [1] * len(starts)
    index = [slice(None)] * call[0].ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -call[0].shape[axis]), end, step)
    return call[0][tuple(index)]


def _split(call: Call) -> list[Array]:
    axis = call.attributes.get("axis", 0)
    sizes = call.integers(1, "split") or [-(-call[0].shape[axis] // call.outputs)] * call.outputs
    return np.split(call[0], list(itertools.accumulate(sizes[:-1])), axis)


def _concat(call: Call) -> Array:
    call.budget.spend([sum(each.size for each in call.all())], call[0].itemsize)
    return np.concatenate(call.all(), call.attributes.get("axis", 1), casting="no")


def _gather(call: Call) -> Array:
    data, indices, axis = call[0], call[1], range(call[0].ndim)[call.attributes.get("axis", 0)]
    call.budget.spend([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]], data.itemsize)
    return np.asarray(data[(slice(None),) * axis + (indices,)])


def _tile(call: Call) -> Array:
    repeats = call.integers(1)
    call.budget.spend([size * times for size, times in zip(call[0].shape, repeats, strict=True)], call[0].itemsize)
    return np.tile(call[0], repeats)


def _pad(call: Call) -> Array:
    data, pads = call[0], call.integers(1, "pads")
    axes, widths = call.integers(3) or range(data.ndim), [(0, 0)] * data.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    if (mode := call.attributes.get("mode", "constant")) != "constant":
        raise ValueError(f"mode must be 'constant', got {mode!r}")
    call.budget.spend([size + sum(width) for size, width in zip(data.shape, widths, strict=True)], data.itemsize)
    return np.pad(data, widths, constant_values=call[2].item() if call.has(2) else call.attributes.get("value", 0))


def _pointwise(function: Callable[..., Any], inputs: int, typed_as: int | None = 0) -> Operator:
    """The result has the dtype of the input `typed_as`, or else the function's own."""

    def operator(call: Call) -> Array:
        if "axis" in call.attributes:
            raise ValueError("the broadcasting of operator sets before 7 is not supported")
        arrays = [call[index] for index in range(inputs)]
        call.budget.spend(np.broadcast_shapes(*(each.shape for each in arrays)), max(each.itemsize for each in arrays))
        return np.asarray(function(*arrays), None if typed_as is None else arrays[typed_as].dtype)

    return operator


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b  # integers round towards zero


def _reduction(function: Callable[..., Any]) -> Operator:
    def operator(call: Call) -> Array:
        axes = tuple(call.integers(1, "axes")) or (() if call.attributes.get("noop_with_empty_axes") else None)
        result = function(call.copy(call[0]), axis=axes, keepdims=bool(call.attributes.get("keepdims", 1)))
        return np.asarray(result, call[0].dtype)

    return operator


def _norm(array: Array, **keywords: Any) -> Any:
    return np.sqrt(np.square(array, dtype=np.float64).sum(**keywords))


def _matmul(call: Call) -> Array:
    a, b = call.all()
    shape = [*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]]
    call.budget.spend(shape, 8 + a.shape[-1] // _PRODUCTS_PER_BYTE)
    return np.asarray(call.copy(a, np.float64) @ call.copy(b, np.float64), a.dtype)


def _dequantize(call: Call) -> Array:
    if call.attributes.get("block_size"):
        raise ValueError("block_size is not supported")
    values, scale, along = call.copy(call[0], np.float32), call[1], [1] * call[0].ndim
    if scale.size > 1:
        along[call.attributes.get("axis", 1)] = -1
    values -= call.copy(call[2], np.float32).reshape(along) if call.has(2) else 0
    values *= call.copy(scale, np.float32).reshape(along)
    output = call.attributes.get("output_dtype")
    return call.copy(values, numpy_dtype(output) if output else scale.dtype)


def _shape(call: Call) -> Array:
    return np.array(call[0].shape[call.attributes.get("start") : call.attributes.get("end")], np.int64)


_UNARY = {"Abs": np.abs, "Exp": np.exp, "Neg": np.negative, "Not": np.logical_not, "Sqrt": np.sqrt, "Tanh": np.tanh}
_BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": np.power,
}
_COMPARISONS = {"Equal": np.equal, "Greater": np.greater, "Less": np.less}

OPERATORS: dict[str, Operator] = {
    "Cast": lambda call: call.copy(call[0], numpy_dtype(call.attributes["to"])),
    "CastLike": lambda call: call.copy(call[0], call[1].dtype),
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DequantizeLinear": _dequantize,
    "Expand": lambda call: call.broadcast(call[0], np.broadcast_shapes(call[0].shape, tuple(call.integers(1)))),
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda call: call[0],
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reciprocal": _pointwise(functools.partial(np.divide, 1), 1),
    "ReduceL2": _reduction(_norm),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: np.array(call[0].size, np.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda call: call[0].squeeze(tuple(call.integers(1, "axes")) or None),
    "Tile": _tile,
    "Transpose": lambda call: call[0].transpose(call.attributes.get("perm")),
    "Unsqueeze": lambda call: np.expand_dims(call[0], call.integers(1, "axes")),
    "Where": _pointwise(np.where, 3, typed_as=1),
    **{name: _pointwise(function, 1) for name, function in _UNARY.items()},
    **{name: _pointwise(function, 2) for name, function in _BINARY.items()},
    **{name: _pointwise(function, 2, typed_as=None) for name, function in _COMPARISONS.items()},
}
