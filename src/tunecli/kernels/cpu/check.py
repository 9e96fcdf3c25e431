"""Hands out the native kernels once they have agreed with torch: they come from whichever compiler is at hand."""

from collections.abc import Callable
from itertools import chain, repeat
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.attention import ForestAttention
from tunecli.kernels.cached_attention import CachedPass, Pool
from tunecli.kernels.cpu.build import Unavailable
from tunecli.kernels.cpu.library import targets, usable_instructions
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.ops import Activation, Ops

_INT8_TOLERANCE = 2e-2  # rounding to 8 bits gives 1.1e-2 to 1.4e-2


def checked_ops(dtype: torch.dtype, cache: Path, say: Callable[[str], None]) -> Ops:
    """Returns the fastest ops that work, which may be torch's own."""
    ops, failures = Ops(), []
    for target in targets(dtype, usable_instructions()):
        try:
            ops = _checked(NativeOps(target, cache), cache)
            break
        except Unavailable as failure:
            failures.append(failure)
    if failures:
        which = "fastest native" if isinstance(ops, NativeOps) else "native"
        say(f"The {which} CPU kernels are off, and slower ones run instead: {failures[0]}.")
    return ops


def _checked(ops: NativeOps, cache: Path) -> NativeOps:
    dtype, tolerance = ops.dtype, 1e-5 if ops.dtype == torch.float32 else 2e-2
    trials = zip(_trial(ops, dtype, dtype), _trial(Ops(), dtype, torch.float32), strict=True)
    for (ours, theirs), limit in zip(trials, chain([_INT8_TOLERANCE], repeat(tolerance)), strict=False):
        if not (ours.float() - theirs).norm() < limit * theirs.norm():
            raise Unavailable(f"their results differ from torch's. Delete {cache}, and name another compiler in CXX")
    return ops


@torch.inference_mode(False)
@torch.enable_grad()
def _trial(ops: Ops, rounding: torch.dtype, dtype: torch.dtype) -> list[Tensor]:
    """Returns a result of each kernel. The first is in int8."""
    forest = Forest.of([np.arange(40), np.r_[:20, 50:74]])
    drawn = torch.randn(4, len(forest), 2, 40, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    a, b, c, d = drawn.to(rounding).to(dtype)
    weight, angles = c[0, 0], (c[:, :1].contiguous(), d[:, :1].contiguous())
    normalized, inverse_rms = ops.rms_norm(a, weight, 1e-6, 1.0)
    states = [each.clone().requires_grad_() for each in (a, b, c)]
    attend, window = ForestAttention(forest, ops), Window(30, two_way=tuple(range(25, 38)))
    mixed = torch.stack([attend(states[0], states[1], states[2], window, 0.2, softcap) for softcap in (None, 3.0)])
    pool, table = Pool(), np.arange(len(forest)).reshape(2, -1)
    pool.size = len(forest)
    step = CachedPass(pool, ops, table, table.ravel() // table.shape[1], table.ravel() % table.shape[1], a.device)
    ops.in_int8 = True
    operand, ops.in_int8 = ops.operand(a.flatten(1)), False
    return [
        ops.add_products([(operand, b.flatten(1).T), (operand, d.view(-1, len(b)))]),
        step(a, b, c, Window(20), 0.2, 3.0, weight[:2]),
        ops.add_products([(a.flatten(1), b.flatten(1).T), (c.flatten(1)[:, :64], d.view(-1, 64)[:64])]),
        normalized,
        ops.rms_norm_backward(b, a, weight, inverse_rms, 1.0),
        ops.rotary(a, *angles, 1),
        ops.gelu(a),
        *(ops.glu(a, b, activation) for activation in get_args(Activation)),
        *(each for activation in get_args(Activation) for each in ops.glu_backward(c.clone(), a, b, activation)),
        *ops.exponentiate(a.flatten(1).clone(), 2.0, torch.zeros(len(a), 1, dtype=torch.float32)),
        mixed.detach(),
        *torch.autograd.grad(mixed, states, d.expand_as(mixed)),
    ]
