"""Scorers that give one tensor for each text or picture: its logits, or its vector."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunecli.data.examples import Picture, TokenSequence, WholeInput
from tunecli.data.pictures import drawn
from tunecli.fast.packing import Packing, layer_stack
from tunecli.models.base import BaseModel
from tunecli.models.heads import POOLED_HEAD
from tunecli.models.scorer import Scorer

Layout = Literal["single", "batched", "packed"]


def create_scorer(model: Any, base: BaseModel, dtype: torch.dtype) -> Scorer:
    if base.task.generates:
        return Scorer(model, dtype)
    return (PictureScorer if base.task.name == "classify-image" else TextScorer)(model, base, dtype)


class TaskScorer(Scorer):
    def __init__(self, model: Any, base: BaseModel, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        self.base = base
        self.layout: Layout = "single"

    @property
    def fast_paths(self) -> list[str]:
        own = {"single": [], "batched": ["batching"], "packed": ["packing"]}[self.layout]
        return own + super().fast_paths

    @property
    def is_causal(self) -> bool:
        return any(getattr(module, "is_causal", False) for module in self.model.modules())

    @property
    def batches(self) -> bool:
        return self.layout != "single" or super().batches

    def forward(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        groups = [sequences] if self.batches else [[sequence] for sequence in sequences]
        with self.autocast():
            return [output for group in groups for output in self._run(group).float()]

    def prediction(self, output: Tensor) -> Tensor:
        return super().prediction(output.argmax(0, keepdim=True) if self.base.task.has_labels else output)

    def _run(self, sequences: Sequence[Any]) -> Tensor:
        """[sequences, outputs]"""
        raise NotImplementedError


class TextScorer(TaskScorer):
    filler = WholeInput(np.zeros(2, np.int32), np.ones(2, np.bool_))

    def __init__(self, model: Any, base: BaseModel, dtype: torch.dtype) -> None:
        super().__init__(model, base, dtype)
        self.pad_id = getattr(base.text_config, "pad_token_id", None)
        self._pooling = base.pooling
        if base.pooling and base.task.pooled:  # unnormalised, since vectors of length 1 would keep the logits small
            self._pooling = replace(base.pooling, dense=(), normalises=False)

    def tensors(self, sequences: Sequence[WholeInput], *, segments: bool) -> dict[str, Tensor]:
        """A padded batch, as the tokenizer would give it."""
        inputs = {
            "input_ids": self._padded([each.ids for each in sequences], self.pad_id or 0),
            "attention_mask": self._padded([np.ones(len(each)) for each in sequences]),
        }
        if segments:
            inputs["token_type_ids"] = self._padded([np.arange(len(s)) >= (s.second or len(s)) for s in sequences])
        return inputs

    def from_tensors(self, inputs: dict[str, Tensor], pooled: Tensor) -> Tensor:
        """The model's own pass over a padded batch."""
        output = self.model(**inputs, **({"use_cache": False} if getattr(self.model.config, "use_cache", 0) else {}))
        return self._pool(output.last_hidden_state, pooled) if self._pooling else output.logits

    def _run(self, sequences: Sequence[WholeInput]) -> Tensor:
        if self.kernel:
            return self._run_forest(sequences)
        lengths, stack = list(map(len, sequences)), layer_stack(self.transformer.base_model)
        inputs = self.tensors(sequences, segments=any(each.second for each in sequences))
        self.computed_tokens += sum(lengths)
        with Packing(lengths, self.device).around(stack) if stack and self.layout == "packed" else nullcontext():
            return self.from_tensors(inputs, self._padded([each.trained for each in sequences]))

    def _run_forest(self, sequences: Sequence[WholeInput]) -> Tensor:
        if self._pooling:
            hidden = self.hidden_states(sequences, [np.arange(len(each)) for each in sequences])
            padded = pad_sequence(list(hidden.split(list(map(len, sequences)))), batch_first=True)
            return self._pool(padded, self._padded([each.trained for each in sequences]))
        # As transformers has it: the last token that isn't padding.
        last = [((each.ids != self.pad_id) * np.arange(len(each))).argmax(keepdims=True) for each in sequences]
        return self.transformer.score(self.hidden_states(sequences, last))

    def _pool(self, hidden: Tensor, pooled: Tensor) -> Tensor:
        assert self._pooling
        vectors = self._pooling(hidden, pooled)
        return getattr(self.transformer, POOLED_HEAD)(vectors) if self.base.task.pooled else vectors

    def _padded(self, rows: Sequence[Any], value: int = 0) -> Tensor:
        table = np.full((len(rows), max(map(len, rows))), value)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return self.tensor(table)


class PictureScorer(TaskScorer):
    filler = Picture(np.zeros(2, np.int32), np.ones(2, np.bool_))

    def pixels(self, pictures: Sequence[Picture]) -> Tensor:
        images = [drawn(picture) for picture in pictures]
        return self.base.tokenizer(images=images, return_tensors="pt")["pixel_values"].to(self.device, self.dtype)

    def _run(self, sequences: Sequence[Picture]) -> Tensor:
        self.computed_tokens += sum(map(len, sequences))
        return self.model(pixel_values=self.pixels(sequences)).logits
