"""Compares an exported model with the model that was trained."""

from typing import Any

import torch
from torch import Tensor

from tunecli.models.adapters import set_dropout

PROMPTS = (
    "What is the capital of France?",
    "My card hasn't arrived yet. When should I expect it?",
    "Write a Python function that adds two numbers.",
)


@torch.no_grad()
def next_token_logprobs(model: Any, prompts: list[list[int]]) -> Tensor:
    """[every position of every prompt, vocabulary]."""
    set_dropout(model, False)
    logits = [model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0] for ids in prompts]
    return torch.cat(logits).float().log_softmax(-1).cpu()


def gap(trained: Tensor, exported: Tensor) -> dict[str, float]:
    return {
        "kl_divergence": max(0.0, (trained.exp() * (trained - exported)).sum(-1).mean().item()),
        "same_top_token": (trained.argmax(-1) == exported.argmax(-1)).float().mean().item(),
    }
