"""Binds a model's fused blocks to `decoding.cpp`, which runs each on a few rows in one call."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import Structure
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tunecli.kernels.blocks import MLP, Attention
from tunecli.kernels.cpu.blocks import Describer, Linear, Unsuited
from tunecli.kernels.cpu.cached_attention import MOST_WIDTH, cached_of
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.cpu.products import quantise
from tunecli.kernels.layers import FusedLayers
from tunecli.kernels.linear import Projection, can_fuse

MOST_ROWS = 128  # more would leave the cache, and torch's matmuls are as fast by then
FEW_ROWS = 4  # whose speed is that of reading the weights
_NARROW = WeakValueDictionary[tuple[int, bool], Tensor]()  # by address and `in_int8`, for models that share a weight

Block = Callable[[Tensor, dict[str, Any]], Any]  # returns None for an input that it can't take


def _narrow_copy(ops: NativeOps, layer: Any) -> Tensor | None:
    weight = layer.weight.data
    if (copy := _NARROW.get(key := (weight.data_ptr(), ops.in_int8))) is not None:
        return copy
    if ops.in_int8:
        copy = quantise(ops.library, ops.weight(layer, ops.dtype).T, _empty, is_right=True)
    elif weight.is_contiguous() and not any(each.view(torch.int16)[:, ::2].any() for each in (weight[:1], weight)):
        copy = weight.bfloat16()  # the lower half of no number is in use
    return None if copy is None else _NARROW.setdefault(key, copy)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, _: int) -> Tensor:
    return torch.empty(shape, dtype=dtype)


class NativeBlocks(Describer):
    """Points at the weights as they are now, so it must not outlive an optimizer step."""

    def __init__(self, ops: NativeOps, fused: FusedLayers, head: nn.Module, *, narrows: bool = False) -> None:
        """If it `narrows`, fp32 weights that bf16 holds exactly get a copy in that, which a few rows read instead."""
        super().__init__(ops)
        self._narrows = narrows and ops.dtype == torch.float32
        self._fused = fused
        self.blocks: dict[nn.Module, Block] = {}
        for module, layout in fused.layouts.items():
            with suppress(Unsuited):
                if isinstance(layout, Attention):
                    self.blocks[module] = self._attention_block(module, layout)
                elif isinstance(layout, MLP):
                    self.blocks[module] = self._mlp_block(module, layout)
                elif layout:
                    norm = self.norm_module(module, fused.layouts)
                    self.blocks[module] = self._on_rows("decode_norm", norm, norm.width, norm.width)
        with suppress(Unsuited):
            if can_fuse(head):
                linear = self._linear(head)
                self.blocks[head] = self._on_rows("decode_linear", linear, linear.inputs, linear.outputs)

    def frozen_weight(self, projection: Projection) -> Linear:
        base, in_int8 = projection.base, self.ops.in_int8
        has_copy = isinstance(base, nn.Linear) if in_int8 else self._narrows and type(base) is nn.Linear
        if has_copy and projection.narrow is None:
            projection.narrow = _narrow_copy(self.ops, base)
        if has_copy and in_int8:
            return Linear(quantised=self.address(projection.narrow, torch.int32))
        linear = super().frozen_weight(projection)
        linear.narrow = self.address(projection.narrow, torch.bfloat16) if linear.weight else None
        return linear

    def _linear(self, module: nn.Module) -> Linear:
        projection = self._fused.projection(module)
        linear = self.linear(projection, projection.update(self.ops, self.ops.dtype))
        if linear.quantised and linear.rank % 2 and self.ops.library.target.multiplier != "fp32":
            raise Unsuited  # which multiplies pairs
        return linear

    def _linears(self, module: nn.Module, layout: MLP | Attention) -> list[Linear]:
        return [self._linear(getattr(module, name)) for name in (*layout.inputs, layout.output)]

    def _on_rows(self, kernel: str, block: Structure, inputs: int, outputs: int) -> Block:
        run, dtype = self.ops.library.bind(kernel, 4), self.ops.dtype

        def call(x: Tensor, _: Any) -> Tensor | None:
            if x.dtype != dtype or x.shape[-1] != inputs or not x.is_contiguous():
                return None
            output = torch.empty_like(x) if inputs == outputs else x.new_empty(*x.shape[:-1], outputs)
            run(ctypes.addressof(block), x.numel() // inputs, x.data_ptr(), output.data_ptr())
            return output

        return call

    def _mlp_block(self, module: nn.Module, layout: MLP) -> Block:
        mlp = self.mlp(layout, self._linears(module, layout))
        return self._on_rows("decode_mlp", mlp, mlp.inputs[0].inputs, mlp.output.outputs)

    def _attention_block(self, module: Any, layout: Attention) -> Block:
        block = self.attention(module, layout, self._linears(module, layout), self._fused.layouts)
        shape = _, width = block.heads.key_heads, block.heads.width
        has_wide_norm = any(each.width not in (0, width) for each in block.norms)
        if width > MOST_WIDTH or block.inputs[0].inputs != block.output.outputs or has_wide_norm:
            raise Unsuited
        run, dtype = self.ops.library.bind("decode_attention", 9), self.ops.dtype

        def call(x: Tensor, options: dict[str, Any]) -> tuple[Tensor, None] | None:
            step, (cos, sin) = options["forest"], options["position_embeddings"] if layout.angles else (x, x)
            if not all(each.dtype == dtype and each.is_contiguous() for each in (x, cos, sin)):
                return None
            tensors = cos, sin, *step.next_layer(x, shape, shape), (result := torch.empty_like(x))
            structs = ctypes.addressof(block), ctypes.addressof(cached_of(step, options["attention_mask"]))
            run(*structs, x.data_ptr(), cos.shape[-1] if layout.angles else 0, *map(Tensor.data_ptr, tensors))
            return result, None

        return call
