"""Loads a base model's weights, plain or quantised."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig
from transformers.initialization import no_init_weights
from transformers.quantizers.base import get_keys_to_not_convert

from tunecli.errors import UserError, first_line
from tunecli.models.added_tokens import fit_embeddings
from tunecli.models.base import BaseModel
from tunecli.models.hub import explain_hub_errors
from tunecli.models.quantisation import dequantising_config, stored_options, stored_quantisation
from tunecli.models.structure import bypassed_modules, is_outside_body, is_within, is_wrapper, projectors
from tunecli.models.towers import drop_unused_towers, towers_like


def build_skeleton(base: BaseModel, *, whole: bool = False) -> Any:
    """Builds the model without weights, to check names against and to count parameters. `whole` keeps all towers."""
    name, config = base.settings.name, base.config
    base.check_supported()
    with explain_hub_errors(name, "model"), init_empty_weights(), no_init_weights():
        skeleton = base.auto_class.from_config(
            copy.deepcopy(config), trust_remote_code=base.settings.trust_remote_code, **_attention_options(base)
        )
        base.init_head(skeleton)
    skeleton.tie_weights()
    fit_embeddings(skeleton, base.config, base.added_ids)
    if not whole:
        drop_unused_towers(skeleton, base)
    return skeleton


def _attention_options(base: BaseModel) -> dict[str, str]:
    """Avoids sdpa where scores are capped, which it can't do. transformers 5.17 would take it, and drop the cap."""
    return {"attn_implementation": "eager"} if getattr(base.text_config, "attn_logit_softcapping", None) else {}


def unquantised_modules(skeleton: Any, trained_names: Iterable[str] = ()) -> list[str]:
    """Returns the modules of a whole skeleton to leave unquantised: heads, and projectors that train in full."""
    in_full = [name for name in trained_names if "lora_" not in name]
    trained = [projector for projector in projectors(skeleton) if any(is_within(name, [projector]) for name in in_full)]
    if skeleton.get_output_embeddings() is not None:
        heads = get_keys_to_not_convert(skeleton)  # transformers' default
    else:
        heads = [name for name, _ in skeleton.named_modules() if is_outside_body(skeleton, name)]
    return [*bypassed_modules(skeleton.config), *heads, *trained]


def load_weights(
    base: BaseModel,
    dtype: torch.dtype,
    device: torch.device,
    bits: int | None = None,
    *,
    mapped: bool = False,
    whole: bool = False,
) -> Any:
    """Loads the model, without the towers that it doesn't need unless it is to be `whole`.

    With `mapped`, tensors on the CPU may stay mapped from the files, for the caller to copy.
    """
    options, drops_towers = base.load_options, is_wrapper(base.config) and not whole
    unquantised = unquantised_modules(build_skeleton(base, whole=True), base.trained_names) if bits else None
    if stored_quantisation(base.config):
        options = stored_options(base, build_skeleton(base))
    elif bits == 4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=unquantised,
        )
    elif bits == 8:
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=unquantised)
    options |= _attention_options(base)
    name = base.settings.name
    try:
        with towers_like(build_skeleton(base)) if drops_towers else nullcontext(), explain_hub_errors(name, "model"):
            model, report = base.auto_class.from_pretrained(
                name, dtype=dtype, device_map={"": device}, output_loading_info=True, **options
            )
    except SafetensorError as error:
        raise UserError(f"The weights of {name} are damaged ({first_line(error)}); fetch them again.") from error
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    base.init_head(model, absent)
    if missing := sorted(key for key in absent if not is_outside_body(model, key)):
        raise UserError(
            f"{name} has no weights for {missing[0]} ({len(missing)} missing), so it would start at random."
        )
    fit_embeddings(model, base.config, base.added_ids)
    if stored_quantisation(base.config) and dequantising_config(base.config):
        for parameter in (each for each in model.parameters() if each.dtype == torch.bfloat16):
            parameter.data = parameter.data.to(dtype)  # transformers 5.17 expands MXFP4 to bf16 whatever is asked for
    if device.type == "cpu" and not mapped:
        _copy_out_of_files(model)
    for module in model.modules():
        # On CPUs with avx512_bf16, a forward pass in eval mode would repack the weights in place, for good, into a
        # form whose backward pass is wrong.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype = dtype  # a checkpoint that is stored in 4 bits names its own
        if hasattr(module, "init_8bit_state"):
            module.register_forward_pre_hook(_keep_8bit_scales)
    return model


def _copy_out_of_files(model: Any) -> None:
    """Copies mapped tensors, which would follow a rewritten file and keep all of its pages resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.untyped_storage().resizable():  # torch's own memory is
            tensor.data = tensor.data.clone()


def _keep_8bit_scales(layer: Any, _: Any) -> None:
    """Restores the scales that peft's DoRA drops on the CPU, before the next pass adopts their absence."""
    if layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
