"""Reads an ONNX file and the tensors that it stores, and trusts no size or path in it."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

Array = NDArray[Any]

_LARGEST_FILE = 2**31  # protobuf's limit
_LARGEST_RANK = 32
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive",
    b"\x89HDF": "an HDF5 file",
    b"<": "a web page or XML",
}


class Budget:
    """Counts the bytes of every array before it is made."""

    def __init__(self, limit: int, purpose: str) -> None:
        self.limit, self.purpose, self.spent = limit, purpose, 0

    def spend(self, shape: Iterable[int], item_bytes: int) -> None:
        sizes = [int(size) for size in shape]
        if len(sizes) > _LARGEST_RANK:
            raise ValueError(f"a tensor has {len(sizes)} axes, and the limit is {_LARGEST_RANK}")
        if min(sizes, default=0) < 0:
            raise ValueError(f"a tensor has a negative size in its shape {sizes}")
        # An empty axis does not hide the others, which a later node could still walk.
        self.spent += math.prod(max(size, 1) for size in sizes) * item_bytes
        if self.spent > self.limit:
            raise ValueError(f"a tensor of shape {sizes} would take the {self.purpose} past max_bytes={self.limit:,}")


def numpy_dtype(code: int) -> np.dtype[Any]:
    if code not in onnx.helper.get_all_tensor_dtypes() or code == onnx.TensorProto.STRING:
        raise ValueError(f"a tensor has the data type {code}, which is not a type of number")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def _parsed(path: Path) -> onnx.ModelProto:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("this is not a regular file")
    if size > _LARGEST_FILE:
        raise ValueError(f"this is not an ONNX model: it has {size:,} bytes, and a model has at most 2 GiB")
    content, model = path.read_bytes(), onnx.ModelProto()
    try:
        model.ParseFromString(content)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        model.Clear()
    # The operator sets follow the graph, so a file that was cut between two fields lacks them.
    if model.ir_version > 0 and model.HasField("graph") and (model.opset_import or model.ir_version < 3):
        return model
    kind = next((kind for start, kind in _OTHER_FORMATS.items() if content.startswith(start)), None)
    kind = "in ONNX Runtime's own format" if content[4:8] == b"ORTM" else kind if content else "empty"
    raise ValueError(f"this is not an ONNX model: the file is {kind or 'truncated, damaged or of another format'}")


class File:
    def __init__(self, path: Path, budget: Budget) -> None:
        self.path, self.budget, self.model = path, budget, _parsed(path)

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._dense(tensor)
        dtype = numpy_dtype(tensor.data_type)
        self.budget.spend(tensor.dims, dtype.itemsize)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            content = self._external_bytes(tensor, math.prod(tensor.dims) * dtype.itemsize)
            tensor = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
        try:
            return onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ValueError(f"the data of {tensor.name!r} do not fit its shape {list(tensor.dims)}") from error

    def _dense(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        self.budget.spend(tensor.dims, values.itemsize)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def _external_path(self, location: str) -> Path:
        relative = Path(location.replace("\\", "/"))
        outside = f"the external data {location!r} must lie inside the model's folder"
        missing = f"the external data {location!r} must be a file in {self.path.parent}, but there is none"
        if relative.is_absolute() or ".." in relative.parts:
            raise ValueError(outside)
        if not os.path.isfile(self.path.parent / relative):
            raise ValueError(missing)
        target = (self.path.parent / relative).resolve(strict=True)
        # A download cache keeps the model and its data as links into one other folder.
        if not any(map(target.is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise ValueError(outside)
        return target

    def _external_bytes(self, tensor: onnx.TensorProto, most: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        target = self._external_path(location)
        offset, size = int(entries.get("offset") or 0), target.stat().st_size
        length = int(entries.get("length") or 0) or most
        if offset < 0 or not 0 <= length <= most:
            raise ValueError(f"{tensor.name!r} holds {most} bytes, but names {length} at offset {offset}")
        if offset + length > size:
            needed = f"{tensor.name!r} ends at byte {offset + length:,} of {size:,}"
            raise ValueError(f"the external data {location!r} is truncated: {needed}")
        with target.open("rb") as file:
            file.seek(offset)
            return file.read(length)
