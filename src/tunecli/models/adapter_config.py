"""From the adapter settings to peft's config: which modules get an adapter, of what rank, and which train in full."""

import math
from collections.abc import Iterable
from typing import Any

from peft import LoraConfig
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunecli.config.schema import AdapterSettings
from tunecli.errors import UserError, nearest
from tunecli.models.added_tokens import rows_to_train
from tunecli.models.structure import bypassed_modules, is_outside_body


def lora_config(model: Any, settings: AdapterSettings, task_type: str | None) -> Any:
    in_full = _full_modules(model, settings)
    ends = [model.get_input_embeddings(), model.get_output_embeddings()] if _has_lm_head(model) else []
    keeps_tie = any(end in in_full for end in ends) and ends[0].weight is ends[1].weight
    # PiSSA is stored as an adapter of twice the rank, at the same scale.
    width = 2 if settings.init == "pissa" else 1
    alpha = settings.alpha * (math.sqrt(width) if settings.rslora else width)
    targets = DUMMY_TARGET_MODULES if settings.type == "head" else _targets(model, settings)
    for name in settings.ranks:
        adapted = _linear(model) if targets == "all-linear" else _matching(model, targets, "adapter.targets")
        if not _matching(model, [name], "adapter.ranks").keys() & adapted.keys():
            raise UserError(f"adapter.ranks: '{name}' has no adapter. Name a layer that adapter.targets covers.")
    return LoraConfig(
        task_type=task_type,
        r=settings.rank * width,
        rank_pattern={name: rank * width for name, rank in settings.ranks.items()},
        lora_alpha=int(alpha) if float(alpha).is_integer() else alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        use_dora=settings.uses_dora,
        use_rslora=settings.rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        modules_to_save=[*settings.full_modules, *getattr(model, "head_names", ())] or None,
        ensure_weight_tying=keeps_tie,
        trainable_token_indices=rows_to_train(model, [*in_full, *(ends if keeps_tie else ())]),
    )


def is_stacked_experts(name: str, parameter: Tensor) -> bool:
    return parameter.ndim == 3 and any(word in name for word in ("expert", "moe"))


def _has_lm_head(model: Any) -> bool:
    return model.get_output_embeddings() is not None


def _linear(model: Any) -> dict[str, nn.Module]:
    """Without the heads."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not is_outside_body(model, name)
    }


def _matching(model: Any, endings: Iterable[str], key: str) -> dict[str, nn.Module]:
    found, modules = dict[str, nn.Module](), dict(model.named_modules())
    for ending in endings:
        matches = {name: module for name, module in modules.items() if f".{name}".endswith(f".{ending}")}
        if not matches:
            layers = (name for name, module in modules.items() if any(True for _ in module.parameters(recurse=False)))
            choices = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            hint = f" Did you mean '{match}'?" if (match := nearest(ending, choices)) else ""
            raise UserError(f"{key}: the model has no module '{ending}'.{hint} It has: {', '.join(choices)}.")
        found |= matches
    return found


def _full_modules(model: Any, settings: AdapterSettings) -> list[nn.Module]:
    modules = list(_matching(model, settings.full_modules, "adapter.full_modules").values())
    inside = {inner for module in modules for inner in module.modules()}
    if settings.quantized_bits and (layer := next((n for n, each in _linear(model).items() if each in inside), None)):
        raise UserError(f"adapter.full_modules: {layer} is quantised, so it can't train in full. Use lora or dora.")
    return modules


def _targets(model: Any, settings: AdapterSettings) -> str | list[str]:
    if isinstance(settings.targets, list):
        _matching(model, settings.targets, "adapter.targets")
        return list(settings.targets)
    has_experts = any(is_stacked_experts(*item) for item in model.named_parameters())
    is_plain = not (settings.uses_dora or settings.dropout or settings.init == "pissa")  # all that experts can have
    bypassed = bypassed_modules(model.config)
    if bypassed or not _has_lm_head(model) or (has_experts and not is_plain):
        if not (names := [name for name in _linear(model) if not name.endswith(bypassed)]):
            raise UserError(
                "The model has no linear layers. Name adapter.targets, or set adapter.type to head or full."
            )
        return names
    return "all-linear"
