"""Finds the model that is to be exported, and defines the form in which the writers read it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from tunecli.data.row_kind import RowEncoder
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.models.base import BaseModel
from tunecli.models.devices import DTYPES
from tunecli.models.stored import Shape
from tunecli.runs.record import has_same_weights
from tunecli.runs.targets import Target
from tunecli.tasks.base import TaskModel
from tunecli.tasks.loading import open_model


@dataclass(frozen=True)
class Source:
    base: TaskModel  # for a run that trained every weight, the run itself
    adapter: Path | None = None
    bits: int | None = None  # of the base while the adapter was trained
    trained_in: torch.dtype = torch.float32
    is_tuned: bool = False  # False for a plain model
    start: "Source | None" = None  # the model that tuning began with, if it is still at hand

    def for_inputs(self, encoder: RowEncoder) -> "Source":
        """Returns the source with what it needs for all that the encoder has read, such as pictures."""
        return replace(self, base=self.base.for_inputs(encoder), start=self.start and self.start.for_inputs(encoder))


class Merged(Protocol):
    config: Any
    shapes: dict[str, Shape]  # without a tied head, or the towers that training didn't load

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns a tensor rounded to `dtype`: stochastically where tuning changed it, and else to nearest."""

    def save(self, folder: Path, dtype: torch.dtype, events: Events) -> None:
        """Writes all of the base's tensors, in the layout of its files."""


def open_source(target: Target) -> tuple[Source, RowEncoder]:
    config, folder = target.config, target.folder
    # A whole model needs its base only to be measured against.
    settings = config.model.in_folder(folder.path) if folder and not target.adapter else config.model
    base, encoder = open_model(settings, folder.path if folder else None).restore(target)
    base = replace(base, uses_pictures=target.description.pictures)  # QLoRA then rounded the vision tower too
    if folder and target.adapter:
        trained_in = DTYPES.get((target.record and target.record.int8_floats) or config.train.precision, DTYPES["fp32"])
        start = Source(base, target.start, target.description.quantized_bits, trained_in)
        return replace(start, adapter=target.adapter, is_tuned=True, start=start), encoder
    return Source(base, is_tuned=bool(target.description.base_model), start=_original(target, base)), encoder


def _original(target: Target, tuned: BaseModel) -> Source | None:
    """Returns the base of a whole model that tunecli trained or merged, or None if it is gone or has changed."""
    described = target.description.base_model
    name = target.config.model.name if target.record else described.get("name")
    if not name or has_same_weights(name, described) is False:
        return None
    settings = tuned.settings.model_copy(update={"name": name, "revision": described.get("revision")})
    try:
        base = open_model(settings, Path(tuned.settings.name), tuned.task)
    except UserError:
        return None
    return Source(base, None, target.description.quantized_bits, base.config.dtype or DTYPES["fp32"])
