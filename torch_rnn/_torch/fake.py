"""Lets fake CUDA tensors meet `lengths` and `batch_sizes` on the CPU, as real ones do.

Around a shape function, FakeTensorMode insists that all arguments share one device. No C++ kernel can waive that.
"""

from typing import Any

import torch

from torch_rnn._torch import find, require, warn_of_missing

_FEATURE = "tracing a call on CUDA whose lengths or batch_sizes are on the CPU"
_ON_THE_HOST = ("lengths", "batch_sizes")


def _on_one_device(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    names = [argument.name for argument in require(operator, "_schema", _FEATURE).arguments]
    given = dict(zip(names, args, strict=False))
    first = given["input"] if "input" in given else given["inputs"][0]
    for name in _ON_THE_HOST:
        if given.get(name) is not None and given[name].is_cpu and first.is_cuda:
            with mode:
                given[name] = given[name].to(first.device)
    return mode.__torch_dispatch__(operator, types, tuple(given.values()), kwargs)


def register() -> None:
    if (mode := find("torch._subclasses.fake_tensor", "FakeTensorMode")) is None:
        warn_of_missing("FakeTensorMode", _FEATURE, with_module="torch._dynamo")
        return
    for name in ("torch_rnn::_scan", "torch_rnn::_scan_step"):
        for form in ("", "_and_save", "_backward"):
            torch.library.register_torch_dispatch(name + form, mode, _on_one_device)
