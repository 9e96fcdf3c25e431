"""Describes a `CachedPass` to `decoding.cpp`."""

from ctypes import Structure, c_float, c_int64, c_void_p

from tunecli.kernels.cached_attention import CachedPass
from tunecli.kernels.cpu.library import address, fields
from tunecli.kernels.forest import Window

MOST_WIDTH = 512


class Heads(Structure):
    _fields_ = fields(c_int64, "heads key_heads width") + fields(c_float, "scale softcap") + fields(c_void_p, "sinks")


class _Cached(Structure):
    _fields_ = fields(c_int64, "tokens table_width") + fields(c_void_p, "table owners positions slots horizons")


def cached_of(step: CachedPass, window: Window) -> Structure:
    if (key := (_Cached, window)) not in step.plans:
        horizons = window.horizons(step.positions)
        tensors = map(address, (step.table, *step.tokens, horizons))
        step.plans[key] = _Cached(len(horizons), step.table.shape[1], *tensors), horizons  # which it points at
    return step.plans[key][0]
