"""Makes each call one node under `torch.fx.symbolic_trace`, which would otherwise step into our modules.

Only when the graph runs is it known whether an input is packed, or a state absent.
"""

from collections.abc import Callable
from typing import Any

from torch import compiler, nn
from torch.fx import Proxy, Tracer
from torch.fx.node import map_aggregate

from torch_rnn._torch.modules import PLAIN_CALL, forward_hooks, has_global_forward_hooks


def is_tracing() -> bool:
    """Whether a Proxy is worth looking for. The tracer patches Module.__call__; its own flag takes 0.7 µs to read."""
    return nn.Module.__call__ is not PLAIN_CALL and not compiler.is_compiling()


def _tracer_of(*values: Any) -> Any:
    """The tracer of a Proxy among the nested values, or None."""
    leaves: list[Any] = []
    map_aggregate(values, leaves.append)
    return next((leaf.tracer for leaf in leaves if isinstance(leaf, Proxy)), None)


def _module_tracer(module: Any, *arguments: Any) -> Any:
    """With constant arguments, only the weights lead to the tracer. None if `module` is not part of what it traces."""
    tracer = _tracer_of(arguments) or _tracer_of(module._weights())
    return tracer if isinstance(tracer, Tracer) and module in tracer.root.modules() else None


def record(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """None if no argument is symbolic, so that the call can simply run."""
    tracer = _tracer_of(arguments, keywords)
    return tracer and tracer.create_proxy("call_function", function, arguments, keywords)


def record_module(module: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Records a call of `module` in place of `forward`, which the tracer has just reached, or else returns None.

    On its way there the tracer has recorded any hooks and any subclass's forward, and those must not run twice.
    """
    has_hooks = any(forward_hooks(module, "torch.fx")) or has_global_forward_hooks("torch.fx")
    if getattr(module.forward, "__func__", None) is not forward or has_hooks:
        return None
    tracer = _module_tracer(module, arguments, keywords)
    if tracer is None or tracer.root is module:
        return None
    given = {name: value for name, value in keywords.items() if value is not None and value is not False}
    return tracer.create_proxy("call_module", tracer.path_of_module(module), arguments, given)


def training_flag(module: Any, input: Any) -> Any:
    """`module.training` as the graph reads it when it runs, so that train() and eval() work after tracing."""
    if (tracer := _module_tracer(module, input)) is None:
        return module.training
    anchor = input if isinstance(input, Proxy) else module._weights()
    return _read_mode(tracer, tracer.path_of_module(module), anchor)


def _read_mode(tracer: Any, path: str, anchor: Any) -> Any:
    flag = tracer.create_proxy("get_attr", f"{path}.training".removeprefix("."), (), {})
    return tracer.create_proxy("call_function", _mode_at, (flag, path, anchor), {})


def _mode_at(flag: bool, path: str, anchor: Any) -> Any:
    """`flag`, read from the module at `path`. A graph is traced again when it is unpickled, which would fix a bool."""
    tracer = _tracer_of(anchor) if is_tracing() else None
    if isinstance(tracer, Tracer) and getattr(dict(tracer.root.named_modules()).get(path), "training", None) is flag:
        return _read_mode(tracer, path, anchor)
    return flag
