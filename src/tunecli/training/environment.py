"""`env`: describes this machine's devices, fast paths and library versions."""

import platform
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tunecli.config.schema import AdapterSettings
from tunecli.errors import first_line
from tunecli.events import Events
from tunecli.models.adapters import add_adapter
from tunecli.models.devices import DTYPES, device_kinds, fastest_precision, free_memory
from tunecli.models.versions import versions
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.training.int8 import int8_target

_TRIAL_SHAPE = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}


def describe_environment() -> dict[str, Any]:
    names = [f"cuda:{number}" for number in range(torch.cuda.device_count())] if "cuda" in device_kinds() else []
    names += [kind for kind in device_kinds() if kind != "cuda"]
    return {
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "devices": [_describe(torch.device(name)) for name in names],
        "versions": versions() | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
    }


def _describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1]
    else:
        name, memory = _processor(), psutil.virtual_memory().total
    fastest = fastest_precision(device)
    return {
        "device": str(device),
        "name": name,
        "memory_bytes": memory,
        "free_bytes": free_memory(device),
        "precision": fastest,
        "precisions": list(dict.fromkeys([fastest, *([] if device.type == "cpu" else ["fp16"]), "fp32"])),
        "int8": int8_target(device) is not None,
        **_try_fast_paths(device, DTYPES[fastest]),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _try_fast_paths(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Runs training's probe on a tiny random Llama, and returns the fast paths that pass."""
    notes: list[str] = []
    try:
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **_TRIAL_SHAPE), dtype=dtype)
        scorer = TokenScorer(add_adapter(model.to(device), AdapterSettings(), "CAUSAL_LM"), dtype)
        scorer.enable_fast_paths(1, Events([SimpleNamespace(on_notice=lambda notice: notes.append(notice.message))]))
    except RuntimeError as error:  # a broken device is what a bug report should show
        return {"fast_paths": [], "native_kernels": False, "notes": [first_line(error)]}
    return {"fast_paths": scorer.fast_paths, "native_kernels": scorer.has_native_kernels, "notes": notes}
