"""Rounds tensors for storing without losing a small update."""

import zlib

import torch
from torch import Tensor

from tunecli.errors import TunecliError

_CHUNK = 2**18  # elements; it bounds the temporaries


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
