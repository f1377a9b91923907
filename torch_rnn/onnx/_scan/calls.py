"""ONNX's nodes for the operators that a step calls through ATen. Each takes the call, and then its arguments."""

from collections.abc import Callable
from typing import Any

from torch_rnn.onnx._scan.graph import Graph, Value


def _convolution(graph: Graph, call: Any, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    *lists, is_transposed, more_padding, groups = options
    axes = len(call.returned[0]) - 1
    strides, pads, dilations, more_padding = (each * (axes // len(each)) for each in (*lists, more_padding))
    attributes = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    attributes |= {"kernel_shape": call.arguments[1].shape[2:]}
    attributes |= {"output_padding": more_padding} if is_transposed else {}
    return graph.add("ConvTranspose" if is_transposed else "Conv", x, weight, *filter(None, [bias]), **attributes)


def _topk(graph: Graph, _: Any, x: Value, count: int, axis: int, largest: bool, *__: Any) -> list[Value]:
    values, indices = graph.add_many("TopK", 2, x, [count], axis=axis, largest=int(largest))
    return [values, graph.cast(indices, graph.dtype)]


def _sort(graph: Graph, call: Any, x: Value, *options: Any) -> list[Value]:
    axis, descending = options[-2:]
    return _topk(graph, call, x, [0, *call.arguments[0].shape][axis], axis, descending)


def _scatter(graph: Graph, call: Any, x: Value, axis: int, index: Value, values: Value) -> Value:
    """torch takes more values than indices."""
    shape, attributes = list(call.arguments[2].shape), {"reduction": "add"} if call.name == "scatter_add" else {}
    if attributes and graph.opset < 16:
        raise NotImplementedError("Scan: cannot export scatter_add to ONNX before opset 16")
    if list(call.arguments[3].shape) != shape:
        values = graph.add("Slice", values, [0] * len(shape), shape, list(range(1, len(shape) + 1)))
    return graph.add("ScatterElements", x, index, values, axis=axis, **attributes)


CALLS: dict[str, Callable[..., Value | list[Value]]] = {
    "convolution": _convolution,
    "embedding": lambda graph, _, table, index, *__: graph.add("Gather", table, index, axis=0),
    "gather": lambda graph, _, x, axis, index, *__: graph.add("GatherElements", x, index, axis=axis),
    "scatter.src": _scatter,
    "scatter_add": _scatter,
    "matmul": lambda graph, _, left, right: graph.add("MatMul", left, right),
    "topk": _topk,
    "sort": _sort,
    "sort.stable": _sort,
}
