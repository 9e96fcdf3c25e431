"""Compares a written model with the one that was trained, and with the one that training began with."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import InputSequence, TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.errors import UserError
from tunecli.events import Events, Progress
from tunecli.export.in_memory import load_dense_base
from tunecli.export.source import Source
from tunecli.models.adapters import load_adapter
from tunecli.models.devices import free_memory
from tunecli.models.structure import other_parts
from tunecli.models.weights import build_skeleton
from tunecli.runs.rows import training_rows
from tunecli.runs.targets import Target
from tunecli.tasks.base import TaskModel

GAP_NAMES = {"kl_divergence": "KL divergence", "relative_error": "relative error"}
LARGE_GAP = 0.1  # of either; rounding to bf16 costs a tenth of it or less

Predictor = Callable[[TokenSequence], Tensor]  # gives [positions, outputs]; only a language model has several positions
Loader = Callable[[bool], Predictor]  # is told whether there is room for the weights in fp32

_CPU = torch.device("cpu")
_HEADROOM = 1.5  # loading holds a file's pages beside the weights
_TOP_K = 256  # the likeliest at each position are told apart, and the rest count as one
_MIN_KEPT = 0.9
_MAX_NOISE = 2  # times the distance from base to trained; beyond it, chance decides what a model seems to keep
_NO_CHANGE = 1e-10  # a squared distance at each position that fp32's own rounding may come to
_ROWS_READ = 32
_MAX_TARGETS = 64  # of each sequence
_MAX_TOKENS = 1024  # of all of them, unless the fewest have more
_MIN_ROWS = 3


@dataclass(frozen=True)
class TuningRetention:
    kept: float | None  # how far it is along the way from the base, 0, to the trained model, 1; None if noise hides it
    error: float  # its distance from the trained model, where the base's is 1


def check_written(
    target: Target,
    source: Source,
    encoder: RowEncoder,
    written: Loader,
    advice: str,
    events: Events,
    control: Loader | None = None,
    *,
    text_only: bool = False,
) -> dict[str, Any]:
    """Returns `gap` and `tuning`, each None if it wasn't measured, and warns with `advice` if tuning was lost.

    `control` is the base, written in the same way. A written model that is `text_only` takes no rows with pictures.
    """
    if not (size := affordable_bytes(build_skeleton(source.base).num_parameters())):
        events.warn("The model was not checked against the trained one: it doesn't fit in free memory.")
        return {"gap": None, "tuning": None}
    events.say("Checking it against the trained model.")
    if source.is_tuned and not source.start:
        events.warn("The share of the tuning that is kept was not measured: the base is gone, or has changed.")
    examples = training_rows(target, encoder) if source.start else None
    samples = source.base.sample_inputs(encoder, source.base.resolve_data(target.config.data).max_length)
    rows = _pick_rows(examples, text_only) if examples else []
    source = source if text_only else source.for_inputs(encoder)
    gap, share = compare(source, samples, rows or samples, written, control, size == 4, events)
    if share is None:
        return {"gap": gap, "tuning": None}
    if share.kept is not None and share.kept < _MIN_KEPT:
        events.warn(f"Only {max(share.kept, 0):.0%} of the tuning survives rounding. {advice}")
    elif share.kept is None or share.error > _MAX_NOISE:
        events.warn(
            f"Rounding moves the outputs {share.error:,.1f} times as far as the tuning did, so the tuning may not "
            f"show. {advice}"
        )
    return {"gap": gap, "tuning": asdict(share) | {"measured_on": "training rows" if rows else "samples"}}


def _pick_rows(examples: ExampleSet, text_only: bool) -> list[TokenSequence]:
    """Returns the sequences of the shortest among evenly spread rows, each cut after the start of its answer."""
    spread = np.linspace(0, len(examples) - 1, min(_ROWS_READ, len(examples))).astype(int)
    rows = [[_truncate(each) for each in examples[index].sequences if each.trained.any()] for index in spread]
    rows = [row for row in rows if not text_only or all(each.ids.min() >= 0 for each in row)]
    taken: list[TokenSequence] = []
    for row in sorted(rows, key=lambda row: sum(map(len, row))):
        for sequence in row:
            if len(taken) >= _MIN_ROWS and sum(map(len, taken)) + len(sequence) > _MAX_TOKENS:
                return taken
            taken.append(sequence)
    return taken


def _truncate(sequence: TokenSequence) -> TokenSequence:
    if isinstance(sequence, InputSequence):
        return sequence
    return sequence.truncated(np.flatnonzero(sequence.trained)[:_MAX_TARGETS][-1] + 1)


def affordable_bytes(parameters: int) -> int | None:
    """Returns the most bytes a weight, 4 or 2, at which one model fits in memory."""
    free = free_memory(_CPU)
    return next((size for size in (4, 2) if _HEADROOM * parameters * size < free), None)


def load_predictor(source: Source, in_fp32: bool) -> Predictor:
    """Loads the source with its adapter unmerged. Unless `in_fp32`, the weights keep their stored type."""
    stored = source.trained_in if source.bits else source.base.config.dtype or torch.float32
    model = load_dense_base(source, torch.float32 if in_fp32 else stored)
    if source.adapter and in_fp32:
        model = load_adapter(model, source.adapter)
    elif source.adapter:
        # Whole modules are loaded in the base's type. As trainable ones they become fp32, and are then read again.
        model = load_adapter(model, source.adapter, dropout=0.0)
        set_peft_model_state_dict(model, load_peft_weights(str(source.adapter), "cpu"))
    return predictor_of(model, source.base)


def predictor_of(model: Any, base: TaskModel) -> Predictor:
    """Returns a predictor that computes in fp32, since the noise of half precision can be larger than the tuning."""
    for part in other_parts(model).values():
        part.float()  # some towers cast pictures to the type in which their weights are held
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype in (torch.bfloat16, torch.float16):
                register_parametrization(module, name, _InFp32(), unsafe=True)
    return base.create_scorer(model, torch.float32).raw_outputs


class _InFp32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@torch.no_grad()
def compare(
    source: Source,
    samples: Sequence[TokenSequence],
    rows: Sequence[TokenSequence],
    written: Loader,
    control: Loader | None,
    in_fp32: bool,
    events: Events,
) -> tuple[dict[str, float], TuningRetention | None]:
    """Returns the written model's gap to the trained one on `samples`, and the share of the tuning kept on `rows`.

    `control` is the base, written in the same way. The models are loaded in turn. The gap's first metric is the one
    to judge by.
    """
    rows, are_logits = rows if source.start else [], source.base.gives_logits
    choices: list[Tensor] = []  # the trained model's, which comes first
    outputs: list[list[Tensor]] = []

    def run(load: Loader, extra: Sequence[TokenSequence] = ()) -> list[Tensor]:
        gc.collect()  # a model has reference cycles
        predict, done = load(in_fp32), len(outputs) * len(rows)
        outputs.append([])
        for number, row in enumerate(rows):
            output = predict(row)
            if are_logits and number == len(choices):
                choices.append(output.topk(min(_TOP_K, output.shape[-1])).indices)
            outputs[-1].append(_logprobs(output, choices[number]) if are_logits else output.double())
            events.emit(Progress("Checking", done + number + 1, (4 if control else 3) * len(rows)))
        return list(map(predict, extra))

    expected = torch.cat(run(partial(load_predictor, source), samples))
    gap = _gap(torch.cat(run(written, samples)), expected, are_logits)
    if source.start is None:
        return gap, None
    try:
        run(partial(load_predictor, source.start))
        if control:
            run(control)
    except UserError as error:  # a whole model is shipped without its base
        events.warn(f"The share of the tuning that is kept was not measured. {error}")
        return gap, None
    if not (share := share_kept([torch.cat(each) for each in outputs], are_logprobs=are_logits)):
        events.say("Training left the outputs as they were, so there is no share of the tuning to measure.")
    return gap, share


def _logprobs(logits: Tensor, choices: Tensor) -> Tensor:
    """Returns the log-probabilities of the choices, and of all others together."""
    rest = logits.scatter(-1, choices, -math.inf).logsumexp(-1, keepdim=True)
    return torch.cat([logits.gather(-1, choices), rest], -1).double().clamp(min=-1e9).log_softmax(-1)


def _gap(written: Tensor, trained: Tensor, are_logits: bool) -> dict[str, float]:
    if not are_logits:
        return {"relative_error": relative_error(written, trained)}
    trained, written = trained.log_softmax(-1), written.log_softmax(-1)
    return {
        "kl_divergence": (trained.exp() * (trained - written)).sum(-1).mean().clamp(min=0).item(),
        "same_top_token": (trained.argmax(-1) == written.argmax(-1)).float().mean().item(),
    }


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the error relative to the expected norm, or the absolute error if that norm is below 1."""
    return ((actual - expected).norm() / expected.norm().clamp(min=1)).item()


def share_kept(outputs: Sequence[Tensor], *, are_logprobs: bool) -> TuningRetention | None:
    """Measures how much of the tuning the written model keeps. Returns None if training changed nothing.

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
    error = math.sqrt(abs(product(trained, written, written)) / tuning)
    return TuningRetention(kept if noise <= _MAX_NOISE**2 else None, error)
