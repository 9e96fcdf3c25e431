"""The scorer of a language model, and the probe that compares its fast paths with the model's own pass."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.data.examples import InputSequence, TokenSequence
from tunecli.errors import UserError, first_line
from tunecli.events import Events
from tunecli.kernels.divergence import Head, chunked_divergence, plain_divergence
from tunecli.kernels.forest import Forest
from tunecli.kernels.logprobs import LogitTransform, plain_logprobs
from tunecli.kernels.ops import Ops
from tunecli.methods.base import Scores
from tunecli.scoring.pictures import PictureInputs
from tunecli.scoring.scorer import Scorer

_TRIAL_LOGITS = [2.0**-10, 2.0**20, -60.0, -9.0, -1.0, 0.0, 2.0, 17.0, 45.0]
_ROTARY_REASON = "its rotary scaling follows the longest sequence of a batch"


class _Mismatch(Exception):
    pass


class TokenScorer(Scorer):
    """Gives the `Scores` of each sequence's trained tokens."""

    filler = TokenSequence(np.zeros(2, np.int32), np.array([False, True]))
    is_causal = True
    transform: LogitTransform | None = None  # when known, the head runs in chunks on trained tokens only
    decodes_natively: bool | None = None  # whether the native decoding step has passed its probe, once that has run

    @property
    def vocabulary(self) -> int:
        """Counts the tokens that it can write. Padding that its teacher lacks is not among them."""
        own = self.transformer.config.get_text_config().vocab_size
        return min(own, self.teacher.scorer.vocabulary) if self.teacher else own

    @property
    def fast_paths(self) -> list[str]:
        return ["chunked head"] * bool(self.transform) + super().fast_paths

    @property
    def has_native_kernels(self) -> bool:
        return self.ops.is_native and bool(self.fast_paths)

    def forward(self, sequences: Sequence[TokenSequence]) -> list[Any]:
        positions = [np.flatnonzero(sequence.trained) for sequence in sequences]
        targets = [sequence.ids[where] for sequence, where in zip(sequences, positions, strict=True)]
        teacher, divergence = self.teacher, None
        if self.transform is None or (teacher and teacher.scorer.transform is None):
            return list(map(self._plain_scores, sequences, positions, targets))
        before, sizes = [where - 1 for where in positions], list(map(len, positions))
        if teacher:  # first, so that its activations are gone before the student's are kept
            with torch.no_grad(), teacher.scorer.autocast():
                taught = teacher.scorer.hidden_states(sequences, before)
        with self.autocast():
            hidden, head = self.hidden_states(sequences, before), self._head(self.temperature)
            if teacher:
                ours, theirs = (each._head(teacher.settings.temperature) for each in (self, teacher.scorer))
                divergence = chunked_divergence(self.ops, teacher.settings.divergence, hidden, ours, taught, theirs)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not teacher):
                wanted = self.tensor(np.concatenate(targets))
                logprobs, correct = self.ops.logprobs(
                    hidden.detach() if teacher else hidden, wanted, head.module, head.transform
                )
        divergences = [None] * len(sizes) if divergence is None else divergence.split(sizes)
        parts = zip(logprobs.split(sizes), correct.split(sizes), divergences, strict=True)
        return [Scores(own, right, divergence=apart) for own, right, apart in parts]

    def _head(self, temperature: float) -> Head:
        assert self.transform
        return Head(self.transformer.get_output_embeddings(), self.transform.at(temperature))

    def _plain_scores(self, sequence: TokenSequence, positions: Any, targets: Any) -> Scores:
        logits, divergence = self._logits(sequence, positions - 1), None
        if teacher := self.teacher:
            with torch.no_grad():
                taught = teacher.scorer._logits(sequence, positions - 1)
            kind, temperature = teacher.settings.divergence, teacher.settings.temperature
            logits, divergence = logits.detach(), plain_divergence(kind, logits / temperature, taught / temperature)
        scaled = logits if self.temperature == 1 else logits / self.temperature
        return Scores(*plain_logprobs(scaled, self.tensor(targets)), divergence=divergence)

    def _logits(self, sequence: TokenSequence, positions: Any) -> Tensor:
        with self.autocast():
            if self.transform:
                head = self._head(1.0)
                return head.transform(head.module(self.hidden_states([sequence], [positions])).float())
            self.computed_tokens += len(sequence)
            logits = self.model(**self.sequence_inputs(sequence.ids), use_cache=False).logits[0]
            return logits[self.tensor(positions)].float()

    def raw_outputs(self, sequence: TokenSequence) -> Tensor:
        """Returns the logits that predict the trained tokens, or all those of a bare prompt."""
        inputs, trained = self.sequence_inputs(sequence.ids), sequence.trained
        has_targets = trained.any() and not isinstance(sequence, InputSequence)
        positions = self.tensor(np.flatnonzero(trained) - 1 if has_targets else np.arange(len(sequence)))
        if "logits_to_keep" in inspect.signature(self.transformer.forward).parameters:
            return self.model(**inputs, use_cache=False, logits_to_keep=positions).logits[0]
        return self.model(**inputs, use_cache=False).logits[0, positions]

    def use_proven_paths(self, events: Events) -> None:
        self.transform = _observe_plain_pass(self, self.filler.truncated(1))[1]
        self.use(self.ops, fused=True)

    def probe(self, backends: Sequence[Ops], events: Events) -> None:
        trial = _trial_sequences(self.transformer.config.get_text_config().vocab_size, self.pictures)
        try:
            expected, transform = _observe_plain_pass(self, trial[-1])
        except _Mismatch as mismatch:
            events.say(f"Packing is off, and the plain path runs instead, because {mismatch}.")
            return
        if self.dtype == torch.float16 and not expected.isfinite().all():  # as Gemma 3's do
            raise UserError("This model's activations overflow fp16. Set train.precision to fp32 or bf16.")
        reasons: dict[Ops | None, str] = {}
        for ops, fused in itertools.product((*backends, None), self.fusions()):
            try:
                self.use(ops, fused=fused)
                _compare(self, trial, expected)
            except Exception as error:  # a model may fail in any way on a path that it wasn't written for
                reasons[ops] = first_line(error)
                continue
            self.transform, self.computed_tokens = transform, 0
            if ops is None:
                reason = reasons[backends[-1]] if backends else _ROTARY_REASON
                events.say(f"Packing is off for this model, so sequences run one at a time: {reason}.")
            if not fused and not self.autocasts:
                events.say(f"Fused layers are off for this model: {reasons[ops]}.")
            return
        self.use(None, fused=False)
        self.computed_tokens = 0
        events.say(f"Packing is off, and the plain path runs instead: {reasons[None]}.")


