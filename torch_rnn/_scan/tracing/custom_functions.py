"""Puts the derivative of each `torch.autograd.Function` that a step applies into its graph."""

import contextlib
import inspect
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torch_rnn._scan.arguments import CellCall
from torch_rnn._scan.graph import Columns, Custom, Gradient, Level, Node, Pointwise, Unsupported, replace_in
from torch_rnn._scan.guards.bytecode import is_users, users_line
from torch_rnn._scan.tracing.index_maps import IndexMap, Rows
from torch_rnn._scan.tracing.linearity import Linearity
from torch_rnn._scan.tracing.tracer import Tracer
from torch_rnn._torch import recording

_CALL = CellCall.__call__.__code__
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # newer releases of torch have it in C++


def _arguments_of(frame: FrameType) -> list[Any]:
    names = inspect.getargvalues(frame)
    values = [names.locals[name] for name in names.args[: frame.f_code.co_argcount]]
    values += names.locals[names.varargs] if names.varargs else ()
    return values[1:] if values and isinstance(values[0], torch.autograd.function.FunctionCtx) else values


def _is_past_apply(frame: FrameType) -> bool:
    """Between a function's forward and the end of `apply`, only torch's dispatch runs Python, to save a result."""
    return not recording.is_in_custom_forward() and (
        frame.f_code.co_name == "__torch_function__" or is_users(frame.f_globals) or frame.f_code in (_CALL, _APPLY)
    )


def _zeros_for(outputs: dict[int, Tensor]) -> list[Tensor]:
    first = next(iter(outputs.values()))
    return [torch.zeros_like(outputs.get(index, first)) for index in range(max(outputs) + 1)]


class _SumsOverRows:
    """In a custom backward, a sum over the batch is left out, as it is if autograd reduces a weight's gradient itself.

    That is right if the sum is then only scaled, and given to a weight that is spread along the same axes.
    """

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._shapes: dict[Node, list[int]] = {}  # that each sum would have, with its axes kept

    def __call__(self, x: Tensor, dim: Any = None, keepdim: bool = False, **keywords: Any) -> Tensor:
        axes = {axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim()))}
        if self.tracer.builder.batch_axis(x.shape) not in axes or keywords:
            return x.sum(dim, keepdim, **keywords)
        terms = x * 1
        self._shapes[self.tracer.graph.nodes[-1]] = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return terms

    def suit(self, share: Columns, argument: Tensor) -> bool:
        graph = self.tracer.graph
        while self._shapes.keys() & graph.ancestors(share):
            node = graph.node_of(share[0])
            if share != node.columns or self.tracer.has_rows(argument):
                return False
            if (shape := self._shapes.get(node)) is not None:
                is_alike = shape == [1] * (len(shape) - argument.dim()) + list(argument.shape)
                return is_alike and not self._shapes.keys() & graph.ancestors(*node.operands)
            with_rows = [each for each in node.operands if graph.level_of(each) > Level.WEIGHT]
            is_scaled = node.name in ("neg", "mul") or (node.name == "div" and with_rows == [node.operands[0]])
            if not is_scaled or len(with_rows) != 1 or node.arguments.get("rounding_mode"):  # type: ignore[attr-defined]
                return False
            share = with_rows[0]
        return True


