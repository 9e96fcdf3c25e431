"""Compares a written model with the one that was trained, and with the one that training began with."""

import gc
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from tunecli.data.examples import TokenSequence
from tunecli.errors import UserError
from tunecli.events import Events, Progress
from tunecli.export.merge import load_dense_base
from tunecli.export.samples import Inputs
from tunecli.export.share import Share, share_kept
from tunecli.export.source import Source
from tunecli.models.adapters import load_adapter, set_dropout
from tunecli.models.base import BaseModel
from tunecli.models.devices import free_memory
from tunecli.models.structure import unwrapped
from tunecli.models.task_scorers import create_scorer

GAP_NAMES = {"kl_divergence": "KL divergence", "relative_error": "relative error"}
LARGE_GAP = 0.1  # of either; rounding to bf16 costs a tenth of it or less

Predictor = Callable[[TokenSequence], Tensor]  # gives [positions, outputs]; only a language model has several positions
Loader = Callable[[bool], Predictor]  # is told whether there is room for the weights in fp32

_CPU = torch.device("cpu")
_HEADROOM = 1.5  # loading holds a file's pages beside the weights
_CHOICES = 256  # the likeliest at each position are told apart, and the rest count as one


def affordable_bytes(parameters: int) -> int | None:
    """The most bytes a weight, 4 or 2, at which one model fits in memory."""
    free = free_memory(_CPU)
    return next((size for size in (4, 2) if _HEADROOM * parameters * size < free), None)


def load_predictor(source: Source, in_fp32: bool) -> Predictor:
    """Unless it is `in_fp32`, the model's weights are held in the type that they are stored in."""
    stored = source.trained_in if source.bits else source.base.config.dtype or torch.float32
    model = load_dense_base(source, torch.float32 if in_fp32 else stored)
    if source.adapter and in_fp32:
        model = load_adapter(model, source.adapter)
    elif source.adapter:
        # Whole modules are loaded in the base's type. As trainable ones they become fp32, and are then read again.
        model = load_adapter(model, source.adapter, dropout=0.0)
        set_peft_model_state_dict(model, load_peft_weights(str(source.adapter), "cpu"))
    return predictor_of(model, source.base)


def predictor_of(model: Any, base: BaseModel) -> Predictor:
    """It computes in fp32, since the noise of half precision can be larger than the tuning."""
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype in (torch.bfloat16, torch.float16):
                register_parametrization(module, name, _InFp32(), unsafe=True)
    set_dropout(model, False)
    if base.task.generates:
        return partial(_logits, model)
    scorer = create_scorer(model, base, torch.float32)
    return lambda sequence: torch.stack(scorer([sequence]))


class _InFp32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _logits(model: Any, sequence: TokenSequence) -> Tensor:
    """Those that predict the trained tokens, or every one of a bare prompt."""
    ids = torch.tensor([sequence.ids.tolist()])
    positions = torch.from_numpy(
        np.flatnonzero(sequence.trained) - 1 if sequence.trained.any() else np.r_[: ids.numel()]
    )
    if "logits_to_keep" in inspect.signature(unwrapped(model).forward).parameters:
        return model(input_ids=ids, use_cache=False, logits_to_keep=positions).logits[0]
    return model(input_ids=ids, use_cache=False).logits[0, positions]


@torch.no_grad()
def compare(
    source: Source, inputs: Inputs, written: Loader, control: Loader | None, in_fp32: bool, events: Events
) -> tuple[dict[str, float], Share | None]:
    """The written model's gap to the trained one, and the share of the tuning that it keeps.

    `control` is the base, written in the same way. The models are loaded in turn. The gap's first figure is the one
    to judge by.
    """
    task, rows = source.base.task, (inputs.rows or inputs.samples) if source.start else []
    has_choices = task.generates or task.has_labels
    choices: list[Tensor] = []  # the trained model's, which comes first
    outputs: list[list[Tensor]] = []

    def run(load: Loader, samples: Sequence[TokenSequence] = ()) -> list[Tensor]:
        gc.collect()  # a model has reference cycles
        predict, done = load(in_fp32), len(outputs) * len(rows)
        outputs.append([])
        for number, row in enumerate(rows):
            output = predict(row)
            if has_choices and number == len(choices):
                choices.append(output.topk(min(_CHOICES, output.shape[-1])).indices)
            outputs[-1].append(_logprobs(output, choices[number]) if has_choices else output.double())
            events.emit(Progress("Checking", done + number + 1, (4 if control else 3) * len(rows)))
        return list(map(predict, samples))

    expected = torch.cat(run(partial(load_predictor, source), inputs.samples))
    gap = _gap(torch.cat(run(written, inputs.samples)), expected, has_choices)
    if source.start is None:
        return gap, None
    try:
        run(partial(load_predictor, source.start))
        if control:
            run(control)
    except UserError as error:  # a whole model is shipped without its base
        events.warn(f"The share of the tuning that is kept was not measured. {error}")
        return gap, None
    if not (share := share_kept([torch.cat(each) for each in outputs], are_logprobs=has_choices)):
        events.say("Training left the outputs as they were, so there is no share of the tuning to measure.")
    return gap, share


def _logprobs(logits: Tensor, choices: Tensor) -> Tensor:
    """Of the choices, and of all others together."""
    rest = logits.scatter(-1, choices, -math.inf).logsumexp(-1, keepdim=True)
    return torch.cat([logits.gather(-1, choices), rest], -1).double().clamp(min=-1e9).log_softmax(-1)


def _gap(written: Tensor, trained: Tensor, has_choices: bool) -> dict[str, float]:
    if not has_choices:
        return {"relative_error": relative_error(written, trained)}
    trained, written = trained.log_softmax(-1), written.log_softmax(-1)
    return {
        "kl_divergence": (trained.exp() * (trained - written)).sum(-1).mean().clamp(min=0).item(),
        "same_top_token": (trained.argmax(-1) == written.argmax(-1)).float().mean().item(),
    }


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Outputs near zero are held to an absolute limit instead."""
    return ((actual - expected).norm() / expected.norm().clamp(min=1)).item()
