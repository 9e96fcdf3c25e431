"""The tensors of safetensors files, read one at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from tunecli.errors import UserError, first_line
from tunecli.models.base import BaseModel
from tunecli.models.hub import explain_hub_errors, find_file

Shape = tuple[int, ...]


class NotStreamable(Exception):
    """The merge needs the whole model in memory. The message says why."""


class StoredTensors:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt", backend="pread") as file:
                    for name in file.offset_keys():
                        self.shapes[name], self._paths[name] = tuple(file.get_slice(name).get_shape()), path
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged ({first_line(error)}); fetch it again.") from error

    def read(self, name: str) -> Tensor:
        """The caller's own copy, in fp32 unless it holds integers."""
        # Not memory-mapped, since pages that were read would stay in the process.
        with safe_open(self._paths[name], "pt", backend="pread") as file:
            tensor = file.get_tensor(name)
        return tensor.float() if tensor.is_floating_point() else tensor


def open_checkpoint(base: BaseModel) -> StoredTensors:
    name = base.settings.name

    if single := find_file(base.settings, SAFE_WEIGHTS_NAME):
        return StoredTensors([single])
    if not (index := find_file(base.settings, SAFE_WEIGHTS_INDEX_NAME)):
        raise NotStreamable("the model has no safetensors files")
    with explain_hub_errors(name, "model"):
        shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        return StoredTensors(Path(cached_file(name, file, revision=base.settings.revision)) for file in sorted(shards))
