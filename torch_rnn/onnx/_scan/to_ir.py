"""Writes a call of `_scan_step` for the default exporter, whose graphs are those of the onnx_ir package."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_rnn.onnx._scan.graph import TYPE_CODES, Constant, Graph, Value
from torch_rnn.onnx._scan.translation import Call, translate

_DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


def _declared(value: Value, name: str | None) -> ir.Value:
    if value.dtype is None or value.shape is None:
        return ir.Value(name=name)
    return ir.Value(name=name, type=ir.TensorType(ir.DataType(TYPE_CODES[value.dtype])), shape=ir.Shape(value.shape))


def _attribute(given: Any, values: dict[Value, ir.Value]) -> Any:
    if isinstance(given, Constant):
        with np.errstate(over="ignore"):
            return ir.tensor(np.array(given.numbers).astype(ir.DataType(TYPE_CODES[given.dtype]).numpy()))
    if isinstance(given, Graph):
        values.update({each: _declared(each, f"step_input_{index}") for index, each in enumerate(given.inputs)})
        nodes = list(_nodes(given, values, is_body=True))
        inputs, outputs = ([values[each] for each in listed] for listed in (given.inputs, given.outputs))
        return ir.Graph(inputs, outputs, nodes=nodes, name="step")
    return given


def _nodes(graph: Graph, values: dict[Value, ir.Value], is_body: bool) -> Iterator[ir.Node]:
    for operator, inputs, outputs, given in graph.nodes:
        attributes = ir.convenience.convert_attributes({name: _attribute(each, values) for name, each in given.items()})
        for each in outputs:  # a graph would name them as the one around it names its own
            values[each] = _declared(each, f"step_value_{len(values)}" if is_body else None)
        results = [values[each] for each in outputs]
        yield ir.Node("", operator, [values[each] for each in inputs], attributes, outputs=results, version=graph.opset)


def write(call: Call, opset: int) -> tuple[list[ir.Node], list[ir.Value]]:
    """Returns the nodes, which belong to no graph yet, and the results."""
    graph = translate(call, [_DTYPES[each.dtype] for each in call.tensors()], opset)
    values = dict(zip(graph.inputs, call.tensors(), strict=True))
    return list(_nodes(graph, values, is_body=False)), [values[each] for each in graph.outputs]


def write_copy(value: ir.Value) -> tuple[list[ir.Node], ir.Value]:
    node = ir.node("Identity", [value])
    return [node], node.outputs[0]