def _trial_sequences(vocabulary: int, pictures: PictureInputs | None) -> list[TokenSequence]:
    """Returns a lone sequence and two with a common prefix. The last is compared, and lies last in the forest."""
    lone, start, first, second = tokens = np.random.default_rng(0).integers(0, vocabulary, (4, 7), dtype=np.int32)
    tokens[:, 0] = vocabulary // 4 + np.arange(4)
    if pictures:
        tokens[tokens == pictures.catalog.token_id] = vocabulary // 4
        start = np.r_[start, pictures.catalog.tokens(pictures.catalog.smallest())]
    sequences = [lone, np.r_[start, first], np.r_[start, second]]
    return [TokenSequence(ids, np.arange(len(ids)) > 0) for ids in sequences]


@torch.no_grad()
def _observe_plain_pass(scorer: TokenScorer, sequence: TokenSequence) -> tuple[Tensor, LogitTransform]:
    """Returns the head's input, and the model's transform of its output, found by swapping in known logits."""
    head, seen = scorer.transformer.get_output_embeddings(), []
    if head is None:
        raise _Mismatch("the model has no separate output head")

    def swap(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        values = torch.tensor(_TRIAL_LOGITS, dtype=torch.float32, device=output.device)
        seen.extend([inputs[0], values[torch.arange(output.shape[-1]) % len(values)].expand(output.shape)])
        return seen[1].clone()

    with head.register_forward_hook(swap), scorer.autocast():
        logits = scorer.model(**scorer.sequence_inputs(sequence.ids), use_cache=False).logits
    if len(seen) == 2 and logits.shape == seen[1].shape:
        small, large = logits[0, 0, :2].tolist()
        scale = small / _TRIAL_LOGITS[0]
        transform = LogitTransform(scale, cap=large if large < scale * _TRIAL_LOGITS[1] / 2 else None)
        if torch.allclose(transform(seen[1]), logits.float(), rtol=1e-5, atol=1e-7):
            return seen[0][0, :-1].float(), transform
    raise _Mismatch("the model does more to its logits than scale or cap them")


@torch.enable_grad()
def _compare(scorer: TokenScorer, trial: list[TokenSequence], expected: Tensor) -> None:
    embedded: list[Tensor] = []

    def track(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    sequences = trial if scorer.packs else trial[-1:]
    # The first token isn't read, so the last layer leaves it out. That shows if later ones need it after all.
    positions, expected = [np.arange(0)] * (len(sequences) - 1) + [np.arange(1, len(expected))], expected[1:]
    with scorer.transformer.get_input_embeddings().register_forward_hook(track), scorer.autocast():
        hidden = scorer.hidden_states(sequences, positions).float()
    if scorer.packs:
        # Rounding can hide a faint leak from a comparison of values, but a gradient is exactly zero or it isn't.
        (gradient,) = torch.autograd.grad(hidden, embedded[-1], hidden.detach().roll(1, -1))
        gradient[0, Forest.of([sequence.inputs for sequence in sequences]).paths[-1]] *= 0
        if gradient.any():
            raise _Mismatch("it carries state from one sequence to the next")
    # Not the worst token in half precision, where rounding alone can send one to another expert.
    error = ((hidden - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75 if scorer.is_rounded else 1.0)
    if not error < (0.1 if scorer.is_rounded else 1e-4):
        raise _Mismatch("the result differs from the model's own")
