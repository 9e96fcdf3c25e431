"""What is to be exported, and the form in which the writers take it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from tunecli.events import Events
from tunecli.export.stored import Shape
from tunecli.tasks.base import TaskModel


@dataclass(frozen=True)
class Source:
    base: TaskModel  # for a run that trained every weight, the run itself
    adapter: Path | None = None
    bits: int | None = None  # of the base while the adapter was trained
    trained_in: torch.dtype = torch.float32
    is_tuned: bool = False  # False for a plain model
    start: "Source | None" = None  # the model that tuning began with, if it is still at hand

    @property
    def base_dtype(self) -> torch.dtype:
        """The type whose values the weights had before tuning."""
        start = self.start or self
        return start.trained_in if start.bits == 4 else start.base.config.dtype or torch.float32


class Merged(Protocol):
    config: Any
    shapes: dict[str, Shape]  # a tied head is left out

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Rounded to `dtype`: stochastically where tuning changed it, and else to nearest."""

    def save(self, folder: Path, dtype: torch.dtype, events: Events) -> None:
        """Write the weights as transformers stores them."""
