"""The call to `products.cpp`.

oneDNN multiplies as fast, but first generates and keeps code for each new shape, and a forest's size is often new.
"""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from tunecli.kernels.cpu.library import Library
from tunecli.kernels.ops import Term

_SIDE_MULTIPLE = 16
_TERM = struct.Struct("PPqqq")  # as in products.cpp


def is_native_term(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.bfloat16
        and not any(side % _SIDE_MULTIPLE or not side for side in (*left.shape, *right.shape))
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def native_products(library: Library, terms: Sequence[Term], output: Tensor) -> Tensor:
    rows, columns = output.shape
    lefts = [left if left.stride(1) == 1 else left.contiguous() for left, _ in terms]
    table = b""
    for left, (_, right) in zip(lefts, terms, strict=True):
        height, depth = left.shape
        assert (height, *right.shape) == (rows, depth, columns)
        table += _TERM.pack(left.data_ptr(), right.data_ptr(), depth, left.stride(0), not right.is_contiguous())
    library.call("add_products", rows, columns, torch.get_num_threads(), len(terms), table, output)
    return output
