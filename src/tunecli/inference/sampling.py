"""Chooses each row's next token, on the device. Only its uniform draw and any mask come from the host."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tunecli.inference.request import Request
from tunecli.kernels.device import to_device

_LIKELY_NUCLEUS = 1024  # tokens


def sample(logits: Tensor, requests: Sequence[Request]) -> list[tuple[int, float, float]]:
    """Returns each row's token, its log-probability as the model gives it, and the entropy if that is asked for."""
    scores, device, size = logits, logits.device, logits.shape[1]
    masks = [request.allowed_tokens(size) for request in requests]
    if any(mask is not None for mask in masks):
        allowed = np.stack([np.ones(size, np.bool_) if mask is None else mask for mask in masks])
        scores = logits.where(to_device(allowed, device), -torch.inf)
    groups = defaultdict(list)
    for row, request in enumerate(requests):
        groups[request.decoding.temperature, request.decoding.top_k, request.decoding.top_p].append(row)
    tokens, entropies = logits.new_empty(len(logits), dtype=torch.long), logits.new_zeros(len(logits))
    for settings, rows in groups.items():
        own = to_device(rows, device) if len(groups) > 1 else slice(None)
        tokens[own], entropies[own] = _draw(scores[own], [requests[row] for row in rows], *settings)
    logprobs = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    drawn = torch.stack([tokens.float(), logprobs, entropies], 1).tolist()  # in one transfer; fp32 holds any id
    return [(int(token), logprob, entropy) for token, logprob, entropy in drawn]


def _draw(
    scores: Tensor, requests: list[Request], temperature: float, top_k: int | None, top_p: float | None
) -> tuple[Tensor, Tensor]:
    entropies = scores.new_zeros(len(scores))
    if not temperature:
        return scores.max(-1).indices, entropies
    scaled = (scores - scores.amax(-1, keepdim=True)).div_(max(temperature, 1e-30))
    probabilities = scaled.softmax(-1)
    if any(request.decoding.measures_entropy for request in requests):
        entropies = -probabilities.amax(-1).log() - torch.linalg.vecdot(probabilities, scaled.clamp_(min=-1e4))
    if top_k or (top_p or 1) < 1:
        probabilities = probabilities.where(probabilities >= _least_kept(probabilities, top_k, top_p or 1), 0)
    cumulative = probabilities.cumsum(-1, dtype=torch.float32 if scores.is_mps else torch.float64)
    draws = torch.tensor([[1 - request.draws.random()] for request in requests], dtype=cumulative.dtype)
    tokens = torch.searchsorted(cumulative, to_device(draws, scores.device) * cumulative[:, -1:])
    return tokens[:, 0].clamp(max=scores.shape[1] - 1), entropies  # which only NaN would pass


def _least_kept(probabilities: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Returns the lowest probability among the `top_k` likeliest tokens, and among those the fewest with `top_p`."""
    size = probabilities.shape[1]
    # Sorting a whole vocabulary takes a CPU longer than the model does.
    likeliest = probabilities.topk(min(top_k or (_LIKELY_NUCLEUS if probabilities.is_cpu else size), size)).values
    if not top_k and likeliest.shape[1] < size and not (likeliest.sum(-1) >= top_p).all():
        likeliest = probabilities.sort(descending=True).values
    if top_p == 1:
        return likeliest[:, -1:]
    cumulative = likeliest.cumsum(-1)
    needed = (cumulative < top_p * (cumulative[:, -1:] if top_k else 1)).sum(-1, keepdim=True)
    return likeliest.gather(1, needed.clamp(max=likeliest.shape[1] - 1))
