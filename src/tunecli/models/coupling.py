"""Scores as the leaves of a loss, for methods whose examples depend on each other.

A first pass without gradients scores the whole step. The loss's gradient with respect to those scores is then cheap,
and a second pass carries it into the weights a micro-batch at a time (Gao et al., 2021).
"""

from dataclasses import replace

import torch
from torch import Tensor

from tunecli.methods import Scores

Output = Scores | Tensor  # what a model makes of one sequence: its tokens' scores, its logits or its vector


def differentiable(output: Output) -> Tensor:
    return output.logprobs if isinstance(output, Scores) else output


def moved(output: Output, device: torch.device | str) -> Output:
    """A copy that is cut off from the model, and from the rest of the micro-batch that it is a view of."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    if not isinstance(output, Scores):
        return move(output)
    reference = None if output.reference is None else move(output.reference)
    return replace(output, logprobs=move(output.logprobs), correct=move(output.correct), reference=reference)
