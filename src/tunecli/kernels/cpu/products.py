"""Hands matrices to `products.cpp`, as they are or in 8-bit integers."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunecli.kernels.cpu.library import Library

_MATRIX, _TERM, _OUTPUT = struct.Struct("Pqqqq"), struct.Struct("PqPqqqqPP"), struct.Struct("Pqqd")  # as in C++
_TURNED, _SCALED, _WIDEST_PANEL = 64, 256, 32  # as in int8.h, with VNNI


@dataclass(frozen=True)
class Quantised:
    """A left operand in int8. What it is multiplied with is quantised on the way."""

    words: Tensor
    original: Tensor


def original(left: Tensor | Quantised) -> Tensor:
    return left.original if isinstance(left, Quantised) else left


def quantise(library: Library, matrix: Tensor, empty: Callable[..., Tensor], *, is_right: bool) -> Tensor:
    """Returns [depth, columns] in int8, in memory from `empty`, which is called as `Buffers.empty` is."""
    depth, columns = matrix.shape
    scaled = _SCALED if library.target.has_vnni else _TURNED
    width = -(-depth // _TURNED) * _TURNED // 4 + 2 * -(-depth // scaled)
    words = empty((columns + -columns % _WIDEST_PANEL, width), torch.int32, width)
    matrix = _with_unit_stride(matrix)
    library.call("quantise_matrix", _MATRIX.pack(*_described(matrix)), int(is_right), words)
    return words


def add_products(
    library: Library, output: Tensor, terms: Sequence[tuple[Any, Tensor]], scale: float | None = None
) -> Tensor:
    """Fills `output` with the sum of `left @ right`. With a `scale`, it is a gradient of weights in fp32."""
    (rows, columns), table, kept = output.shape, b"", []
    assert output.dtype == (library.dtype if scale is None else torch.float32) and output.is_contiguous()
    for operand, right in terms:
        words, left = (operand.words.data_ptr(), operand.original) if type(operand) is Quantised else (0, operand)
        left, right = left if words or left.stride(1) == 1 else left.contiguous(), _with_unit_stride(right)
        matrix = _described(right)
        assert left.shape == (rows, matrix[1]) and matrix[2] == columns and left.dtype == right.dtype == library.dtype
        table += _TERM.pack(left.data_ptr(), left.stride(0), *matrix, words, 0)
        kept += [left, right]  # what the table points to
    described = _OUTPUT.pack(output.data_ptr(), columns, scale is not None, scale or 0)
    library.call("add_products", torch.get_num_threads(), described, rows, len(terms), table)
    return output


def _with_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.contiguous()


def _described(matrix: Tensor) -> tuple[int, ...]:
    down, across = matrix.stride()
    return matrix.data_ptr(), *matrix.shape, down if across == 1 else across, across != 1
