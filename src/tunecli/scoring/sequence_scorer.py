"""Scorers that give one tensor for each input, its logits or its vector, and their probe."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunecli.data.examples import InputSequence, TokenSequence
from tunecli.errors import first_line
from tunecli.events import Events
from tunecli.kernels.ops import Ops
from tunecli.kernels.packing import Packing, layer_stack
from tunecli.models.base import BaseModel
from tunecli.models.pooling import Pooling
from tunecli.scoring.scorer import Scorer

Batching = Literal["single", "batched", "packed", "packed for first tokens"]


class SequenceScorer(Scorer):
    batching: Batching = "single"
    dynamic_axes: tuple[str, ...] = ("batch",)  # of each input of an exported graph

    @property
    def fast_paths(self) -> list[str]:
        return {"single": [], "batched": ["batching"]}.get(self.batching, ["packing"]) + super().fast_paths

    @property
    def batches(self) -> bool:
        return self.batching != "single" or super().batches

    def forward(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        groups = [sequences] if self.batches else [[sequence] for sequence in sequences]
        with self.autocast():
            return [output for group in groups for output in self.run(group).float()]

    def run(self, sequences: Sequence[Any]) -> Tensor:
        """Returns [sequences, outputs]."""
        self.computed_tokens += sum(map(len, sequences))
        return self.run_padded(self.padded_inputs(sequences))

    def padded_inputs(self, sequences: Sequence[Any]) -> dict[str, Tensor]:
        """Returns a batch as the model's own tokenizer or processor would give it."""
        raise NotImplementedError

    def run_padded(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.model(**inputs).logits

    def probe(self, backends: Sequence[Ops], events: Events) -> None:
        trial, reason = self.trial_inputs(), "it is not laid out like BERT or Llama"
        with torch.no_grad():
            expected = torch.stack(self(trial))
        for (batching, ops), fused in itertools.product(self.candidates(backends), self.fusions()):
            try:
                self.batching = batching
                self.use(ops, fused=fused)
                # A new head's few small logits may cancel, so they are held to an absolute limit too.
                error = (torch.stack(self.run_trial(trial)) - expected).norm() / expected.norm().clamp(min=1)
                if not error < (0.1 if self.is_rounded else 1e-4):
                    raise ValueError("the result differs from the model's own")
            except Exception as failure:  # a model may fail in any way on a path that it wasn't written for
                reason = first_line(failure)
                continue
            if "packing" not in self.fast_paths and "length" in self.dynamic_axes:
                events.say(f"Packing is off for this model, so texts are padded: {reason}.")
            return
        self.batching = "single"
        self.use(None, fused=False)
        events.say(f"Batching is off for this model, so examples run one at a time: {reason}.")

    def candidates(self, backends: Sequence[Ops]) -> Iterator[tuple[Batching, Ops | None]]:
        """Yields the ways to batch, the fastest first."""
        if backends:  # or else a batch's longest text would change the others' positions
            yield "batched", None

    def trial_inputs(self) -> list[Any]:
        raise NotImplementedError

    def run_trial(self, trial: list[Any]) -> list[Tensor]:
        return self(trial)


class TextScorer(SequenceScorer):
    """Runs a text model to its pooled vector or, without a `pooling`, to its own head's logits."""

    filler = InputSequence(np.zeros(2, np.int32), np.ones(2, np.bool_))
    dynamic_axes = ("batch", "length")

    def __init__(self, model: Any, dtype: torch.dtype, base: BaseModel, pooling: Pooling | None) -> None:
        super().__init__(model, dtype)
        self._base, self._pooling = base, pooling
        self._pad_id = getattr(base.text_config, "pad_token_id", None)

    def padded_inputs(self, sequences: Sequence[InputSequence], segments: bool | None = None) -> dict[str, Tensor]:
        inputs = {
            "input_ids": self._padded([each.ids for each in sequences], self._pad_id or 0),
            "attention_mask": self._padded([np.ones(len(each)) for each in sequences]),
        }
        if "token_type_ids" in self._base.tokenizer.model_input_names if segments is None else segments:
            inputs["token_type_ids"] = self._padded([np.arange(len(s)) >= (s.second or len(s)) for s in sequences])
        return inputs

    def run_padded(self, inputs: dict[str, Tensor], pooled: Tensor | None = None) -> Tensor:
        output = self.model(**inputs, **({"use_cache": False} if getattr(self.model.config, "use_cache", 0) else {}))
        if not self._pooling:
            return output.logits
        return self.pool(output.last_hidden_state, inputs["attention_mask"] if pooled is None else pooled)

    def pool(self, hidden: Tensor, pooled: Tensor) -> Tensor:
        assert self._pooling
        return self._pooling(hidden, pooled)

    def run(self, sequences: Sequence[InputSequence], skipped: float = 0.0) -> Tensor:
        if self.packs:
            return self._run_forest(sequences)
        lengths, stack = list(map(len, sequences)), layer_stack(self.transformer.base_model)
        inputs = self.padded_inputs(sequences, segments=any(each.second for each in sequences))
        self.computed_tokens += sum(lengths)
        # Checkpointing would run the last layer again without the hooks.
        firsts_only = self.batching == "packed for first tokens" and not self.checkpoints_activations
        firsts_only = firsts_only and all(each.trained[0] for each in sequences)  # or pooling starts after a prompt
        with ExitStack() as packing:
            if stack and self.batching.startswith("packed"):
                packing.enter_context(
                    Packing(lengths, self.device).around(stack, skipped=skipped if firsts_only else None)
                )
            return self.run_padded(inputs, self._padded([each.trained for each in sequences]))

    def _run_forest(self, sequences: Sequence[InputSequence]) -> Tensor:
        if self._pooling:
            hidden = self.hidden_states(sequences, [np.arange(len(each)) for each in sequences])
            padded = pad_sequence(list(hidden.split(list(map(len, sequences)))), batch_first=True)
            return self.pool(padded, self._padded([each.trained for each in sequences]))
        # As transformers has it: the last token that isn't padding.
        last = [((each.ids != self._pad_id) * np.arange(len(each))).argmax(keepdims=True) for each in sequences]
        return self.transformer.score(self.hidden_states(sequences, last))

    def _padded(self, rows: Sequence[Any], value: int = 0) -> Tensor:
        table = np.full((len(rows), max(map(len, rows))), value)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return self.tensor(table)

    def candidates(self, backends: Sequence[Ops]) -> Iterator[tuple[Batching, Ops | None]]:
        if layer_stack(self.transformer.base_model):
            if not self._pooling or self._pooling.modes == ("cls",):  # the probe tells whether a head reads more
                yield "packed for first tokens", None
            yield "packed", None
        elif self.is_causal:
            yield from (("single", ops) for ops in backends)
        yield from super().candidates(backends)

    def trial_inputs(self) -> list[InputSequence]:
        """Returns two texts of unequal lengths, with no token in common."""
        ids = self._base.text_config.vocab_size // 4 + np.arange(16, dtype=np.int32)
        return [InputSequence(part, np.ones(len(part), np.bool_)) for part in (ids[:11], ids[11:])]

    @torch.enable_grad()
    def run_trial(self, trial: list[InputSequence]) -> list[Tensor]:
        if self.batching == "packed for first tokens":
            with torch.no_grad(), self.autocast():
                if self.run(trial, skipped=torch.nan).isnan().any():
                    raise ValueError("it reads more than each text's first token")
        seen: list[Tensor] = []

        def track(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            seen.extend([inputs[0], output.detach().requires_grad_()])
            return seen[-1].clone()

        with self.transformer.get_input_embeddings().register_forward_hook(track):
            outputs = self(trial)
        # Rounding can hide a faint leak from a comparison of values, but a gradient is exactly zero or it isn't.
        (gradient,) = torch.autograd.grad(outputs[1][0], seen[-1])
        if gradient[~torch.isin(seen[-2], self.tensor(trial[1].ids))].any():
            raise ValueError("one text would reach into another")
        return outputs
