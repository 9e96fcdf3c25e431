"""What is to be exported, and the form in which the writers take it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from tunecli.errors import TunecliError
from tunecli.events import Events
from tunecli.export.stored import Shape
from tunecli.models.base import BaseModel


@dataclass(frozen=True)
class Source:
    base: BaseModel  # for a run that trained every weight, the run itself
    adapter: Path | None = None
    bits: int | None = None  # of the base while the adapter was trained
    trained_in: torch.dtype = torch.float32


class Merged(Protocol):
    config: Any
    shapes: dict[str, Shape]  # a tied head is left out

    def read(self, name: str) -> Tensor:
        """In fp32."""

    def save(self, folder: Path, dtype: torch.dtype, events: Events) -> None:
        """Write the weights as transformers stores them."""


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor as it will be stored, which must be finite."""
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    extremes = torch.stack([tensor.min(), tensor.max()])
    if not extremes.isfinite().all():
        raise TunecliError(f"{name} is not finite: the adapter or its base is broken. Nothing was written.")
    if not extremes.to(dtype).isfinite().all():
        raise TunecliError(
            f"{name} has values up to {extremes.abs().max():.3g}, too large for fp16. Nothing was written. "
            "`tunecli merge-adapter --dtype bf16` can store them."
        )
    return tensor.to(dtype).contiguous()
