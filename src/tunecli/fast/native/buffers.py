"""Memory for activations, outside the heap.

On the heap, small objects come to lie between them, so that one pass leaves holes which a longer one can't use.
"""

import math
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

_FEWEST_BYTES = 2**16


class Buffers:
    """A buffer serves one width, and grows to the most tokens that it has held."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, width: int) -> Tensor:
        """`width` counts one token's numbers. The buffer is free again once no tensor shares it."""
        size = math.prod(shape) * dtype.itemsize
        if size < _FEWEST_BYTES:
            return torch.empty(shape, dtype=dtype)
        free = self._free[width * dtype.itemsize]
        try:
            buffer = free.pop() if free else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            if len(buffer) < size:
                buffer.resize(size)
        except OSError:  # out of memory, which torch reports in the way that a step's retry knows
            self._free.clear()
            return torch.empty(shape, dtype=dtype)
        lent = memoryview(buffer)[:size]
        weakref.finalize(lent, free.append, buffer).atexit = False
        return torch.frombuffer(lent, dtype=dtype).view(shape).detach()  # not a view, which may not change in place
