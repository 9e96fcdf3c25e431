"""The dense weight of a frozen linear layer, however it is stored."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_frozen_linear(module: nn.Module) -> bool:
    known = type(module) in (nn.Linear, Conv1D) or bitsandbytes_class(module) is not None
    return known and not any(parameter.requires_grad for parameter in module.parameters())


def dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """Returns [outputs, inputs]. A quantised weight is dequantised on each call, and never cached."""
    kind, weight = bitsandbytes_class(layer), layer.weight
    if kind == "Linear4bit":
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
    if kind == "Linear8bitLt":
        row_maxima = layer.state.SCB if weight.SCB is None else weight.SCB  # a forward pass moves them
        return weight.data.to(dtype).mul_(row_maxima[:, None] * (1 / 127))
    return (weight.T if isinstance(layer, Conv1D) else weight).detach().to(dtype)


def bitsandbytes_class(module: nn.Module) -> str | None:
    """Returns a quantised layer's class name. It goes by name, since importing bitsandbytes takes seconds."""
    kind = type(module)
    is_known = kind.__module__.startswith("bitsandbytes") and kind.__name__ in ("Linear4bit", "Linear8bitLt")
    return kind.__name__ if is_known else None
