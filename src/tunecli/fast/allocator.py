"""Has glibc keep freed memory for the next tensor."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 32 * 2**20  # the most that every glibc accepts
_MOST_KEPT = 2**31 - 1


def keep_freed_memory() -> None:
    """By default each large tensor is mapped anew, and each of its pages then costs a fault on first use.

    The setting holds for the whole process. Peak memory stays the same, since what is kept is what was in use.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
        libc.malloc_trim(0)  # what loading and probing left behind
