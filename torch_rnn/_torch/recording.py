"""What it takes to watch a cell's operators go by, and to take its arguments apart."""

import contextlib
import copyreg
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from torch_rnn._torch import find, require

_FEATURE = "Scan"
_MODE = find("torch.utils._python_dispatch", "TorchDispatchMode")
_FAKES = (
    find("torch._subclasses.fake_tensor", "FakeTensor"),
    find("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_FAKE_MODE = getattr(find("torch._C", "_TorchDispatchModeKey"), "FAKE", None)
_SIDE_TABLES = {
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"),
    "_non_persistent_buffers_set",
}
DISPATCHING_MODULES = ("torch._library", "torch.overrides", "torch.fx")  # they run around each operator or module
# The methods of a tensor that tell where it lies.
ABOUT_STORAGE = {"storage_offset", "untyped_storage", "storage", "is_set_to", "_is_view", "is_pinned", "is_shared"}
_TREES = find("torch.utils", "_pytree")


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dicts, and the structure."""
    return require(_TREES, "tree_flatten", _FEATURE)(tree)  # type: ignore[no-any-return]


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return require(_TREES, "tree_unflatten", _FEATURE)(leaves, structure)


def kinds_in(structure: Any) -> list[Any]:
    """The classes of a structure's containers, and what torch keeps to put them together."""
    children = structure.children() if hasattr(structure, "children") else structure.children_specs
    return [structure.type, structure.context, *(each for child in children for each in kinds_in(child))]


def can_record() -> bool:
    return _MODE is not None and hasattr(torch._C, "_is_fwd_grad_enabled")


def operator_mode(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which handle(operator, arguments, keywords) runs in place of each of ATen's operators."""

    return _mode_class()(handle)


@functools.cache
def _mode_class() -> Any:
    class Mode(_MODE):  # type: ignore[misc, valid-type]
        def __init__(self, handle: Any) -> None:
            super().__init__()
            self.handle = handle

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first operator would import Dynamo

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handle(operator, args, kwargs or {})

    return Mode


def _is_users_mode(mode: Any) -> bool:
    return not type(mode).__module__.startswith(("torch.", "torch_rnn."))


def users_function_modes() -> tuple[Any, ...]:
    if torch._C._len_torch_function_stack() == 0:
        return ()
    return tuple([each for each in torch.overrides._get_current_function_mode_stack() if _is_users_mode(each)])


def users_operator_modes() -> list[Any]:
    if torch._C._len_torch_dispatch_stack() == 0:
        return []
    return list(filter(_is_users_mode, torch.utils._python_dispatch._get_current_dispatch_mode_stack()))


def is_plain_call() -> bool:
    """Whether no dispatch mode is active, such as that of fake tensors, and no parametrization is cached."""
    return torch._C._len_torch_dispatch_stack() == 0 and not parametrize._cache_enabled


def default_device_modes() -> list[Any]:
    modes = torch.overrides._get_current_function_mode_stack()
    return [each for each in modes if type(each).__module__ == "torch.utils._device"]


def push_modes(function_modes: Sequence[Any], operator_modes: Sequence[Any]) -> None:
    """Without their `__enter__`. The caller restores the stacks."""
    for mode in function_modes:
        torch._C._push_on_torch_function_stack(mode)
    for mode in operator_modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def is_active(function_mode: Any) -> bool:
    return any(each is function_mode for each in torch.overrides._get_current_function_mode_stack())


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """Within a compiled function it would otherwise be offered each frame."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    before = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(before)


@contextlib.contextmanager
def keeping_module_stack() -> Iterator[None]:
    """torch.export notes each module that is entered, and fails later if one has been left by an exception."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    mode = proxies.get_proxy_mode() if hasattr(proxies, "get_proxy_mode") else None  # type: ignore[union-attr]
    stack = getattr(getattr(mode, "tracer", None), "module_stack", {})
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()


def name_of(operator: Any) -> str:
    """Such as "add_" for aten::add_.Tensor. Another library's keeps its namespace."""
    return str(operator._schema.name).removeprefix("aten::")


def qualified_name_of(operator: Any) -> tuple[str, str]:
    """Such as ("aten::add", "Tensor")."""
    return operator._schema.name, operator._schema.overload_name


def public_form_of(operator: Any) -> Any:
    """The same operator under the name that exporters know, if it has two."""
    public = {"_is_all_true": "all", "_is_any_true": "any"}.get(name_of(operator))
    return operator if public is None else getattr(torch.ops.aten, public).default


def written_by(operator: Any) -> list[str]:
    """The names of the arguments that it changes."""
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def returns_view(operator: Any) -> bool:
    return any(each.alias_info and not each.alias_info.is_write for each in operator._schema.returns)


def without_mutation(operator: Any) -> Any:
    """The twin that returns what an operator would write to its first argument or to `out`, or None."""
    names = [each.name for each in operator._schema.arguments if not each.is_out]
    types = [str(each.type) for each in operator._schema.arguments if not each.is_out]
    name = name_of(operator)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet is not None else ():
        twin = getattr(packet, overload)
        if [(each.name, str(each.type)) for each in twin._schema.arguments] == list(zip(names, types, strict=True)):
            return twin
    return None


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place, outside inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def example_shape(value: Any) -> Any:
    """A tensor's shape or one size, with the example's number for each symbol, which stays a symbol."""
    if not isinstance(value, Tensor):
        return value.node.hint if isinstance(value, torch.SymInt) else value
    return tuple(map(example_shape, value.shape)) if is_fake(value) else tuple(value.shape)


def is_in_custom_forward() -> bool:
    """Only `torch.autograd.Function` turns forward-mode AD off, other than inference mode."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_custom(grad_fn: Any) -> bool:
    """Whether a node is of a custom function, in Python or in C++, or of a whole graph of TorchScript."""
    return function_of(grad_fn) is not None or any(
        each in grad_fn.name() for each in ("CppNode", "DifferentiableGraph")
    )


def function_of(grad_fn: Any) -> Any:
    """The `torch.autograd.Function` that made a node, or None."""
    return getattr(grad_fn, "_forward_cls", None)


def custom_nodes_behind(results: Sequence[Tensor], ends: Sequence[Tensor]) -> list[Any]:
    """Those of `torch.autograd.Function`s, in the order in which they ran. It does not look behind the `ends`."""
    waiting: list[Any] = [each.grad_fn for each in results if each.grad_fn is not None]
    seen, found = {None, *(each.grad_fn for each in ends if waiting)}, []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            found += [node] * (function_of(node) is not None)
            waiting += [each for each, _ in node.next_functions]
    return sorted(found, key=lambda node: node._sequence_nr())


def zeros_for(node: Any) -> list[Tensor]:
    """A gradient on the CPU for each output of a custom function."""
    return [torch.zeros(each.shape, dtype=each.dtype) for each in node._input_metadata]


def lacks_derivative(tensor: Tensor) -> bool:
    """Whether a backward pass that reaches the operator which made it will raise."""
    return tensor.grad_fn is not None and tensor.grad_fn.name().endswith("NotImplemented")


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_fake(tensor: Tensor) -> bool:
    """Whether it stands for another in torch.compile or torch.export."""
    return type(tensor) in _FAKES


def is_faking() -> bool:
    """Whether new tensors are fake."""
    return _FAKE_MODE is not None and torch._C._get_dispatch_mode(_FAKE_MODE) is not None


def real_tensors() -> Any:
    """A context in which no trace sees an operator."""
    return require(torch.utils._python_dispatch, "_disable_current_modes", _FEATURE)()


def unseen(device: torch.device) -> Any:
    """The same, unless the device may exist only for fake tensors."""
    return contextlib.nullcontext() if is_faking() and device.type != "cpu" else real_tensors()


def is_batched(tensor: Tensor) -> bool:
    """As a gradient is under `is_grads_batched`."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor))


def wrapper_in(frame: FrameType) -> str | None:
    """The wrapper of modules whose code this is, if it keeps a state that a trace could not undo."""
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("torch.distributed.fsdp."):
        return "FSDP"
    if module.startswith(("torch.nn.parallel.distributed", "torch.distributed._composable.replicate")):
        return "DistributedDataParallel"
    return (
        "torch.compile" if (module, frame.f_code.co_name) == ("torch._dynamo.eval_frame", "compile_wrapper") else None
    )


def has_python_kernel(function: Any) -> bool:
    """Whether it is an operator that may have one, which a `TorchFunctionMode` can follow."""
    is_operator = isinstance(function, torch._ops.OpOverload) and function.namespace not in ("aten", "torch_rnn")
    return is_operator and hasattr(torch.overrides, "redispatch_function")


def is_kernel(frame: FrameType) -> bool:
    """Whether the dispatcher has called it for an operator."""
    return frame.f_back is not None and frame.f_back.f_globals.get("__name__") == "torch._ops"


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def tables_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """All that hold a module's attributes, in the order in which `getattr` looks."""
    tables = [vars(module), *(vars(module).get(name) for name in ("_parameters", "_buffers", "_modules"))]
    return [each for each in tables if isinstance(each, dict)]


def prepare_for_copies(kind: type) -> None:
    """Adds the key to a class's dict that Python would add at the first copy of an instance."""
    getattr(copyreg, "_slotnames", id)(kind)


def side_tables_of(module: torch.nn.Module) -> list[Any]:
    """Those of its own tables that a call does not read, or that change only together with its forward hooks."""
    return [each for name, each in vars(module).items() if name in _SIDE_TABLES]


def refresh_weight_list(layer: torch.nn.RNNBase) -> None:
    """As its next call would, if a weight has been replaced."""
    getattr(layer, "_update_flat_weights", lambda: None)()


def global_hooks() -> list[dict[Any, Any]]:
    """The tables of the hooks around any module's call. torch 2.11's export leaves a hook of another kind behind."""
    tables, kinds = vars(torch.nn.modules.module), ("_global_forward", "_global_backward")
    return [table for name, table in tables.items() if name.startswith(kinds)]


def is_bare_leaf(tensor: Tensor) -> bool:
    """Whether `torch.autograd.grad` can take its gradient and run none of the user's hooks."""
    return tensor.is_leaf and not tensor._backward_hooks


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that no value can be read."""
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def may_round_products(device: torch.device) -> bool:
    """Whether float32 products may use TF32 or bfloat16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return getattr(getattr(backend, "matmul", None), "fp32_precision", "none") in ("tf32", "bf16")


def is_torchs_cache(names: dict[str, Any], name: str) -> bool:
    """Whether a global is a table that torch fills as a step runs, and that is not to be watched.

    Each `parametrize.cached()` has a new one, so `cached_weights_of` looks into whichever is there. That of
    `kl_divergence` holds only what its registry, which is watched, has answered.
    """
    is_of_kl = name == "_KL_MEMOIZE" and names.get("__name__") == "torch.distributions.kl"
    return is_of_kl or (names is vars(parametrize) and name == "_cache")


def is_torchs_link(attributes: dict[str, Any], name: Any) -> bool:
    """Whether it is a transform's weak reference to its inverse, which torch makes anew if it is missing."""
    return type(name) is str and name == "_inv" and "_cache_size" in attributes


def _cached_weight(module: torch.nn.Module, name: str) -> Tensor | None:
    return parametrize._cache.get((id(module), name))


def _cache_weight(module: torch.nn.Module, name: str, weight: Tensor | None) -> None:
    parametrize._cache[id(module), name] = weight


def cached_weights_of(module: torch.nn.Module) -> list[tuple[str, Any, Any]]:
    """For each parametrised tensor its name, and how to read and to write what `parametrize.cached()` holds of it."""
    table = vars(module).get("_modules")
    names = table.get("parametrizations") or () if isinstance(table, dict) else ()
    return [
        (name, functools.partial(_cached_weight, module, name), functools.partial(_cache_weight, module, name))
        for name in names
    ]


def fill_cached_weights(cell: Any) -> None:
    """Under `parametrize.cached()`, as the cell's first step would."""
    if parametrize._cache_enabled and isinstance(cell := getattr(cell, "__self__", cell), torch.nn.Module):
        for module in cell.modules():
            for name, _, _ in cached_weights_of(module):
                getattr(module, name)


def assert_later(condition: Tensor, message: str) -> None:
    """It does not wait for a GPU, and a traced graph keeps it."""
    torch._assert_async(condition, message)
