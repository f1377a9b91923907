"""Makes a layer of each recurrent node of an ONNX file."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto
from torch import Tensor

from torch_rnn._library import NODE_OPERATORS
from torch_rnn.layers import GRU, LSTM, RNN
from torch_rnn.onnx import _conventions as conventions
from torch_rnn.onnx._load.file import Array, Budget, File
from torch_rnn.onnx._load.graph import MALFORMED, Model, Node, is_standard
from torch_rnn.onnx._load.omissions import left_out

_LAYERS: dict[str, type[LSTM | GRU | RNN]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
_VENDORS_NODES = ("DynamicQuantizeLSTM", "AttnLSTM")  # recurrent, so not to be passed over in silence
_WEIGHT_INPUTS = {"W": 1, "R": 2, "B": 3, "P": 7}
_DTYPES = {"float32": torch.float32, "float64": torch.float64, "float16": torch.float16, "bfloat16": torch.bfloat16}
_LAYER_BYTES = 2**16  # the least that a layer counts for, which bounds their number
# How many of alpha and beta have another default in ONNX Runtime than here.
_DISPUTED_NUMBERS = {"Affine": 1, "ScaledTanh": 2, "ThresholdedRelu": 1}
_ATTRIBUTE_TYPES = {
    "activation_alpha": AttributeProto.FLOATS,
    "activation_beta": AttributeProto.FLOATS,
    "activations": AttributeProto.STRINGS,
    "clip": AttributeProto.FLOAT,
    "direction": AttributeProto.STRING,
    "hidden_size": AttributeProto.INT,
    "layout": AttributeProto.INT,
    "output_sequence": AttributeProto.INT,  # of the first operator sets; it changes no value
}
_OWN_ATTRIBUTE_TYPES = {
    "LSTM": {"input_forget": AttributeProto.INT},
    "GRU": {"linear_before_reset": AttributeProto.INT},
}


def _as_written(value: Any) -> Any:
    """A file holds 0.2 as the nearest float32. This is 0.2 again."""
    if isinstance(value, list):
        return [_as_written(each) for each in value]
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _attributes(node: Node) -> dict[str, Any]:
    types = _ATTRIBUTE_TYPES | _OWN_ATTRIBUTE_TYPES.get(node.proto.op_type, {})
    for name, attribute in node.attribute_protos().items():
        if name not in types:
            raise ValueError(f"the attribute {name!r} is unknown")
        if attribute.type != types[name]:
            expected, got = map(AttributeProto.AttributeType.Name, (types[name], attribute.type))
            raise ValueError(f"the attribute {name} must have the type {expected}, got {got}")
    return {name: _as_written(value) for name, value in node.attributes().items() if name != "output_sequence"}


def _tensor(array: Array, budget: Budget) -> Tensor:
    if array.dtype.name not in _DTYPES:
        raise ValueError(f"its dtype must be one of {', '.join(_DTYPES)}, got {array.dtype.name}")
    budget.spend(array.shape, array.itemsize)
    # By its bits, since torch does not know NumPy's bfloat16.
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(_DTYPES[array.dtype.name])


def _weights(node: Node, model: Model, budget: Budget) -> dict[str, Tensor]:
    inputs, weights = dict(enumerate(node.inputs())), {}
    if len(inputs) > (most := 8 if node.proto.op_type == "LSTM" else 6):
        raise ValueError(f"it has {len(inputs)} inputs, and may have {most}")
    for name, index in _WEIGHT_INPUTS.items():
        if (value := inputs.get(index)) is None:
            if name in ("W", "R"):
                raise ValueError(f"{name} is missing")
            continue
        try:
            weights[name] = weight = _tensor(model.constant(value), budget)
        except MALFORMED as error:
            raise ValueError(f"cannot read {name}: {error}") from error
        if weight.dim() != (rank := 3 if name in ("W", "R") else 2) or weight.numel() == 0:
            raise ValueError(f"{name} must have {rank} axes and not be empty, got shape {list(weight.shape)}")
        if weight.dtype != weights["W"].dtype:
            raise ValueError(f"{name} must have the dtype of W, {weights['W'].dtype}, got {weight.dtype}")
    return weights


def _activation_options(cell: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    listed = conventions.activations_from_attributes(cell, attributes)
    standard = conventions.STANDARD_ACTIVATIONS[cell]
    if listed[: len(standard)] == listed[len(standard) :]:
        listed = listed[: len(standard)]
    names = tuple(each.name for each in listed)
    if names == ("Relu",):
        return {"nonlinearity": "relu"}
    if names in ((), standard):
        return {}
    return {"activations": [(name, *numbers) if numbers else name for name, numbers in listed]}


def _warn_of_disputed_defaults(place: str, node: Node) -> None:
    cell, attributes = node.proto.op_type.lower(), _attributes(node)
    drawn, guessed = [0, 0], {}
    for name, numbers in conventions.activations_from_attributes(cell, attributes):
        for which, (queue, number) in enumerate(zip(conventions.QUEUES, numbers, strict=False)):
            drawn[which] += 1
            if drawn[which] > len(attributes.get(queue, ())) and which < _DISPUTED_NUMBERS.get(name, 0):
                guessed[f"{queue} for {name}"] = number
    if guessed:
        warnings.warn(
            f"onnx.load: {place} gives no {' and no '.join(guessed)}. Runtimes differ here: the layer takes "
            f"{' and '.join(map(str, guessed.values()))}, and ONNX Runtime may take 0",
            stacklevel=4,
        )


def _state_entries(cell: str, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    hidden, by_role = weights["R"].shape[2], {"weight_ih": weights["W"], "weight_hh": weights["R"]}
    if "B" in weights:
        by_role["bias_ih"], by_role["bias_hh"] = weights["B"].chunk(2, 1)
    if "P" in weights:
        by_role["weight_ch"] = weights["P"]
    for role, sides in by_role.items():
        order = conventions.PEEPHOLE_ORDER if role == "weight_ch" else conventions.FROM_ONNX[cell]
        for suffix, side in zip(("", "_reverse"), sides, strict=False):
            yield f"{role}_l0{suffix}", conventions.reordered(side, order, hidden).clone()


def _layer(node: Node, model: Model, budget: Budget) -> LSTM | GRU | RNN:
    if node.proto.op_type in _VENDORS_NODES:
        raise ValueError("only ONNX's own LSTM, GRU and RNN can be loaded; use the model from before its quantisation")
    budget.spend([], _LAYER_BYTES)
    cell, attributes, weights = node.proto.op_type.lower(), _attributes(node), _weights(node, model, budget)
    inputs, hidden = weights["W"].shape[2], weights["R"].shape[2]
    try:
        # On no rows, for its checks.
        NODE_OPERATORS[cell](weights["W"].new_empty(0, 0, inputs), **weights, **attributes)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    options = {
        "bias": "B" in weights,
        "batch_first": attributes.get("layout") == 1,
        "bidirectional": attributes.get("direction") == "bidirectional",
        "reverse": attributes.get("direction") in ("reverse", "backward"),
        "clip": attributes.get("clip"),
        **_activation_options(cell, attributes),
    }
    if cell == "lstm":
        options.update(peephole="P" in weights, input_forget=bool(attributes.get("input_forget")))
    elif cell == "gru":
        options.update(reset_after=bool(attributes.get("linear_before_reset")))
    # On the meta device no random numbers are drawn.
    layer = _LAYERS[node.proto.op_type](inputs, hidden, device="meta", **options)
    layer.load_state_dict(dict(_state_entries(cell, weights)), assign=True)
    return layer


def _unique_names(nodes: Sequence[Node]) -> Iterator[str]:
    """ONNX lets a node have no name, or the name of another. The first node with a name keeps it."""
    own, used, counts = {node.proto.name for node in nodes}, set(), dict[str, int]()
    for node in nodes:
        name = stem = str(node.proto.name or node.proto.op_type)
        while name in used or (name != node.proto.name and name in own):
            counts[stem] = counts.get(stem, 0) + 1
            name = f"{stem}_{counts[stem]}"
        used.add(name)
        yield name


def _is_recurrent(node: Node) -> bool:
    return node.proto.op_type in (_LAYERS if is_standard(node.proto) else _VENDORS_NODES)


def load(path: Path, max_bytes: int) -> dict[str, LSTM | GRU | RNN]:
    # The layers have a budget of their own, since many nodes may share one constant and each gets a copy.
    budget, layers, place = Budget(max_bytes, "layers"), {}, str(path)
    try:
        model = Model(File(path, Budget(max_bytes, "constants")))
        nodes = list(filter(_is_recurrent, model.nodes))
        with torch.inference_mode(False):  # or the parameters could not be trained
            for name, node in zip(_unique_names(nodes), nodes, strict=True):
                place = f"{path}, {node.proto.op_type} node {name!r}"
                layers[name] = _layer(node, model, budget)
                _warn_of_disputed_defaults(place, node)
        place = str(path)
        omissions = list(left_out(model, dict(zip(layers, nodes, strict=True))))
    except MALFORMED as error:
        raise ValueError(f"onnx.load: {place}: {error}") from error
    for omission in omissions:
        warnings.warn(f"onnx.load: {path}: {omission}", stacklevel=3)
    return layers
