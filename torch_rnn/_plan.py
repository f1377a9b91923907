"""Frozen layers and scans for inference and streaming. A call runs in C++, but for a cell's `TorchShare`."""

import operator
import os
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torch_rnn import _C, _freezing, _options
from torch_rnn._calls import Lengths, lengths_tensor
from torch_rnn._module import OperatorModule
from torch_rnn._plan_notes import Notes
from torch_rnn._scan_plan import FrozenScan
from torch_rnn._stack import Stack
from torch_rnn.scan import Scan


class Stream:
    """Carries the state of a full batch from call to call. `Plan.stream` makes one; it serves one thread at a time."""

    def __init__(self, native: _C.Stream) -> None:
        self._native = native

    def __copy__(self, _memo: object = None) -> "Stream":
        """A stream that goes on from the same state by itself."""
        return Stream(self._native.fork())

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a Stream cannot be pickled; store its plan and its state")

    def __call__(self, input: Any, *, mask: Tensor | None = None, reset: Tensor | None = None, out: Any = None) -> Any:
        """Takes a frame [batch, features] or some steps, and returns their output.

        Args:
            mask: a flag for each row of a frame, or for each step and row. Where it is false nothing is computed: the
                state stays, and the output is zero.
            reset: shaped like `mask`. Where it is true the row starts again from the initial state.
        """
        return _C.run_stream(self._native, input, mask, reset, out)

    @property
    def state(self) -> Any:
        """A copy of the state, shaped as the layer's or the cell's. Its floats are at least float32. It may be set."""
        return self._native.state()

    @state.setter
    def state(self, state: Any) -> None:
        self._native.set_state(state)

    def reset(self, rows: Any = None) -> None:
        """Gives the initial state to these rows, named by indices or by a bool mask, or to all rows."""
        self._native.reset(lengths_tensor(rows, "rows"))


class Plan:
    """A layer or a scan in eval mode, with a frozen and packed copy of its weights. Many threads may share one.

    Args:
        layer: a layer of torch_rnn, a cell, which counts as a stack of one, or a `Scan`.
        batch_size: the most rows of a run, and the rows of a stream.
        max_steps: the most steps of one call.
        dtype: float16 or bfloat16 stores a float32 layer's matrices in 16 bits. On the CPU, int8 stores and multiplies
            them in 8. Inputs, states and results stay float32.
        example: for a `Scan`, the arguments of a call, `(x, state, *context)`. The context is frozen too.
    """

    _obstacle: str | None = None  # to storing it
    _share_bytes = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _for_another_process)

    def __init__(
        self,
        layer: nn.Module,
        batch_size: int = 1,
        max_steps: int = 1,
        dtype: torch.dtype | None = None,
        *,
        example: tuple[Any, ...] | None = None,
    ) -> None:
        if not isinstance(layer, (OperatorModule, Scan, Stack)):
            name = f"{type(layer).__module__}.{type(layer).__name__}"
            raise TypeError(f"Plan: layer must be a layer or a cell of torch_rnn (see convert), or a Scan, got {name}")
        if example is not None and not isinstance(layer, Scan):
            raise TypeError(f"Plan: only a Scan takes an example, got one for a {type(layer).__name__}")
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"Plan: dtype must be a torch.dtype or None, got {dtype!r}")
        for name, value in {"batch_size": batch_size, "max_steps": max_steps}.items():
            if _options.as_int("Plan", name, value).bit_length() > 63:
                raise ValueError(f"Plan: {name} is out of range, got {value}")
        limits = operator.index(batch_size), operator.index(max_steps), dtype
        _freezing.refuse_code_around_recurrence(layer)
        with _freezing.as_in_inference(layer):
            if isinstance(layer, OperatorModule):
                self._native = _C.Plan.of_layer(_freezing.options_of(layer), _freezing.weights_of(layer), *limits)
                examples = None
            else:
                frozen = FrozenScan(layer, example, limits[0])
                self._native, self._obstacle, examples = frozen.native(*limits), frozen.obstacle, frozen.examples
                self._share_bytes = frozen.share.bytes if frozen.share else 0
        cell = [getattr(layer.cell, "__name__", type(layer.cell).__name__)] if isinstance(layer, Scan) else []
        arguments = ", ".join(filter(None, [*cell, layer.extra_repr()]))
        description = f"{type(layer).__name__}({arguments}), batch_size={batch_size}, max_steps={max_steps}"
        self._notes = Notes(description + f", dtype={dtype}" * (dtype is not None), examples)

    def run(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Lengths = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        out: Any = None,
    ) -> tuple[Any, Any]:
        """Returns `output, state` as the layer does, and keeps nothing. An input without the steps' axis is a frame."""
        return self._native.run(input, hx, None if lengths is None else lengths_tensor(lengths), mask, reset, out)

    def stream(self) -> Stream:
        """A new stream, with its own scratch. It starts from the cell's `initial_state`, or else from zeros."""
        return Stream(self._native.stream())

    @property
    def backend(self) -> str:
        """The backend that the fixed rule, or the layer's option, gives the largest call."""
        return self._native.backend()

    @property
    def persistent_bytes(self) -> int:
        """The size of the frozen weights."""
        return self._native.persistent_bytes() + self._share_bytes

    @property
    def temporary_bytes(self) -> int:
        """The most scratch that a call uses, and that each stream owns. 0 where torch's allocator supplies it."""
        return self._native.temporary_bytes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `Plan.load` reads on any machine, in Python or in C++. A failure keeps the old file."""
        _C.Plan.write_file(os.fsencode(path), self._to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Plan":
        """Reads a file of `save`, or one of `torch.save` that holds one plan. It runs no code from the file."""
        plan = cls.__new__(cls)
        plan._take_bytes(_C.Plan.read_file(os.fsencode(path)), torch.device(device))
        return plan

    def _to_bytes(self) -> Tensor:
        if self._obstacle is not None:
            raise TypeError(
                f"Plan: this plan cannot be stored, because {self._obstacle}. "
                "Store the scan, or move that out of the cell"
            )
        return self._native.to_bytes(self._notes.text())

    def _take_bytes(self, stored: Tensor, device: torch.device) -> None:
        def examples_from(text: bytes | None) -> Any:
            self._notes = Notes.read(text)
            return self._notes.examples

        self._native = _C.Plan.of_bytes(stored, device, examples_from)

    def __getstate__(self) -> dict[str, Tensor]:
        """On the plan's device, so that `map_location` moves a plan as it does a tensor."""
        return {"bytes": self._to_bytes().to(self._native.device())}

    def __setstate__(self, state: Any) -> None:
        if not (isinstance(state, dict) and type(stored := state.get("bytes")) is Tensor):
            raise ValueError("Plan: this pickle holds no stored plan")
        self._take_bytes(stored, stored.device)

    def __copy__(self, _memo: object = None) -> "Plan":
        return self  # it never changes

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"Plan({self._notes.description})"


def _for_another_process(plan: Plan) -> tuple[Any, ...]:
    """As plain bytes. A tensor would go as shared memory, which is freed before a new process can open it."""
    stored = plan._to_bytes()
    content = bytearray(len(stored))
    torch.frombuffer(content, dtype=torch.uint8).copy_(stored)
    return _from_another_process, (type(plan), content, plan._native.device())


def _from_another_process(kind: type[Plan], content: bytearray, device: torch.device) -> Plan:
    plan = kind.__new__(kind)
    plan._take_bytes(torch.frombuffer(content, dtype=torch.uint8), device)
    return plan


ForkingPickler.register(Plan, _for_another_process)
torch.serialization.add_safe_globals([Plan])
