"""Puts a new or saved peft adapter on a model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import nn

from tunecli.config.schema import AdapterSettings
from tunecli.errors import UserError, first_line
from tunecli.kernels.linear import ADAPTER
from tunecli.kernels.weights import dense_weight, is_frozen_linear
from tunecli.models.adapter_config import is_stacked_experts, lora_config
from tunecli.models.added_tokens import check_continued_rows
from tunecli.models.pissa import start_from_principal_parts


def add_adapter(model: Any, settings: AdapterSettings, task_type: str | None) -> Any:
    """The model with a new adapter, or itself with every weight trainable."""
    if settings.type == "full":
        return model.requires_grad_(True)
    config = lora_config(model, settings, task_type)
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"adapter.targets can't be adapted: {first_line(error)}") from error
    _draw_start(adapted)
    _prepare_dora(adapted, is_new=True)
    if settings.init == "pissa":
        start_from_principal_parts(adapted)
    return _with_fp32_training(adapted)


def add_adapter_like(skeleton: Any, folder: Path) -> Any:
    """The weightless model with an adapter of a saved one's shape."""
    with _fitting(skeleton, folder):
        config = PeftConfig.from_pretrained(str(folder))
        config.init_lora_weights, config.inference_mode = True, False
        adapted = get_peft_model(skeleton, config)
    check_continued_rows(adapted, folder)
    return adapted


def load_adapter(model: Any, folder: Path, *, dropout: float | None = None) -> Any:
    """The model with a saved adapter. Giving its `dropout` makes it trainable."""
    with _fitting(model, folder):
        config = PeftConfig.from_pretrained(str(folder))
        if dropout is not None:
            config.lora_dropout = dropout
        adapted = PeftModel.from_pretrained(
            model, str(folder), config=config, is_trainable=dropout is not None, strict_adapter_check="error"
        )
    _prepare_dora(adapted, is_new=False)
    return _with_fp32_training(adapted)


@contextmanager
def _fitting(model: Any, folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, OSError, TypeError, KeyError, SafetensorError) as error:
        detail = " ".join(str(error).split())[:300]
        raise UserError(
            f"The adapter in {folder} doesn't fit {model.name_or_path}: it is damaged, or was made for another base. "
            f"({detail})"
        ) from error


def set_dropout(model: nn.Module, active: bool) -> None:
    """Put the model in the one mode that it trains and evaluates in, with adapter dropout on or off."""
    model.eval()
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.training = active
            module.lora_dropout.train(active)
        elif hasattr(module, "init_8bit_state"):
            module.train()  # in eval mode, 8-bit layers round their inputs too, which would shift a reference


def adapter_warnings(model: Any) -> Iterator[str]:
    """What a mixture of experts does differently from what its user may expect."""
    experts = [parameter for name, parameter in model.named_parameters() if is_stacked_experts(name, parameter)]
    adapted = any(getattr(module, "num_experts", 0) > 1 for module in _lora_layers(model))
    if experts and not adapted and not any(parameter.requires_grad for parameter in experts):
        yield "The experts stay frozen: they are stacked tensors, which these adapter settings don't reach."
    config = model.config.get_text_config()
    if any(getattr(config, name, None) for name in ("router_aux_loss_coef", "aux_loss_alpha", "moe_aux_loss_coef")):
        yield "The router's load-balancing loss in the model's config is not applied: only the method's loss is."


def _lora_layers(model: nn.Module) -> Iterator[Any]:
    return (module for module in model.modules() if isinstance(module, LoraLayer))


def _draw_start(model: Any) -> None:
    """As peft draws A, but without its rounding to the base's type, so that the start is the same in any precision."""
    for layer in _lora_layers(model):
        if ADAPTER in layer.lora_A and not (weight := layer.lora_A[ADAPTER].weight).is_meta:
            weight.data = nn.init.kaiming_uniform_(torch.empty(weight.shape), a=5**0.5).to(weight.device)


def _with_fp32_training(model: Any) -> Any:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


@torch.no_grad()
def _prepare_dora(model: Any, *, is_new: bool) -> None:
    for layer in _lora_layers(model):
        if ADAPTER not in layer.lora_magnitude_vector or not is_frozen_linear(layer.base_layer):
            continue
        magnitude, b = layer.lora_magnitude_vector[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        if magnitude.is_meta:
            continue
        norms = dense_weight(layer.base_layer, torch.float32).norm(dim=1)
        if is_new:
            magnitude.data = norms  # peft's own are rounded to the base's precision
        # DoRA divides by each row's norm. An all-zero row gets a direction and keeps its magnitude of zero, which
        # leaves its output alone and keeps the adapter finite in stock peft too.
        dead = (norms == 0) & (b == 0).all(dim=1)
        if dead.any():
            b[dead] = 1 / (layer.scaling[ADAPTER] * layer.lora_A[ADAPTER].weight.sum(0).norm()).to(b.dtype)


def sorted_config(model: Any) -> Any:
    """The adapter's config with its sets in order, so that equal runs write equal files."""
    config = copy.copy(model.peft_config[ADAPTER])
    for name, value in vars(config).items():
        if isinstance(value, set):
            setattr(config, name, sorted(value))
    config.inference_mode = True
    return config
