"""Compares a kernel with its plain twin in fp32, on random numbers in the shapes of the model at hand."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.gpu.chains import AttentionPath
from tunecli.kernels.ops import AttentionSpec, Ops
from tunecli.kernels.tiled_attention import BLOCK

_ROWS = 67
# Long and odd enough to cross the kernels' blocks. The second forest branches off early, late, and off a branch.
_SEQUENCES = (
    [np.arange(start, start + length) for start, length in enumerate((701, 250, 64, 1))],
    [np.r_[:600], np.r_[:3, 1000:1200], np.r_[:300, 2000:2150], np.r_[:300, 2000:2040, 3000:3033], np.r_[:300, 4000]],
)
_WINDOWS = Window(), Window(200)


def check_op(kernel: Callable[..., Any], twin: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Raises an error unless the two agree on arguments like these."""
    generator = torch.Generator().manual_seed(0)
    drawn = [
        _draw(generator, each, *(each[:_ROWS] if each.ndim > 1 else each).shape) if isinstance(each, Tensor) else each
        for each in arguments
    ]
    expected = twin(*(each.to(torch.float32, copy=True) if isinstance(each, Tensor) else each for each in drawn))
    results = ([each] if isinstance(each, Tensor) else each for each in (kernel(*drawn), expected))
    _compare(zip(*results, strict=True), arguments[0].dtype)


@torch.inference_mode(False)
def check_attention(path: AttentionPath, states: Sequence[Tensor], spec: AttentionSpec) -> None:
    """Raises an error unless the path gives the right output and gradients, for heads like those of `states`."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(_draw, generator, states[0])
    for sequences in _SEQUENCES:
        forest = Forest.of(sequences).padded(BLOCK)
        query, key, value = (draw(len(forest), *each.shape[1:]) for each in states)
        sinks = None if spec.sinks is None else draw(*spec.sinks.shape).float().requires_grad_()
        d_output, scale = draw(*query.shape[:2], value.shape[-1]), query.shape[-1] ** -0.5
        for window in _WINDOWS:
            trial = AttentionSpec(forest, {}, window, scale, spec.softcap, sinks)
            if not path.takes(query, value, trial):
                continue
            with torch.enable_grad():
                wide = [each.to(torch.float32, copy=True).requires_grad_() for each in (query, key, value)]
                expected = Ops().attend(wide[0], wide[1], wide[2], trial)
            gradients = torch.autograd.grad(expected, wide if sinks is None else [*wide, sinks], d_output.float())
            with torch.no_grad():
                output, kept = path.forward(query, key, value, trial)
                ours = path.backward(d_output, (query, key, value, output, kept), trial)
                _compare(zip([output, *ours], [expected, *gradients], strict=False), query.dtype)


def _draw(generator: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(like)


def _compare(pairs: Iterable[tuple[Any, Tensor]], dtype: torch.dtype) -> None:
    tolerance = 2e-3 if dtype == torch.float32 else 3e-2  # a GPU may multiply fp32 as TF32
    for ours, theirs in pairs:
        if ours.shape != theirs.shape or not (ours.float() - theirs).norm() <= tolerance * theirs.norm():
            raise ArithmeticError("its results differ from torch's")
