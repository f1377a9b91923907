"""What each of ATen's operators does to the graph, where a row of the batch is among its arguments.

A rule takes the operator's arguments by name, with a `Shadow` for each tensor that has rows and a `Weight` for each other,
and returns a shadow for each result, or None for one that cannot be used.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rnn._compiler.graph import Level, Opaque, Operand, Refusal, Source, Weight, leaves_in, replace_in
from torch_rnn._compiler.shadows import ROWS, Rows, Shadow, Shadows
from torch_rnn._torch.recording import name_of

aten = torch.ops.aten

MOVES = {
    *("cat", "stack", "clone", "flip", "roll", "repeat", "slice_scatter", "select_scatter", "diagonal_scatter"),
    *(
        "reflection_pad1d",
        "reflection_pad2d",
        "replication_pad1d",
        "replication_pad2d",
        "pixel_shuffle",
        "pixel_unshuffle",
    ),
}
INDEXING = {"index": "indices", "index_select": "index", "gather": "index"}
# torch does not tag these as pointwise.
POINTWISE = {
    *("_to_copy", "masked_fill", "hardswish", "floor_divide", "_prelu_kernel", "hardtanh", "softshrink", "hardshrink"),
    *("elu", "celu", "mish", "softplus", "gelu", "leaky_relu", "hardsigmoid", "threshold", "rsub", "heaviside"),
}
# These take each index of their first argument's first axis by itself.
ROW_BY_ROW = {
    *("convolution", "embedding", "one_hot", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "im2col"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d"),
}
# These do so too, unless `dim` names that axis.
ALONG_AXES = {
    "sort",
    "topk",
    "cumprod",
    "cummax",
    "cummin",
    "prod",
    "median",
    "logcumsumexp",
    "gather",
    "kthvalue",
    "mode",
}


class Rules:
    def __init__(self, shadows: Shadows, pin: Callable[[Weight], Tensor], first_noise: int) -> None:
        """`pin` gives a weight's values, and sees to it that the graph is not used with others."""
        self.shadows, self.pin, self.next_noise = shadows, pin, first_noise
        self.results: Sequence[Tensor] = ()  # the real ones

    def run(self, operator: Any, arguments: dict[str, Any], results: Sequence[Tensor]) -> Sequence[Shadow | None]:
        name, self.results = name_of(operator), results
        if (rule := getattr(self, f"on_{name}", None)) is not None:
            found = rule(*arguments.values())
            return found if isinstance(found, (tuple, list)) else [found]
        if name in MOVES:
            return [self.move(operator, arguments)]
        if name in INDEXING and not leaves_in(arguments[INDEXING[name]], Shadow):
            return [
                self.move(
                    operator, arguments | {INDEXING[name]: replace_in(arguments[INDEXING[name]], Weight, self.pin)}
                )
            ]
        if (name in POINTWISE or torch.Tag.pointwise in operator.tags) and len(results) == 1:
            return [self.shadows.pointwise(operator, replace_in(arguments, Weight, self.spread), self.dtype)]
        return self.opaque(operator, arguments)

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    def spread(self, value: Any) -> Any:
        return self.shadows.of_weight(value) if isinstance(value, Weight) else value

    def apply(self, operator: Any, *arguments: Any, **keywords: Any) -> Shadow:
        keywords.setdefault("dtype", self.dtype)
        return self.shadows.apply(operator, *map(self.spread, arguments), **keywords)

    def cast(self, value: Any, dtype: torch.dtype | None = None) -> Shadow:
        shadow, dtype = self.spread(value), dtype or self.dtype
        if shadow.dtype == dtype:
            return shadow  # type: ignore[no-any-return]
        if isinstance(value, Weight):
            return self.shadows.of_weight(self.shadows.weight(Tensor.to, value, dtype, shape=value.shape, dtype=dtype))
        return self.shadows.pointwise(aten._to_copy.default, {"self": shadow, "dtype": dtype}, dtype)

    def move(self, operator: Any, arguments: dict[str, Any]) -> Shadow:
        # Some have no kernel for integers, and float64 holds every id.
        moved = operator(**replace_in(arguments, (Shadow, Weight), lambda each: self.cast(each).ids.double()))
        return Shadow(moved.long(), self.dtype)

    def opaque(self, operator: Any, arguments: dict[str, Any], name: str = "") -> list[Shadow]:
        name, shadows, batch = name or name_of(operator), leaves_in(arguments, Shadow), self.shadows.batch
        axes = arguments.get("dim")
        is_by_row = (
            name in ROW_BY_ROW
            and len(shadows) == 1
            and shadows[0] is arguments.get("input", arguments.get("indices", arguments.get("self")))
        )
        is_along = (
            name in ALONG_AXES
            and isinstance(axes, int)
            and axes % shadows[0].ids.dim() != 0
            and not leaves_in(arguments, Weight)
        )
        if not (is_by_row or is_along) or any(
            each.shape[:1] != (batch,) for each in [*self.results, *(each.ids for each in shadows)]
        ):
            raise Refusal(f"{name} is not among the operations that are known to keep the rows of the batch apart")
        rows = [Rows(batch, [each.ids], name, each.ids.dim() - 1) for each in shadows]
        if not all(torch.equal(each.rows, torch.arange(batch)) for each in rows):
            raise Refusal(f"{name} mixes the rows of the batch")
        numbers = iter(range(len(shadows)))
        template = replace_in(arguments, Shadow, lambda _: Operand(next(numbers)))
        found = []
        for index, result in enumerate(self.results):
            node = Opaque(
                name=name,
                width=result[0].numel(),
                dtype=result.dtype,
                operands=tuple(each.columns(shadow.ids) for each, shadow in zip(rows, shadows, strict=True)),
                level=Level.CONTEXT,
                operator=operator,
                arguments=template,
                shapes=tuple(each.ids.shape[1:] for each in shadows),
                result=index if len(self.results) > 1 else None,
            )
            found.append(self.shadows.of_source(self.shadows.add(node, *leaves_in(arguments, Weight)), result.shape))
        return found

    # Copies and fills.

    def on_copy(self, target: Shadow, source: Any, *_: Any) -> Shadow:
        source = self.cast(source)
        if (source.ids % ROWS < self.shadows.batch).all():
            return source.moved(lambda ids: ids.expand(target.ids.shape))
        return Shadow(source.ids // ROWS * ROWS + torch.minimum(source.ids % ROWS, target.ids % ROWS), self.dtype)

    def on_fill(self, target: Shadow, value: Any, *_: Any) -> Shadow:
        return self.on_copy(
            target, value if isinstance(value, (Shadow, Weight)) else self.shadows.constant(value, self.dtype)
        )

    on_full_like = on_fill

    def on_zero(self, target: Shadow, *_: Any) -> Shadow:
        return self.on_fill(target, 0)

    on_zeros_like = on_empty_like = on_zero

    def on_ones_like(self, target: Shadow, *_: Any) -> Shadow:
        return self.on_fill(target, 1)

    def on_constant_pad_nd(self, x: Shadow, pad: list[int], value: float) -> Shadow:
        return x.moved(lambda ids: aten.constant_pad_nd(ids, pad, int(self.shadows.constant(value, x.dtype).ids)))

    def on_index_put(self, x: Shadow, indices: list[Any], value: Any, accumulate: bool) -> Shadow:
        mask = indices[0]
        if accumulate:
            raise Refusal("index_put with accumulate=True is not fused")
        if not leaves_in(indices, Shadow):
            ids = aten.index_put(x.ids, replace_in(indices, Weight, self.pin), self.cast(value).ids)
            return self.on_copy(x, Shadow(ids, x.dtype))
        if len(indices) != 1 or mask.dtype != torch.bool or not isinstance(value, Weight) or value.width != 1:
            raise Refusal("an assignment to elements that the data choose is not fused; use torch.where")
        mask = mask.moved(lambda ids: ids.view(*ids.shape, *[1] * (x.ids.dim() - ids.dim())))
        return self.apply(aten.where.self, mask, self.cast(value).moved(lambda ids: ids.view(())), x)

    def matches(self, index: Shadow, count: int, axis: int) -> Shadow:
        """Whether each of `count` places along an axis, where `index` has size 1, is the one that it names."""
        numbers = self.shadows.weight(torch.arange, count, shape=[count], dtype=torch.int64)
        shape = [count] + [1] * (index.ids.dim() - 1 - axis % index.ids.dim())
        return self.apply(
            aten.eq.Tensor, index, self.spread(numbers).moved(lambda ids: ids.view(shape)), dtype=torch.bool
        )

    def on_scatter(self, x: Any, axis: int, index: Any, value: Any, *reduce: Any) -> Shadow:
        shape = list(self.results[0].shape)
        count, shape[axis] = shape[axis], 1
        if (
            reduce
            or not isinstance(index, Shadow)
            or list(index.ids.shape) != shape
            or not isinstance(value, (int, float))
        ):
            raise Refusal("scatter is fused only where it writes one number to one place along an axis")
        return self.apply(aten.masked_fill.Scalar, x, self.matches(index, count, axis), value)

    def one_hot(self, index: Shadow, classes: int, result: Tensor) -> Shadow:
        self.results = [result]
        if max(node.level for node in self.shadows.nodes_in(index)) < Level.STATE:  # torch checks the caller's data
            return self.opaque(aten.one_hot.default, {"self": index, "num_classes": classes})[0]
        return self.cast(self.matches(index.moved(lambda ids: ids.unsqueeze(-1)), classes, -1))

    # Products.

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, Weight) or all(isinstance(node, Weight) for node in self.shadows.nodes_in(value))

    def on_bmm(self, left: Any, right: Any, bias: Weight | None = None) -> Shadow:
        """Either may lack the first axis."""

        def grouped(ids: Tensor) -> Tensor:
            return ids if ids.dim() == 3 else ids[None]

        if isinstance(left, Shadow) and self.is_weight(right):
            matrices = right if isinstance(right, Weight) else right.moved(grouped)
            result = self.shadows.product(left.moved(grouped), matrices, bias, self.dtype)
        elif isinstance(right, Shadow) and self.is_weight(left):
            if isinstance(left, Weight):
                shape = (*left.shape[:-2], left.shape[-1], left.shape[-2])
                matrices = (
                    self.shadows.weight(aten.t.default, left, shape=shape)
                    if len(shape) == 2
                    else self.shadows.weight(Tensor.transpose, left, 1, 2, shape=shape)
                )
            else:
                matrices = left.moved(lambda ids: grouped(ids).mT)
            vectors = right.moved(lambda ids: grouped(ids).mT)
            result = self.shadows.product(vectors, matrices, None, self.dtype).moved(lambda ids: ids.mT)
        else:  # each row has its own matrix
            terms = self.apply(
                aten.mul.Tensor,
                left.moved(lambda ids: grouped(ids)[:, :, None]),
                right.moved(lambda ids: grouped(ids).mT[:, None]),
            )
            result = terms if terms.ids.shape[-1] == 1 else self.shadows.reduce("sum", terms, [-1])
        return result.moved(lambda ids: ids.reshape(self.results[0].shape))

    on_mm = on_bmm

    def on_mv(self, matrix: Any, vector: Any) -> Shadow:
        if isinstance(vector, Shadow):
            raise Refusal("a matrix product mixes the rows of the batch")
        return self.on_bmm(matrix, self.shadows.weight(Tensor.unsqueeze, vector, 1, shape=(vector.width, 1)))

    def on_addmm(self, addend: Any, left: Any, right: Any, beta: float, alpha: float) -> Shadow:
        if isinstance(left, Weight) and isinstance(right, Weight):
            product = self.shadows.weight(torch.matmul, left, right, shape=(*left.shape[:-1], right.shape[-1]))
        elif (
            isinstance(addend, Weight)
            and isinstance(right, Weight)
            and addend.shape == right.shape[-1:]
            and alpha == beta == 1
        ):
            return self.on_bmm(left, right, addend)
        else:
            product = self.on_bmm(left, right)  # type: ignore[assignment]
        if beta == 0:
            return self.apply(aten.mul.Scalar, product, alpha)
        if beta != 1:
            product, addend, alpha = (
                addend,
                product if alpha == 1 else self.apply(aten.mul.Scalar, product, alpha),
                beta,
            )
        return self.apply(aten.add.Tensor, addend, product, alpha=alpha)

    on_baddbmm = on_addmm

    # Reductions.

    def axes(self, x: Shadow, axes: Any) -> list[int]:
        return [axes] if isinstance(axes, int) else list(axes or range(x.ids.dim()))

    def total(self, x: Shadow, axes: Any, keep: bool = True) -> Shadow:
        return self.shadows.reduce("sum", self.cast(x), self.axes(x, axes), keep)

    def count(self, x: Shadow, axes: Any) -> int:
        return math.prod(x.ids.shape[axis] for axis in self.axes(x, axes))

    def on_sum(self, x: Shadow, *rest: Any) -> Shadow:
        return self.total(x, *rest[:2]) if len(rest) > 1 else self.total(x, None)

    def on_mean(self, x: Shadow, *rest: Any) -> Shadow:
        return self.apply(aten.div.Scalar, self.on_sum(x, *rest), self.count(x, rest[0] if len(rest) > 1 else None))

    def on_var_mean(self, x: Shadow, axes: Any, correction: float | None, keep: bool) -> list[Shadow]:
        mean = self.on_mean(x, axes, True)
        centred = self.apply(aten.sub.Tensor, x, mean)
        squares = self.total(self.apply(aten.mul.Tensor, centred, centred), axes, keep)
        freedom = max(self.count(x, axes) - (1 if correction is None else correction), 0)
        return [self.apply(aten.div.Scalar, squares, freedom), mean.moved(lambda ids: ids.reshape(squares.ids.shape))]

    def on_var(self, *arguments: Any) -> Shadow:
        return self.on_var_mean(*arguments)[0]

    def root(self, x: Shadow, exponent: float = 0.5) -> Shadow:
        """With no gradient at 0, as torch's norms and deviations have."""
        is_zero = self.apply(aten.eq.Scalar, x, 0, dtype=torch.bool)
        root = self.apply(aten.pow.Tensor_Scalar, self.apply(aten.masked_fill.Scalar, x, is_zero, 1), exponent)
        return self.apply(aten.masked_fill.Scalar, root, is_zero, 0)

    def on_std_mean(self, *arguments: Any) -> list[Shadow]:
        variance, mean = self.on_var_mean(*arguments)
        return [self.root(variance), mean]

    def on_std(self, *arguments: Any) -> Shadow:
        return self.on_std_mean(*arguments)[0]

    def on_linalg_vector_norm(self, x: Shadow, order: float, axes: Any, keep: bool, *_: Any) -> Shadow:
        size = self.apply(aten.abs.default, self.cast(x))
        if order == math.inf:
            return self.on_amax(size, axes, keep)
        if order < 1:
            raise Refusal(f"a norm of order {order} is not fused")
        total = self.total(self.apply(aten.pow.Tensor_Scalar, size, order), axes, keep)
        return total if order == 1 else self.root(total, 1 / order)

    def negative(self, x: Shadow) -> Shadow:
        return self.shadows.apply(aten.neg.default, x)

    def on_amax(self, x: Shadow, axes: Any, keep: bool) -> Shadow:
        return self.shadows.reduce("amax", x, self.axes(x, axes), keep)

    def on_amin(self, x: Shadow, axes: Any, keep: bool) -> Shadow:
        return self.negative(self.on_amax(self.negative(x), axes, keep))

    def on_argmax(self, x: Shadow, axis: int | None, keep: bool) -> Shadow:
        return self.shadows.reduce("argmax", x, self.axes(x, axis), keep, dtype=torch.int64)

    def on_argmin(self, x: Shadow, axis: int | None, keep: bool) -> Shadow:
        return self.on_argmax(self.negative(x), axis, keep)

    def on_max(self, x: Shadow, axis: int | None = None, keep: bool = False) -> list[Shadow]:
        return [self.shadows.reduce("max", x, self.axes(x, axis), keep), self.on_argmax(x, axis, keep)]

    def on_min(self, x: Shadow, *rest: Any) -> list[Shadow]:
        largest, index = self.on_max(self.negative(x), *rest)
        return [self.negative(largest), index]

    def on_any(self, x: Shadow, axes: Any = None, keep: bool = False) -> Shadow:
        return self.on_amax(self.cast(x, torch.bool), axes, keep)

    def on_all(self, x: Shadow, axes: Any = None, keep: bool = False) -> Shadow:
        return self.apply(aten.logical_not.default, self.on_any(self.apply(aten.logical_not.default, x), axes, keep))

    def on_logsumexp(self, x: Shadow, axes: Any, keep: bool) -> Shadow:
        largest = self.shadows.detached(self.on_amax(x, axes, True))
        largest = self.apply(aten.nan_to_num.default, largest, None, 0.0, 0.0)
        total = self.total(self.apply(aten.exp.default, self.apply(aten.sub.Tensor, x, largest)), axes)
        result = self.apply(aten.add.Tensor, self.apply(aten.log.default, total), largest)
        return result.moved(lambda ids: ids.reshape(self.results[0].shape))

    def on__softmax(self, x: Shadow, axis: int, *_: Any) -> Shadow:
        return self.shadows.reduce("softmax", self.cast(x), [axis])

    def on__log_softmax(self, x: Shadow, axis: int, *_: Any) -> Shadow:
        return self.shadows.reduce("log_softmax", self.cast(x), [axis])

    def on_cumsum(self, x: Shadow, axis: int, *_: Any) -> Shadow:
        return self.shadows.reduce("cumsum", self.cast(x), [axis])

    def scaled(self, x: Shadow, gain: Any, shift: Any, shape: Sequence[int] | None = None) -> Shadow:
        for operator, value in ((aten.mul.Tensor, gain), (aten.add.Tensor, shift)):
            if value is not None:
                x = self.apply(operator, x, self.spread(value).moved(lambda ids: ids.view(shape or ids.shape)))
        return x

    def on_native_layer_norm(self, x: Shadow, shape: list[int], gain: Any, shift: Any, epsilon: float) -> list[Any]:
        axes = range(-len(shape), 0)
        if x.ids.numel() == self.shadows.batch * math.prod(shape) and not leaves_in([gain, shift], Shadow):
            return [self.shadows.reduce("layer_norm", x, axes, epsilon=epsilon, gain=gain, shift=shift), None, None]
        return [self.scaled(self.shadows.reduce("layer_norm", x, axes, epsilon=epsilon), gain, shift), None, None]

    def on_native_group_norm(
        self, x: Shadow, gain: Any, shift: Any, count: int, _: int, __: int, groups: int, epsilon: float
    ) -> list[Any]:
        normal = self.shadows.reduce(
            "layer_norm", x.moved(lambda ids: ids.reshape(count, groups, -1)), [2], epsilon=epsilon
        )
        normal = normal.moved(lambda ids: ids.reshape(x.ids.shape))
        return [self.scaled(normal, gain, shift, [-1] + [1] * (x.ids.dim() - 2)), None, None]

    def on_native_batch_norm(
        self, x: Shadow, gain: Any, shift: Any, mean: Any, variance: Any, _: bool, __: float, epsilon: float
    ) -> list[Any]:
        def inverse_deviation(tensor: Tensor) -> Tensor:
            return (tensor + epsilon).rsqrt()

        shape = [-1] + [1] * (x.ids.dim() - 2)
        centred = self.apply(aten.sub.Tensor, x, self.spread(mean).moved(lambda ids: ids.view(shape)))
        normal = self.scaled(
            centred, self.shadows.weight(inverse_deviation, variance, shape=variance.shape), None, shape
        )
        return [self.scaled(normal, gain, shift, shape), None, None]

    # Activations that are not one pointwise operator.

    def on_log_sigmoid_forward(self, x: Shadow) -> list[Any]:
        return [self.apply(aten.log_sigmoid.default, x), None]

    def on_glu(self, x: Shadow, axis: int) -> Shadow:
        value, gate = (Shadow(half, x.dtype) for half in x.ids.chunk(2, axis))
        return self.apply(aten.mul.Tensor, value, self.apply(aten.sigmoid.default, gate))

    def on_rrelu_with_noise(self, x: Shadow, _: Any, low: float, high: float, training: bool, *__: Any) -> Shadow:
        if not training:
            return self.apply(aten.leaky_relu.default, x, (low + high) / 2)
        return self.apply(aten._prelu_kernel.default, x, self.noise(x, Tensor.uniform_, low, high))

    # Noise. Each kind is drawn for all steps before the scan.

    def noise(self, like: Any, fill: Any, *arguments: Any) -> Shadow:
        like = self.spread(like)
        rows = Rows(self.shadows.batch, [like.ids.expand(self.results[0].shape)], "noise")
        dtype = self.dtype if self.dtype.is_floating_point else torch.float32
        node = Source(
            name=fill.__name__.strip("_"),
            width=rows.count,
            dtype=dtype,
            level=Level.INPUT,
            index=self.next_noise,
            draw=(fill, arguments),
        )
        self.next_noise += 1
        return rows.shadow(self.shadows.add(node))

    def on_rand_like(self, like: Shadow, *_: Any) -> Shadow:
        return self.noise(like, Tensor.uniform_)

    def on_randn_like(self, like: Shadow, *_: Any) -> Shadow:
        return self.noise(like, Tensor.normal_)

    def on_uniform(self, like: Shadow, low: float, high: float, *_: Any) -> Shadow:
        return self.noise(like, Tensor.uniform_, low, high)

    def on_exponential(self, like: Shadow, rate: float, *_: Any) -> Shadow:
        return self.noise(like, Tensor.exponential_, rate)

    def on_normal_functional(self, like: Shadow, mean: float, deviation: float, *_: Any) -> Shadow:
        return self.noise(like, Tensor.normal_, mean, deviation)

    def on_normal(self, mean: Any, deviation: Any, *_: Any) -> Shadow:
        """torch gives neither a gradient."""
        noise = self.noise(leaves_in([mean, deviation], Shadow)[0], Tensor.normal_)
        return self.shadows.detached(self.apply(aten.add.Tensor, self.apply(aten.mul.Tensor, noise, deviation), mean))

    def on_bernoulli(self, like: Shadow, chance: Any = None, *_: Any) -> Shadow:
        if isinstance(chance, float) and self.dtype.is_floating_point:
            return self.noise(like, Tensor.bernoulli_, chance)
        noise = self.noise(like, Tensor.uniform_)
        return self.cast(self.apply(aten.lt.Tensor, noise, like if chance is None else chance, dtype=torch.bool))

    def on_native_dropout(self, x: Shadow, rate: float, training: bool | None) -> list[Any]:
        if training is False:
            return [x, None]
        kept = self.apply(aten.mul.Tensor, x, self.noise(x, Tensor.bernoulli_, 1 - rate))
        return [self.apply(aten.mul.Scalar, kept, 1 / (1 - rate) if rate < 1 else 0), None]

    def on_multinomial(self, chances: Shadow, count: int, *_: Any) -> Shadow:
        if count != 1:
            raise Refusal("multinomial is fused only for one sample")
        self.results = [torch.empty(chances.ids.shape, dtype=chances.dtype)]
        return self.on_argmax(self.apply(aten.div.Tensor, chances, self.noise(chances, Tensor.exponential_)), -1, True)
