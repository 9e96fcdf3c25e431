"""The base model's weights, plain or quantised."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, BitsAndBytesConfig

from tunecli.errors import UserError, first_line
from tunecli.models.base import BaseModel, explained
from tunecli.models.embeddings import fit_embeddings


def build_skeleton(base: BaseModel) -> Any:
    """The model without weights, to check names against and to count."""
    name, config = base.settings.name, base.config
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not base.settings.trust_remote_code:
        raise UserError(f"{name} is a {config.model_type} model, and this method needs a causal language model.")
    with explained(name, "model"), init_empty_weights():
        skeleton = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=base.settings.trust_remote_code
        )
    skeleton.tie_weights()
    fit_embeddings(skeleton, base)
    return skeleton


def bypassed_modules(config: Any) -> tuple[str, ...]:
    """Layers whose weights Mamba reads directly, so that neither an adapter nor quantisation works on them."""
    return ("dt_proj", "out_proj") if "mamba" in config.model_type or config.model_type == "falcon_h1" else ()


def load_weights(base: BaseModel, dtype: torch.dtype, device: torch.device, bits: int | None = None) -> Any:
    options = base.hub_options
    unquantised = [*bypassed_modules(base.config), "lm_head"] if bypassed_modules(base.config) else None
    if bits == 4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=unquantised,
        )
    elif bits == 8:
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=unquantised)
    if getattr(base.text_config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # sdpa can't cap scores
    name = base.settings.name
    try:
        with explained(name, "model"):
            model, report = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, device_map={"": device}, output_loading_info=True, **options
            )
    except SafetensorError as error:
        raise UserError(f"The weights of {name} are damaged ({first_line(error)}); fetch them again.") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} has no weights for {missing[0]} ({len(missing)} missing), so it would start at random."
        )
    fit_embeddings(model, base)
    for module in model.modules():
        # On CPUs with avx512_bf16, a forward pass in eval mode would repack the weights in place, for good, into a
        # form whose backward pass is wrong.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "init_8bit_state"):
            module.register_forward_pre_hook(_keep_8bit_scales)
    return model


def _keep_8bit_scales(layer: Any, _: Any) -> None:
    """On the CPU, peft's DoRA rebuilds the weight without its scales, and the next pass would adopt their absence."""
    if layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
