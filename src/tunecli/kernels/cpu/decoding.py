"""Binds a model's fused blocks to `decoding.cpp`, which runs each on a few rows in one call."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tunecli.kernels.blocks import MLP, Attention, Norm
from tunecli.kernels.cpu.cached_attention import MOST_WIDTH, Heads, cached_of, fields
from tunecli.kernels.cpu.ops import NativeOps, is_usual_4bit
from tunecli.kernels.cpu.products import quantise
from tunecli.kernels.layers import FusedLayers
from tunecli.kernels.linear import Projection, can_fuse
from tunecli.kernels.weights import block_scales

MOST_ROWS = 128  # more would leave the cache, and torch's matmuls are as fast by then
FEW_ROWS = 4  # whose speed is that of reading the weights
_NARROW = WeakValueDictionary[tuple[int, bool], Tensor]()  # by address and `in_int8`, for models that share a weight

Block = Callable[[Tensor, dict[str, Any]], Any]  # returns None for an input that it can't take


class _Linear(Structure):
    _fields_ = fields(c_int64, "inputs outputs rank") + fields(
        c_void_p, "weight bias down up gain packed levels scales narrow quantised"
    )


class _Norm(Structure):
    _fields_ = fields(c_int64, "width") + fields(c_float, "epsilon offset") + fields(c_void_p, "weight")


class _Mlp(Structure):
    _fields_ = fields(c_int64, "count is_gelu") + fields(_Linear * 3, "inputs") + fields(_Linear, "output")


class _AttentionBlock(Structure):
    _fields_ = (
        *fields(c_int64, "count repeats_angles"),
        *(("inputs", _Linear * 3), ("output", _Linear), ("heads", Heads), ("norms", _Norm * 2)),
    )


class _Unsuited(Exception):
    """A block that stays with its layout's own code, such as one with 8-bit or sharded weights."""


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


