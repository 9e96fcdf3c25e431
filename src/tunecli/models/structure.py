"""The parts of a transformers model."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def unwrapped(model: Any) -> Any:
    """The transformers model, with any adapter's layers inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def repeated_layers(model: Any) -> list[nn.Module]:
    """The units of recomputation and of sharding."""
    names = [name for name in model._no_split_modules or () if "Embedding" not in name]
    found = [
        module
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.removeprefix("FSDP") in names
    ]
    nested = {inner for module in found for inner in module.modules() if inner is not module}
    return [module for module in found if module not in nested]
