"""Configures, adds, loads and saves peft adapters."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.constants import DUMMY_TARGET_MODULES
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunecli.config.schema import AdapterSettings
from tunecli.errors import UserError, first_line, nearest
from tunecli.imports import without_unused_bitsandbytes
from tunecli.kernels.linear import ADAPTER
from tunecli.kernels.weights import dense_weight, is_frozen_linear
from tunecli.models.added_tokens import check_continued_rows, check_head_bias, rows_to_train
from tunecli.models.base import BaseModel
from tunecli.models.experts import ending_in, names_tensor, split_targets, stacked_experts, tensor_options
from tunecli.models.pissa import init_pissa, plain_state
from tunecli.models.quantisation import quantisable_layers
from tunecli.models.saved_adapters import Renaming, read_adapter
from tunecli.models.structure import (
    bypassed_modules,
    is_outside_body,
    is_within,
    other_parts,
    projectors,
    routers,
    vision_tower,
)

_REACH = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")


def add_adapter(model: Any, settings: AdapterSettings, task_type: str | None, reach: Mapping[str, Any] = {}) -> Any:
    """Returns the model with a new adapter, or with its own weights trainable. `reach` is from `saved_reach`."""
    if settings.type == "full":
        return _train_in_full(model, settings)
    config = lora_config(model, settings, task_type)
    vars(config).update(copy.deepcopy(reach))
    try:
        with without_unused_bitsandbytes():
            adapted = get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"adapter.targets can't be adapted: {first_line(error)}") from error
    check_head_bias(adapted)
    _init_lora_a(adapted)
    _prepare_dora(adapted, is_new=True)
    if settings.init == "pissa":
        init_pissa(adapted)
    return _with_fp32_training(adapted)


def _train_in_full(model: Any, settings: AdapterSettings) -> Any:
    model.requires_grad_(True)
    if parts := other_parts(model):
        for part in parts.values():
            part.requires_grad_(settings.vision == "tower" and part is vision_tower(model))
        for part in _trained_projectors(model, settings).values():
            part.requires_grad_(True)
        for parameter in model.base_model.parameters(recurse=False):  # such as the vector that ends a picture's row
            parameter.requires_grad_(settings.vision != "frozen")
    return model


def saved_reach(skeleton: Any, folder: Path) -> dict[str, Any]:
    """Returns what a saved adapter adapts, as fields of peft's config. The same settings may reach less today."""
    with explain_mismatch(skeleton, folder):
        config = read_adapter(skeleton, folder).config
    return {name: getattr(config, name) for name in _REACH}


def add_adapter_like(skeleton: Any, folder: Path) -> Any:
    """Returns the weightless model with an adapter of a saved one's shape."""
    with explain_mismatch(skeleton, folder), without_unused_bitsandbytes():
        config = read_adapter(skeleton, folder).config
        config.init_lora_weights, config.inference_mode = True, False
        adapted = get_peft_model(skeleton, config)
    check_continued_rows(adapted, folder)
    return adapted


def load_adapter(model: Any, folder: Path, *, dropout: float | None = None) -> Any:
    """Returns the model with a saved adapter. Giving its `dropout` makes it trainable."""
    with explain_mismatch(model, folder):
        saved = read_adapter(model, folder)
        if dropout is not None:
            saved.config.lora_dropout = dropout
        with _refusing_unmatched_keys(model, saved.config), without_unused_bitsandbytes():
            adapted = PeftModel.from_pretrained(
                model,
                str(folder),
                config=saved.config,
                is_trainable=dropout is not None,
                key_mapping=saved.renamed.key_mapping,
            )
    check_head_bias(adapted)
    _prepare_dora(adapted, is_new=False)
    return _with_fp32_training(adapted)


@contextmanager
def _refusing_unmatched_keys(model: nn.Module, config: Any) -> Iterator[None]:
    """Stands in for `strict_adapter_check`. peft 0.21 only warns of missing keys, and is silent on those left over."""

    def check(_: nn.Module, keys: Any) -> None:
        if keys.unexpected_keys and not config.is_prompt_learning:  # whose tensors are loaded another way
            raise ValueError(f"Found unexpected adapter keys: {keys.unexpected_keys}")

    with warnings.catch_warnings(), model.register_load_state_dict_post_hook(check):
        warnings.filterwarnings("error", ".*missing adapter keys")
        yield


@contextmanager
def explain_mismatch(model: Any, folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, OSError, TypeError, KeyError, SafetensorError, UserWarning) as error:
        raise mismatch_error(folder, model.name_or_path, " ".join(str(error).split())[:300]) from error


def mismatch_error(folder: Path, base: str, detail: str) -> UserError:
    return UserError(
        f"The adapter in {folder} doesn't fit {base}: it is damaged, or was made for another base. ({detail})"
    )


def set_dropout(model: nn.Module, active: bool) -> None:
    """Puts the model in the one mode that it trains and evaluates in, with adapter dropout on or off."""
    model.eval()
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.training = active
            module.lora_dropout.train(active)
        elif hasattr(module, "init_8bit_state"):
            module.train()  # in eval mode, 8-bit layers round their inputs too, which would shift a reference


def _lora_layers(model: nn.Module) -> Iterator[Any]:
    return (module for module in model.modules() if isinstance(module, LoraLayer))


def _init_lora_a(model: Any) -> None:
    """Draws A as peft does, but without rounding to the base's type, so that it is the same in any precision."""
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