class NativeBlocks:
    """Points at the weights as they are now, so it must not outlive an optimizer step."""

    def __init__(self, ops: NativeOps, fused: FusedLayers, head: nn.Module, *, narrows: bool = False) -> None:
        """If it `narrows`, fp32 weights that bf16 holds exactly get a copy in that, which a few rows read instead."""
        self._narrows = narrows and ops.dtype == torch.float32
        self._ops, self._fused, self._kept = ops, fused, list[Tensor]()
        self.blocks: dict[nn.Module, Block] = {}
        for module, layout in fused.layouts.items():
            with suppress(_Unsuited):
                if isinstance(layout, Attention):
                    self.blocks[module] = self._attention_block(module, layout)
                elif isinstance(layout, MLP):
                    self.blocks[module] = self._mlp_block(module, layout)
                elif layout:
                    norm = self._norm(module)
                    self.blocks[module] = self._on_rows("decode_norm", norm, norm.width, norm.width)
        with suppress(_Unsuited):
            if can_fuse(head):
                linear = self._linear(fused.projection(head))
                self.blocks[head] = self._on_rows("decode_linear", linear, linear.inputs, linear.outputs)

    def _address(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> int | None:
        if tensor is None:
            return None
        if type(tensor := tensor.data) is not Tensor or tensor.dtype != (dtype or self._ops.dtype):
            raise _Unsuited
        self._kept.append(tensor.contiguous())
        return self._kept[-1].data_ptr()

    def _linear(self, projection: Projection) -> _Linear:
        base, address = projection.base, self._address
        if self._ops.in_int8 and isinstance(base, nn.Linear):
            if projection.narrow is None:
                projection.narrow = _narrow_copy(self._ops, base)
            linear = _Linear(quantised=address(projection.narrow, torch.int32))
        elif is_usual_4bit(base, self._ops.dtype):
            state = base.weight.quant_state
            linear = _Linear(
                packed=address(base.weight, torch.uint8), scales=address(block_scales(state), torch.float32)
            )
            linear.levels = address(state.code.float(), torch.float32)
        elif type(base) is nn.Linear:
            linear = _Linear(weight=address(base.weight))
            if self._narrows and projection.narrow is None:
                projection.narrow = _narrow_copy(self._ops, base)
            linear.narrow = address(projection.narrow, torch.bfloat16)
        else:
            raise _Unsuited
        linear.inputs, linear.outputs, linear.bias = base.in_features, base.out_features, address(base.bias)
        if update := projection.update(self._ops, self._ops.dtype):
            if linear.quantised and len(update.a) % 2 and self._ops.library.target.multiplier != "fp32":
                raise _Unsuited  # which multiplies pairs
            linear.rank, linear.down, linear.up = len(update.a), address(update.a), address(update.b)
            linear.gain = address(update.gain)
        return linear

    def _linears(self, module: nn.Module, names: Sequence[str]) -> tuple[_Linear, ...]:
        return tuple(self._linear(self._fused.projection(getattr(module, name))) for name in names)

    def _norm(self, module: Any) -> _Norm:
        layout, weight = self._fused.layouts.get(module), getattr(module, "weight", None)
        if not isinstance(layout, Norm) or weight is None:
            raise _Unsuited
        return _Norm(len(weight), layout.epsilon, layout.offset, self._address(weight))

    def _on_rows(self, kernel: str, block: Structure, inputs: int, outputs: int) -> Block:
        run, dtype = self._ops.library.bind(kernel, 4), self._ops.dtype

        def call(x: Tensor, _: Any) -> Tensor | None:
            if x.dtype != dtype or x.shape[-1] != inputs or not x.is_contiguous():
                return None
            output = torch.empty_like(x) if inputs == outputs else x.new_empty(*x.shape[:-1], outputs)
            run(ctypes.addressof(block), x.numel() // inputs, x.data_ptr(), output.data_ptr())
            return output

        return call

    def _mlp_block(self, module: nn.Module, layout: MLP) -> Block:
        *inputs, output = self._linears(module, (*layout.inputs, layout.output))
        mlp = _Mlp(len(inputs), layout.activation == "gelu_tanh", tuple(inputs), output)
        return self._on_rows("decode_mlp", mlp, inputs[0].inputs, output.outputs)

    def _attention_block(self, module: Any, layout: Attention) -> Block:
        *inputs, output = self._linears(module, (*layout.inputs, layout.output))
        width, hidden = module.head_dim, inputs[0].inputs
        norms = tuple(self._norm(getattr(module, name)) for name in layout.norms)
        has_gate = len(inputs) == 3 and inputs[0].outputs != output.inputs
        if has_gate or width > MOST_WIDTH or hidden != output.outputs or any(each.width != width for each in norms):
            raise _Unsuited
        shape = (sum(each.outputs for each in inputs) - output.inputs) // 2 // width, width
        heads = Heads(output.inputs // width, *shape, module.scaling, layout.softcap or 0)
        if (sinks := getattr(module, "sinks", None)) is not None:
            heads.sinks = self._address(sinks.float(), torch.float32)
        block = _AttentionBlock(len(inputs), layout.angles == "repeated", tuple(inputs), output, heads, norms)
        run, dtype = self._ops.library.bind("decode_attention", 9), self._ops.dtype

        def call(x: Tensor, options: dict[str, Any]) -> tuple[Tensor, None] | None:
            step, (cos, sin) = options["forest"], options["position_embeddings"] if layout.angles else (x, x)
            if not all(each.dtype == dtype and each.is_contiguous() for each in (x, cos, sin)):
                return None
            tensors = cos, sin, *step.next_layer(x, shape, shape), (result := torch.empty_like(x))
            structs = ctypes.addressof(block), ctypes.addressof(cached_of(step, options["attention_mask"]))
            run(*structs, x.data_ptr(), cos.shape[-1] if layout.angles else 0, *map(Tensor.data_ptr, tensors))
            return result, None

        return call
