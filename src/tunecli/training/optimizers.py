"""The optimizer, and the learning rate at each step."""

import inspect
import math
import pkgutil

import torch
from torch import nn

from tunecli.config.optimizers import OptimizerOptions
from tunecli.config.schema import TrainSettings


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def create_optimizer(model: nn.Module, options: OptimizerOptions, weight_decay: float) -> torch.optim.Optimizer:
    decayed: list[nn.Parameter] = []
    kept: list[nn.Parameter] = []
    for name, parameter in trained_parameters(model).items():
        is_matrix = parameter.ndim > 1 and not name.endswith("bias") and "magnitude" not in name
        (decayed if is_matrix and "norm" not in name.lower() else kept).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": kept, "weight_decay": 0.0}]
    kind = pkgutil.resolve_name(options.implementation)
    fused = (
        {"fused": True} if "fused" in inspect.signature(kind).parameters and issubclass(kind, torch.optim.Adam) else {}
    )
    return kind([group for group in groups if group["params"]], **options.given(), **fused)


def rate_factor(step: int, total_steps: int, settings: TrainSettings) -> float:
    """The share of the peak rate at a step, counted from 1. No step is spent at a rate of zero."""
    warmup = math.ceil(round(settings.warmup * total_steps, 9)) if settings.warmup < 1 else int(settings.warmup)
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    match settings.schedule:
        case "constant":
            return 1.0
        case "linear":
            return 1 - progress
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
