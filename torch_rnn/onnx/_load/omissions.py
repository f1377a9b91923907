"""Finds what an ONNX file holds of recurrences, and the layers that are made of it do not."""

import functools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch_rnn.onnx._load.graph import MALFORMED, Model, Node, Value, is_standard

_CALL_INPUTS = {4: ("sequence_lens", "lengths"), 5: ("initial_h", "hx"), 6: ("initial_c", "hx")}
# Their results have the values of their first input.
_REARRANGING = {"Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_REARRANGING |= {"Tile", "Transpose", "Unsqueeze"}
_CONSTANTS = {"Constant", "ConstantOfShape"}
_OF_SHAPES = {"Shape", "Size"}
_PRODUCTS = {"Conv", "Einsum", "Gemm", "MatMul"}
_RECURRENT_NAME = re.compile(r"LSTM|GRU|RNN|Recurren|(?i:(?<![a-z])(lstm|gru|rnn)(?![a-z]))")


def _kind(source: Any) -> str | None:
    return source.proto.op_type if isinstance(source, Node) and is_standard(source.proto) else None


def _source(value: Value) -> Any:
    """A stored tensor, a Node, another Value, or None for an input."""
    return value.scope.sources.get(value.name)


def _origins(value: Value, passes: Callable[[Node], bool]) -> list[Value]:
    """Where its values come from, back through branches and the nodes that `passes` accepts."""
    origins, seen, waiting = [], set(), [value]
    while waiting:
        value = waiting.pop()
        try:
            value = value.scope.find(value.name)
        except ValueError:  # nothing defines it, which matters only for a weight
            continue
        if value in seen:
            continue
        seen.add(value)
        if isinstance(source := _source(value), Value):
            waiting.append(source)
        elif _kind(source) == "If":
            index = list(source.proto.output).index(value.name)
            waiting += [each for outputs in source.branches.values() for each in outputs[index : index + 1]]
        elif isinstance(source, Node) and passes(source):
            waiting += filter(None, source.inputs()[: 1 if _kind(source) in _REARRANGING else None])
        else:
            origins.append(value)
    return origins


def _is_stored(value: Value) -> bool:
    source = _source(value)
    return _kind(source) in _CONSTANTS if isinstance(source, Node) else source is not None


def _stored_origins(value: Value) -> list[Value]:
    """The constants that it is computed from, or none if it depends on more of an input than its shape."""
    origins = _origins(value, lambda node: _kind(node) not in _CONSTANTS | _OF_SHAPES and not node.branches)
    origins = [each for each in origins if _kind(_source(each)) not in _OF_SHAPES]
    return origins if all(map(_is_stored, origins)) else []


def _is_zeros(model: Model, value: Value) -> bool:
    try:
        if _kind(source := _source(value)) == "ConstantOfShape":  # whose shape need not be constant
            return "value" not in (attributes := source.attributes()) or not model.file.array(attributes["value"]).any()
        return not model.constant(value).any()
    except MALFORMED:
        return False


def _stored_arguments(model: Model, name: str, node: Node) -> Iterator[str]:
    inputs = dict(enumerate(node.inputs()))
    for index, (role, argument) in _CALL_INPUTS.items():
        if (value := inputs.get(index)) is None:
            continue
        held = [each for each in _stored_origins(value) if argument == "lengths" or not _is_zeros(model, each)]
        if held:
            yield (
                f"the {node.proto.op_type} node {name!r} takes its {role} from the constant {held[0].name!r}, which "
                f"its layer does not hold. Pass it as {argument} in each call"
            )


def _only_repeats_layers(loop: Node, loaded: Collection[Node]) -> bool:
    """Whether it carries nothing from step to step but the states of loaded nodes, and constants."""
    outputs = loop.branches.get("body", [])
    if loop.proto.op_type == "Loop":
        carried = outputs[1 : len(loop.proto.input) - 1]
    else:
        carried = outputs[: len(loop.proto.input) - loop.attributes().get("num_scan_inputs", 0)]
    copying = _REARRANGING | {"Concat"}
    sources = [_source(each) for value in carried for each in _origins(value, lambda node: _kind(node) in copying)]
    if any(isinstance(each, Node) and each not in loaded and _kind(each) not in _CONSTANTS for each in sources):
        return False
    return any(node.scope.is_within(each.scope) for node in loaded for each in outputs[:1])


def _unrolled(model: Model) -> Iterator[Node]:
    """The first product that multiplies by a weight again what came from a product with that weight."""
    weights: dict[Value, int] = {}  # each with its bit
    behind: dict[Node, int] = {}  # the weights that a node's results have come through
    varying: set[Node] = set()

    def is_computed_from_constants(node: Node) -> bool:
        # A weight may be expanded to the batch, but the rows that an input picks of a table are none.
        is_constant = node not in varying or _kind(node) in _REARRANGING - {"Gather"}
        return is_constant and _kind(node) not in _CONSTANTS | _OF_SHAPES

    for node in model.nodes:
        inputs = list(filter(None, node.inputs()))
        sources = [_source(each) for value in inputs for each in _origins(value, lambda _: False)]
        before = [each for each in sources if isinstance(each, Node)]
        if any(each is None for each in sources) or not varying.isdisjoint(before):
            varying.add(node)
        passed = functools.reduce(operator.or_, (behind.get(each, 0) for each in before), 0)
        own = 0
        for value in inputs[:2] if _kind(node) in _PRODUCTS and node in varying else ():
            for each in filter(_is_stored, _origins(value, is_computed_from_constants)):
                own |= weights.setdefault(each, 1 << len(weights))
        if own & passed:
            yield node
            return
        behind[node] = 0 if _kind(node) in _OF_SHAPES else own | passed


def _is_foreign_recurrence(node: Node) -> bool:
    """By its name, or by that of the operator which an ATen or a PythonOp node stands for."""
    names = [each.s.decode(errors="replace") for each in node.proto.attribute if each.name in ("operator", "name")]
    return any(map(_RECURRENT_NAME.search, [node.proto.op_type, *names]))


def _first_of(nodes: Iterable[Node], cause: str) -> Iterator[str]:
    if nodes := list(nodes):
        others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        yield f"no layer is made of {nodes[0]}{others}. Only ONNX's own LSTM, GRU and RNN nodes can be loaded. {cause}"


def left_out(model: Model, layers: Mapping[str, Node]) -> Iterator[str]:
    """A sentence for each kind of omission. `layers` are the nodes that were loaded, by their layers' names."""
    loaded = set(layers.values())
    others = [node for node in model.nodes if node not in loaded]
    loops = [node for node in others if _kind(node) in ("Loop", "Scan") and not _only_repeats_layers(node, loaded)]
    found = [
        *_first_of(
            (node for node in loops if _kind(node) == "Scan"),
            "A torch_rnn.Scan, or a layer with layer_norm, proj_size, zoneout or reset, is exported as a Scan node",
        ),
        *_first_of(
            (node for node in loops if _kind(node) == "Loop"),
            "tf2onnx and TorchScript write a Loop node for a recurrence that they do not recognise as one of those",
        ),
        *_first_of(filter(_is_foreign_recurrence, others), "This is another library's operator"),
        *_first_of(_unrolled(model), "It uses a weight again, as a cell does whose steps were unrolled"),
    ]
    if not layers and not found:
        found = ["the file has no LSTM, GRU or RNN node. A cell that was exported as single operators cannot be loaded"]
    yield from found
    for name, node in layers.items():
        yield from _stored_arguments(model, name, node)
