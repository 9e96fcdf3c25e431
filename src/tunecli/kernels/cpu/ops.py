"""`Ops` on the native kernels. Tensors of another type than the library's go to torch."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunecli.kernels.cached_attention import CachedPass
from tunecli.kernels.cpu import cached_attention as cached
from tunecli.kernels.cpu import four_bit, products
from tunecli.kernels.cpu.attention import NativeAttention, suits
from tunecli.kernels.cpu.buffers import Buffers
from tunecli.kernels.cpu.build import Target
from tunecli.kernels.cpu.library import Library, address
from tunecli.kernels.ops import Activation, AttentionSpec, Ops, Term

_FEWEST_ROWS = 8  # for which packing the right matrix pays


class NativeOps(Ops):
    is_native = True
    cpu_logits = 2**22  # they stay in their own type and are swept once, so a block can be larger

    def __init__(self, target: Target, cache: Path) -> None:
        self.library = Library(target, cache)
        self.dtype = self.library.dtype
        self.buffers = Buffers()
        if self.dtype == torch.float32:  # only in bf16 does torch generate code for each new size
            self.token_multiple = 1

    def _takes(self, *tensors: Tensor) -> bool:
        return all(tensor.dtype == self.dtype and tensor.is_contiguous() for tensor in tensors)

    def _over_rows(self, kernel: str, like: Tensor, *arguments: Tensor | float) -> None:
        self.library.call(kernel, like.shape[:-1].numel(), like.shape[-1], *arguments)

    def _like(self, rows: Tensor) -> Tensor:
        return self.activations(rows, rows.shape[-1])

    def activations(self, like: Tensor, width: int) -> Tensor:
        return self.buffers.empty((*like.shape[:-1], width), like.dtype, width)

    def weight(self, layer: Any, dtype: torch.dtype) -> Tensor:
        """Dequantises into a buffer. bitsandbytes would use new heap memory, which soon holds the whole model."""
        if dtype != self.dtype or (stored := four_bit.four_bit_of(layer, dtype)) is None:
            return super().weight(layer, dtype)
        shape = layer.weight.quant_state.shape
        weight = self.buffers.empty(shape, dtype, math.prod(shape))
        self.library.call("expand_4bit", weight.numel() // four_bit.BLOCK, stored, weight)
        return weight

    def operand(self, x: Tensor) -> Any:
        if not (self.in_int8 and x.dtype == self.dtype and x.numel()):
            return x
        return products.Quantised(products.quantise(self.library, x.T, self.buffers.empty, is_right=False), x)

    def _sum(self, output: Tensor, terms: Sequence[Term], scale: float | None = None) -> Tensor:
        return products.add_products(self.library, output, terms, scale)

    def multiply(self, left: Any, right: Tensor) -> Tensor:
        if not self._takes_term(left, right):
            return super().multiply(left, right)
        return self._sum(right.new_empty(products.original(left).shape[0], right.shape[1]), [(left, right)])

    def add_products(self, terms: Iterable[Term]) -> Tensor:
        ours: list[Term] = []
        others: list[Term] = []
        for term in terms:
            (ours if self._takes_term(*term) else others).append(term)
        if not ours:
            return super().add_products(others)
        left, right = ours[0]
        total = self._sum(self.activations(products.original(left), right.shape[1]), ours)
        for left, right in others:
            total.addmm_(left, right)
        return total

    def weight_gradient(self, d_output: Tensor, x: Tensor, scale: float) -> Tensor:
        if d_output.shape[1] > x.shape[1] or not self._takes_term(left := d_output.T, x):
            return super().weight_gradient(d_output, x, scale)
        return self._sum(x.new_empty(d_output.shape[1], x.shape[1], dtype=torch.float32), [(left, x)], scale)

    def _takes_term(self, left: Any, right: Tensor) -> bool:
        if isinstance(left, products.Quantised):
            return True
        return self.multiplies(*left.shape) and left.dtype == right.dtype == self.dtype and right.numel() > 0

    def multiplies(self, rows: int, *depths: int) -> bool:
        """torch is slow with an adapter's narrow matrices, and in bf16 generates code for each new size of a forest."""
        multiplier = self.library.target.multiplier
        is_suited = multiplier == "fp32" or (multiplier == "bf16" and not any(depth % 2 for depth in depths))
        return is_suited and rows >= _FEWEST_ROWS

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        if not (self._takes(x, weight) and weight.shape == x.shape[-1:]):
            return super().rms_norm(x, weight, epsilon, offset)
        output, inverse_rms = self._like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        self._over_rows("rms_norm", x, x, weight, float(epsilon), float(offset), output, inverse_rms)
        return output, inverse_rms

    def rms_norm_backward(
        self, d_output: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: float = 0.0
    ) -> Tensor:
        if not (self._takes(d_output, x, weight) and weight.shape == x.shape[-1:]):
            return super().rms_norm_backward(d_output, x, weight, inverse_rms, offset)
        d_x = self._like(x)
        self._over_rows("rms_norm_backward", x, d_output, x, weight, inverse_rms.contiguous(), float(offset), d_x)
        return d_x

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        if not (self._takes(x, cos, sin) and cos.shape == sin.shape == (len(x), 1, x.shape[2])):
            return super().rotary(x, cos, sin, direction)
        output = self.buffers.empty(x.shape, x.dtype, x[0].numel())
        self.library.call("rotary", *x.shape, x, cos, sin, float(direction), output)
        return output

    def gelu(self, x: Tensor) -> Tensor:
        if not self._takes(x):
            return super().gelu(x)
        self._over_rows("gelu", x, x, output := self._like(x))
        return output

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if not self._takes(gate, up):
            return super().glu(gate, up, activation)
        product = self._like(up)
        self._over_rows("glu", up, int(activation == "gelu_tanh"), gate, up, product)
        return product

    def glu_backward(
        self, d_product: Tensor, gate: Tensor, up: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes(d_product, gate, up):
            return super().glu_backward(d_product, gate, up, activation)
        d_up, product = self._like(up), self._like(up)
        self._over_rows("glu_backward", up, int(activation == "gelu_tanh"), gate, up, d_product, d_up, product)
        return d_product, d_up, product

    def exponentiate(self, logits: Tensor, scale: float, floors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes(logits):
            return super().exponentiate(logits, scale, floors)
        assert floors.dtype == torch.float32 and floors.shape == (len(logits), 1)
        peaks, masses = torch.empty_like(floors), torch.empty_like(floors)
        self._over_rows("exponentiate", logits, logits, float(scale), floors, peaks, masses)
        return logits, peaks, masses

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if value.dtype != self.dtype or key.shape != value.shape or not suits(query.shape[-1], spec):
            return super().attend(query, key, value, spec)
        return NativeAttention.apply(query, key, value, spec.sinks, self.library, self.buffers, spec)

    def attend_cached(self, query: Tensor, keys: Tensor, values: Tensor, step: CachedPass, *options: Any) -> Tensor:
        (window, scale, softcap, sinks), query = options, query.contiguous()
        if not self._takes(query, keys, values) or keys.shape != values.shape or keys.shape[2] > cached.MOST_WIDTH:
            return super().attend_cached(query, keys, values, step, *options)
        sinks = None if sinks is None else sinks.float()
        heads = cached.Heads(
            query.shape[1], *keys.shape[1:], scale, softcap or 0, None if sinks is None else address(sinks)
        )
        arguments = query, query[0].numel(), keys, values, (output := torch.empty_like(query))
        self.library.call("attend_cached", heads, cached.cached_of(step, window), *arguments)
        return output
