"""Compares a merged folder with the model that was trained."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunecli.export.source import Source
from tunecli.models.adapters import load_adapter, set_dropout
from tunecli.models.devices import free_memory
from tunecli.models.loading import load_weights

PROMPTS = (
    "What is the capital of France?",
    "My card hasn't arrived yet. When should I expect it?",
    "Write a Python function that adds two numbers.",
)
LARGE_GAP = 0.1  # nats a token; rounding to bf16 costs about a hundredth of it

_CPU = torch.device("cpu")
_HEADROOM = 1.5  # loading holds a file's pages beside the weights


def affordable_dtype(parameters: int) -> torch.dtype | None:
    """The most exact precision in which one model fits in memory."""
    free = free_memory(_CPU)
    fitting = (dtype for dtype in (torch.float32, torch.bfloat16) if _HEADROOM * parameters * dtype.itemsize < free)
    return next(fitting, None)


def measure_gap(
    source: Source, folder: Path, config: Any, prompts: list[list[int]], dtype: torch.dtype
) -> dict[str, float]:
    """Loads the two in turn. `config` is the merged model's."""
    trained = _logprobs(_load_trained(source, dtype), prompts)
    gc.collect()  # a model has reference cycles
    settings = source.base.settings.model_copy(update={"name": str(folder), "revision": None})
    merged = _logprobs(load_weights(replace(source.base, settings=settings, config=config), dtype, _CPU), prompts)
    return {
        "kl_divergence": (trained.exp() * (trained - merged)).sum(-1).mean().clamp(min=0).item(),
        "same_top_token": (trained.argmax(-1) == merged.argmax(-1)).float().mean().item(),
    }


def _load_trained(source: Source, dtype: torch.dtype) -> Any:
    model = load_weights(source.base, source.trained_in if source.bits else dtype, _CPU, source.bits)
    return load_adapter(model, source.adapter) if source.adapter else model


@torch.no_grad()
def _logprobs(model: Any, prompts: list[list[int]]) -> Tensor:
    """[every position of every prompt, vocabulary]."""
    set_dropout(model, False)
    logits = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids in prompts]
    return torch.cat(logits).float().log_softmax(-1)
