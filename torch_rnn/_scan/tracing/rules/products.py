"""The rules of matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_rnn._scan.graph import Unsupported, Weight
from torch_rnn._scan.tracing.index_maps import ROWS, IndexMap
from torch_rnn._scan.tracing.rules.elements import ElementRules

aten = torch.ops.aten

MOST_EMBEDDED = 4096  # entries of a table that a product looks up
_LEAST_UNITS = 8  # of a product with a shared matrix. With fewer, its sums are fused with the work before them
_LEAST_SIZE, _LEAST_TERMS = 8, 1 << 13  # of a product of two matrices of a row that is worth a phase of its own


def finite_part(table: Tensor) -> Tensor:
    return torch.where(table.abs() < math.inf, table, torch.zeros_like(table))


def codes_of_the_rest(table: Tensor) -> Tensor:
    """0 for a finite number, 1 for -inf, 2 for inf and 3 for NaN."""
    return sum(flags.to(table.dtype) for flags in (~(table.abs() < math.inf), ~(table < math.inf), table != table))  # type: ignore[return-value]


class ProductRules(ElementRules):
    def is_weight(self, value: Any) -> bool:
        return isinstance(value, Weight) or all(isinstance(node, Weight) for node in self.builder.nodes_in(value))

    def on_bmm(self, left: Any, right: Any, bias: Weight | None = None) -> IndexMap:
        """Either may lack the first axis."""

        def grouped(ids: Tensor) -> Tensor:
            return ids if ids.dim() == 3 else ids[None]

        if isinstance(right, Weight) and self._is_narrow(left, right):
            result = self.product_of_rows(left, self.spread(right))
            result = result if bias is None else self.apply(aten.add.Tensor, result, bias)
        elif isinstance(left, IndexMap) and self.is_weight(right):
            matrices = right if isinstance(right, Weight) else right.moved(grouped)
            result = self.builder.product(left.moved(grouped), matrices, bias, self.dtype)
        elif isinstance(right, IndexMap) and self.is_weight(left):
            if isinstance(left, Weight):
                shape = (*left.shape[:-2], left.shape[-1], left.shape[-2])
                matrices = (
                    self.builder.weight(aten.t.default, left, shape=shape)
                    if len(shape) == 2
                    else self.builder.weight(Tensor.transpose, left, 1, 2, shape=shape)
                )
            else:
                matrices = left.moved(lambda ids: grouped(ids).mT)
            vectors = right.moved(lambda ids: grouped(ids).mT)
            result = self.builder.product(vectors, matrices, None, self.dtype).moved(lambda ids: ids.mT)
        else:  # each row has its own matrix
            result = self.product_of_rows(left.moved(grouped), right.moved(grouped))
        return result.moved(lambda ids: ids.reshape(self.results[0].shape))

    on_mm = on_bmm

    def _is_narrow(self, vectors: Any, matrix: Weight) -> bool:
        """Whether several vectors of a row meet one matrix, which has few columns."""
        has_several = isinstance(vectors, IndexMap) and vectors.ids.shape[:-1].numel() > self.builder.batch
        return (
            has_several and len(matrix.shape) == 2 and matrix.shape[1] < _LEAST_UNITS and self.dtype.is_floating_point
        )

    def product_of_rows(self, left: IndexMap, right: IndexMap) -> IndexMap:
        """[..., n, k] times [..., k, m]."""
        batch, (*leading, count, depth), units = self.builder.batch, left.ids.shape, right.ids.shape[-1]
        is_large = min(count, depth, units) >= _LEAST_SIZE and count * depth * units >= _LEAST_TERMS
        if is_large and self.dtype.is_floating_point and math.prod(leading) % batch == 0:
            maps = [each.moved(lambda ids: ids.reshape(batch, -1, *ids.shape[-2:])) for each in (left, right)]
            if all((each.ids % ROWS == torch.arange(batch).view(-1, 1, 1, 1)).all() for each in maps):
                like = torch.empty(*maps[0].ids.shape[:-1], units, dtype=self.dtype)
                (result,) = self.opaque(aten.matmul.default, {"self": maps[0], "other": maps[1]}, [like])
                return result.moved(lambda ids: ids.view(*leading, count, units))
        terms = self.apply(
            aten.mul.Tensor, left.moved(lambda ids: ids.unsqueeze(-2)), right.moved(lambda ids: ids.mT.unsqueeze(-3))
        )
        return terms.moved(lambda ids: ids[..., 0]) if depth == 1 else self.builder.reduce("sum", terms, [-1], False)

    def on_mv(self, matrix: Any, vector: Any) -> IndexMap:
        if isinstance(vector, IndexMap):
            raise Unsupported("a matrix product mixes the rows of the batch")
        return self.on_bmm(matrix, self.builder.weight(Tensor.unsqueeze, vector, 1, shape=(vector.width, 1)))

    def on_addmm(self, addend: Any, left: Any, right: Any, beta: float, alpha: float) -> IndexMap:
        if isinstance(left, Weight) and isinstance(right, Weight):
            product = self.builder.weight(torch.matmul, left, right, shape=(*left.shape[:-1], right.shape[-1]))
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

    def on_embedding(self, table: Any, index: Any, padding: int, scales: bool, sparse: bool) -> IndexMap:
        """Within the steps, a small one is a product with a one-hot row.

        What is not finite goes by a code, since 0 × inf is NaN.
        """
        if not isinstance(table, Weight):
            raise Unsupported("embedding has a table with the rows of the batch")
        count = table.shape[0]
        if padding >= 0 or scales or sparse or count > MOST_EMBEDDED or not self.depends_on_state(index):
            names = "weight", "indices", "padding_idx", "scale_grad_by_freq", "sparse"
            arguments = dict(zip(names, (table, index, padding, scales, sparse), strict=True))
            if scales:
                raise Unsupported("embedding with scale_grad_by_freq mixes the rows of the batch")
            return self.opaque(aten.embedding.default, arguments)[0]
        index = index.moved(lambda ids: ids.reshape(-1, 1))
        rows = self.cast(self.matches(index, count, -1, IndexError, "embedding"))
        finite = self.on_bmm(rows, self.builder.weight(finite_part, table, shape=table.shape))
        plain = self.builder.detached_node(table)
        code = self.on_bmm(rows, self.builder.weight(codes_of_the_rest, plain, shape=table.shape))
        rest = self.on_zero(code)
        for least, value in enumerate((-math.inf, math.inf, math.nan)):  # int8 plans round the codes
            is_meant = self.apply(aten.gt.Scalar, code, least + 0.5, dtype=torch.bool)
            rest = self.apply(aten.masked_fill.Scalar, rest, is_meant, value)
        return self.apply(aten.add.Tensor, finite, rest)
