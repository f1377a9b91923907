"""The rules of convolutions and of attention."""

import math
from typing import Any

import torch

from torch_rnn._scan.graph import Unsupported, Weight
from torch_rnn._scan.tracing.index_maps import IndexMap
from torch_rnn._scan.tracing.rules.products import ProductRules
from torch_rnn._scan.tracing.rules.reductions import ReductionRules
from torch_rnn._torch.dispatcher import bind

aten = torch.ops.aten

# A convolution with so few pairs of channels in a group is no matrix product, but some multiply-adds.
_MOST_PAIRS, _MOST_TERMS = 4, 1 << 16


class WindowRules(ProductRules, ReductionRules):
    def on_convolution(self, *arguments: Any) -> IndexMap:
        x, weight, bias, strides, paddings, dilations, is_transposed, _, groups = arguments
        shape, kernel = self.results[0].shape, self.spread(weight).ids.shape
        terms = shape.numel() // self.builder.batch * kernel[1:].numel()
        is_depthwise = kernel[0] // groups * kernel[1] <= _MOST_PAIRS and terms <= _MOST_TERMS and not is_transposed
        is_depthwise &= self.builder.padded_size not in shape[2:]  # `masking` knows a convolution, but not its windows
        if is_depthwise and isinstance(x, IndexMap) and self.depends_on_state(x):
            sizes = (each * (len(shape) - 2) if len(each) == 1 else each for each in (strides, paddings, dilations))
            total = self._multiply_windows(x, self.spread(weight), groups, *sizes)
            return self.scaled(total, None, bias, [-1] + [1] * (len(shape) - 2))
        return self.opaque(aten.convolution.default, bind(aten.convolution.default, arguments, {}))[0]

    def _multiply_windows(self, x: IndexMap, weight: IndexMap, groups: int, *sizes: list[int]) -> IndexMap:
        (strides, paddings, dilations), kernel = sizes, weight.ids.shape[2:]
        if any(paddings):  # as a node, so that the windows are a view of it
            padded = self.on_constant_pad_nd(x, [each for size in reversed(paddings) for each in (size, size)], 0)
            x = self.builder.pointwise(aten._to_copy.default, {"self": padded, "dtype": x.dtype}, x.dtype)
        windows = x.ids
        for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
            windows = windows.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        # Both become [batch, groups, filters, channels, positions..., taps...].
        windows = windows.unflatten(1, (groups, 1, -1))
        taps = weight.ids.reshape(groups, -1, weight.ids.shape[1], *[1] * len(kernel), *kernel)
        terms = self.apply(aten.mul.Tensor, IndexMap(windows, x.dtype), IndexMap(taps, weight.dtype))
        total = self.builder.reduce("sum", terms, [3, *range(-len(kernel), 0)], False)
        return total.moved(lambda ids: ids.flatten(1, 2))

    def on__safe_softmax(self, x: IndexMap, axis: int, *_: Any) -> IndexMap:
        """Zeros where all is masked."""
        top = self.on_amax(self.builder.detached(x), axis, True)
        is_masked = self.apply(aten.eq.Scalar, top, -math.inf, dtype=torch.bool)
        chances = self.on__softmax(self.apply(aten.masked_fill.Scalar, x, is_masked, 0), axis)
        return self.apply(aten.masked_fill.Scalar, chances, is_masked, 0)

    def on__scaled_dot_product_flash_attention_for_cpu(
        self, query: Any, key: Any, value: Any, rate: float, is_causal: bool, mask: Any, scale: float | None
    ) -> list[Any]:
        if rate > 0 or any(isinstance(each, Weight) for each in (query, key, value)):
            raise Unsupported("this form of scaled_dot_product_attention is not fused")
        heads, width = query.ids.shape[1], query.ids.shape[-1]
        key, value = (each.moved(lambda ids: ids.repeat_interleave(heads // ids.shape[1], 1)) for each in (key, value))
        scores = self.product_of_rows(query, key.moved(lambda ids: ids.mT))
        scores = self.apply(aten.mul.Scalar, scores, width**-0.5 if scale is None else scale)
        if mask is not None:
            scores = self.apply(aten.add.Tensor, scores, mask)
        if is_causal:
            is_later = torch.ones(scores.ids.shape[-2:], dtype=torch.bool).triu(1)
            hidden = self.builder.constant(-math.inf, scores.dtype).ids
            scores = IndexMap(scores.ids.where(~is_later, hidden), scores.dtype).settled()
        chances = (self.on__softmax if mask is None else self.on__safe_softmax)(scores, -1)
        return [self.product_of_rows(chances, value), None]
