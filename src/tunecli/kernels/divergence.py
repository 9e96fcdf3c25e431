"""The divergence between a student's and a teacher's next token, from hidden states, without holding their logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunecli.kernels.device import without_autocast
from tunecli.kernels.logprobs import LogitTransform, block_width, cap_slope, is_frozen_head

Multiply = Callable[[Tensor, Tensor], Tensor]

_ROWS = 512


@dataclass(frozen=True)
class Head:
    module: Any
    transform: LogitTransform  # with the temperature

    def block(self, hidden: Tensor, part: slice, multiply: Multiply) -> Tensor:
        logits = multiply(hidden, self.module.weight[part].T).float()
        return self.transform(logits if self.module.bias is None else logits.add_(self.module.bias[part]))


def _terms(kind: str, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's term of the divergence, from log-probabilities, and the derivative by the student's."""
    p, gap = student.exp(), student - teacher
    if kind == "reverse":
        return (terms := p * gap), terms
    q = teacher.exp()
    if kind == "forward":
        return -q * gap, p - q  # `p` adds nothing after the softmax, and with it they sum to 0
    own = p * (nn.functional.logsigmoid(gap) + math.log(2)) / 2  # against the mixture of both
    return own + q * (nn.functional.logsigmoid(-gap) + math.log(2)) / 2, own


def plain_divergence(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns each row's divergence, from logits. Where one has more columns, those are padding."""
    size = min(student.shape[1], teacher.shape[1])
    return _terms(kind, *(each[:, :size].float().log_softmax(-1) for each in (student, teacher)))[0].sum(1)


def chunked_divergence(ops: Any, kind: str, hidden: Tensor, head: Head, taught: Tensor, teacher: Head) -> Tensor:
    """Computes `plain_divergence` of what the two heads make of `hidden` and `taught`."""

    def through_modules(rows: Tensor, theirs: Tensor) -> Tensor:
        logits = head.transform(head.module(rows).float()), teacher.transform(teacher.module(theirs).float())
        return plain_divergence(kind, *logits)

    if not (is_frozen_head(head.module) and is_frozen_head(teacher.module)):
        pairs = zip(*(each.split(32 if hidden.is_cpu else 256) for each in (hidden, taught)), strict=True)
        return torch.cat([checkpoint(through_modules, *pair, use_reentrant=False) for pair in pairs])
    hidden, taught = hidden.to(head.module.weight.dtype), taught.to(teacher.module.weight.dtype)
    pairs = zip(hidden.split(_ROWS), taught.split(_ROWS), strict=True)
    with without_autocast(hidden.device):
        return torch.cat([_FrozenHeads.apply(rows, head, theirs, teacher, kind, ops) for rows, theirs in pairs])


class _FrozenHeads(torch.autograd.Function):
    """Walks the vocabulary in blocks twice: for the two normalisers, and then for the divergence and its derivative."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, taught: Tensor, teacher: Head, kind: str, ops: Any) -> Tensor:
        weight, multiply, width = head.module.weight, ops.multiply, block_width(ops, hidden) // 4
        size = min(len(weight), len(teacher.module.weight))
        parts = [slice(start, min(start + width, size)) for start in range(0, size, width)]
        own, their = (
            torch.stack([each.block(rows, part, multiply).logsumexp(1) for part in parts]).logsumexp(0)[:, None]
            for each, rows in ((head, hidden), (teacher, taught))
        )
        total, pull = torch.zeros_like(own), torch.zeros_like(own)
        pulled_rows, mean_rows = (torch.zeros_like(hidden, dtype=torch.float32) for _ in range(2))
        for part in parts:
            logits = head.block(hidden, part, multiply)
            terms, pulls = _terms(kind, logprobs := logits - own, teacher.block(taught, part, multiply) - their)
            total += terms.sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:  # through the softmax, the logits' derivative is `pulls - p * sum(pulls)`
                slope = cap_slope(logits, head.transform)
                pulled_rows += multiply((pulls * slope).to(weight.dtype), weight[part])
                if kind != "forward":
                    pull += pulls.sum(1, keepdim=True)
                    mean_rows += multiply((logprobs.exp() * slope).to(weight.dtype), weight[part])
        ctx.save_for_backward((pulled_rows - pull * mean_rows) * head.transform.scale)
        ctx.dtype = hidden.dtype
        return total[:, 0]

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        return (ctx.saved_tensors[0] * d_total[:, None]).to(ctx.dtype), None, None, None, None, None
