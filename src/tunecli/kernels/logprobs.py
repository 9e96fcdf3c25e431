"""Log-probabilities of target tokens from hidden states, without ever holding the full logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunecli.kernels.device import without_autocast

if TYPE_CHECKING:
    from tunecli.kernels.ops import Ops

_GPU_LOGITS = 2**26  # alive at once: what keeps a GPU busy
_ROWS = 2048


@dataclass(frozen=True)
class LogitTransform:
    """Does what a model does to its head's output: scales it, then soft-caps it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def at(self, temperature: float) -> LogitTransform:
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def is_frozen_head(head: nn.Module) -> bool:
    return type(head) is nn.Linear and not any(parameter.requires_grad for parameter in head.parameters())


def block_width(ops: Ops, hidden: Tensor) -> int:
    """Returns how much of the vocabulary is taken at a time, for these rows."""
    budget = ops.cpu_logits if hidden.device.type == "cpu" else _GPU_LOGITS
    return max(512, 1 << (budget // len(hidden)).bit_length() - 1)


def plain_logprobs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each target's log-probability, and whether it was the first choice."""
    logprobs = -nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    return logprobs, logits.argmax(-1) == targets


def chunked_logprobs(
    ops: Ops, hidden: Tensor, targets: Tensor, head: nn.Module, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Computes `plain_logprobs(transform(head(hidden)), targets)` in chunks."""
    count = len(targets)
    if extra := -count % ops.token_multiple:  # few distinct shapes, as in Forest.padded
        hidden, targets = nn.functional.pad(hidden, (0, 0, 0, extra)), nn.functional.pad(targets, (0, extra))

    def through_module(rows: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        return plain_logprobs(transform(head(rows).float()), wanted)

    if is_frozen_head(head):
        with without_autocast(hidden.device):
            chunks = [
                _FrozenHead.apply(rows.to(head.weight.dtype), wanted, head, transform, ops)
                for rows, wanted in zip(hidden.split(_ROWS), targets.split(_ROWS), strict=True)
            ]
    else:
        size = 128 if hidden.device.type == "cpu" else 1024
        chunks = [
            checkpoint(through_module, rows, wanted, use_reentrant=False)
            for rows, wanted in zip(hidden.split(size), targets.split(size), strict=True)
        ]
    logprobs, correct = (torch.cat(parts)[:count] for parts in zip(*chunks, strict=True))
    return logprobs, correct


class _FrozenHead(torch.autograd.Function):
    """Walks the vocabulary in blocks with a running softmax.

    With a frozen head, a token's log-probability depends on its hidden state alone. That derivative is gathered on
    the same walk, and the backward pass only scales it. The target is kept apart from the others, so that a
    confident token's small loss and gradient aren't lost to rounding.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: nn.Linear, transform: LogitTransform, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        rows, weight, needs_gradient = len(hidden), head.weight, ctx.needs_input_grad[0]
        width = block_width(ops, hidden)
        row = torch.arange(rows, device=hidden.device)[:, None]
        target_logit = hidden.new_zeros(rows, 1, dtype=torch.float32)
        rest_max = torch.full_like(target_logit, torch.finfo(torch.float32).min)
        rest_sum = torch.zeros_like(target_logit)  # the sum of exp(logit - rest_max)
        other_rows = torch.zeros_like(hidden, dtype=torch.float32)  # their weight rows, summed with those factors
        operand = ops.operand(hidden)
        for start in range(0, len(weight), width):
            block = weight[start : start + width]
            logits, scale, slope = ops.multiply(operand, block.T), transform.scale, None  # [rows, width]
            if head.bias is not None:
                logits += head.bias[start : start + width]
            if transform.cap is not None or scale <= 0:  # more than `exponentiate` can do on its way
                logits, scale = transform(logits.float()), 1.0
                slope = cap_slope(logits, transform) if needs_gradient else None

            offset = targets[:, None] - start
            column = offset.clamp(0, len(block) - 1)
            is_here, found = column == offset, logits[row, column]
            target_logit = torch.where(is_here, scale * found.float(), target_logit)
            logits[row, column] = found.masked_fill(is_here, -torch.inf)  # scatter_ copies bf16 blocks twice

            factors, best, mass = ops.exponentiate(logits, scale, rest_max)
            shrink, rest_max = (rest_max - best).exp_(), best
            rest_sum.mul_(shrink).add_(mass)
            if needs_gradient:
                factors = factors if slope is None else factors.mul_(slope)
                other_rows.mul_(shrink).add_(ops.multiply(ops.operand(factors.to(block.dtype)), block))

        log_odds = target_logit - rest_max - rest_sum.log()
        if needs_gradient:
            target_row = weight[targets].float() * cap_slope(target_logit, transform)
            ctx.save_for_backward((target_row - other_rows / rest_sum) * (transform.scale * (-log_odds).sigmoid()))
            ctx.dtype = hidden.dtype
        correct = (target_logit >= rest_max)[:, 0]
        ctx.mark_non_differentiable(correct)
        return nn.functional.logsigmoid(log_odds[:, 0]), correct

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (derivative,) = ctx.saved_tensors
        return (derivative * d_logprobs[:, None]).to(ctx.dtype), None, None, None, None


def cap_slope(capped: Tensor, transform: LogitTransform) -> Tensor | float:
    return 1.0 if transform.cap is None else 1 - (capped / transform.cap).square()
