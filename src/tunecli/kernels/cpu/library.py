"""Chooses the kernels' build for this CPU's instructions, loads it, and calls into it."""

import ctypes
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunecli.kernels.cpu.build import AVX512, PREBUILT, TARGETS, Target, Unavailable, build, file_name, is_whole

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_Struct = ctypes.Structure | ctypes.Array[Any]


def usable_instructions() -> dict[str, Any]:
    """Returns the CPU's instruction sets, less those that ATEN_CPU_CAPABILITY keeps torch from."""
    barred = {"AVX512": (), "AVX2": ("avx512", "amx")}.get(torch.backends.cpu.get_cpu_capability(), ("avx", "amx"))
    return {name: has for name, has in torch.cpu.get_capabilities().items() if not name.startswith(barred)}


def targets(dtype: torch.dtype, capabilities: Mapping[str, Any]) -> list[Target]:
    """Returns the targets that suit this CPU, the fastest first."""
    has = capabilities.get
    if sys.platform != "linux" or not (has("avx2") and has("fma3")):
        return []

    def suits(target: Target) -> bool:
        needs = [*AVX512 * target.has_avx512, *["avx512_vnni" if target.has_avx512 else "avx_vnni"] * target.has_vnni]
        needs += {"fp32": [], "bf16": ["avx512_bf16"], "amx": ["avx512_bf16", "amx_bf16"]}[target.multiplier]
        return _DTYPES[target.numbers] == dtype and all(map(has, needs))

    found = list(filter(suits, TARGETS))
    if found and found[0].multiplier == "amx":
        # Linux lets a process use AMX only once it has asked. Beside it, oneDNN's products beat our bf16 ones.
        del found[1 if torch.cpu._init_amx() else 0]
    return found


class Library:
    def __init__(self, target: Target, cache: Path) -> None:
        self.target, self.dtype = target, _DTYPES[target.numbers]
        try:
            self._library = _load(target, cache)
        except OSError:  # a cache that is read-only, or from which nothing may be run
            try:
                with tempfile.TemporaryDirectory() as folder:
                    self._library = _load(target, Path(folder))
            except OSError as error:
                raise Unavailable(str(error)) from error
        try:
            threads = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)
        except AttributeError as error:
            raise Unavailable("this version of torch doesn't lend its threads. Upgrade torch") from error
        ctypes.c_void_p.in_dll(self._library, "run_on_threads").value = threads.value

    def call(self, name: str, *arguments: Tensor | float | bytes | _Struct) -> None:
        """Calls a kernel. An int goes as 64 bits, a float as 32, and anything else by its address."""
        getattr(self._library, name)(*map(_as_c, arguments))

    def bind(self, name: str, arguments: int) -> Any:
        """Returns a kernel that takes sizes and addresses as plain ints, which is several times quicker to call."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)((name, self._library))


def fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


def address(tensor: Tensor) -> ctypes.c_void_p:
    assert tensor.is_cpu and tensor.is_contiguous()
    return ctypes.c_void_p(tensor.data_ptr())


def _as_c(argument: Tensor | float | bytes | _Struct) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, Tensor):
        return address(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return argument if isinstance(argument, bytes) else ctypes.byref(argument)


def _load(target: Target, cache: Path) -> ctypes.CDLL:
    if is_whole(prebuilt := PREBUILT / file_name(target)):
        with suppress(OSError):  # it was built for a newer C library
            return ctypes.CDLL(str(prebuilt))
    return ctypes.CDLL(str(build(target, cache)))
