"""Lets plain Python decide, while Dynamo traces, what a graph takes from a module in each call.

If a release of torch lacks what this uses, the graph breaks.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_rnn._imports import when_imported


def with_dynamo(action: Callable[[Any], object]) -> None:
    when_imported("torch._dynamo", action)


def break_graph(reason: str) -> None:
    """For code that Dynamo traces. With `fullgraph=True` its error gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def of_module(choose: Callable[..., Any], attribute: str, module: Any, *arguments: Any) -> tuple[str, Any]:  # noqa: ARG001
    """For code that Dynamo traces. Returns a key, and `getattr(module, attribute)[key]`, guarded like an input.

    `choose(module, *arguments)` runs at once, on fake tensors. It returns the key with the ids of the objects that the
    value depends on, or else a reason, which is then returned with None.
    """
    found = "this torch has no way to put it there", None
    torch._dynamo.comptime.comptime(_replace_found)
    return found


def _replace_found(context: Any) -> None:
    try:
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        tracer.symbolic_locals["found"] = _find(tracer, **tracer.symbolic_locals)
    except (AttributeError, ImportError):
        return


def _find(tracer: Any, choose: Any, attribute: Any, module: Any, arguments: Any, **_: Any) -> Any:
    from torch._dynamo.source import AttrSource, GetItemSource
    from torch._dynamo.variables import TupleVariable, VariableTracker

    def unsupported(reason: str) -> Any:
        return VariableTracker.build(tracer, (reason, None))

    if module.source is None:
        return unsupported("it is made inside the compiled function")
    try:
        examples = torch.utils._pytree.tree_map(_example_of, arguments.as_proxy())
    except NotImplementedError:
        return unsupported("an argument is neither a tensor nor a plain value")
    real = module.value
    with torch.utils._python_dispatch._disable_current_modes():
        chosen = choose.get_function()(real, *examples)
    if isinstance(chosen, str):
        return unsupported(chosen)
    key, watched = chosen
    if _has_pending_change(tracer.output.side_effects, watched | {id(real)}):
        return unsupported("the compiled function changes something that it refers to")
    name = attribute.as_python_constant()
    value = VariableTracker.build(tracer, getattr(real, name)[key], GetItemSource(AttrSource(module.source, name), key))
    return TupleVariable([VariableTracker.build(tracer, key), value])


def _example_of(leaf: Any) -> Any:
    """A symbolic number becomes a guarded constant."""
    if not isinstance(leaf, torch.fx.Proxy):
        return leaf
    example = leaf.node.meta["example_value"]
    return example if isinstance(example, torch.Tensor) else torch.fx.experimental.symbolic_shapes.guard_scalar(example)


def _has_pending_change(effects: Any, watched: set[Any]) -> bool:
    """Dynamo makes its changes only after the graph has run. It does not say which global one is."""
    return any(
        (identity in watched or type(variable).__name__ == "NewGlobalVariable") and effects.is_modified(variable)
        for identity, variable in effects.id_to_variable.items()
    )
