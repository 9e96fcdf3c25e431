"""Finds the fastest layout on which a classifier or an embedding model gives what its own forward pass gives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.data.examples import Picture, WholeInput
from tunecli.errors import first_line
from tunecli.events import Events
from tunecli.fast.attention import Kernel
from tunecli.fast.packing import layer_stack
from tunecli.models.task_scorers import Layout, PictureScorer, TaskScorer


def choose_layout(scorer: TaskScorer, kernels: tuple[Kernel, ...], events: Events) -> None:
    trial, reason = _trial(scorer), "it is not laid out like BERT or Llama"
    with torch.no_grad():
        expected = torch.stack(scorer(trial))
    for layout, kernel in _candidates(scorer, kernels):
        for fused in (False,) if scorer.autocasts else (True, False):
            try:
                scorer.layout = layout
                scorer.use(kernel, fused=fused)
                _compare(scorer, trial, expected)
            except Exception as error:  # a model may fail in any way on a path that it wasn't written for
                reason = first_line(error)
                continue
            if "packing" not in scorer.fast_paths and not isinstance(scorer, PictureScorer):
                events.say(f"Packing is off for this model, so texts are padded: {reason}.")
            return
    scorer.layout = "single"
    scorer.use(None, fused=False)
    events.say(f"Batching is off for this model, so examples run one at a time: {reason}.")


def _candidates(scorer: TaskScorer, kernels: tuple[Kernel, ...]) -> Iterator[tuple[Layout, Kernel | None]]:
    if not isinstance(scorer, PictureScorer):
        if layer_stack(scorer.transformer.base_model):
            yield "packed", None
        elif scorer.is_causal:
            yield from (("single", kernel) for kernel in kernels)
    if kernels:  # or else a batch's longest text would change the others' positions
        yield "batched", None


def _trial(scorer: TaskScorer) -> list[WholeInput]:
    """Of unequal lengths, and with no token in common."""
    if isinstance(scorer, PictureScorer):
        return [Picture(np.array([seed], np.int32), np.ones(1, np.bool_)) for seed in (1, 2)]
    ids = scorer.base.text_config.vocab_size // 4 + np.arange(16, dtype=np.int32)
    return [WholeInput(part, np.ones(len(part), np.bool_)) for part in (ids[:11], ids[11:])]


@torch.enable_grad()
def _compare(scorer: TaskScorer, trial: list[WholeInput], expected: Tensor) -> None:
    if isinstance(scorer, PictureScorer):
        outputs = scorer(trial)
    else:
        seen: list[Tensor] = []

        def track(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            seen.extend([inputs[0], output.detach().requires_grad_()])
            return seen[-1].clone()

        with scorer.transformer.get_input_embeddings().register_forward_hook(track):
            outputs = scorer(trial)
        # Rounding can hide a faint leak from a comparison of values, but a gradient is exactly zero or it isn't.
        (gradient,) = torch.autograd.grad(outputs[1][0], seen[1])
        if gradient[~torch.isin(seen[0], scorer.tensor(trial[1].ids))].any():
            raise ValueError("one text would reach into another")
    # A new head's few small logits may cancel, so they are held to an absolute limit too.
    error = (torch.stack(outputs) - expected).norm() / expected.norm().clamp(min=1)
    if not error < (0.1 if scorer.is_rounded else 1e-4):
        raise ValueError("the result differs from the model's own")
