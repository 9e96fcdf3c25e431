"""The families that are exported as GGUF, with what llama.cpp wants of each."""

from typing import Any, ClassVar

import torch
from gguf import MODEL_ARCH
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunecli.export.llama_cpp.architecture import Architecture, Unsupported, swapped

_GELU = ("gelu_pytorch_tanh", "gelu_new")


class Llama(Architecture):
    kind = MODEL_ARCH.LLAMA
    scalings = (*Architecture.scalings, "llama3")
    has_biases = True

    def extra_tensors(self) -> dict[str, Tensor]:
        return _frequency_divisors(self) if self.scaling == "llama3" else {}

    def order(self, name: str, size: int, dim: int) -> Tensor | None:
        """transformers rotates a head's halves, and llama.cpp's Llama its neighbours."""
        is_rotated = dim == 0 and name.split(".")[-2] in ("q_proj", "k_proj")
        return swapped(size // self.head_size, 2, self.head_size // 2, 1) if is_rotated else None


class Qwen2(Architecture):
    kind = MODEL_ARCH.QWEN2
    has_biases = True

    def refusals(self) -> dict[str, Any]:
        return super().refusals() | {"Qwen2 with a head size of its own": self.has_own_head_size}


class Qwen3(Architecture):
    kind = MODEL_ARCH.QWEN3


class Qwen35(Architecture):
    kind = MODEL_ARCH.QWEN35
    rotates_part = True
    renamed = {".dt_bias": ".dt_proj.bias"}

    def refusals(self) -> dict[str, Any]:
        differ = self.config.linear_key_head_dim != self.config.linear_value_head_dim
        own = {"keys and values of different sizes": differ, "an irregular order of layers": not self.period}
        return super().refusals() | own

    def header(self) -> dict[str, Any]:
        config, sections = self.config, self.rope.get("mrope_section", [11, 11, 10])
        # llama.cpp doesn't rotate a frequency that no section reaches. On text, the sections make no other difference.
        if any(index >= 3 * sections[index % 3] for index in range(sum(sections))):
            sections = [self.rotated_size] * 3
        return super().header() | {
            "rope_dimension_sections": [*sections, 0],
            "full_attention_interval": self.period,
            "ssm_conv_kernel": config.linear_conv_kernel_dim,
            "ssm_state_size": config.linear_key_head_dim,
            "ssm_group_count": config.linear_num_key_heads,
            "ssm_time_step_rank": config.linear_num_value_heads,
            "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def order(self, name: str, size: int, dim: int) -> Tensor | None:
        """transformers keeps a key head's value heads together, and llama.cpp takes one of each key head's in turn."""
        layer = name.partition(".linear_attn.")[2].partition(".")[0]
        if layer in ("", "norm") or dim != (layer == "out_proj"):
            return None
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        start = 2 * keys * self.config.linear_key_head_dim if layer in ("in_proj_qkv", "conv1d") else 0  # of the values
        return torch.cat([torch.arange(start), start + swapped(1, keys, values // keys, (size - start) // values)])

    def shift(self, name: str) -> float:
        return float(name.endswith("norm.weight") and ".linear_attn." not in name)

    def convert(self, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        if name.endswith(".A_log"):
            tensor = tensor.neg().log() if back else tensor.exp().neg()
        return super().convert(name, tensor, back=back)


class Qwen35Moe(Qwen35):
    kind = MODEL_ARCH.QWEN35MOE
    renamed = Qwen35.renamed | {".gate_up_proj": ".gate_up_proj.weight", ".down_proj": ".down_proj.weight"}

    def header(self) -> dict[str, Any]:
        return super().header() | {
            "expert_count": self.config.num_experts,
            "expert_used_count": self.config.num_experts_per_tok,
            "expert_feed_forward_length": self.config.moe_intermediate_size,
            "expert_shared_feed_forward_length": self.config.shared_expert_intermediate_size,
        }


class Gemma(Architecture):
    kind = MODEL_ARCH.GEMMA
    activations = _GELU
    scalings: ClassVar[tuple[str, ...]] = ("default",)

    def shift(self, name: str) -> float:
        return float(name.endswith("norm.weight"))

    def tensor_name(self, name: str) -> str:
        if name == "lm_head.weight" and self.kind in (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2):
            raise Unsupported("Gemma or Gemma 2 with a head that differs from its embeddings")
        return super().tensor_name(name)


class Gemma2(Gemma):
    kind = MODEL_ARCH.GEMMA2
    has_window = True
    scaled, layers_of_27b = "q_proj.weight", 46

    def refusals(self) -> dict[str, Any]:
        caps = self.config.attn_logit_softcapping and self.config.final_logit_softcapping
        is_uncapped = self.kind == MODEL_ARCH.GEMMA2 and not caps
        return super().refusals() | {"an irregular order of layers": not self.period, "uncapped Gemma 2": is_uncapped}

    def header(self) -> dict[str, Any]:
        return super().header() | {
            "sliding_window": self.config.sliding_window,
            "sliding_window_pattern": self.period,
            "attn_logit_softcapping": self.config.attn_logit_softcapping,
            "final_logit_softcapping": self.config.final_logit_softcapping,
        }

    def scale(self, name: str) -> float:
        """llama.cpp has the published models' scales of attention built in. Any other goes into the queries."""
        config = self.config
        is_27b = config.num_hidden_layers == self.layers_of_27b
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
        return (assumed / config.query_pre_attn_scalar) ** 0.5 if name.endswith(self.scaled) else 1


class Gemma3(Gemma2):
    kind = MODEL_ARCH.GEMMA3
    scalings = ("default", "linear")
    scaled, layers_of_27b = "q_norm.weight", 62

    def refusals(self) -> dict[str, Any]:
        own = {"capped attention in Gemma 3": self.config.attn_logit_softcapping}
        return super().refusals() | own | _sliding_refusal(self.config)

    def header(self) -> dict[str, Any]:
        return super().header() | {"rope_freq_base_swa": float(_sliding_rope(self.config)["rope_theta"])}


class Gemma4(Architecture):
    kind = MODEL_ARCH.GEMMA4
    activations = _GELU
    scalings = ("default", "proportional")
    has_window = True
    renamed = {
        ".layer_scalar": ".layer_scalar.weight",
        ".gate_up_proj": ".gate_up_proj.weight",
        ".down_proj": ".down_proj.weight",
        ".router.scale": ".router.proj.scale",
        ".router.per_expert_scale": ".experts.down_proj.scale",
    }

    @property
    def head_size(self) -> int:
        return self.config.per_layer_config[self.config.num_hidden_layers - 1].head_dim  # the last has full attention

    @property
    def rotated_size(self) -> int:
        return self.head_size  # the frequencies that aren't used are divided away

    @property
    def key_heads(self) -> list[int]:
        return [self.config.per_layer_config[index].num_key_value_heads for index in range(len(self._slides))]

    @property
    def _slides(self) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.config.layer_types]

    def refusals(self) -> dict[str, Any]:
        config, shared = self.config, self.config.num_kv_shared_layers
        is_uneven = config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size
        return (
            super().refusals()
            | _sliding_refusal(config)
            | {
                "keys shared from other layers than the last two": shared
                and self._slides[:-shared][-2:] != [True, False],
                "embeddings for each layer that cover another vocabulary": is_uneven,
            }
        )

    def header(self) -> dict[str, Any]:
        config, slides = self.config, self._slides
        sliding_size = config.per_layer_config[slides.index(any(slides))].head_dim
        first_shared = len(slides) - config.num_kv_shared_layers
        wide = [config.use_double_wide_mlp and layer >= first_shared for layer in range(len(slides))]
        values = super().header() | dict.fromkeys(["key_length_swa", "value_length_swa"], sliding_size)
        if config.enable_moe_block:
            values["expert_count"], values["expert_used_count"] = config.num_experts, config.top_k_experts
            values["expert_feed_forward_length"] = config.moe_intermediate_size
        return values | {
            "feed_forward_length": [config.intermediate_size * (1 + is_wide) for is_wide in wide],
            "sliding_window": config.sliding_window,
            "sliding_window_pattern": slides,
            "rope_dimension_count_swa": sliding_size,
            "rope_freq_base_swa": float(_sliding_rope(config)["rope_theta"]),
            "shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "final_logit_softcapping": config.final_logit_softcapping or 0.0,
        }

    def takes_lora(self, name: str) -> bool:
        return "per_layer_model_projection" not in name and "embed_tokens_per_layer" not in name

    def extra_tensors(self) -> dict[str, Tensor]:
        if self.scaling == "default":
            return {"rope_freqs.weight": torch.ones(self.head_size // 2)}
        return _frequency_divisors(self, layer_type="full_attention")


class Phi2(Architecture):
    kind = MODEL_ARCH.PHI2
    activations = _GELU
    scalings = ("default",)
    rotates_part = True

    def refusals(self) -> dict[str, Any]:
        own = {"Phi with a head size of its own": self.has_own_head_size, "a tied Phi": self.config.tie_word_embeddings}
        return super().refusals() | own | {"Phi with norms on its queries and keys": self.config.qk_layernorm}

    def header(self) -> dict[str, Any]:
        return super().header() | {"layer_norm_eps": self.config.layer_norm_eps}


class Phi3(Architecture):
    kind = MODEL_ARCH.PHI3
    scalings = ("default", "longrope")
    rotates_part = True

    def refusals(self) -> dict[str, Any]:
        return super().refusals() | {"Phi with a head size of its own": self.has_own_head_size}

    def header(self) -> dict[str, Any]:
        if self.scaling == "default":
            return super().header()
        return super().header() | {
            "rope_scaling_orig_ctx_len": self.rope["original_max_position_embeddings"],
            "rope_scaling_attn_factors": ROPE_INIT_FUNCTIONS["longrope"](self.config)[1],
        }

    def extra_tensors(self) -> dict[str, Tensor]:
        lengths = ("long", "short") if self.scaling == "longrope" else ()
        return {f"rope_factors_{each}.weight": torch.tensor(self.rope[f"{each}_factor"]).float() for each in lengths}


_BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "phi": Phi2,
    "phi3": Phi3,
}


def find_architecture(config: Any) -> Architecture:
    """Returns the architecture of a model, or of a wrapper's language model."""
    text = config.get_text_config()
    if text.model_type not in _BY_MODEL_TYPE:
        known = ", ".join(name.removesuffix("_text") for name in _BY_MODEL_TYPE)
        raise Unsupported(f"{text.model_type.removesuffix('_text')} models, only {known}")
    return _BY_MODEL_TYPE[text.model_type](text)


def gguf_refusal(config: Any) -> str | None:
    """Returns what keeps a model with this config from being exported as GGUF, or None."""
    try:
        find_architecture(config)
    except Unsupported as reason:
        return str(reason)
    return None


def _frequency_divisors(architecture: Architecture, **options: str) -> dict[str, Tensor]:
    """Returns a rotary scaling as a divisor for each frequency."""
    size = architecture.head_size
    plain = architecture.rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    scaled = ROPE_INIT_FUNCTIONS[architecture.scaling](architecture.config, **options)[0]
    return {"rope_freqs.weight": (plain / scaled).clamp(max=1e30)}


def _sliding_rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters["sliding_attention"]


def _sliding_refusal(config: Any) -> dict[str, bool]:
    return {"rotary scaling in sliding layers": _sliding_rope(config).get("rope_type", "default") != "default"}
