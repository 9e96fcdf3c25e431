"""Translates a model's hyperparameters and tensors into llama.cpp's terms."""

from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


class Unsupported(Exception):
    """Raised for what GGUF export doesn't cover, which the message names."""


class Architecture:
    def __init__(self, config: Any) -> None:
        if config.model_type not in _ARCHITECTURES:
            raise Unsupported(f"{config.model_type} models, only {', '.join(_ARCHITECTURES)}")
        kind = _ARCHITECTURES[config.model_type]
        self.name: str = gguf.MODEL_ARCH_NAMES[kind]
        self._config, self._rope = config, config.rope_parameters
        self._names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._scaling = self._rope.get("rope_type", "default")
        self._check()

    def _check(self) -> None:
        """Refuses the settings that llama.cpp would ignore."""
        config, rope = self._config, self._rope
        scalings = ("default", "linear", "yarn", *(["llama3"] if self.name == "llama" else []))
        is_custom_yarn = any(rope.get(key) not in (None, usual) for key, usual in _YARN_DEFAULTS.items())
        refused = {
            f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
            f"{self._scaling} rotary scaling": self._scaling not in scalings,
            "YaRN with settings of its own": self._scaling == "yarn" and is_custom_yarn,
            "partial rotary embeddings": rope.get("partial_rotary_factor", 1) != 1,
            "Qwen3 with attention biases": self.name == "qwen3" and config.attention_bias,
            "Qwen2 with a head size of its own": self.name == "qwen2"
            and self._head_size * config.num_attention_heads != config.hidden_size,
        }
        if reason := next((reason for reason, applies in refused.items() if applies), None):
            raise Unsupported(reason)

    @property
    def ignored_window(self) -> int | None:
        """Returns the model's sliding window, which llama.cpp ignores for these architectures."""
        window = getattr(self._config, "sliding_window", None)
        slides = "sliding_attention" in (getattr(self._config, "layer_types", None) or ["sliding_attention"])
        return window if window and slides and window < self._config.max_position_embeddings else None

    def describe(self, writer: Any) -> None:
        config, rope = self._config, self._rope
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if self._scaling in ("linear", "yarn"):
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._scaling))
            writer.add_rope_scaling_factor(float(rope["factor"] or config.max_position_embeddings / original))
            if self._scaling == "yarn":
                writer.add_rope_scaling_orig_ctx_len(original)

    def extra_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that only GGUF has: Llama 3's scaling, as a divisor for each rotary frequency."""
        if self._scaling != "llama3":
            return {}
        plain = self._rope["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](self._config)[0]}

    def tensor_name(self, name: str) -> str:
        if not (known := self._names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise Unsupported(f"a model with the tensor {name}")
        return known

    def permute(self, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        """Reorders query and key rows: transformers rotates a head's halves, and llama.cpp's Llama neighbours."""
        if self.name != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return tensor
        half = self._head_size // 2
        return tensor.unflatten(0, (-1, half, 2) if back else (-1, 2, half)).transpose(1, 2).flatten(0, 2)
