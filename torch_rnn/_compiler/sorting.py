"""Which nodes the engine computes, and which torch does, for all steps at once, before or after the scan."""

import torch

from torch_rnn._compiler.graph import (
    Columns,
    Custom,
    Gradient,
    Graph,
    Level,
    Node,
    Opaque,
    Pointwise,
    Refusal,
    Source,
    Weight,
)
from torch_rnn._compiler.pointwise import OF_BOOLS, OPERATORS


def operator_name(node: Pointwise) -> str:
    return OF_BOOLS.get(node.name, node.name) if node.dtype == torch.bool else node.name


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def _engine_has(node: Node) -> bool:
    if is_integer(node.dtype) and node.dtype.itemsize < 4:
        return False  # its arithmetic wraps round
    if isinstance(node, Pointwise):
        return node.name == "_to_copy" or operator_name(node) in OPERATORS
    return not isinstance(node, Opaque)


class Sorting:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.before: set[Node] = set()  # the engine takes these as inputs, if it needs them
        self.after: dict[Node, Node] = {}  # each with the node that keeps it out of the engine
        derivatives: set[Node] = set()  # these need a custom derivative's gradient
        for node in graph.ancestors(*graph.next_states, *graph.outputs):
            used = graph.used_by(node)
            if isinstance(node, Gradient) or (not isinstance(node, Custom) and derivatives.intersection(used)):
                derivatives.add(node)
                if not _engine_has(node):
                    raise Refusal(f"{node.name}, in a custom backward, is not among the fused operations", node.where)
            elif isinstance(node, Weight) or (isinstance(node, Source) and node.level == Level.STATE):
                continue
            elif node.level < Level.STATE:
                if (
                    isinstance(node, Source)
                    or node.level == Level.CONTEXT
                    or not _engine_has(node)
                    or self._has_integers(node)
                ):
                    self.before.add(node)
                continue
            if obstacle := next(
                (self.after[each] for each in used if each in self.after), None if _engine_has(node) else node
            ):
                self.after[node] = obstacle
        for node in graph.nodes_in(*graph.next_states):
            if obstacle := self.after.get(node):
                raise Refusal(
                    f"the next state depends on {obstacle.name}, which is not among the fused operations",
                    obstacle.where,
                )

    def _has_integers(self, node: Node) -> bool:
        """The caller's may be too large for a float."""
        return any(is_integer(each.dtype) for each in [node, *self.graph.nodes_in(*node.operands)])

    def is_of_torch(self, output: Columns) -> bool:
        return (
            any(node in self.after for node in self.graph.nodes_in(output)) or self.graph.level_of(output) < Level.STATE
        )

    def engine_outputs(self) -> list[Columns]:
        """The cell's outputs that it computes, and the nodes that torch goes on from."""
        outputs = [each for each in self.graph.outputs if not self.is_of_torch(each)]
        needed = self.graph.nodes_in(*filter(self.is_of_torch, self.graph.outputs))
        needed += [each for node in self.after for each in self.graph.used_by(node)]
        outputs += [node.columns for node in needed if node.level == Level.STATE and node not in self.after]
        return list(dict.fromkeys(outputs)) or [self.graph.next_states[0]]
