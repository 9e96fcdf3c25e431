"""Compares a merged folder with the model that was trained."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.data.encoder import Encoder
from tunecli.data.examples import Picture, TokenSequence
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.text_encoder import TextEncoder
from tunecli.export.source import Source
from tunecli.models.adapters import load_adapter, set_dropout
from tunecli.models.base import BaseModel, open_base
from tunecli.models.devices import free_memory
from tunecli.models.loading import load_weights
from tunecli.models.task_scorers import create_scorer

PROMPTS = (
    "What is the capital of France?",
    "My card hasn't arrived yet. When should I expect it?",
    "Write a Python function that adds two numbers.",
)
GAP_NAMES = {"kl_divergence": "KL divergence", "relative_error": "relative error"}
LARGE_GAP = 0.1  # of either; rounding to bf16 costs a tenth of it or less

_CPU = torch.device("cpu")
_HEADROOM = 1.5  # loading holds a file's pages beside the weights


def affordable_dtype(parameters: int) -> torch.dtype | None:
    """The most exact precision in which one model fits in memory."""
    free = free_memory(_CPU)
    fitting = (dtype for dtype in (torch.float32, torch.bfloat16) if _HEADROOM * parameters * dtype.itemsize < free)
    return next(fitting, None)


def sample_inputs(encoder: RowEncoder, max_length: int) -> list[TokenSequence]:
    if isinstance(encoder, Encoder):
        return [encoder.prompt(text).truncated(max_length) for text in PROMPTS]
    if isinstance(encoder, TextEncoder):
        passages = [encoder.passage(text) for text in PROMPTS]
        return [encoder.shorten(*pair, max_length) for pair in zip(passages, encoder.tokenize(passages), strict=True)]
    return [Picture(np.array([seed], np.int32), np.ones(1, np.bool_)) for seed in range(len(PROMPTS))]


def measure_gap(
    source: Source, folder: Path, config: Any, samples: Sequence[TokenSequence], dtype: torch.dtype
) -> dict[str, float]:
    """Loads the two in turn. `config` is the merged model's. The first figure is the one to judge by."""
    task = source.base.task
    trained = outputs_of(_load_trained(source, dtype), source.base, samples)
    gc.collect()  # a model has reference cycles
    settings = source.base.settings.model_copy(update={"name": str(folder), "revision": None})
    base = replace(source.base, settings=settings, config=config) if task.generates else open_base(settings)
    merged = outputs_of(load_weights(base, dtype, _CPU), base, samples)
    if not (task.generates or task.has_labels):
        return {"relative_error": relative_error(merged, trained)}
    trained, merged = trained.log_softmax(-1), merged.log_softmax(-1)
    return {
        "kl_divergence": (trained.exp() * (trained - merged)).sum(-1).mean().clamp(min=0).item(),
        "same_top_token": (trained.argmax(-1) == merged.argmax(-1)).float().mean().item(),
    }


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Outputs near zero are held to an absolute limit instead."""
    return ((actual - expected).norm() / expected.norm().clamp(min=1)).item()


def _load_trained(source: Source, dtype: torch.dtype) -> Any:
    model = load_weights(source.base, source.trained_in if source.bits else dtype, _CPU, source.bits)
    return load_adapter(model, source.adapter) if source.adapter else model


@torch.no_grad()
def outputs_of(model: Any, base: BaseModel, samples: Sequence[TokenSequence]) -> Tensor:
    """A row for each sample; from a language model, the logits at each position of each."""
    if not base.task.generates:
        return torch.stack(create_scorer(model, base, model.dtype)(samples))
    set_dropout(model, False)
    logits = [model(input_ids=torch.tensor([each.ids.tolist()]), use_cache=False).logits[0] for each in samples]
    return torch.cat(logits).float()