def save_adapter(model: Any, base: BaseModel, folder: Path) -> None:
    # Added tokens' rows are in the adapter. The others never change, and peft would ask the Hub whether they have.
    tensors = get_peft_model_state_dict(model, plain_state(model), save_embedding_layers=False)
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = copy.copy(model.peft_config[ADAPTER])
    if isinstance(config.target_modules, set) and (other_parts(model) or stacked_experts(model)):
        # peft has shortened the names to endings, which on loading would also fit towers or experts.
        config.target_modules = set(model.targeted_module_names)
    for name, value in vars(config).items():
        if isinstance(value, set):
            setattr(config, name, sorted(value))  # so that equal runs write equal files
    config.base_model_name_or_path, config.revision, config.inference_mode = base.settings.name, base.revision, True
    config.save_pretrained(str(folder))


def lora_config(model: Any, settings: AdapterSettings, task_type: str | None) -> Any:
    in_full, has_lm_head = _full_modules(model, settings), model.get_output_embeddings() is not None
    full_names = list(in_full) if other_parts(model) else settings.full_modules
    ends = [model.get_input_embeddings(), model.get_output_embeddings()] if has_lm_head else []
    keeps_tie = any(end in in_full.values() for end in ends) and ends[0].weight is ends[1].weight
    # PiSSA is stored as an adapter of twice the rank, at the same scale.
    width = 2 if settings.init == "pissa" else 1
    alpha = settings.alpha * (math.sqrt(width) if settings.rslora else width)
    named, tensors = split_targets(model, settings)
    targets = DUMMY_TARGET_MODULES if settings.type == "head" else _targets(model, settings, named)
    parameters, ranks = tensor_options(model, settings, tensors)
    for name, rank in settings.ranks.items():
        adapted = (
            _linear_layers(model) if targets == "all-linear" else _matching_modules(model, targets, "adapter.targets")
        )
        if ending_in(adapted, [Renaming.of(model)(name)]):
            ranks[Renaming.of(model)(name)] = rank * width
        elif not any(names_tensor(name, tensor) for tensor in tensors):
            _matching_modules(model, [name], "adapter.ranks")
            raise UserError(f"adapter.ranks: '{name}' has no adapter. Name a layer that adapter.targets covers.")
    return LoraConfig(
        task_type=task_type,
        r=settings.rank * width,
        rank_pattern=ranks,
        lora_alpha=int(alpha) if float(alpha).is_integer() else alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        target_parameters=parameters or None,
        use_dora=settings.uses_dora,
        use_rslora=settings.rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        modules_to_save=[*full_names, *_trained_projectors(model, settings), *getattr(model, "head_names", ())] or None,
        ensure_weight_tying=keeps_tie,
        trainable_token_indices=rows_to_train(model, [*in_full.values(), *(ends if keeps_tie else ())]),
    )


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    """Returns the linear layers by name, without the heads."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not is_outside_body(model, name)
    }


def _matching_modules(model: Any, endings: Iterable[str], key: str) -> dict[str, nn.Module]:
    """Returns the modules whose names end so. An ending reaches a tower only if it fits nothing outside one."""
    found, modules, parts = dict[str, nn.Module](), dict(model.named_modules()), other_parts(model)
    for ending in map(Renaming.of(model), endings):
        matches = {name: module for name, module in modules.items() if f".{name}".endswith(f".{ending}")}
        if not matches:
            layers = (name for name, module in modules.items() if any(True for _ in module.parameters(recurse=False)))
            tensors = stacked_experts(model) if key == "adapter.targets" else {}
            choices = list(dict.fromkeys(name.rpartition(".")[2] for name in (*layers, *tensors)))
            hint = f" Did you mean '{match}'?" if (match := nearest(ending, choices)) else ""
            raise UserError(f"{key}: the model has no module '{ending}'.{hint} It has: {', '.join(choices)}.")
        found |= {name: module for name, module in matches.items() if not is_within(name, parts)} or matches
    return found


def _full_modules(model: Any, settings: AdapterSettings) -> dict[str, nn.Module]:
    modules = _matching_modules(model, settings.full_modules, "adapter.full_modules")
    inside = {inner for module in modules.values() for inner in module.modules()}
    inside -= {inner for module in projectors(model).values() for inner in module.modules()}  # spared when trained
    if settings.quantized_bits and (
        layer := next((n for n, each in quantisable_layers(model).items() if each in inside), None)
    ):
        raise UserError(f"adapter.full_modules: {layer} is quantised, so it can't train in full. Use lora or dora.")
    return modules


def _trained_projectors(model: Any, settings: AdapterSettings) -> dict[str, nn.Module]:
    return {} if settings.vision == "frozen" else projectors(model)


def _targets(model: Any, settings: AdapterSettings, named: str | list[str]) -> str | list[str]:
    """Returns peft's `target_modules`: full names, wherever shorter ones would reach too far."""
    parts, linear = other_parts(model), _linear_layers(model)
    adapted = [name for name, part in parts.items() if settings.vision == "tower" and part is vision_tower(model)]
    in_full = _trained_projectors(model, settings)
    in_tower = [name for name in linear if is_within(name, adapted) and not is_within(name, in_full)]
    has_experts = bool(stacked_experts(model))
    if isinstance(named, list):
        found = _matching_modules(model, named, "adapter.targets")
        return list(dict.fromkeys([*found, *in_tower])) if parts or has_experts else named
    bypassed, spared = bypassed_modules(model.config), [*parts, *routers(model)]
    names = [name for name in linear if not name.endswith(bypassed) and not is_within(name, spared)]
    if parts or has_experts or len(names) < len(linear) or model.get_output_embeddings() is None:
        if not names:
            raise UserError(
                "The model has no linear layers. Name adapter.targets, or set adapter.type to head or full."
            )
        return names + in_tower
    return "all-linear"
