"""The optimizer, and the learning rate at each step."""

import inspect
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tunecli.config.optimizers import OptimizerOptions
from tunecli.config.schema import TrainSettings
from tunecli.distributed.sharding import is_dtensor

_INITIAL_SCALE = 65536.0
_GOOD_STEPS_TO_DOUBLE = 2000


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def create_optimizer(
    model: nn.Module, options: OptimizerOptions, weight_decay: float, peak_rate: Callable[[str], float]
) -> torch.optim.Optimizer:
    """Groups the trained parameters by weight decay and rate. `peak_rate` maps a name to its learning rate."""
    members: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for name, parameter in trained_parameters(model).items():
        is_matrix = parameter.ndim > 1 and not name.endswith("bias") and "magnitude" not in name
        decay = weight_decay if is_matrix and "norm" not in name.lower() else 0.0
        # An optimizer's kernels take sharded and whole tensors only in separate groups.
        members.setdefault((decay, peak_rate(name), is_dtensor(parameter)), []).append(parameter)
    groups = [{"params": params, "weight_decay": key[0], "peak_rate": key[1]} for key, params in members.items()]
    kind = pkgutil.resolve_name(options.implementation)
    can_fuse = "fused" in inspect.signature(kind).parameters and issubclass(kind, torch.optim.Adam)
    return kind(groups, **options.given(), **({"fused": True} if can_fuse else {}))


def lr_multiplier(step: int, total_steps: int, settings: TrainSettings) -> float:
    """Returns the share of the peak rate at a step, counted from 1. No step is spent at a rate of zero."""
    warmup = math.ceil(round(settings.warmup * total_steps, 9)) if settings.warmup < 1 else int(settings.warmup)
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    period, within = divmod((step - 1 - warmup) * settings.schedule_periods, total_steps - warmup)
    match settings.schedule:
        case "constant":
            return 1.0
        case "linear":
            return 1 - progress
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "cosine-restarts":
            return (1 + math.cos(math.pi * within / (total_steps - warmup))) / 2
        case "step":
            return settings.schedule_factor**period


@dataclass
class LossScale:
    value: float = 1.0
    is_dynamic: bool = False
    good_steps: int = 0

    @classmethod
    def of(cls, settings: TrainSettings) -> "LossScale":
        if settings.precision != "fp16" or settings.loss_scale == "off":
            return cls()
        return cls(_INITIAL_SCALE, is_dynamic=True) if settings.loss_scale == "dynamic" else cls(settings.loss_scale)

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > 1

    def update(self, *, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self.is_dynamic and self.good_steps == _GOOD_STEPS_TO_DOUBLE:
            self.value, self.good_steps = self.value * 2, 0
