"""Describes a layer's blocks to the kernels, in the structs of `blocks.h`."""

from collections.abc import Mapping, Sequence
from ctypes import Structure, c_double, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from tunecli.kernels.blocks import MLP, Attention, Layout, Norm
from tunecli.kernels.cpu.cached_attention import Heads
from tunecli.kernels.cpu.four_bit import FourBit, four_bit_of
from tunecli.kernels.cpu.library import fields
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.linear import Projection, Update


class Linear(Structure):
    _fields_ = (
        *fields(c_int64, "inputs outputs rank"),
        *fields(c_void_p, "weight bias down up gain"),
        ("four_bit", FourBit),
        *fields(c_void_p, "narrow quantised"),
        ("scale", c_double),
        *fields(c_void_p, "norms d_down d_up d_magnitude"),
    )


class NormBlock(Structure):
    _fields_ = fields(c_int64, "width") + fields(c_float, "epsilon offset") + fields(c_void_p, "weight")


class _Mlp(Structure):
    _fields_ = fields(c_int64, "count is_gelu") + fields(Linear * 3, "inputs") + fields(Linear, "output")


class _AttentionBlock(Structure):
    _fields_ = (
        *fields(c_int64, "count repeats_angles"),
        *(("inputs", Linear * 3), ("output", Linear), ("heads", Heads), ("norms", NormBlock * 2)),
    )


class Unsuited(Exception):
    """A block that stays with its layout's own code, such as one with 8-bit or sharded weights."""


class Describer:
    """Keeps alive what its structs point at."""

    def __init__(self, ops: NativeOps) -> None:
        self.ops, self._kept = ops, list[Tensor]()

    def address(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> int | None:
        if tensor is None:
            return None
        if type(tensor := tensor.data) is not Tensor or tensor.dtype != (dtype or self.ops.dtype):
            raise Unsuited
        self._kept.append(tensor := tensor.contiguous())
        return tensor.data_ptr()

    def frozen_weight(self, projection: Projection) -> Linear:
        if type(base := projection.base) is nn.Linear and base.weight.shape == (base.out_features, base.in_features):
            return Linear(weight=self.address(base.weight))
        if (four_bit := four_bit_of(base, self.ops.dtype)) is None:
            raise Unsuited
        return Linear(four_bit=four_bit)

    def linear(self, projection: Projection, update: Update | None) -> Linear:
        linear, base, address = self.frozen_weight(projection), projection.base, self.address
        linear.inputs, linear.outputs, linear.bias = base.in_features, base.out_features, address(base.bias)
        if update:
            linear.rank, linear.down, linear.up = update.a.shape[0], address(update.a), address(update.b)
            linear.gain = address(update.gain)
        return linear

    def norm(self, weight: Tensor, epsilon: float, offset: float) -> NormBlock:
        return NormBlock(weight.shape[0], epsilon, offset, self.address(weight))

    def norm_module(self, module: Any, layouts: Mapping[nn.Module, Layout | None]) -> NormBlock:
        layout, weight = layouts.get(module), getattr(module, "weight", None)
        if not isinstance(layout, Norm) or weight is None:
            raise Unsuited
        return self.norm(weight, layout.epsilon, layout.offset)

    def mlp(self, layout: MLP, linears: Sequence[Linear]) -> _Mlp:
        *inputs, output = linears
        return _Mlp(len(inputs), layout.activation == "gelu_tanh", tuple(inputs), output)

    def attention(
        self, module: Any, layout: Attention, linears: Sequence[Linear], layouts: Mapping[nn.Module, Layout | None]
    ) -> _AttentionBlock:
        (*inputs, output), width = linears, module.head_dim
        if len(inputs) == 3 and inputs[0].outputs != output.inputs:  # queries that come with a gate
            raise Unsuited
        norms = tuple(self.norm_module(getattr(module, name), layouts) for name in layout.norms)
        key_heads = (sum(each.outputs for each in inputs) - output.inputs) // 2 // width
        heads = Heads(output.inputs // width, key_heads, width, module.scaling, layout.softcap or 0)
        if (sinks := getattr(module, "sinks", None)) is not None:
            heads.sinks = self.address(sinks.float(), torch.float32)
        return _AttentionBlock(len(inputs), layout.angles == "repeated", tuple(inputs), output, heads, norms)
