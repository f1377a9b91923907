"""Which nodes the engine computes, and which torch does, for all steps at once, before or after the scan."""

import torch

from torch_rnn._scan.graph import (
    Columns,
    Custom,
    Gradient,
    Graph,
    Level,
    Node,
    Opaque,
    Pointwise,
    Product,
    Reduction,
    Source,
    Unsupported,
    Weight,
    closure,
)
from torch_rnn._scan.lowering.calls import CALLABLE, MOST_CALLED, is_callable, name_in_text
from torch_rnn._scan.lowering.decompositions import OF_BOOLS, OPERATORS
from torch_rnn._scan.lowering.integers import INTEGER_OPERATORS, MOST_EXPONENT, MOST_SUMMED
from torch_rnn._scan.lowering.words import is_integer


def operator_name(node: Pointwise) -> str:
    return OF_BOOLS.get(node.name, node.name) if node.dtype == torch.bool else node.name


def _engine_has(node: Node) -> bool:
    if isinstance(node, Pointwise) and node.name != "_to_copy":
        if not is_integer(node.dtype):
            return operator_name(node) in OPERATORS
        exponent = node.arguments.get("exponent", 0)
        return node.name in INTEGER_OPERATORS and isinstance(exponent, int) and 0 <= exponent <= MOST_EXPONENT
    if isinstance(node, Reduction) and is_integer(node.dtype) and node.name in ("sum", "cumsum"):
        return len(node.operands[0]) // node.groups <= MOST_SUMMED
    return not isinstance(node, Opaque) and not (isinstance(node, Product) and is_integer(node.dtype))


def _is_look_up_of_input(node: Node) -> bool:
    """A plan does that by itself."""
    return node.name == "embedding" and node.level < Level.STATE


def unfused_state(name: str, where: str, *, is_too_wide: bool = False) -> Unsupported:
    why = f"is fused up to {MOST_CALLED} numbers in a row" if is_too_wide else "is not among the fused operations"
    return Unsupported(f"the next state depends on {name}, which {why}", where)


class Placement:
    def __init__(self, graph: Graph, calls_all: bool = False) -> None:
        """The engine calls ATen only for what the next state needs, unless it `calls_all` that it can."""
        self.graph = graph
        self.before: set[Node] = set()  # the engine takes these as inputs, if it needs them
        self.after: dict[Node, Node] = {}  # each with the node that keeps it out of the engine
        derivatives = self._derivatives = set[Node]()  # these need a custom derivative's gradient
        nodes = graph.ancestors(*graph.next_states, *graph.outputs, *(each.columns for each in graph.assertions))
        self._has_float64 = any(node.dtype == torch.float64 and node.level == Level.STATE for node in nodes)
        feeding = {node for node in graph.ancestors(*graph.next_states) if node.level == Level.STATE}
        made = {id(node.arguments) for node in feeding if isinstance(node, Opaque)}  # so other results come for free
        feeding |= {node for node in nodes if isinstance(node, Opaque) and id(node.arguments) in made}
        if any(node.name == "matmul" for node in feeding):  # or the engine would write out a matrix for each token
            feeding |= {node for node in nodes if node.name == "matmul"}
        feeding |= {node for node in nodes if calls_all and not _is_look_up_of_input(node)}
        self.calls = {node for node in feeding if isinstance(node, Opaque) and is_callable(graph, node)}
        for node in nodes:
            used = graph.used_by(node)
            if isinstance(node, Gradient) or (not isinstance(node, Custom) and derivatives.intersection(used)):
                derivatives.add(node)
                if not _engine_has(node) or is_integer(node.dtype):
                    raise Unsupported(
                        f"{node.name}, in a custom backward, is not among the fused operations", node.where
                    )
            elif isinstance(node, Weight) or (isinstance(node, Source) and node.level == Level.STATE):
                continue
            elif node.level < Level.STATE:
                if self._is_for_torch(node):
                    self.before.add(node)
                continue
            if cause := next(
                (self.after[each] for each in used if each in self.after), None if self._is_in_engine(node) else node
            ):
                self.after[node] = cause
        for node in graph.nodes_in(*graph.next_states):
            if cause := self.after.get(node):
                is_known = isinstance(cause, Opaque) and name_in_text(cause.operator) in CALLABLE
                is_too_wide = is_known and max(cause.width, *map(len, cause.operands)) > MOST_CALLED
                raise unfused_state(cause.name, cause.where, is_too_wide=is_too_wide)
        self.assertions = [each for each in graph.assertions if each.node not in self.after]
        self.late_assertions = [each for each in graph.assertions if each.node in self.after]  # torch computes these

    def _is_in_engine(self, node: Node) -> bool:
        return node in self.calls or _engine_has(node)

    def _is_for_torch(self, node: Node) -> bool:
        """Of a node that needs no state. It keeps its own dtype there, and its gradient arrives in one piece."""
        dtypes = [each.dtype for each in [node, *self.graph.nodes_in(*node.operands)]]
        return (
            isinstance(node, Source)
            or node.level == Level.CONTEXT
            or not self._is_in_engine(node)
            or any(map(is_integer, dtypes))
            or (torch.float64 in dtypes and not self._has_float64)
            or (isinstance(node, Custom) and not node.is_linear)
        )

    def is_of_torch(self, output: Columns) -> bool:
        return (
            any(node in self.after for node in self.graph.nodes_in(output)) or self.graph.level_of(output) < Level.STATE
        )

    def engine_outputs(self) -> list[Columns]:
        """The cell's outputs that it computes, and the nodes that torch goes on from."""
        outputs = [each for each in self.graph.outputs if not self.is_of_torch(each)]
        needed = self.graph.nodes_in(*filter(self.is_of_torch, self.graph.outputs))
        # A custom function of torch's takes its whole backward along.
        late = closure(self.after, lambda node: self._derivatives.intersection(self.graph.used_by(node)))
        needed += [each for node in self.graph.nodes if node in late for each in self.graph.used_by(node)]
        outputs += [node.columns for node in needed if node.level == Level.STATE and node not in late]
        return list(dict.fromkeys(outputs)) or [self.graph.next_states[0]]

    def engine_dtype(self) -> torch.dtype:
        """The narrowest that holds every value which the engine takes, computes or gives.

        Integers and calls of ATen need float32.
        """
        graph, kinds = self.graph, set[torch.dtype]()
        roots = *graph.next_states, *self.engine_outputs(), *(each.columns for each in self.assertions)

        def operands_of(node: Node) -> list[Node]:
            return [] if node in self.before else graph.used_by(node) + graph.weights_of(node)

        for node in closure([*graph.states(), *graph.nodes_in(*roots)], operands_of):
            if node.dtype != torch.bool and not (isinstance(node, Weight) and node.constant is not None):
                kinds.add(node.dtype if node.dtype.is_floating_point else torch.float32)
        kinds |= {torch.float32} if self.calls - self.before and torch.float64 not in kinds else set()
        return kinds.pop() if len(kinds) == 1 else torch.float64 if torch.float64 in kinds else torch.float32
