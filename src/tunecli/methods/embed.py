"""The multiple-negatives ranking loss (Henderson et al., 2017)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from tunecli.methods.base import HIGHER, CoupledMethod, Mean, per_example

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example


class Embed(CoupledMethod):
    """Each anchor must find its positive among all the positives and hard negatives of the step."""

    rows = "anchors"
    adapter_learning_rate = 5e-4
    metric_directions = {"in_batch_accuracy": HIGHER}

    scale: float = Field(20.0, gt=0)
    """What the cosine similarities are multiplied by: one over the temperature."""

    def measure_together(
        self, examples: Sequence[Example], scores: Sequence[Sequence[Tensor]]
    ) -> list[dict[str, Mean]]:
        import torch  # not at the top, so that a config is checked without it

        rows = range(len(examples))
        # The positives come first, so that an anchor's own has its number.
        places = [(row, 1) for row in rows] + [(row, place) for row in rows for place in range(2, len(scores[row]))]
        anchors = torch.nn.functional.normalize(torch.stack([vectors[0] for vectors in scores]))
        candidates = torch.nn.functional.normalize(torch.stack([scores[row][place] for row, place in places]))
        is_masked = torch.tensor(_false_negatives(examples, places)).fill_diagonal_(False)
        is_masked = is_masked.to(anchors.device, non_blocking=anchors.is_cuda)
        logits = (self.scale * anchors @ candidates.T).masked_fill(is_masked, -torch.inf)
        losses = -logits.log_softmax(1).diagonal()
        hits = logits.argmax(1) == torch.arange(len(rows), device=logits.device)
        return [
            {"loss": per_example(loss), "in_batch_accuracy": per_example(hit)}
            for loss, hit in zip(losses, hits, strict=True)
        ]


def _false_negatives(examples: Sequence[Example], places: Sequence[tuple[int, int]]) -> list[list[bool]]:
    """Marks, as [anchors, candidates], the anchor's own text and the positives of rows with its anchor or group."""

    def identities(example: Example, place: int) -> set[Hashable]:
        return {example.texts[place], example.sequences[place].ids.tobytes()}

    def group_keys(example: Example) -> set[Hashable]:
        return identities(example, 0) | ({example.label} - {None})

    positives: dict[Hashable, set[Hashable]] = defaultdict(set)
    for example in examples:
        for key in group_keys(example):
            positives[key] |= identities(example, 1)
    candidates = [identities(examples[row], place) for row, place in places]
    matches = (identities(example, 0).union(*(positives[key] for key in group_keys(example))) for example in examples)
    return [[not match.isdisjoint(candidate) for candidate in candidates] for match in matches]
