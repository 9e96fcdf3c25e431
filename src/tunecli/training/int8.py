"""`train.precision: int8`: whether a run can have it, and how close its gradient is to the exact one."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from tunecli.config import Config
from tunecli.data.examples import Example, InputSequence, TokenSequence
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.kernels.cpu.build import Target
from tunecli.kernels.cpu.library import targets, usable_instructions
from tunecli.methods.base import Scores
from tunecli.models.devices import dtype_of
from tunecli.scoring.scorer import Scorer
from tunecli.scoring.token_scorer import TokenScorer

_TRIAL_TOKENS = 192
_LOWEST_COSINE = 0.97  # a model that rounds this badly is unlike those on which int8 was measured


def int8_target(device: torch.device) -> Target | None:
    """Returns the kernels that would multiply in int8 on this device."""
    found = targets(dtype_of("int8", device), usable_instructions()) if device.type == "cpu" else []
    return found[0] if found else None


def check_int8(config: Config, device: torch.device, events: Events) -> None:
    target = int8_target(device)
    obstacles = {
        f"is for CPUs, and the device is {device.type}": device.type != "cpu",
        "needs Linux and an x86 CPU with AVX2": target is None,
        "is a fast path, and train.fast is false": not config.train.fast,
        "is for frozen layers, and adapter.type: full has none": config.adapter.type == "full",
        "can't be used with train.shard": config.train.shard,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        raise _refusal(config, reason)
    if target and target.multiplier == "amx":
        events.warn("This CPU has AMX, on which train.precision: bf16 is probably faster than int8.")


def enable_int8(scorer: Scorer, examples: Iterable[Example], config: Config, events: Events) -> float:
    """Turns int8 on. Returns the cosine of its gradient to the exact one, on the first of these examples."""
    if not scorer.has_native_kernels:
        raise _refusal(config, "needs the native kernels, which are off")
    trial: list[TokenSequence] = []
    for sequence in (sequence for example in examples for sequence in example.sequences):
        if (room := _TRIAL_TOKENS - sum(map(len, trial))) > _TRIAL_TOKENS // 4:
            trial.append(_cut(sequence, room) if isinstance(scorer, TokenScorer) else sequence)
    scorer.uses_int8 = True
    exact = _gradient(scorer, trial)
    with scorer.in_int8():
        rounded = _gradient(scorer, trial)
    if torch.equal(exact, rounded):
        raise _refusal(config, "would change nothing, since no layer of this model and adapter is fused")
    cosine = float(torch.cosine_similarity(exact, rounded, dim=0, eps=1e-30))
    message = f"In int8, the gradient's cosine to the exact one is {cosine:.3f} on the first rows."
    if cosine >= _LOWEST_COSINE:
        events.say(message)
    else:
        events.warn(f"{message} Below {_LOWEST_COSINE} it may cost quality; train.precision: auto is exact.")
    return cosine


def _refusal(config: Config, reason: str) -> UserError:
    return UserError(f"{config.where('train', 'precision')}: train.precision: int8 {reason}. Set it to auto.")


def _cut(sequence: TokenSequence, length: int) -> TokenSequence:
    """Cuts a text, but not a picture. If no answer is left, the prompt predicts its own tokens."""
    kept = slice(length if sequence.ids.min() >= 0 else None)
    ids, trained = sequence.ids[kept], sequence.trained[kept]
    if isinstance(sequence, InputSequence) or not trained.any():
        trained = (np.arange(len(ids)) > 0) & (ids >= 0)
    return TokenSequence(ids, trained)


def _gradient(scorer: Scorer, trial: list[TokenSequence]) -> Tensor:
    """Differentiates the log-probabilities, or a fixed random mixture of a classifier's or an embedder's outputs."""
    generator, weights = torch.Generator().manual_seed(0), [each for each in scorer.parameters() if each.requires_grad]
    terms = [
        each.total if isinstance(each, Scores) else (each * torch.randn(each.shape, generator=generator)).sum()
        for each in scorer(trial)
    ]
    gradients = torch.autograd.grad(torch.stack(terms).sum(), weights, materialize_grads=True)
    return torch.cat([each.flatten() for each in gradients])
