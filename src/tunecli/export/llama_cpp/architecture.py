"""Translates a language model's hyperparameters and tensors into llama.cpp's terms, as far as families agree."""

from typing import Any, ClassVar

import gguf
import torch
from torch import Tensor

from tunecli.models.structure import language_model

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


class Unsupported(Exception):
    """Raised for what GGUF export doesn't cover, which the message names."""


class Architecture:
    """The tensors' names are those of a model for text alone; see `text_names`."""

    kind: ClassVar[Any]
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    scalings: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    rotates_part: ClassVar[bool] = False  # whether llama.cpp can leave a part of each head unrotated
    has_biases: ClassVar[bool] = False  # whether llama.cpp adds those of attention
    has_window: ClassVar[bool] = False  # whether llama.cpp applies a sliding window
    renamed: ClassVar[dict[str, str]] = {}  # the ends of names that gguf's table knows in another form

    def __init__(self, config: Any) -> None:
        self.name: str = gguf.MODEL_ARCH_NAMES[self.kind]
        self.config, self.rope = config, config.rope_parameters.get("full_attention", config.rope_parameters)
        self.scaling = self.rope.get("rope_type", "default")
        self._names = gguf.get_tensor_name_map(self.kind, config.num_hidden_layers)
        if reason := next((reason for reason, applies in self.refusals().items() if applies), None):
            raise Unsupported(reason)

    @property
    def head_size(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def rotated_size(self) -> int:
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def has_own_head_size(self) -> bool:
        return self.head_size * self.config.num_attention_heads != self.config.hidden_size

    @property
    def period(self) -> int | None:
        """Returns n if every nth layer has full attention and no other does, the only order that llama.cpp takes."""
        is_full = [kind == "full_attention" for kind in self.config.layer_types]
        period = [*is_full, True].index(True) + 1
        return period if is_full == [(index + 1) % period == 0 for index in range(len(is_full))] else None

    @property
    def ignored_window(self) -> int | None:
        """Returns the model's sliding window, if llama.cpp ignores it."""
        window = None if self.has_window else getattr(self.config, "sliding_window", None)
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        return window if window and slides and window < self.config.max_position_embeddings else None

    def refusals(self) -> dict[str, Any]:
        """Returns the settings that llama.cpp would ignore, each with whether the model has it."""
        activation = getattr(self.config, "hidden_activation", None) or self.config.hidden_act
        is_custom_yarn = any(self.rope.get(key) not in (None, usual) for key, usual in _YARN_DEFAULTS.items())
        return {
            f"the activation {activation}": activation not in self.activations,
            f"{self.scaling} rotary scaling": self.scaling not in self.scalings,
            "YaRN with settings of its own": self.scaling == "yarn" and is_custom_yarn,
            "partial rotary embeddings": not self.rotates_part and self.rotated_size != self.head_size,
            "attention biases in this family": getattr(self.config, "attention_bias", False) and not self.has_biases,
            "attention in both directions": getattr(self.config, "use_bidirectional_attention", None) in (True, "all"),
        }

    def header(self) -> dict[str, Any]:
        """Returns the hyperparameters, each by what follows `add_` in the name of its method of `GGUFWriter`."""
        config, rope = self.config, self.rope
        values = {
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", None),
            "block_count": config.num_hidden_layers,
            "head_count": config.num_attention_heads,
            "head_count_kv": self.key_heads,
            "key_length": self.head_size,
            "value_length": self.head_size,
            "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None),
            "vocab_size": config.vocab_size,
            "rope_dimension_count": self.rotated_size,
            "rope_freq_base": float(rope["rope_theta"]),
        }
        if self.scaling in ("linear", "yarn"):
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            values["rope_scaling_type"] = gguf.RopeScalingType(self.scaling)
            values["rope_scaling_factor"] = float(rope["factor"] or config.max_position_embeddings / original)
            values["rope_scaling_orig_ctx_len"] = original if self.scaling == "yarn" else None
        return values

    @property
    def key_heads(self) -> int | list[int]:
        return self.config.num_key_value_heads

    def extra_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that only GGUF has."""
        return {}

    def tensor_name(self, name: str) -> str:
        usual = next((name.removesuffix(end) + new for end, new in self.renamed.items() if name.endswith(end)), name)
        if not (known := self._names.get_name(usual, try_suffixes=(".weight", ".bias", ".scale"))):
            raise Unsupported(f"a model with the tensor {name}")
        return known

    def takes_lora(self, name: str) -> bool:
        """Tells whether llama.cpp applies an adapter to the tensor. It loads one for the others too, and ignores it."""
        return True

    def order(self, name: str, size: int, dim: int) -> Tensor | None:
        """Returns the order in which llama.cpp wants a tensor's `size` rows (`dim` 0) or columns, if another."""
        return None

    def scale(self, name: str) -> float:
        return 1

    def shift(self, name: str) -> float:
        """Returns 1 for a norm that multiplies by one plus its weight."""
        return 0

    def convert(self, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        """Returns the tensor's values as llama.cpp wants them, or with `back` as transformers does."""
        for dim in range(min(tensor.ndim, 2)):
            tensor = self.reorder(name, tensor, dim, back=back)
        if (shift := self.shift(name)) or self.scale(name) != 1:
            return tensor.float() / self.scale(name) - shift if back else (tensor.float() + shift) * self.scale(name)
        return tensor

    def reorder(self, name: str, tensor: Tensor, dim: int, *, back: bool = False) -> Tensor:
        order = self.order(name, tensor.shape[dim], dim)
        return tensor if order is None else tensor.index_select(dim, order.argsort() if back else order)


def text_names(skeleton: Any) -> dict[str, str]:
    """Maps the names of the language model's and the head's tensors to those in a model for text alone."""
    paths = {module: name for name, module in skeleton.named_modules()}
    prefixes = {
        f"{paths[language_model(skeleton)]}.": "model.",
        f"{paths[skeleton.get_output_embeddings()]}.": "lm_head.",
    }
    return {
        name: new + name.removeprefix(old)
        for name in skeleton.state_dict()
        for old, new in prefixes.items()
        if name.startswith(old)
    }


def swapped(*sizes: int) -> Tensor:
    """Returns the order that swaps the second and third of four nested sizes."""
    return torch.arange(torch.Size(sizes).numel()).view(sizes).transpose(1, 2).flatten()
