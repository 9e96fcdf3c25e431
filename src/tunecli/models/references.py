"""The scores of the starting weights, which are computed once instead of keeping a second model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from tunecli.data.examples import Example
from tunecli.methods import Scores
from tunecli.models.processes import Processes


class References:
    """Each sequence's total log-probability under the starting weights, for one set of examples.

    Until it is sealed, the weights are still the starting ones, so scoring an example records its reference.
    """

    def __init__(self, examples: int) -> None:
        self.totals = np.full((examples, 0), np.nan, np.float32)
        self.sealed = False

    def attach(self, example: Example, scores: list[Scores]) -> list[Scores]:
        self.totals = _widened(self.totals, len(scores))
        row = self.totals[example.index, : len(scores)]
        if not self.sealed:
            row[:] = torch.stack([score.total.detach() for score in scores]).tolist()
        references = scores[0].logprobs.new_tensor(row)
        return [replace(score, reference=reference) for score, reference in zip(scores, references, strict=True)]

    def cover(self, examples: Sequence[Example]) -> bool:
        return bool(np.isfinite(self.totals[[example.index for example in examples]]).any(axis=1).all())

    def share(self, processes: Processes) -> None:
        """Give every process the scores that any of them has recorded."""
        if not self.sealed:
            tables = processes.gather(self.totals)
            self.totals = np.fmax.reduce([_widened(each, max(each.shape[1] for each in tables)) for each in tables])

    def seal(self, processes: Processes) -> None:
        self.share(processes)
        self.sealed = True


def _widened(table: NDArray[np.float32], columns: int) -> NDArray[np.float32]:
    missing = columns - table.shape[1]
    return np.pad(table, ((0, 0), (0, missing)), constant_values=np.nan) if missing > 0 else table
