"""Chooses the device and its precision, and measures its memory."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import is_cuda_available, is_mps_available

from tunecli.errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def device_kinds() -> list[str]:
    """Returns the kinds of device that this machine has, the best first."""
    found = {"cuda": is_cuda_available(), "mps": is_mps_available(), "cpu": True}
    return [kind for kind, is_present in found.items() if is_present]


def find_device(name: str) -> torch.device:
    present = device_kinds()
    if name == "auto":
        return torch.device(present[0])
    kind, _, index = name.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in present or (index and not (index.isdigit() and int(index) < count)):
        raise UserError(f"train.device is {name}, which this machine doesn't have. It has: {', '.join(present)}.")
    return torch.device(name)


def fastest_precision(device: torch.device) -> str:
    """Prefers bf16 where the hardware multiplies in it. Elsewhere it is emulated, many times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp32"
    return cpu_precision(torch.cpu.get_capabilities())


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    """Returns the type of weights and activations. int8 is only that of their products."""
    return DTYPES.get(precision) or DTYPES[fastest_precision(device)]


def cpu_precision(capabilities: Mapping[str, Any]) -> str:
    has_instructions = any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    is_used = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "bf16" if has_instructions and is_used else "fp32"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return min(psutil.virtual_memory().available, *cgroup_free_bytes(), sys.maxsize)


def cgroup_free_bytes(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Returns the bytes left under each memory limit of this process's control groups, version 1 or 2."""
    try:
        groups = [line.split(":", 2)[-1].strip("/") for line in membership.read_text().splitlines()]
    except OSError:
        return []
    layouts = [
        (root, "memory.max", "memory.current", "inactive_file"),
        (root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ]
    room = []
    for top, limit, usage, reclaimable in layouts:
        for folder in {top / part for group in groups for part in (Path(group), *Path(group).parents)}:
            try:
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(statistics.get(reclaimable, 0))
                room.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # no such group, or its limit is "max"
                continue
    return room


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status.get("VmHWM", status["VmRSS"]).split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
