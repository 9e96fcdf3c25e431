"""The base model's weights, plain or quantised."""

import copy
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig

from tunecli.errors import UserError, first_line
from tunecli.models.base import BaseModel
from tunecli.models.embeddings import fit_embeddings
from tunecli.models.heads import fit_head, is_in_head
from tunecli.models.hub import explained

# For each task, transformers' class for it, and what the user is to choose instead of a model that has none.
_CLASSES = {
    "generate": ("AutoModelForCausalLM", "a causal language model"),
    "classify": ("AutoModelForSequenceClassification", "a text encoder or decoder, such as BERT or Llama"),
    "embed": ("AutoModel", "a text encoder or decoder, such as BERT or Llama"),
    "classify-image": ("AutoModelForImageClassification", "an image model, such as ViT or DINOv2"),
}


def build_skeleton(base: BaseModel) -> Any:
    """The model without weights, to check names against and to count."""
    name, config = base.settings.name, base.config
    is_known = type(config) in _class_for(base)._model_mapping or base.settings.trust_remote_code
    if not is_known or (config.is_encoder_decoder and base.pooling):
        raise UserError(f"{name} is a {config.model_type} model, and this method needs {_CLASSES[base.task.name][1]}.")
    with explained(name, "model"), init_empty_weights():
        skeleton = _class_for(base).from_config(
            copy.deepcopy(config), trust_remote_code=base.settings.trust_remote_code
        )
        fit_head(skeleton, base)
    skeleton.tie_weights()
    fit_embeddings(skeleton, base)
    return skeleton


def _class_for(base: BaseModel) -> Any:
    return getattr(transformers, _CLASSES["embed" if base.task.pooled else base.task.name][0])


def unquantised_modules(skeleton: Any) -> list[str] | None:
    """None leaves it to transformers, which spares a language model's head."""
    bypassed = list(bypassed_modules(skeleton.config))
    if skeleton.get_output_embeddings() is not None:
        return [*bypassed, "lm_head"] if bypassed else None
    return bypassed + [name for name, _ in skeleton.named_modules() if is_outside_body(skeleton, name)]


def is_outside_body(model: Any, name: str) -> bool:
    """A head, or the pooler that an embedding model carries along unused."""
    return is_in_head(model, name) or "pooler" in name.split(".")


def bypassed_modules(config: Any) -> tuple[str, ...]:
    """Layers whose weights Mamba reads directly, so that neither an adapter nor quantisation works on them."""
    return ("dt_proj", "out_proj") if "mamba" in config.model_type or config.model_type == "falcon_h1" else ()


def load_weights(
    base: BaseModel, dtype: torch.dtype, device: torch.device, bits: int | None = None, *, mapped: bool = False
) -> Any:
    """With `mapped`, tensors on the CPU may stay mapped from the files, and the caller must copy them."""
    options = base.hub_options | base.head_settings | {"ignore_mismatched_sizes": base.task.has_head}
    unquantised = unquantised_modules(build_skeleton(base)) if bits else None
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
            model, report = _class_for(base).from_pretrained(
                name, dtype=dtype, device_map={"": device}, output_loading_info=True, **options
            )
    except SafetensorError as error:
        raise UserError(f"The weights of {name} are damaged ({first_line(error)}); fetch them again.") from error
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    fit_head(model, base, absent)
    if missing := sorted(key for key in absent if not is_outside_body(model, key)):
        raise UserError(
            f"{name} has no weights for {missing[0]} ({len(missing)} missing), so it would start at random."
        )
    fit_embeddings(model, base)
    if device.type == "cpu" and not mapped:
        _copy_out_of_files(model)
    for module in model.modules():
        # On CPUs with avx512_bf16, a forward pass in eval mode would repack the weights in place, for good, into a
        # form whose backward pass is wrong.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "init_8bit_state"):
            module.register_forward_pre_hook(_keep_8bit_scales)
    return model


def _copy_out_of_files(model: Any) -> None:
    """A mapped tensor would follow its file if that were rewritten, and keeps all the file's pages resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.untyped_storage().resizable():  # torch's own memory is
            tensor.data = tensor.data.clone()


def _keep_8bit_scales(layer: Any, _: Any) -> None:
    """On the CPU, peft's DoRA rebuilds the weight without its scales, and the next pass would adopt their absence."""
    if layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