class CustomFunctions:
    """It gets the watcher's events. `apply` may have any name, so it is known by its effect on autograd."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._function: tuple[list[Any], int] | None = None  # its arguments, and how many tensors were made before it

    def __call__(self, frame: FrameType, event: str) -> None:
        if self._function is not None and _is_past_apply(frame):
            (arguments, first), self._function = self._function, None
            self._finish_function(arguments, self.tracer.made[first:])
        elif self._function is None and event == "call" and recording.is_in_custom_forward():
            self._function = _arguments_of(frame), len(self.tracer.made)

    def _backward(self, context: Any, given: list[Tensor], sums: _SumsOverRows | None) -> tuple[Any, bool]:
        """Its results, and whether it is linear. Without `sums` it is of weights, and is not recorded."""
        tracer = self.tracer
        with tracer.paused:
            linearity = Linearity(given)
        outer = tracer.sum_over_rows, tracer.linearity, tracer.records, tracer.log
        tracer.sum_over_rows, tracer.linearity, tracer.records, tracer.log = sums, linearity, bool(sums), None
        # Gradients are on as for a second derivative.
        with torch.set_grad_enabled(bool(sums)), contextlib.nullcontext() if recording.is_active(tracer) else tracer:
            shares = tracer.watcher.call_from_event(context.apply, *given)
        tracer.sum_over_rows, tracer.linearity, tracer.records, tracer.log = outer
        with tracer.paused:
            return shares, linearity.holds_for(shares)

    def _finish_function(self, arguments: list[Any], made: list[Tensor]) -> None:
        tracer = self.tracer
        with tracer.paused:
            nodes = [each.grad_fn for each in made if each.grad_fn not in tracer.finished_functions]
            context = next((each for each in reversed(nodes) if recording.function_of(each) is not None), None)
            if context is None:
                return  # nothing needs a gradient
            tracer.builder.where, tracer.graph.has_custom_functions = users_line(), True
            outputs = {each.output_nr: each for each in made if each.grad_fn is context}
            tracer.finished_functions.add(context)
            has_rows = any(isinstance(each, Tensor) and tracer.has_rows(each) for each in arguments)
        try:
            if not has_rows:
                self._of_weights(context, arguments, outputs)
                return
            maps = {number: self._of_rows(context, arguments, outputs, number) for number in outputs}
        except Unsupported as unsupported:
            unsupported.where = unsupported.where or tracer.builder.where
            raise
        with tracer.paused:
            for number, output in outputs.items():
                tracer.separate(output)
                tracer.give_index_map(output, maps[number])

    def _of_weights(self, context: Any, arguments: list[Any], outputs: dict[int, Tensor]) -> None:
        """torch runs it once for each call, so its backward gets the sum of all steps' gradients."""
        function = recording.function_of(context)
        with self.tracer.paused:
            given = _zeros_for(outputs)
            self.tracer.let_change(given)
        if not self._backward(context, given, None)[1]:
            raise Unsupported(
                f"the backward of {function.__name__} is not linear, so each step's weights need their own"
            )
        with self.tracer.paused:
            self._add_weights(function, arguments, outputs)

    def _add_weights(self, function: Any, arguments: list[Any], outputs: dict[int, Tensor]) -> None:
        used = replace_in(arguments, Tensor, lambda each: self.tracer.value_of(each, True))
        for number, output in outputs.items():

            def apply(*values: Any, number: int = number) -> Any:
                result = function.apply(*values)
                return result if isinstance(result, Tensor) else result[number]

            apply.__name__ = function.__name__
            self.tracer.separate(output)
            self.tracer.give_weight(
                output, self.tracer.builder.weight(apply, *used, shape=output.shape, dtype=output.dtype, is_custom=True)
            )

    def _of_rows(self, context: Any, arguments: list[Any], outputs: dict[int, Tensor], number: int) -> IndexMap:
        """Traces the function's backward for the gradient of one output."""
        tracer, builder, output = self.tracer, self.tracer.builder, outputs[number]
        name, where = recording.function_of(context).__name__, builder.where
        with tracer.paused:
            value = tracer.rules.spread(tracer.value_of(output, False))
            rows = Rows(builder.batch, [value.ids], name)
            values = [value, *(tracer.value_of(each, False) for each in arguments if isinstance(each, Tensor))]
            level = max(node.level for each in values for node in builder.nodes_in(tracer.rules.spread(each)))
            gradient = builder.add(
                Gradient(name="gradient", width=rows.count, dtype=output.dtype, level=max(level, Level.INPUT))
            )
            given = _zeros_for(outputs)
            for index, tensor in enumerate(given):
                zeros = builder.with_rows(builder.constant(0, tensor.dtype), tensor.shape)
                tracer.give_index_map(tensor, rows.index_map(gradient) if index == number else zeros)
        sums = _SumsOverRows(tracer)
        shares, is_linear = self._backward(context, given, sums)
        if not is_linear and len(outputs) > 1:
            raise Unsupported(f"the backward of {name} has several gradients, and is not linear in them", where)
        with tracer.paused:
            inputs, columns = [], []
            for argument, share in zip(arguments, shares if isinstance(shares, tuple) else [shares], strict=False):
                if share is None or not isinstance(argument, Tensor) or not argument.requires_grad:
                    continue
                if share.shape != output.shape or not tracer.has_rows(share):
                    raise Unsupported(f"the backward of {name} is not pointwise", where)
                inputs.append(
                    rows.columns(tracer.rules.spread(tracer.value_of(argument, True)).ids.expand(output.shape))
                )
                columns.append(rows.columns(tracer.rules.spread(tracer.value_of(share, True)).ids))
                if not sums.suit(columns[-1], argument):
                    raise Unsupported(f"the backward of {name} mixes the rows of the batch", where)
            self._check_pointwise(name, gradient, columns, where)
            builder.where = where
            node = Custom(
                name=name,
                width=rows.count,
                dtype=output.dtype,
                operands=(rows.columns(value.ids), *inputs),
                gradient=gradient,
                shares=tuple(columns),
                is_linear=is_linear,
            )
            return rows.index_map(builder.add(node))

    def _check_pointwise(self, name: str, gradient: Gradient, shares: list[tuple[int, ...]], where: str) -> None:
        """Each unit of the gradient may reach only the same unit of a share."""
        graph, reached = self.tracer.graph, {gradient}
        for node in [*graph.ancestors(*shares), None]:
            for columns in shares if node is None else node.operands:
                if (used := next((each for each in graph.nodes_in(columns) if each in reached), None)) is not None:
                    if columns != used.columns or not isinstance(node, (Pointwise, type(None))):
                        raise Unsupported(f"the backward of {name} is not pointwise", where)
                    reached.add(node)  # type: ignore[arg-type]
