"""RMS norm and rotary embedding with hand-written backward passes: fewer sweeps over memory, and less kept."""

from typing import Any

import torch
from torch import Tensor

from tunecli.kernels.ops import Ops


def rms_norm(ops: Ops, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """For a frozen weight."""
    return _RMSNorm.apply(ops, x, weight, epsilon)


def rotate(ops: Ops, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of [tokens, heads, width] by angles of [tokens, 1, width]."""
    return _Rotate.apply(ops, x, cos, sin)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, inverse_rms = ops.normalize(x, weight, epsilon)
        ctx.ops = ops
        ctx.save_for_backward(x, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ops.normalize_backward(d_output, *ctx.saved_tensors), None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(cos, sin)
        return ops.turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ops.turn(d_output, *ctx.saved_tensors, -1), None, None
