"""Reads tensors from safetensors files one at a time, and rounds them for storing without losing a small update."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from tunecli.errors import TunecliError, UserError, first_line
from tunecli.models.base import BaseModel
from tunecli.models.hub import explain_hub_errors, find_file

Shape = tuple[int, ...]

_CHUNK = 2**18  # elements; it bounds the temporaries


class NotStreamable(Exception):
    """Raised when a merge needs the whole model in memory. The message says why."""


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
        """Returns a copy of the tensor, in fp32 unless it holds integers."""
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


def rounded(name: str, tensor: Tensor, dtype: torch.dtype, changed: Tensor | bool = False) -> Tensor:
    """Rounds to `dtype`, in which the tensor must be finite. Elements that training `changed` round stochastically.

    A base weight lies on its type's grid, so rounding to nearest would undo every update of under half a step.
    """
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    _check_range(name, tensor, dtype)
    nearest = tensor.to(dtype).contiguous()
    if dtype == tensor.dtype or changed is False:
        return nearest
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # so that equal merges give equal bytes
    parts = (tensor, nearest, torch.as_tensor(changed).expand(tensor.shape))
    for exact, near, is_changed in zip(*(part.reshape(-1).split(_CHUNK) for part in parts), strict=True):
        error = exact - near
        other = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error.to(dtype)))
        takes_other = torch.rand(len(exact), generator=generator) < error / (other.float() - near)
        near.copy_(torch.where(takes_other & is_changed, other, near))
    return nearest


def _check_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    extremes = torch.stack([tensor.min(), tensor.max()])
    if not extremes.isfinite().all():
        raise TunecliError(f"{name} is not finite: the adapter or its base is broken. Nothing was written.")
    if not extremes.to(dtype).isfinite().all():
        raise TunecliError(
            f"{name} has values up to {extremes.abs().max():.3g}, too large for fp16. Nothing was written. "
            "`tunecli merge-adapter --dtype bf16` can store them."
        )
