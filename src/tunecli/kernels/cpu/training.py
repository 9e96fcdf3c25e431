"""Binds fused blocks to `training.cpp`, which runs the forward or the backward pass of each in one call.

Each function raises `Unsuited`, before it has done anything, for a block or an input that the kernels don't take.
"""

from collections.abc import Callable, Mapping, Sequence
from ctypes import Structure, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from tunecli.kernels.attention import ForestAttention
from tunecli.kernels.blocks import MLP, Attention, Layout, before_norm
from tunecli.kernels.cpu import attention
from tunecli.kernels.cpu.blocks import Describer, Linear, NormBlock, Unsuited
from tunecli.kernels.cpu.library import fields
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.linear import Projection

# From a block's linear layers, and whether the pass is the backward one, to its kernel's own arguments.
_Arguments = Callable[[Describer, list[Linear], bool], Sequence[Any]]


class _Pass(Structure):
    _fields_ = (
        *fields(c_int64, "rows threads in_int8 is_backward"),
        *(("kept", c_void_p), ("kept_bytes", c_int64), ("scratch", c_void_p), ("scratch_bytes", c_int64)),
        *(("x", c_void_p), ("norm", NormBlock), ("outputs", c_void_p * 3), ("d_x", c_void_p)),
    )


def run_linears(ops: NativeOps, x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    return _run(ops, "train_linears", x, projections, 0, lambda _, linears, __: [(Linear * 3)(*linears), len(linears)])


def run_mlp(ops: NativeOps, x: Tensor, projections: Sequence[Projection], layout: MLP) -> Tensor:
    if len(layout.inputs) != 2:
        raise Unsuited
    return _run(ops, "train_mlp", x, projections, 2, lambda describer, linears, _: [describer.mlp(layout, linears)])[0]


def run_attention(
    ops: NativeOps,
    x: Tensor,
    projections: Sequence[Projection],
    module: Any,
    layouts: Mapping[nn.Module, Layout | None],
    options: Mapping[str, Any],
) -> Tensor:
    """`layouts` has the module's own, and those of its norms."""
    layout, forest, tokens, width = layouts[module], options["forest"], x.shape[1], module.head_dim
    assert isinstance(layout, Attention)
    angles = options["position_embeddings"] if layout.angles else ()
    turns_whole_heads = layout.angles != "once" and all(each.numel() == tokens * width for each in angles)
    is_plain = len(layout.inputs) == 3 and turns_whole_heads and getattr(module, "sinks", None) is None
    if not (is_plain and isinstance(forest, ForestAttention) and x.shape[:-1] == (1, tokens)):
        raise Unsuited
    if not attention.suits(width, spec := forest.spec(options["attention_mask"], module.scaling, layout.softcap)):
        raise Unsuited

    def arguments(describer: Describer, linears: list[Linear], is_backward: bool) -> list[Any]:
        block, (cos, sin) = describer.attention(module, layout, linears, layouts), angles or (None, None)
        if linears[1].outputs != linears[2].outputs:
            raise Unsuited
        if is_backward and sin is not None:
            sin = sin.roll(width // 2, -1)  # with positions on several axes, the halves need not be equal
        heads, key_heads = block.heads.heads, block.heads.key_heads
        tree = attention.described(spec, tokens, heads, key_heads, width)
        return [block, tree, attention.shares(key_heads), describer.address(cos) or 0, describer.address(sin) or 0]

    return _run(ops, "train_attention", x, projections, 3, arguments)[0]


def _run(
    ops: NativeOps, kernel: str, x: Tensor, projections: Sequence[Projection], inner: int, arguments: _Arguments
) -> Sequence[Tensor]:
    """The first `inner` projections have their outputs inside the block."""
    rows = x.shape[:-1].numel()
    if x.dtype != ops.dtype or not ops.multiplies(rows, rows) or any(each.dropout for each in projections):
        raise Unsuited
    block, (source, norm) = _Block(ops, kernel, projections, inner, arguments), before_norm(x)
    is_watched = x._backward_hooks or x.retains_grad
    if norm and (is_watched or norm[0].shape != x.shape[-1:] or not norm[0].dtype == source.dtype == x.dtype):
        source, norm = x, None
    # A norm's backward pass is the block's to do, so the graph goes straight to the norm's input.
    return _NativePass.apply(block, [x], norm, source, *(each for own in block.parameters for each in own))


class _Block:
    """One use of a block. Each pass describes it anew, since sharded weights move between the two."""

    def __init__(
        self, ops: NativeOps, kernel: str, projections: Sequence[Projection], inner: int, arguments: _Arguments
    ) -> None:
        self._ops, self._kernel, self._inner, self._arguments = ops, kernel, inner, arguments
        self._layers = [(each, each.update(ops, ops.dtype)) for each in projections]
        self.parameters = [each.parameters for each in projections]

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns the outputs, and what the backward pass needs beside `x`."""
        describer = Describer(ops := self._ops)
        linears, rows = [describer.linear(*layer) for layer in self._layers], x.shape[:-1].numel()
        depths = (size for each in linears for size in (each.inputs, each.outputs, each.rank))
        if any(each.inputs != x.shape[-1] for each in linears[: self._inner or None]) or not ops.multiplies(
            rows, *depths
        ):
            raise Unsuited
        arguments = self._arguments(describer, linears, False)
        outputs = [ops.activations(x, each.outputs) for each in linears[self._inner :]]
        call = self._measured(describer, x, outputs, arguments, is_backward=False)
        kept = ops.buffers.room(call.kept_bytes, self._kernel, *((each.outputs, each.rank) for each in linears))
        self._call(call, kept, arguments)
        return outputs, kept

    def backward(
        self, x: Tensor, norm: Any, kept: Tensor, d_outputs: Sequence[Tensor], needs_input: bool
    ) -> list[Tensor | None]:
        describer = Describer(self._ops)
        linears, d_x = [], self._ops.activations(x, x.shape[-1]) if needs_input else None
        gradients = [d_x]
        for (projection, update), parameters in zip(self._layers, self.parameters, strict=True):
            linears.append(linear := describer.linear(projection, update))
            if update:
                gradients += (own := [each.new_empty(each.shape, dtype=torch.float32) for each in parameters])
                linear.d_down, linear.d_up, linear.d_magnitude = [*map(Tensor.data_ptr, own), None][:3]
                linear.scale, linear.norms = projection.scale, describer.address(update.norms, torch.float32)
        arguments = self._arguments(describer, linears, True)
        call = self._measured(describer, x, d_outputs, arguments, is_backward=True, norm=norm)
        call.d_x = describer.address(d_x)
        self._call(call, kept, arguments)
        return gradients

    def _measured(
        self,
        describer: Describer,
        x: Tensor,
        outputs: Sequence[Tensor],
        arguments: Sequence[Any],
        *,
        is_backward: bool,
        norm: Any = None,
    ) -> _Pass:
        call = _Pass(x.shape[:-1].numel(), torch.get_num_threads(), self._ops.in_int8, is_backward)
        call.x, call.outputs = describer.address(x), tuple(map(describer.address, outputs))
        if norm:
            call.norm = describer.norm(*norm)
        self._ops.library.call(self._kernel, call, *arguments)
        return call

    def _call(self, call: _Pass, kept: Tensor, arguments: Sequence[Any]) -> None:
        assert kept.shape == (call.kept_bytes,)
        scratch = self._ops.buffers.room(call.scratch_bytes, "scratch")
        call.kept, call.kept_bytes, call.scratch, call.scratch_bytes = kept.data_ptr(), 0, scratch.data_ptr(), 0
        self._ops.library.call(self._kernel, call, *arguments)


class _NativePass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, x: list[Tensor], norm: Any, source: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        """`x` comes in a list, which autograd doesn't look into."""
        outputs, kept = block.forward(x[0])
        ctx.block, ctx.norm = block, norm
        ctx.save_for_backward(source, kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        source, kept = ctx.saved_tensors
        return None, None, None, *ctx.block.backward(source, ctx.norm, kept, d_outputs, ctx.needs_input_grad[3])
