"""The share of the tuning that a written model keeps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MOST_NOISE = 2  # times the distance from base to trained; beyond it, chance decides what a model seems to keep
_NO_CHANGE = 1e-10  # a squared distance at each position that fp32's own rounding may come to


@dataclass(frozen=True)
class Share:
    kept: float | None  # how far it is along the way from the base, 0, to the trained model, 1; None if noise hides it
    error: float  # its distance from the trained model, where the base's is 1


def share_kept(outputs: Sequence[Tensor], *, are_logprobs: bool) -> Share | None:
    """None if training changed nothing.

    `outputs` are [positions, outputs] of the trained model, the written one, the base, and perhaps the base written
    in the same way, whose rounding is then not taken for a change in the tuning.

    The written model's change is projected onto the trained one's. That is linear in its outputs, so noise counts as
    neither kept nor lost. Log-probabilities are weighted by the change in probability, which makes a squared distance
    the symmetric KL divergence.
    """
    trained, written, start, *control = outputs

    def product(origin: Tensor, first: Tensor, second: Tensor) -> float:
        weights = first.exp() - origin.exp() if are_logprobs else first - origin
        return (weights * (second - origin)).sum().item()

    if (tuning := product(start, trained, trained)) <= _NO_CHANGE * len(start):
        return None
    moved = written - control[0] + start if control else written
    moved = torch.log_softmax(moved, -1) if are_logprobs else moved
    kept = product(start, trained, moved) / tuning
    noise = product(trained, moved, moved) / tuning - (1 - kept) ** 2  # squared, and across the way
    return Share(kept if noise <= MOST_NOISE**2 else None, math.sqrt(abs(product(trained, written, written)) / tuning))
