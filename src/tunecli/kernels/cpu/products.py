"""Hands matrices to `products.cpp`, as they are or in 8-bit integers."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunecli.kernels.cpu.library import Library

_MATRIX, _LEFT, _QUANTISED = struct.Struct("Pqqqq"), struct.Struct("Pq"), struct.Struct("PP")  # as in products.h
_TURNED, _SCALED, _WIDEST_PANEL = 64, 256, 32  # as in int8.h


@dataclass(frozen=True)
class Quantised:
    """A left operand in int8. What it is multiplied with is quantised on the way."""

    words: Tensor
    original: Tensor


def original(left: Tensor | Quantised) -> Tensor:
    return left.original if isinstance(left, Quantised) else left


def _has_unit_stride(matrix: Tensor) -> bool:
    return 1 in matrix.stride()


def quantise(library: Library, matrix: Tensor, empty: Callable[..., Tensor], *, is_right: bool) -> Tensor:
    """Returns [depth, columns] in int8, in memory from `empty`, which is called as `Buffers.empty` is."""
    depth, columns = matrix.shape
    width = -(-depth // _TURNED) * _TURNED // 4 + 2 * -(-depth // _SCALED)
    words = empty((columns + -columns % _WIDEST_PANEL, width), torch.int32, width)
    matrix = matrix if _has_unit_stride(matrix) else matrix.contiguous()
    library.call("quantise_matrix", _described(matrix), int(is_right), words)
    return words


def add_products(library: Library, terms: Sequence[tuple[Any, Tensor]], output: Tensor) -> Tensor:
    table, kept = b"", []
    for left, right in terms:
        words, left = (left.words.data_ptr(), left.original) if isinstance(left, Quantised) else (0, left)
        left = left if words or left.stride(1) == 1 else left.contiguous()
        right = right if _has_unit_stride(right) else right.contiguous()
        assert (*left.shape, right.shape[1]) == (output.shape[0], right.shape[0], output.shape[1])
        assert left.dtype == right.dtype == output.dtype == library.dtype
        table += _LEFT.pack(left.data_ptr(), left.stride(0)) + _described(right) + _QUANTISED.pack(words, 0)
        kept += [left, right]
    library.call("add_products", output.shape[0], torch.get_num_threads(), len(terms), table, output)
    return output


def _described(matrix: Tensor) -> bytes:
    down, across = matrix.stride()
    return _MATRIX.pack(matrix.data_ptr(), *matrix.shape, down if across == 1 else across, across != 1)
