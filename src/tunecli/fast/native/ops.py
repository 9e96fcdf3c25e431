"""`Ops` on the native kernels. Tensors of another type than the library's go to torch."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from tunecli.fast.forest import Forest
from tunecli.fast.native.attention import MOST_WIDTH, native_attention
from tunecli.fast.native.library import Library
from tunecli.fast.native.products import is_native_term, native_products
from tunecli.fast.native.target import Target
from tunecli.fast.ops import Ops, Term


class NativeOps(Ops):
    cpu_logits = 2**22  # they stay in their own type and are swept once, so a block can be larger

    def __init__(self, target: Target, cache: Path) -> None:
        self.dtype = target.dtype
        self._library = Library(target, cache)

    def _takes(self, *tensors: Tensor) -> bool:
        return all(tensor.dtype == self.dtype and tensor.is_contiguous() for tensor in tensors)

    def _over_rows(self, kernel: str, like: Tensor, *arguments: Tensor | float) -> None:
        self._library.call(kernel, like.shape[:-1].numel(), like.shape[-1], *arguments)

    def add_products(self, terms: Iterable[Term]) -> Tensor:
        if self._library.target.multiplier != "bf16":
            return super().add_products(terms)
        ours: list[Term] = []
        others: list[Term] = []  # such as an adapter's, at a rank of 8
        for term in terms:
            (ours if is_native_term(*term) else others).append(term)
        total = native_products(self._library, ours) if ours else torch.mm(*others.pop(0))
        for left, right in others:
            total.addmm_(left, right)
        return total

    def normalize(self, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        if not (self._takes(x, weight) and weight.shape == x.shape[-1:]):
            return super().normalize(x, weight, epsilon)
        output, inverse_rms = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        self._over_rows("normalize", x, x, weight, float(epsilon), output, inverse_rms)
        return output, inverse_rms

    def normalize_backward(self, d_output: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
        if not (self._takes(d_output, x, weight) and weight.shape == x.shape[-1:]):
            return super().normalize_backward(d_output, x, weight, inverse_rms)
        d_x = torch.empty_like(x)
        self._over_rows("normalize_backward", x, d_output, x, weight, inverse_rms.contiguous(), d_x)
        return d_x

    def turn(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        if not (self._takes(x, cos, sin) and cos.shape == sin.shape == (len(x), 1, x.shape[2])):
            return super().turn(x, cos, sin, direction)
        output = torch.empty_like(x)
        self._library.call("turn", *x.shape, x, cos, sin, float(direction), output)
        return output

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if not self._takes(gate, up):
            return super().swiglu(gate, up)
        product = torch.empty_like(up)
        self._over_rows("swiglu", up, gate, up, product)
        return product

    def swiglu_backward(self, d_product: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes(d_product, gate, up):
            return super().swiglu_backward(d_product, gate, up)
        d_up, product = torch.empty_like(up), torch.empty_like(up)
        self._over_rows("swiglu_backward", up, gate, up, d_product, d_up, product)
        return d_product, d_up, product

    def exponentiate(self, logits: Tensor, scale: float, floors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes(logits):
            return super().exponentiate(logits, scale, floors)
        assert floors.dtype == torch.float32 and floors.shape == (len(logits), 1)
        peaks, masses = torch.empty_like(floors), torch.empty_like(floors)
        self._over_rows("exponentiate", logits, logits, float(scale), floors, peaks, masses)
        return logits, peaks, masses

    def attends(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        return value.dtype == self.dtype and key.shape == value.shape and query.shape[-1] <= MOST_WIDTH

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, forest: Forest, window: int | None, scale: float
    ) -> Tensor:
        return native_attention(self._library, query, key, value, forest, window, scale)
