"""Runs any cell that is written in Python over a sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_rnn._calls import Lengths, exporter
from torch_rnn._layers.options import changed_in
from torch_rnn._scan import call, dynamo
from torch_rnn._scan.cache import TraceCache
from torch_rnn._scan.isolation import is_examining

__all__ = ["Scan"]


class Scan(nn.Module):
    """`y, state = Scan(cell)(x, state, *context)` gives what a loop of `y_t, state = cell(x_t, state, *context)` gives.

    The cell, which is held as `cell`, is traced and fused. One that cannot be runs as that loop, with a warning, and
    `torch_rnn.explain` says why. docs/cells.md introduces the arguments and lists what is fused. The finer points
    follow.

    Operations:

    - A custom function's backward must be pointwise, except for the `sum` of a weight's gradient. One that is applied
      to weights alone may have any backward that is linear in the gradient.
    - Integers may pass through sums, differences, products, quotients, remainders, constant powers, comparisons,
      `where`, `clamp`, casts, `sum`, `cumsum`, maxima and `argmax`, but not through shifts of bits.
    - An index that is out of range for an embedding, `one_hot`, `gather` or `scatter` raises when the steps have run.
    - A check may use `all`, `any`, `equal`, `allclose`, or a bound on `max` or `min`, if its other branch only raises.
      It is read once after the steps, which waits for a GPU. If it has failed, the loop runs and raises the cell's own
      error. A compiled or exported graph raises a RuntimeError instead, and a plan may raise an IndexError.
    - An `if` on the cell's own tensors is evaluated in each call. `torch.export` hides their values, and refuses it.
    - `FlopCounterMode` does not count the products that the engine runs.
    - `recompute` does not reduce what torch saves for its share of the work, which `explain` lists. In training it
      raises with `backend="loop"`, and warns if "auto" falls back to the loop.
    - A scan supports `deepcopy`, pickle, `.to()`, the meta device and activation checkpointing.

    States and arguments:

    - The first call of a kind takes up to ten steps on copies, to see when the state settles and where its rows are.
    - An attribute, or an item of a dict or a list, that each step assigns is a state. A `nonlocal` is not.
    - A tensor with rows that the cell holds, or stores in its first steps, counts as context. If it is a parameter, or
      goes straight to a custom function, the cell is a loop.
    - A state that the step changes in place, returns as itself and keeps out of its output is fused. The caller's
      tensor then holds its last value, except with lengths, masks or resets.
    - Lengths, masks and resets act on the tensors with rows. A row that starts late starts from the first state, also
      from `None`, unless the rows share a value that changes: that raises. Python values advance in every step.
    - Sums and means over the rows, also those of `mse_loss`, `l1_loss` and `cross_entropy`, leave out the rows that
      skip a step. A step that no row takes changes no tensor. A reset leaves tensors without rows as they are.
    - A counter is traced as a float64 tensor. It may index the cell's own tensors, but `if n > 0` or `math.sqrt(n)`
      makes the cell a loop. An integer
      may only add constants or wrap round. Reading its last value waits for a GPU.
    - With `batch_first`, an input [T] keeps its shape, and the outputs are [B, T, ...] wherever the cell has its rows.
    - A compiled graph breaks at a call with `steps`, with a state that changes its form, with a tensor that does not
      begin with the batch, or with a cell that holds rows. A plan takes shared context, and `dynamo=False` none of
      these. The default ONNX exporter refuses only attributes that are assigned, several packed inputs, held tensors
      of a dynamic size, and shared values that change with the step.

    Each value keeps its own dtype, also in plans and in ONNX files:

    - Integers and bools are exact, and wrap round as torch's do. A counter leaves a float32 cell in float32.
    - Integer or float64 work that needs no state is done by torch before the steps, in that dtype. So `(t -
      t_before).float()` of two float64 inputs loses nothing.
    - float32 values beside a float64 state are computed in float64, and rounded after each operation.
    - float16 and bfloat16 values, also under autocast, are computed in float32. They are rounded where the cell casts
      them and where they leave the scan, so they are more accurate than the loop's.
    - On the CPU a denormal number may count as zero, but not in a step with a logarithm, a power, a quotient or a
      comparison, which could tell the difference.

    Results that the loss does not use give no gradient, as in the loop. A head whose output is only logged keeps
    `grad=None`, and an infinite slope in it reaches no other weight. The first such backward pass repeats the forward
    pass. If an unused part has made a gradient NaN, the pass is repeated without that part, or else as a loop. Looking
    for that NaN waits for a GPU, and a graph cannot do it. A compiled graph leaves out the parts that no step's
    gradient reaches, and a CUDA graph leaves out none, so there an infinite slope in what remains gives a NaN gradient.
    All steps are one node of autograd's graph. So the hooks of an unused parameter run with `None`, no output depends
    on the returned state, and no tensor that the steps have read may be changed in place before backward.
    Where torch has no derivative, as for `h // 2` of floats, a backward pass that reaches the operation raises torch's
    error.

    The trace runs in your thread, with your locks, thread-local variables and `TorchFunctionMode`s. It runs on the CPU,
    but the cell sees the call's device, and what other threads do to the cell meanwhile stays. The comparison with the
    cell is repeated for arguments with another memory layout or aliasing, and in every call under your own
    `TorchDispatchMode`. Where tensors have no values, as in compiling, exporting, on the meta device or in CUDA graph
    capture, it uses made-up ones, and the next call with real data repeats it. Of a library's object, such as a
    scheduler, only the attributes that the code names are checked for changes. A read that cannot be checked, such as a
    call of `ctypes`, makes the cell a loop. Calls with and without grad mode have separate traces.

    A new closure, scan, copy or replica reuses a trace if all that its step reads is alike. Of an `nn.Module`, that is
    the attributes that the step's code names. A cell that names `id` or `hash` shares no trace, and an object of a
    compiled class must be the same object. A float or an int in an attribute, a closure, a dict or a list becomes an
    argument after its first change, unless it is zero or the cell needs Python's own number. It may meet arithmetic,
    comparisons, `where`, `clamp` and `gumbel_softmax`, but not `math.exp`, a dropout or a test of types. After eight
    traces that later calls have not paid for, `backend="auto"` runs the loop, and tries again ever more rarely.

    A plan or a graph with a dynamic batch serves a range of batch sizes if the cell uses sizes only as shapes,
    including their sums, multiples and exact quotients. The cell may also compare a size, or slice the batch, if the
    outcome is the same in the whole range. Any other use, such as `len(h) % 7`, `int(h.size(0))` or `squeeze()` of one
    row, fixes the size, so an export with a dynamic batch fails. A plan for up to about 1,000 rows first tries each
    size, and serves all if none differs. The backward of a custom function counts as part of the cell, and an exported
    graph's range includes a single row.

    A cell depends on its tensors' layout if it calls `is_contiguous()`, `stride()` or `as_strided`, or changes in place
    what `contiguous()` or `reshape` may have copied. It depends on their identity if it uses `is`, `id` or a set of
    tensors. An `is` does not count if one side is a constant, or names a class, a function, a module or a plain value.
    """

    def __init__(
        self,
        cell: Callable[..., Any],
        batch_first: bool = False,
        reverse: bool = False,
        backend: str = "auto",
        *,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        if not callable(cell):
            raise TypeError(f"Scan: cell must be a module or another callable, got {type(cell).__name__}")
        self.cell, self.batch_first, self.reverse, self.backend = cell, batch_first, reverse, backend
        self.recompute, self._cache = recompute, TraceCache()
        call.check_options(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_cache"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"recompute": False} | state | {"_cache": TraceCache()})  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        defaults = {"batch_first": False, "reverse": False, "backend": "auto", "recompute": False}
        return ", ".join(changed_in(self, defaults))

    def forward(
        self,
        x: Any,
        state: Any = None,
        *context: Any,
        lengths: Lengths = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        steps: int | None = None,
    ) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():
            return dynamo.trace_call(self, x, state, context, lengths, mask, reset, steps)
        run = exporter.run_scan if exporter.is_active() and not is_examining() else call.run
        return run(self, x, state, context, lengths, mask, reset, steps)

    _current = property(dynamo.Current)
