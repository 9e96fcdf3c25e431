"""Describes a 4-bit weight of bitsandbytes to the kernels."""

from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any

import torch

from tunecli.kernels.cpu.library import address, fields
from tunecli.kernels.weights import bitsandbytes_class

BLOCK = 64  # as in rows.h


class FourBit(Structure):
    _fields_ = (
        *fields(c_void_p, "packed scale_codes levels scales scale_levels"),
        *(("scales_block", c_int64), ("offset", c_float)),
    )


def four_bit_of(layer: Any, dtype: torch.dtype) -> FourBit | None:
    """Points into a layer's own tensors, if it has such a weight of the usual kind."""
    if bitsandbytes_class(layer) != "Linear4bit":
        return None
    state = layer.weight.quant_state
    outer = state.state2 if state.nested else state
    is_usual = state.dtype == dtype and state.blocksize == BLOCK and not state.shape[1] % BLOCK
    if not (is_usual and state.code.dtype == outer.code.dtype == outer.absmax.dtype == torch.float32):
        return None
    weight = FourBit(address(layer.weight.data), None, *map(address, (state.code, outer.absmax, outer.code)))
    if state.nested:
        weight.scale_codes, weight.scales_block, weight.offset = address(state.absmax), outer.blocksize, state.offset
    return weight
