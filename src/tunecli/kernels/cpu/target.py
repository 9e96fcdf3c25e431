"""Which instructions the kernels are built from."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")


@dataclass(frozen=True)
class Target:
    dtype: torch.dtype
    has_avx512: bool
    multiplier: Literal["fp32", "bf16", "amx"]  # the last two are for bf16 tensors

    @property
    def options(self) -> list[str]:
        return [
            "-mavx2",
            "-mfma",
            *(f"-m{name.replace('_', '')}" for name in _AVX512 if self.has_avx512),
            f"-DNUMBERS_{'BF16' if self.dtype == torch.bfloat16 else 'FP32'}",
            f"-DMULTIPLIER_{self.multiplier.upper()}",
        ]


def usable_instructions() -> dict[str, Any]:
    """The CPU's, less those that ATEN_CPU_CAPABILITY keeps torch from."""
    barred = {"AVX512": (), "AVX2": ("avx512", "amx")}.get(torch.backends.cpu.get_cpu_capability(), ("avx", "amx"))
    return {name: has for name, has in torch.cpu.get_capabilities().items() if not name.startswith(barred)}


def targets(dtype: torch.dtype, capabilities: Mapping[str, Any]) -> list[Target]:
    """Those that suit this CPU, the fastest first."""
    has = capabilities.get
    if sys.platform != "linux" or dtype not in (torch.float32, torch.bfloat16) or not (has("avx2") and has("fma3")):
        return []
    found = []
    if all(map(has, _AVX512)):
        # Linux lets a process use AMX only once it has asked, which `_init_amx` does.
        if dtype == torch.bfloat16 and has("amx_bf16") and torch.cpu._init_amx():
            found.append(Target(dtype, True, "amx"))
        elif dtype == torch.bfloat16 and has("avx512_bf16"):  # not beside AMX, where oneDNN's products are faster
            found.append(Target(dtype, True, "bf16"))
        found.append(Target(dtype, True, "fp32"))
    return [*found, Target(dtype, False, "fp32")]
