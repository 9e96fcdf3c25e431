"""Turns on the fast paths that this model passes a comparison with its own forward pass on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.data.examples import TokenSequence
from tunecli.errors import first_line
from tunecli.events import Events
from tunecli.fast.allocator import keep_freed_memory
from tunecli.fast.attention import Kernel
from tunecli.fast.forest import Forest
from tunecli.fast.logprobs import LogitTransform
from tunecli.fast.native.check import checked_ops
from tunecli.files import cache_root
from tunecli.models.scorer import Scorer
from tunecli.models.task_probe import choose_layout
from tunecli.models.task_scorers import TaskScorer

_TRIAL_LOGITS = [2.0**-10, 2.0**20, -60.0, -9.0, -1.0, 0.0, 2.0, 17.0, 45.0]


class _Misfit(Exception):
    pass


def enable_fast_paths(scorer: Scorer, longest: int, events: Events, kernels: Sequence[Kernel] = ()) -> None:
    """`longest` is the length of the longest sequence that will be scored; `kernels` are by default the device's."""
    is_on_cpu = scorer.device.type == "cpu"
    if is_on_cpu and (not isinstance(scorer, TaskScorer) or scorer.is_causal):
        scorer.ops = checked_ops(scorer.dtype, cache_root() / "kernels", events.say)
    _choose_paths(scorer, longest, events, kernels)
    if is_on_cpu:
        keep_freed_memory()


def _choose_paths(scorer: Scorer, longest: int, events: Events, kernels: Sequence[Kernel]) -> None:
    reasons: dict[Kernel | None, str] = {}
    kernels = kernels or (("cuda", "tiled") if scorer.device.type == "cuda" else ("tiled",))
    if _rotary_follows_length(scorer.transformer.config.get_text_config(), longest):
        kernels, reasons["tiled"] = (), "its rotary scaling follows the longest sequence of a batch"
    if isinstance(scorer, TaskScorer):
        choose_layout(scorer, tuple(kernels), events)
        return
    trial = _trial_sequences(scorer.transformer.config.get_text_config().vocab_size)
    try:
        expected, transform = _observe_plain_pass(scorer, trial[-1])
    except _Misfit as misfit:
        events.say(f"Packing is off, and the plain path runs instead, because {misfit}.")
        return
    for kernel in (*kernels, None):
        # Autocast would reach into the fused functions, which choose their own types.
        for fused in (False,) if scorer.autocasts else (True, False):
            try:
                scorer.use(kernel, fused=fused)
                _compare(scorer, trial, expected)
                if kernel == "cuda":  # which has another kernel for sequences that share nothing
                    _compare(scorer, trial[::2], expected)
            except Exception as error:  # a model may fail in any way on a path that it wasn't written for
                reasons[kernel] = first_line(error)
                continue
            scorer.transform, scorer.computed_tokens = transform, 0
            if kernel is None:
                events.say(f"Packing is off for this model, so sequences run one at a time: {reasons['tiled']}.")
            elif "cuda" in reasons:
                events.say(f"CUDA's attention kernels are off, and a slower one runs instead: {reasons['cuda']}.")
            if not fused and not scorer.autocasts:
                events.say(f"Fused layers are off for this model: {reasons[kernel]}.")
            return
    scorer.use(None, fused=False)
    scorer.computed_tokens = 0
    events.say(f"Packing is off, and the plain path runs instead: {reasons[None]}.")


def _rotary_follows_length(config: Any, longest: int) -> bool:
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if longest > (original or config.max_position_embeddings):
                return True
    return False


def _trial_sequences(vocabulary: int) -> list[TokenSequence]:
    """A lone sequence, then two with a common start. The last is the one compared, and lies last in the forest."""
    lone, start, first, second = np.random.default_rng(0).integers(0, vocabulary, (4, 7), dtype=np.int32)
    lone[0], start[0], first[0], second[0] = (vocabulary // 4 + offset for offset in range(4))
    sequences = [lone, np.r_[start, first], np.r_[start, second]]
    return [TokenSequence(ids, np.arange(len(ids)) > 0) for ids in sequences]


@torch.no_grad()
def _observe_plain_pass(scorer: Scorer, sequence: TokenSequence) -> tuple[Tensor, LogitTransform]:
    """What the model's head reads, and what the model does to the head's output, seen by swapping in known values."""
    head, seen = scorer.transformer.get_output_embeddings(), []
    if head is None:
        raise _Misfit("the model has no separate output head")

    def swap(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        values = torch.tensor(_TRIAL_LOGITS, dtype=torch.float32, device=output.device)
        seen.extend([inputs[0], values[torch.arange(output.shape[-1]) % len(values)].expand(output.shape)])
        return seen[1].clone()

    with head.register_forward_hook(swap), scorer.autocast():
        logits = scorer.model(input_ids=scorer.tensor(sequence.ids)[None], use_cache=False).logits
    if len(seen) == 2 and logits.shape == seen[1].shape:
        small, large = logits[0, 0, :2].tolist()
        scale = small / _TRIAL_LOGITS[0]
        transform = LogitTransform(scale, cap=large if large < scale * _TRIAL_LOGITS[1] / 2 else None)
        if torch.allclose(transform(seen[1]), logits.float(), rtol=1e-5, atol=1e-7):
            return seen[0][0, :-1].float(), transform
    raise _Misfit("the model does more to its logits than scale or cap them")


@torch.enable_grad()
def _compare(scorer: Scorer, trial: list[TokenSequence], expected: Tensor) -> None:
    embedded: list[Tensor] = []

    def track(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    sequences = trial if scorer.kernel else trial[-1:]
    positions = [np.arange(0)] * (len(sequences) - 1) + [np.arange(len(expected))]
    with scorer.transformer.get_input_embeddings().register_forward_hook(track), scorer.autocast():
        hidden = scorer.hidden_states(sequences, positions).float()
    if scorer.kernel:
        # Rounding can hide a faint leak from a comparison of values, but a gradient is exactly zero or it isn't.
        (gradient,) = torch.autograd.grad(hidden, embedded[0], hidden.detach().roll(1, -1))
        gradient[0, Forest.of([sequence.inputs for sequence in sequences]).paths[-1]] *= 0
        if gradient.any():
            raise _Misfit("it carries state from one sequence to the next, as convolution and recurrent layers do")
    # Not the worst token in half precision, where rounding alone can send one to another expert.
    error = ((hidden - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75 if scorer.is_rounded else 1.0)
    if not error < (0.1 if scorer.is_rounded else 1e-4):
        raise _Misfit("the result differs from the model's own")
