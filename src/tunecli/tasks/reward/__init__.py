"""Reward models: a head maps a whole chat to one score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tunecli.data.layouts.pictures import has_marks
from tunecli.data.rows import BadRow, Sample, UnusableRow
from tunecli.tasks.generate.rows import ANSWERS, Pairs
from tunecli.tasks.registry import Task, TaskSpec

if TYPE_CHECKING:
    from tunecli.data.examples import TokenSequence
    from tunecli.data.tokenize.encoder import ChatEncoder
    from tunecli.data.tokenize.vocabulary import Passage


class ScoredPairs(Pairs):
    name = "scored-pairs"
    task = Task("reward", regression=True)
    has_targets = False

    def render(self, encoder: ChatEncoder, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        if any(map(has_marks, samples)):
            raise BadRow("it has a picture, and a reward model reads only text")
        return super().render(encoder, samples, notes)

    def check_sequences(self, whole: list[TokenSequence], kept: list[TokenSequence], limit: int) -> None:
        if kept is not whole:
            raise UnusableRow(f"it is over data.max_length ({limit}), and a score is read at an answer's end")
        super().check_sequences(whole, kept, limit)


class ScoredRows(ScoredPairs):
    """What `predict` scores: a chat, a prompt with its answer, both sides of a pair, or a text as it stands."""

    layouts = tuple(replace(layout, trains_answer=False) for layout in ANSWERS.layouts)


SPEC = TaskSpec(
    "tunecli.tasks.reward.model:RewardModel",
    (ScoredPairs(),),
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    has_head=True,
    unused_keys=("model.max_image_size",),
)
