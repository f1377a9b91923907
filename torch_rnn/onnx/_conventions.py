"""How ONNX's recurrent nodes order their gates and spell their activations, for export and for `load`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# For each of ONNX's gates, torch.nn's index of it, and the reverse.
TO_ONNX = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}
FROM_ONNX = {cell: tuple(map(order.index, range(len(order)))) for cell, order in TO_ONNX.items()}
PEEPHOLE_ORDER = (0, 2, 1)  # between i, f, o and i, o, f, either way

STANDARD_ACTIVATIONS = {"lstm": ("Sigmoid", "Tanh", "Tanh"), "gru": ("Sigmoid", "Tanh"), "rnn": ("Tanh",)}
QUEUES = ("activation_alpha", "activation_beta")
# Each function with its default alpha and beta, as far as it takes them. csrc/cells/rules.cpp has the same.
FUNCTIONS: dict[str, tuple[float, ...]] = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Softsign": (),
    "Softplus": (),
    "Affine": (1.0, 0.0),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "ScaledTanh": (1.0, 1.0),
    "HardSigmoid": (0.2, 0.5),
    "Elu": (1.0,),
}
_SPELLINGS = {name.lower(): name for name in FUNCTIONS}


class Activation(NamedTuple):
    name: str
    numbers: tuple[float, ...]  # all that the function takes


def reordered(tensor: Tensor, order: Sequence[int], hidden: int) -> Tensor:
    """Rearranges the blocks of `hidden` rows."""
    return tensor if len(order) == 1 else torch.cat([tensor[gate * hidden : (gate + 1) * hidden] for gate in order])


def activations_from_text(text: str) -> list[Activation]:
    """Reads the operators' spelling, which they have checked."""
    activations = []
    for written, listed in re.findall(r"(\w+)\s*(?:\(([^)]*)\))?", text):
        name, given = _SPELLINGS[written.lower()], tuple(map(float, listed.split(","))) if listed else ()
        activations.append(Activation(name, given + FUNCTIONS[name][len(given) :]))
    return activations


def activations_from_attributes(cell: str, attributes: Mapping[str, Any]) -> list[Activation]:
    """Reads a node's attributes, which the operators have checked. Empty if they name none."""
    names = [_SPELLINGS[name.lower()] for name in attributes.get("activations") or ()]
    if cell == "rnn" and attributes.get("direction") != "bidirectional":
        names = names[:1]  # the specification's default names two, whatever the direction
    queues = [iter(attributes.get(queue) or ()) for queue in QUEUES]
    return [
        Activation(name, tuple(float(next(queues[which], default)) for which, default in enumerate(FUNCTIONS[name])))
        for name in names
    ]


def activation_attributes(cell: str, activations: Sequence[Activation], directions: int) -> dict[str, Any]:
    """Spells out every direction and every number, because runtimes disagree on the defaults."""
    if not activations:
        return {}
    if len(activations) == len(STANDARD_ACTIVATIONS[cell]):
        activations = list(activations) * directions
    attributes: dict[str, Any] = {"activations": [each.name for each in activations]}
    for which, queue in enumerate(QUEUES):
        if numbers := [each.numbers[which] for each in activations if len(each.numbers) > which]:
            # ONNX Runtime's RNN indexes these by direction. A repeated number means the same there and in a queue.
            attributes[queue] = numbers * directions if cell == "rnn" and len(numbers) == 1 else numbers
    return attributes
