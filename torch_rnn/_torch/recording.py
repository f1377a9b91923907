"""What it takes to watch a cell's operators go by, and to take its arguments apart."""

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torch_rnn._torch import find, require

_FEATURE = "Scan"
_MODE = find("torch.utils._python_dispatch", "TorchDispatchMode")
_FAKES = (
    find("torch._subclasses.fake_tensor", "FakeTensor"),
    find("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_FAKE_MODE = getattr(find("torch._C", "_TorchDispatchModeKey"), "FAKE", None)
_TREES = find("torch.utils", "_pytree")


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dicts, and the structure."""
    return require(_TREES, "tree_flatten", _FEATURE)(tree)  # type: ignore[no-any-return]


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return require(_TREES, "tree_unflatten", _FEATURE)(leaves, structure)


def can_record() -> bool:
    return _MODE is not None and hasattr(torch._C, "_is_fwd_grad_enabled")


def operator_mode(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which handle(operator, arguments, keywords) runs in place of each of ATen's operators."""

    class Mode(_MODE):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first operator would import Dynamo

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(operator, args, kwargs or {})

    return Mode()


def name_of(operator: Any) -> str:
    """Such as "add_" for aten::add_.Tensor. Another library's keeps its namespace."""
    return str(operator._schema.name).removeprefix("aten::")


def bind(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its name, in the schema's order."""
    given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | keywords
    return {each.name: given.get(each.name, each.default_value) for each in operator._schema.arguments}


def written_by(operator: Any) -> list[str]:
    """The names of the arguments that it changes."""
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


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
    module = frame.f_globals["__name__"]
    if module.startswith("torch.distributed.fsdp."):
        return "FSDP"
    if module.startswith(("torch.nn.parallel.distributed", "torch.distributed._composable.replicate")):
        return "DistributedDataParallel"
    return (
        "torch.compile" if (module, frame.f_code.co_name) == ("torch._dynamo.eval_frame", "compile_wrapper") else None
    )


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def refresh_weight_list(layer: torch.nn.RNNBase) -> None:
    """As its next call would, if a weight has been replaced."""
    getattr(layer, "_update_flat_weights", lambda: None)()


def global_hooks() -> list[dict[Any, Any]]:
    """The tables of the hooks that all modules share."""
    tables = vars(torch.nn.modules.module)
    return [table for name, table in tables.items() if name.startswith("_global_") and isinstance(table, dict)]
