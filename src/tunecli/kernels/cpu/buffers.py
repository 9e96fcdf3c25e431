"""Memory for activations, outside the heap.

On the heap, small objects come to lie between them, so that one pass leaves holes which a longer one can't use.
"""

import ctypes
import math
import mmap
import platform
import weakref
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress

import torch
from torch import Tensor

_FEWEST_BYTES = 2**16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 32 * 2**20  # the most that every glibc accepts
_MOST_KEPT = 2**31 - 1


class Buffers:
    """Pools memory maps. Each serves one width or one use, and grows to the most tokens that it has held."""

    def __init__(self) -> None:
        self._free: defaultdict[Hashable, list[mmap.mmap]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, width: int) -> Tensor:
        """Lends a buffer until no tensor shares it. `width` counts one token's numbers."""
        return self._lend(shape, dtype, width * dtype.itemsize)

    def room(self, size: int, *use: Hashable) -> Tensor:
        """Lends bytes from a pool of their own, so that no small buffer grows to their size."""
        return self._lend((size,), torch.uint8, use)

    def _lend(self, shape: tuple[int, ...], dtype: torch.dtype, pool: Hashable) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _FEWEST_BYTES:
            return torch.empty(shape, dtype=dtype)
        free = self._free[pool]
        try:
            buffer = free.pop() if free else _mapped(size)
            if len(buffer) < size:
                buffer.resize(size)
        except OSError:  # out of memory, which torch reports in the way that a step's retry knows
            self._free.clear()
            return torch.empty(shape, dtype=dtype)
        lent = memoryview(buffer)[:size]
        weakref.finalize(lent, free.append, buffer).atexit = False
        return torch.frombuffer(lent, dtype=dtype).view(shape).detach()  # not a view, which may not change in place


def _mapped(size: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages, which spare the first step most of its faults
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory. By default it maps each large tensor anew, at the cost of a fault a page.

    The setting holds for the whole process. Peak memory stays the same, since what is kept is what was in use.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
    return_freed_memory()  # what loading and probing left behind


def return_freed_memory() -> None:
    """Gives the heap's holes back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
