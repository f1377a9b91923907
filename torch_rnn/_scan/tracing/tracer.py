"""Runs one step of a cell on a small batch, and records its operators as a graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rnn._scan.arguments import Signature
from torch_rnn._scan.examples import ExampleTensors, has_values
from torch_rnn._scan.graph import (
    Columns,
    Constant,
    Level,
    Pointwise,
    Source,
    Unsupported,
    Weight,
    leaves_in,
    replace_in,
)
from torch_rnn._scan.guards.assumptions import Assumptions, Layouts
from torch_rnn._scan.guards.bytecode import users_line
from torch_rnn._scan.guards.watcher import Watcher
from torch_rnn._scan.tracing.branches import Branches
from torch_rnn._scan.tracing.call_log import LogWriter
from torch_rnn._scan.tracing.dry_run import ASSERTS, CHECKS_MATRICES, DryRun, example_tensor, run_on_examples
from torch_rnn._scan.tracing.fixed_noise import is_random
from torch_rnn._scan.tracing.hidden_writes import UNINITIALISED, HiddenWrites
from torch_rnn._scan.tracing.index_maps import GraphBuilder, IndexMap, Rows, check_width
from torch_rnn._scan.tracing.linearity import Linearity
from torch_rnn._scan.tracing.raising import raise_early
from torch_rnn._scan.tracing.refusals import (
    READS_VALUES,
    changes_lasting_tensor,
    check_function,
    check_operator,
    reads_values,
)
from torch_rnn._scan.tracing.rules import Rules
from torch_rnn._scan.tracing.rules.elements import DIVISIONS
from torch_rnn._scan.tracing.summaries import Summary, derived_summary, may_summarise, summary_of_rows
from torch_rnn._torch import recording
from torch_rnn._torch.dispatcher import bind
from torch_rnn._torch.recording import name_of, storage_of

aten = torch.ops.aten

# What a new tensor is filled with. Where these are given a tensor, they take only its dtype.
FACTORIES: dict[str, Any] = {
    "zeros": 0,
    "ones": 1,
    "empty": 0,
    "full": "fill_value",
    "scalar_tensor": "s",
    "empty_strided": 0,
}
DRAWS = {"rand": aten.rand_like.default, "randn": aten.randn_like.default}
UNUSABLE = -1  # in an index map


def _key(tensor: Tensor) -> tuple[Any, ...]:
    return storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class Tracer(DryRun):
    """A tensor with rows has an index map of its whole storage, so views and changes in place need no rule.

    Any other tensor is a weight.
    """

    def __init__(
        self,
        signature: Signature,
        watcher: Watcher,
        examples: ExampleTensors,
        log: LogWriter,
        builder: GraphBuilder,
        assumptions: Assumptions,
        branches: Branches,
    ) -> None:
        super().__init__(signature, watcher, examples, log)
        self._branches, self._answers, branches.taken = branches, log.log.answers, []
        self._layouts, watcher.assumptions = Layouts(assumptions), assumptions
        self.builder, self.graph, self.has_gradients = builder, builder.graph, signature.has_gradients
        self.rules = Rules(builder, self._pin, sum(row[0] == "INPUT" for row in signature.rows))
        # In a custom backward: what takes the place of a sum, who sees its operators, and whether they are recorded.
        self.sum_over_rows: Any = None
        self.linearity: Linearity | None = None
        self.records = True
        self.made: list[Tensor] = []  # alive, so that no two have had one address
        self.finished_functions: set[Any] = set()  # the nodes of custom functions whose derivative is in the graph
        self.hidden_writes = HiddenWrites()  # of tensors with rows and of new ones, until an operator writes to them
        self._storages: dict[int, tuple[Tensor, torch.dtype]] = {}
        self._weights: dict[Any, Weight] = {}  # by the tensor's id, and by where it lies
        self._tensors: dict[Weight, Tensor] = {}
        self._changeable: set[int] = set()  # the storages of weights that this step has made, and no row has met
        self._arguments: dict[int, Level] = {}  # by storage
        self._summaries: dict[int, Summary] = {}  # likewise

    def source(self, shape: Sequence[int], dtype: torch.dtype, has_gradient: bool, level: Level, index: int) -> Tensor:
        """An example of an argument whose rows have this shape."""
        tensor = example_tensor(self.builder.batch, shape, dtype, has_gradient)
        node = Source(
            name=level.name.lower(),
            width=tensor[0].numel(),
            dtype=dtype,
            level=level,
            index=index,
            differentiable=has_gradient,
        )
        self.give_index_map(tensor, self.builder.of_source(self.graph.add(node), tensor.shape))
        self._arguments[storage_of(tensor)] = level
        return tensor

    def for_backward(self) -> DryRun:
        """The graph has the custom derivatives already."""
        return DryRun(self.signature, Watcher(self.guards), self.examples, self.log)

    def has_rows(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._storages

    def let_change(self, tensors: list[Tensor]) -> None:
        self._changeable.update(map(storage_of, tensors))
        self.made += tensors

    def separate(self, tensor: Tensor) -> None:
        """Gives it a storage of its own, where it may be a view of another."""
        self.made.append(tensor.data)
        tensor.data = tensor.data.clone()

    def _ids(self, tensor: Tensor) -> Tensor:
        ids, dtype = self._storages[storage_of(tensor)]
        if dtype != tensor.dtype:
            raise Unsupported("a view of a tensor as another dtype is not fused")
        return ids.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def give_index_map(self, tensor: Tensor, index_map: IndexMap | None) -> None:
        if not self.has_rows(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._storages[storage_of(tensor)] = torch.full([count], UNUSABLE), tensor.dtype
            self.made.append(tensor)
            self.hidden_writes.keep(tensor, self.builder.where)
        if index_map is not None:
            self._ids(tensor).copy_(index_map.ids)

    def give_weight(self, tensor: Tensor, node: Weight) -> None:
        self._weights[id(tensor)] = self._weights[_key(tensor)] = node
        self._tensors[node] = tensor
        self.made.append(tensor)

    def _weight(self, tensor: Tensor) -> Weight:
        if (node := self._weights.get(id(tensor))) is not None and node.shape == tensor.shape:
            return node
        slot = self.guards.slot_of(original := self.examples.original(tensor))
        if slot is None and (node := self._weights.get(_key(tensor))) is not None:
            return node
        if slot is None:
            slot = self.guards.capture(original)
        node = Weight(
            name="weight",
            width=tensor.numel(),
            dtype=tensor.dtype,
            shape=tensor.shape,
            slot=slot,
            differentiable=tensor.requires_grad and self.has_gradients,
        )
        self.give_weight(tensor, self.graph.add(node))
        return node

    def _holds_differentiable(self, tensor: Tensor) -> bool:
        """Whether its storage stands for something that takes a gradient. A weight that has its own node does not."""
        if not self.has_rows(tensor):
            twin = self._weights.get(_key(tensor))
            return id(tensor) not in self._weights and twin is not None and twin.differentiable
        held = self.builder.nodes_in(IndexMap(self._ids(tensor).clamp_min(0), tensor.dtype))
        return any(node.differentiable for node in held)

    def _check_derivative(self, tensor: Tensor) -> None:
        """Autograd must see in a tensor that takes a gradient what the recorded operators say of its storage."""
        node = tensor.grad_fn
        if node in self.finished_functions or self.guards.slot_of(self.examples.original(tensor)) is not None:
            return
        if node is None and self._holds_differentiable(tensor):
            raise Unsupported("a tensor is made a new leaf of autograd's graph, as by requires_grad_()")
        if node is not None and recording.is_custom(node):
            raise Unsupported(f"the derivative {node.name()} cannot be followed")

    def value_of(self, tensor: Tensor, tracks: bool | None = None) -> IndexMap | Weight:
        """What a tensor stands for in an operator, which `tracks` gradients if grad mode is on."""
        tensor = self.examples.of(tensor)
        has_gradient = tensor.requires_grad and (torch.is_grad_enabled() if tracks is None else tracks)
        if has_gradient:
            self._check_derivative(tensor)
        if not self.has_rows(tensor):
            if (summary := self._summaries.get(storage_of(tensor))) is not None:
                raise summary.refusal
            node = self._weight(tensor)
            return node if has_gradient else self.builder.detached_node(node)  # type: ignore[return-value]
        index_map = IndexMap(self._ids(tensor).clone(), tensor.dtype)
        if (index_map.ids == UNUSABLE).any():
            raise Unsupported("a side result of a norm or an activation is used")
        return index_map if has_gradient else self.builder.detached(index_map)

    def columns_of(self, tensor: Tensor, what: str) -> Columns:
        """Of a result of the cell."""
        index_map = self.value_of(tensor)
        if isinstance(index_map, IndexMap) and tensor.shape[:1] == (self.builder.batch,):
            if tensor.numel() == 0:
                raise Unsupported(f"{what} is empty")
            rows = Rows(self.builder.batch, [index_map.ids], what, tensor.dim() - 1)
            if torch.equal(rows.rows, torch.arange(self.builder.batch)):
                return rows.columns(index_map.ids)
        raise Unsupported(f"{what} must have the rows of the batch, in their order, on its first axis")

    def _pin(self, node: Weight) -> Tensor:
        for each in node.lineage:
            if each.slot is not None:
                if not has_values(self.examples.original(self._tensors[each])):
                    raise Unsupported("the cell indexes with a tensor whose values a trace or the meta device hides")
                self.guards.pin(each.slot)
        return self._tensors[node]

    def _before(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        super()._before(function, name, args, kwargs)
        check_function(function, name, args)
        if name == "__bool__" and self.has_rows(args[0]) and storage_of(args[0]) not in self._summaries:
            raise reads_values(name)

    def _truth_of(self, condition: Tensor) -> bool:
        with self._located():
            if self.linearity is not None:  # in a custom backward
                raise reads_values("bool")
            if (summary := self._summaries.get(storage_of(condition))) is not None:
                answer = self._branches.take_on_rows(*summary.check(self.builder), self.builder.where)
            elif isinstance(value := self.value_of(condition, False), Weight):
                node = self.builder.weight(aten.ne.Scalar, value, 0, shape=value.shape, dtype=torch.bool)
                slots = [self._tensors[each] for each in node.lineage if each.slot is not None]
                is_real = all(has_values(self.examples.original(each)) for each in slots)
                answer = self._branches.take_on_weights(node, bool(condition), is_real, self.builder.where)
            else:
                raise reads_values("bool")
            if not self._answers:  # an answer may lead to an error, whose message would read values
                self.watcher.listeners.append(raise_early)
            self._answers.append(answer)
            return answer

    def _record_assertion(self, condition: Tensor, message: str = "an assertion has failed") -> None:
        builder = self.builder
        if (summary := self._summaries.get(storage_of(condition))) is not None:
            answer, flags = summary.check(builder)
            if not answer:
                raise summary.refusal
        else:
            value = self.value_of(condition, False)
            if isinstance(value, Weight):
                value = builder.with_rows(builder.of_weight(value).moved(torch.flatten), [builder.batch])
            flags = builder.apply(aten.logical_not.default, value, dtype=torch.bool)
        builder.raise_where(flags, RuntimeError, message)

    def _call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if name == "sum" and self.sum_over_rows is not None and self.has_rows(args[0]):
                return self.sum_over_rows(*args, **kwargs)
            if function is torch.nn.functional.one_hot and (result := self._one_hot(*args, **kwargs)) is not None:
                return result
            first = len(self.made)
            result = super()._call(function, name, args, kwargs)
            with self.paused:
                self._layouts.see_function(name, args, kwargs, result)
                for tensor in filter(recording.lacks_derivative, self.made[first:] if self.records else ()):
                    self._mark_underivable(tensor)
            return result
        except Unsupported as unsupported:  # it names ATen's operator, which the user may never have heard of
            if name.strip("_") not in unsupported.reason and not name.startswith("__"):
                unsupported.reason += f", in {name}"
            raise

    def _mark_underivable(self, tensor: Tensor) -> None:
        value = self.value_of(tensor, True)
        for node in [value] if isinstance(value, Weight) else self.builder.nodes_in(value):
            is_pointwise = isinstance(node, Pointwise) or node.name.removesuffix("_") in {*DIVISIONS, "heaviside"}
            node.lacks_derivative = node.differentiable and is_pointwise  # torch runs any other, and raises by itself

    def _one_hot(self, tensor: Tensor, num_classes: int = -1) -> Tensor | None:
        """torch's own reads the indices."""
        with self.paused, self._located():
            if not self.has_rows(tensor) or num_classes <= 0:
                return None
            result = torch.zeros(*tensor.shape, num_classes, dtype=torch.int64)
            self.give_index_map(result, self.rules.one_hot(self.value_of(tensor), num_classes, result))  # type: ignore[arg-type]
            return result

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        self.builder.where = users_line()
        try:
            yield
        except Unsupported as unsupported:
            unsupported.where = unsupported.where or self.builder.where
            raise

    def _operate(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._located():
            args, kwargs = replace_in((args, kwargs), Tensor, self.examples.of)
            results = (self._record if self.records else self._run_aside)(operator, args, kwargs)
            rows = list(filter(self.has_rows, leaves_in((args, kwargs), Tensor)))
            self._layouts.see_operator(name_of(operator), rows, recording.written_by(operator) and results, results)
            if self.linearity is not None:
                self.linearity.see(operator, bind(operator, args, kwargs), results)
            if self.records and (kind := name_of(operator).removeprefix("new_").removesuffix("_like")) in FACTORIES:
                if "empty" in kind and results.is_floating_point():
                    results.fill_(UNINITIALISED)
                self.hidden_writes.keep(results, self.builder.where)
            self.made += leaves_in(results, Tensor)
        return results

    def _run_aside(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In the backward of a function of weights, which torch will run itself, once for each call."""
        name, arguments = name_of(operator), bind(operator, args, kwargs)
        self._refuse_early(name, arguments, tensors := leaves_in(arguments, Tensor))
        written = leaves_in([arguments[each] for each in recording.written_by(operator)], Tensor)
        if is_random(operator) or not self._changeable.issuperset(map(storage_of, written)):
            raise Unsupported(f"{name}, in a custom backward, must happen in every step")
        results = operator(*args, **kwargs)
        self._changeable |= set(map(storage_of, leaves_in(results, Tensor))) - set(map(storage_of, tensors))
        return results

    def _record(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = recording.public_form_of(operator)
        name, arguments = name_of(operator), bind(operator, args, kwargs)
        tensors = leaves_in(arguments, Tensor)
        self._refuse_early(name, arguments, tensors)
        for tensor in tensors if torch.is_grad_enabled() and name != "detach" else ():
            if tensor.requires_grad:  # a view would hide it
                self._check_derivative(tensor)
        if name == ASSERTS:
            return self._record_assertion(*args)
        if name == CHECKS_MATRICES and self.has_rows(args[0]):
            has_failed = self.builder.apply(aten.ne.Scalar, self.value_of(args[0], False), 0, dtype=torch.bool)
            message = f"{arguments['api_name']} has a matrix that is singular, or not positive-definite"
            return self.builder.raise_where(has_failed, torch.linalg.LinAlgError, message)  # type: ignore[attr-defined]
        if name in ("detach", "alias") or (name == "lift_fresh" and tensors[0].numel() == 0):
            if not (self.has_rows(tensors[0]) or storage_of(tensors[0]) in self._summaries):
                self._weight(tensors[0])
            return operator(*args, **kwargs)
        written = [arguments[each] for each in recording.written_by(operator)]
        if self._summaries and (summaries := [each for each in tensors if storage_of(each) in self._summaries]):
            if not written and (result := self._derive_summary(operator, args, kwargs)) is not None:
                return result
            if not all(map(self.has_rows, summaries)):
                raise self._summaries[storage_of(summaries[0])].refusal
            for tensor in leaves_in(written, Tensor):
                self._summaries.pop(storage_of(tensor), None)
        for tensor in leaves_in(written, Tensor):
            self.hidden_writes.forget(tensor)
        if name == "rrelu_with_noise":  # which only its own backward reads
            written = []
        if name.removeprefix("new_") in FACTORIES or name in DRAWS or not any(map(self.has_rows, tensors)):
            return self._record_weight(operator, args, kwargs, written)
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)

        if written:
            return self._record_change(operator, arguments, written)
        result = run_on_examples(operator, args, kwargs)
        results = leaves_in(result, Tensor)
        if "::" in name and any(map(self.has_rows, results)):  # other libraries may change one and not declare it
            raise Unsupported(f"{name} returns its own argument, which it may have changed")
        if results and all(map(self.has_rows, results)):
            return result  # views
        if may_summarise(name, results) and (summary := summary_of_rows(self.builder, name, self.value_of(args[0]))):
            self._summaries[storage_of(result)] = summary
            if self.builder.batch > 1:
                return result
        self._run_rule(operator, arguments, results)
        return result

    def _derive_summary(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The operator's result, if that is a summary too. In a batch of one row it is also that row's value."""
        values = replace_in(args, Tensor, lambda each: self._summaries.get(storage_of(each)) or self.value_of(each))
        if (summary := derived_summary(self.builder, operator, *values)) is None:
            return None
        result: Tensor = operator(*args, **kwargs)
        if self.builder.batch == 1:
            self._run_rule(operator, bind(operator, args, kwargs), [result])
        self._summaries[storage_of(result)] = summary
        return result

    def _run_rule(self, operator: Any, arguments: dict[str, Any], results: Sequence[Tensor]) -> None:
        if any(each.is_complex() for each in results):
            raise Unsupported("complex numbers are not fused")
        for tensor in leaves_in(arguments, Tensor):
            self._changeable.discard(storage_of(tensor))
            if self.has_rows(tensor) and not self.rules.only_moves(operator):
                check_width(name_of(operator), tensor.numel() // self.builder.batch)
        if name_of(operator) == "cat":  # it skips an empty tensor of any rank
            arguments = arguments | {"tensors": [each for each in arguments["tensors"] if each.numel() > 0]}
        if any(each.numel() == 0 for each in leaves_in(arguments, Tensor)):
            raise Unsupported(f"{name_of(operator)} has an empty argument")
        maps = self.rules.run(operator, replace_in(arguments, Tensor, self.value_of), results)
        for tensor, index_map in zip(results, maps, strict=False):
            self.give_index_map(tensor, index_map)

    def _refuse_early(self, name: str, arguments: dict[str, Any], tensors: list[Tensor]) -> None:
        """Whatever must not even run."""
        if name in READS_VALUES:
            raise Unsupported("a tensor's value is read, as by `if` or .item(), and one trace holds one answer")
        check_operator(name, arguments, tensors)

    def _record_change(self, operator: Any, arguments: dict[str, Any], written: list[Tensor]) -> Tensor:
        name, target = name_of(operator), written[0]
        twin = aten.normal_functional.default if name == "normal_" else recording.without_mutation(operator)
        if twin is None or len(written) > 1 or not isinstance(target, Tensor) or not self.has_rows(target):
            raise Unsupported(f"{name} writes a row's values to a tensor that has no rows, or is not fused")
        if storage_of(target) in self._arguments:
            raise Unsupported(
                f"{name} changes the caller's {self._arguments[storage_of(target)].name.lower()} in place"
            )
        if self._holds_differentiable(target) and not (target.requires_grad and torch.is_grad_enabled()):
            raise Unsupported(f"{name} changes a tensor behind autograd's back. Make a new tensor, without `.data`")
        self._run_rule(twin, {key: value for key, value in arguments.items() if key != "out"}, [target])
        return target

    def _record_weight(self, operator: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        name, arguments, draws = name_of(operator), bind(operator, args, kwargs), is_random(operator)
        if any(storage_of(each) not in self._changeable for each in leaves_in(written, Tensor)):
            raise changes_lasting_tensor(name)
        if name == "multinomial" and arguments["replacement"] and self.builder.batch_axis([args[1]]) is not None:
            return self._record_choices(operator, *args[:2])
        if draws and (name not in DRAWS or self.builder.batch_axis(arguments["size"]) is None):
            raise Unsupported(f"{name} draws noise that all rows of the batch share")
        result = torch.zeros(arguments["size"], dtype=arguments["dtype"]) if draws else operator(*args, **kwargs)
        results, fill = leaves_in(result, Tensor), FACTORIES.get(name.removeprefix("new_"))
        if "::" in name and result is None and leaves_in(arguments, Tensor):
            raise Unsupported(f"{name} is called for its effect, which must happen in every step")
        if fill is not None or draws:
            return self._record_factory(
                result, arguments[fill] if isinstance(fill, str) else fill or 0, DRAWS.get(name)
            )
        if name == "lift_fresh":
            node = self.builder.weight(Tensor.clone, Constant(result.clone()), shape=result.shape, dtype=result.dtype)
            node.constant = result.item() if result.numel() == 1 else None
            self.give_weight(result, node)
            self._changeable.add(storage_of(result))
            return result
        may_have_rows = name in ("expand", "repeat") or not self.builder.is_exact
        if may_have_rows and any(self.builder.batch_axis(each.shape) is not None for each in results):
            return self._spread_over_batch(operator, arguments, result)

        known = {storage_of(each) for each in leaves_in(arguments, Tensor)}
        used_args, used_kwargs = replace_in((args, kwargs), Tensor, self.value_of)
        for index, tensor in enumerate(results):
            function = operator if isinstance(result, Tensor) else _one_of(operator, index)
            self.give_weight(
                tensor,
                self.builder.weight(function, *used_args, shape=tensor.shape, dtype=tensor.dtype, keywords=used_kwargs),
            )
            if storage_of(tensor) not in known:
                self._changeable.add(storage_of(tensor))
        if written:
            self.graph.changes_weights = True
            changed = {storage_of(each) for each in leaves_in(written, Tensor)}
            for node, tensor in self._tensors.items():
                if storage_of(tensor) in changed:
                    node.constant = None
                    node.differentiable |= any(each.differentiable for each in leaves_in(used_args, Weight))
        return result

    def _record_choices(self, operator: Any, chances: Tensor, count: int) -> Tensor:
        """By weights, with samples for each row."""
        self._changeable.discard(storage_of(chances))
        result = torch.zeros(*chances.shape[:-1], count, dtype=torch.int64)
        spread = self.rules.spread(self.value_of(chances, False)).moved(lambda ids: ids.view(1, -1, ids.shape[-1]))
        arguments = {
            "self": self.builder.with_rows(spread, [count, *spread.ids.shape[1:]]),
            "count": 1,
            "replaces": True,
        }
        (choices,) = self.rules.run(operator, arguments, [result])
        self.give_index_map(result, choices and choices.moved(lambda ids: ids[..., 0].T.reshape(result.shape)))
        return result

    def _record_factory(self, result: Tensor, value: float, draw: Any) -> Tensor:
        result.fill_(value)
        if self.builder.batch_axis(result.shape) is None:
            self.give_weight(result, self.builder.filled(result.shape, value, result.dtype))
            self._changeable.add(storage_of(result))
            return result
        index_map = self.builder.with_rows(self.builder.constant(value, result.dtype), result.shape)
        self.give_index_map(
            result, index_map if draw is None else self.rules.run(draw, {"self": index_map}, [result])[0]
        )
        return result

    def _spread_over_batch(self, operator: Any, arguments: dict[str, Any], result: Any) -> Tensor:
        if name_of(operator) not in ("expand", "repeat"):
            raise Unsupported(
                f"{name_of(operator)} makes a tensor as long as the batch that does not come from its rows"
                + ". To index each row, use take_along_dim" * (name_of(operator) == "arange")
            )
        self._changeable.discard(storage_of(arguments["self"]))
        weight = self.rules.spread(self.value_of(arguments["self"]))
        result = result.clone()  # its own storage can have an index map
        spread = weight.moved(lambda ids: operator(**arguments | {"self": ids}))
        self.give_index_map(result, self.builder.with_rows(spread, result.shape))
        return result  # type: ignore[no-any-return]


def _one_of(operator: Any, index: int) -> Any:
    def take(*arguments: Any, **keywords: Any) -> Any:
        return operator(*arguments, **keywords)[index]

    take.__name__ = name_of(operator)
    return take
