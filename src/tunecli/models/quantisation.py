"""Decides what becomes of a checkpoint that is stored quantised: it is kept so, dequantised, or refused."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

from tunecli.config import Config
from tunecli.errors import UserError, first_line
from tunecli.models.base import BaseModel
from tunecli.models.hub import hub_options
from tunecli.models.structure import is_in_head, is_outside_body, unadapted_name, unwrapped

_USE_ORIGINAL = "Name the unquantised model in model.name."


def stored_quantisation(config: Any) -> dict[str, Any]:
    """Returns the `quantization_config` in a model's config, or nothing."""
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def dequantising_config(config: Any) -> Any:
    """Returns the `quantization_config` that loads plain weights, or None if the stored kind has no such option.

    Left to itself, transformers keeps MXFP4 and FP8 on a GPU that can run them, where they aren't fit for training.
    """
    try:
        options = AutoQuantizationConfig.from_dict(stored_quantisation(config) | {"dequantize": True})
    except (ValueError, TypeError, ImportError):
        return None
    loading = options.get_loading_attributes() if hasattr(options, "get_loading_attributes") else {}
    return options if loading.get("dequantize") else None


def stored_bits(config: Any) -> int | None:
    """Returns the bits of the linear layers that are stored quantised and stay so."""
    if not (stored := stored_quantisation(config)) or dequantising_config(config):
        return None
    return 4 if stored.get("load_in_4bit") else stored.get("bits") or 8


def stored_options(base: BaseModel, skeleton: Any) -> dict[str, Any]:
    """Returns the options for `from_pretrained` of a checkpoint that is stored quantised."""
    if dequantising := dequantising_config(base.config):
        return base.load_options | {"quantization_config": dequantising}
    stored = stored_quantisation(base.config)
    heads = [name for name, _ in skeleton.named_modules() if is_in_head(skeleton, name)]
    if not (heads and _is_bitsandbytes(stored)):
        return base.load_options
    # A new head isn't among the layers that the checkpoint spares, and only its own config is asked for those.
    config, others = AutoConfig.from_pretrained(base.settings.name, return_unused_kwargs=True, **base.load_options)
    spared = stored.get("llm_int8_skip_modules") or []
    config.quantization_config = stored | {"llm_int8_skip_modules": [*spared, *heads]}
    return others | hub_options(base.settings) | {"config": config}


def _is_bitsandbytes(stored: dict[str, Any]) -> bool:
    return bool(stored.get("load_in_4bit") or stored.get("load_in_8bit"))


def quantisable_layers(model: Any) -> dict[str, Any]:
    """Returns the layers that bitsandbytes can replace: not the heads, adapters, or subclasses such as a router."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    in_head = set(head.modules() if head is not None else ())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module not in in_head and "lora_" not in name
        if not is_outside_body(model, name)
    }


def quantisable_weights(skeleton: Any, config: Any) -> dict[str, Tensor]:
    """Returns the weights that are stored quantised or, in any other checkpoint, those that could be, by layer."""
    spared = stored_quantisation(config).get("llm_int8_skip_modules")
    layers = quantisable_layers(unwrapped(skeleton)).items()
    return {name: layer.weight for name, layer in layers if should_convert_module(unadapted_name(name), spared)}


def check_stored_quantisation(base: BaseModel, skeleton: Any, config: Config) -> Iterator[str]:
    """Refuses a run that can't train on the checkpoint as it is stored, and yields what its user should know."""
    if not (stored := stored_quantisation(base.config)):
        return
    adapter, bits = config.adapter, stored_bits(base.config)
    is_bitsandbytes = _is_bitsandbytes(stored)
    kind = f"bitsandbytes' {bits} bits" if is_bitsandbytes else stored.get("quant_method", "a quantised form")
    is_stored = f"{base.settings.name} is stored in {kind}"
    try:
        quantiser = AutoHfQuantizer.from_config(dequantising_config(base.config) or stored, pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except (ValueError, TypeError, ImportError, RuntimeError, NotImplementedError) as error:
        reason = first_line(error).partition(" - supported types")[0]
        raise UserError(f"{is_stored}, which can't be loaded for training ({reason}). {_USE_ORIGINAL}") from error
    if bits and not quantiser.is_trainable:
        raise UserError(f"{is_stored}, which can be neither trained nor dequantised. {_USE_ORIGINAL}")
    # transformers splits some families' stacked experts into layers, so the model wouldn't be the one that was planned.
    splits = (MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {}) for module in skeleton.modules())
    if any(quantiser.quantization_config.quant_method in each.get("quantization_methods", ()) for each in splits):
        raise UserError(f"{is_stored}, in which this family's experts can't be trained on. {_USE_ORIGINAL}")
    if adapter.quantized_bits and not is_bitsandbytes:
        raise UserError(
            f"{config.where('adapter', 'type')}: {is_stored}, which {adapter.type} can't quantise again. Use "
            f"adapter.type: {adapter.type[1:]}, or an unquantised model."
        )
    trained = (name for name, weight in quantisable_weights(skeleton, base.config).items() if weight.requires_grad)
    if bits and (layer := next(trained, None)):
        raise UserError(
            f"{is_stored}, so {unadapted_name(layer)} can take an adapter, but can't train in full. {_USE_ORIGINAL}"
        )
    if bits and config.train.shard:
        raise UserError(f"{config.where('train', 'shard')}: {is_stored}, and can't be sharded. Remove train.shard.")
    if not bits:
        yield f"{is_stored}. It is dequantised for training, and so takes more memory than its files do."
    elif adapter.quantized_bits not in (None, bits):
        yield f"{is_stored}, and is trained so, although adapter.bits is {adapter.bits}."
