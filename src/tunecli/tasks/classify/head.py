"""Finds the modules of a classifier's head, and initialises them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from tunecli.models.base import BaseModel
from tunecli.models.pooling import Pooling
from tunecli.models.structure import is_in_head

# Not "classifier", or transformers would silently put it on another pooling than it was trained on.
POOLED_HEAD = "pooled_head"
_START_SEED, _START_SPREAD = 0, 0.02


def init_head(model: Any, base: BaseModel, pooling: Pooling | None, is_kept: bool, missing: Collection[str]) -> None:
    """Initialises the head, which is one new layer if there is a `pooling`. `is_kept` keeps the base's weights."""
    if pooling:
        width = base.text_config.hidden_size * len(pooling.modes)
        model.add_module(POOLED_HEAD, nn.Linear(width, base.config.num_labels, device=model.device))
        model.head_names = [POOLED_HEAD]
    else:
        children = model.named_children()
        model.head_names = [name for name, child in children if child is not model.base_model and _has_weights(child)]
        pooler = getattr(model.base_model, "pooler", None)
        if pooler is not None and _has_weights(pooler):  # it serves only the head, and many files lack it
            model.head_names.append("pooler")
    generator = torch.Generator().manual_seed(_START_SEED)  # so that `eval` finds the same start again
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in model.head_names:
            module.float().register_forward_pre_hook(_in_own_type)
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    layers = [(name, module) for name, module in layers if is_in_head(model, name) and not module.weight.is_meta]
    for name, layer in layers:
        is_last = layer is layers[-1][1]
        if is_kept and pooling:
            _set(layer, pooling.dense[-1].weight, pooling.dense[-1].bias)
        elif f"{name}.weight" in missing or (is_last and not is_kept):
            _set(layer, _START_SPREAD * torch.randn(layer.weight.shape, generator=generator), None)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


@torch.no_grad()
def _set(layer: nn.Linear, weight: Tensor, bias: Tensor | None) -> None:
    layer.weight.copy_(weight)
    if layer.bias is not None:
        layer.bias.copy_(torch.zeros(()) if bias is None else bias)


def _in_own_type(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Casts the head's input, since the head is in fp32 on a base of any dtype."""
    return (inputs[0].to(next(head.parameters()).dtype), *inputs[1:])
