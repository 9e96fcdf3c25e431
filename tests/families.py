"""Tiny random checkpoints of today's families, each of the class that its published checkpoints have."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 1024}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_FIXED_SIZE = _VISION | {"image_size": 32, "patch_size": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}


def _qwen(text, sections, **vision):
    vision |= {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, "mrope_interleaved": True}
    return {
        "text_config": _TEXT | text | {"rope_parameters": rope | {"partial_rotary_factor": sum(sections) / 8}},
        "vision_config": vision | {"patch_size": 4, "num_position_embeddings": 16},
        "image_token_id": "<image>",
        "video_token_id": "<video>",
        "vision_start_token_id": "<boi>",
        "vision_end_token_id": "<eoi>",
    }


def _gemma4(text, audio):
    text = _TEXT | _WINDOWED | {"global_head_dim": 32, "final_logit_softcapping": 2.0} | text
    vision = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 64}
    return {
        "text_config": text,
        "vision_config": vision | {"pooling_kernel_size": 2, "use_clipped_linears": True},
        "audio_config": audio,
        **{f"{name}_token_id": f"<{name}>" for name in ("image", "video", "audio", "boi", "eoi", "boa")},
        "eoa_token_index": "<eoa>",
    }


_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_HYBRID |= {"linear_value_head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_MARKS = {"image_token_index": "<image>", "boi_token_index": "<boi>", "eoi_token_index": "<eoi>"}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}

# By model type, unless one is given. A token in angle brackets stands for its id.
FAMILIES = {
    "qwen3_5": _qwen(_HYBRID, [2, 1, 1]),
    "qwen3_5_moe": _qwen(_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}, [2, 1, 1]),
    "qwen3_vl": _qwen({}, [4, 2, 2], deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": _qwen(_EXPERTS, [4, 2, 2], deepstack_visual_indexes=[0]),
    "gemma3": {
        "text_config": _TEXT | _WINDOWED | {"query_pre_attn_scalar": 16},
        "vision_config": _FIXED_SIZE | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        **_MARKS,
    },
    "gemma4": _gemma4(
        {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
        _AUDIO | {"subsampling_conv_channels": [8, 4]},
    ),
    "gemma4_moe": {"model_type": "gemma4"}
    | _gemma4(
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        None,
    ),
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _FIXED_SIZE | {"model_type": "pixtral"},
        "image_token_index": "<image>",
        "tie_word_embeddings": False,
    },
    "llama4": {
        "text_config": _TEXT
        | {"intermediate_size_mlp": 64, "num_local_experts": 4, "interleave_moe_layer_step": 2}
        | {"no_rope_layers": [1, 0], "attention_chunk_size": 8, "floor_scale": 4},
        "vision_config": _FIXED_SIZE
        | {"intermediate_size": 64, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        **_MARKS,
    },
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _FIXED_SIZE | {"model_type": "clip_vision_model"},
        "image_token_index": "<image>",
        "image_seq_length": 16,
    },
    "smolvlm": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _FIXED_SIZE,
        "image_token_id": "<image>",
        "pad_token_id": None,
    },
    "gpt_oss": _TEXT | _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 2**17},
    "qwen3_moe": _TEXT | _EXPERTS,
    "phi3": _TEXT | {"original_max_position_embeddings": 1024},
    "lfm2": _TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}
WRAPPERS = [name for name, settings in FAMILIES.items() if "text_config" in settings]


def own_class(config):
    """The auto class that loads a checkpoint as what it is."""
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def make(name, folder, tokenizer=None, **overrides):
    """Saves a model and its tokenizer, and returns the folder.

    `overrides` are config values, and those for `text_config` or `vision_config` are merged into the family's. The
    tokens that the config names, such as `<image>`, are added to the tokenizer unless their ids are overridden.
    """
    tokenizer, settings = tokenizer or tiny.make_tokenizer(), copy.deepcopy(FAMILIES[name])
    for key, value in overrides.items():
        settings[key] = settings[key] | value if isinstance(value, dict) and settings.get(key) else value
    for key, value in settings.items():
        if isinstance(value, str) and value.startswith("<"):
            tokenizer.add_tokens([value], special_tokens=True)
            settings[key] = tokenizer.convert_tokens_to_ids(value)
    defaults = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    defaults |= {"vocab_size": len(tokenizer), "initializer_range": 0.1}
    if name.startswith("gemma4"):
        defaults["vocab_size_per_layer_input"] = len(tokenizer)
    text = settings.get("text_config", settings)
    text |= defaults | text
    if "vision_config" in settings:
        settings["vision_config"].setdefault("initializer_range", 0.1)
    config = AutoConfig.for_model(settings.pop("model_type", name), **settings)
    torch.manual_seed(0)
    model = own_class(config).from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # zeros and ones would hide a mistake in handling them
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name.startswith("qwen3_5"):  # a head for speculative decoding, which transformers doesn't load
        file = Path(folder, "model.safetensors")
        extra = {"mtp.fc.weight": torch.randn(32, 64), "mtp.norm.weight": torch.randn(32)}
        save_file({key: value.clone() for key, value in load_file(file).items()} | extra, file, {"format": "pt"})
    return Path(folder)
