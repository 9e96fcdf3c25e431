"""Spares the last layer its work on tokens whose output nothing reads. They still give attention keys and values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.forest import Indices

_MOST_WANTED = 0.8  # of the tokens; beyond it, gathering them costs what it saves


def wanted_rows(read: Indices, tokens: int, multiple: int) -> Indices | None:
    """Returns the tokens to compute, which are those `read` and others up to a `multiple`, or None for all."""
    multiple = multiple if tokens > 2 * multiple else 1  # so that the probe's few tokens try it too
    is_unread = ~np.isin(np.arange(tokens), read)
    count = -(-max(tokens - int(is_unread.sum()), 1) // multiple) * multiple
    return np.argsort(is_unread, kind="stable")[:count] if count <= _MOST_WANTED * tokens else None


def every_token() -> None:
    """Stands for the wanted tokens where none is left out."""


def on_rows(function: Callable[[Tensor], Any], x: Tensor, rows: Tensor | None) -> Any:
    """Applies a function that takes each token by itself to some of [..., width]. The others' outputs are zero."""
    return function(x) if rows is None else scattered(function(gathered(x, rows)), rows, x.shape[:-1])


def gathered(x: Tensor, rows: Tensor) -> Tensor:
    return x.flatten(0, -2).index_select(0, rows)[None]


def scattered(some: Tensor, rows: Tensor, shape: torch.Size, others: float = 0.0) -> Tensor:
    return some.new_full((shape.numel(), some.shape[-1]), others).index_copy_(0, rows, some[0]).view(*shape, -1)
