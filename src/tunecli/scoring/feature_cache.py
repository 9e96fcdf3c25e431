"""Keeps what a frozen vision tower has made of each picture, on disk and within a budget."""

import io
import tempfile
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import IO, Any, Self

import torch

from tunecli import files
from tunecli.config.schema import TrainSettings
from tunecli.events import Events


class FeatureCache:
    """Appends to one file without a name, which the system frees however the process ends."""

    def __init__(self, budget: float = 0, say: Callable[[str], None] = lambda message: None) -> None:
        self.budget, self.say = budget, say  # in bytes
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._size = 0
        self._is_full = False

    @classmethod
    def of(cls, settings: TrainSettings, events: Events) -> Self:
        return cls(settings.picture_cache_gb * 2**30, events.say)

    @cached_property
    def _file(self) -> IO[bytes]:
        files.cache_root().mkdir(parents=True, exist_ok=True)
        self.budget = min(self.budget, files.free_space(files.cache_root()) / 2)  # checkpoints need room too
        return tempfile.TemporaryFile(dir=files.cache_root())

    def get(self, key: Hashable, device: torch.device) -> Any:
        if key not in self._places:
            return None
        start, size = self._places[key]
        self._file.seek(start)
        return torch.load(io.BytesIO(self._file.read(size)), map_location=device, weights_only=True)

    def put(self, key: Hashable, tensors: Any) -> None:
        """Keeps the value if there is room. Nothing is evicted, since each epoch needs every picture as often."""
        if self._is_full or not self.budget:
            return
        torch.save(tensors, buffer := io.BytesIO())
        file, size = self._file, buffer.tell()
        if self._size + size > self.budget:
            self._is_full = True
            self.say(
                f"The picture cache is full, with {len(self._places):,} pictures, so the vision tower sees the others "
                "each time. Its limits are train.picture_cache_gb and half of the free disk."
            )
            return
        file.seek(self._size)
        self._places[key] = self._size, file.write(buffer.getbuffer())
        self._size += size
