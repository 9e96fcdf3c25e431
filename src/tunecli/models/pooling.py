"""Pools token vectors into one for each text, and reads and writes sentence-transformers' files that say how."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from tunecli.config.schema import ModelSettings
from tunecli.data.tokenize.text_encoder import TextFormat
from tunecli.errors import UserError
from tunecli.models.hub import find_file, read_json

_MODULES, _TRANSFORMER, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
# Each pooling, and the key that turns it on in the files' older form, which every version reads.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Dense:
    """A layer after the pooling."""

    weight: Tensor
    bias: Tensor | None
    activation: str = "Identity"  # a class of torch.nn

    def __call__(self, vectors: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(vectors)
        return getattr(nn, self.activation)()(nn.functional.linear(vectors, self.weight.to(vectors), bias))


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    dense: tuple[Dense, ...] = ()
    normalises: bool = False
    text_format: TextFormat = field(default_factory=TextFormat)
    max_length: int | None = None
    similarity: str = "cosine"
    has_template: bool = False  # whether sentence-transformers puts each text in the model's chat template

    def __call__(self, hidden: Tensor, pooled: Tensor) -> Tensor:
        """Pools right-padded [texts, tokens, width] to [texts, width]. `pooled` marks the tokens that count."""
        vectors = torch.cat([_pool(mode, hidden.float(), pooled.float()) for mode in self.modes], -1)
        with torch.autocast(hidden.device.type, enabled=False):
            for layer in self.dense:
                vectors = layer(vectors)
        return nn.functional.normalize(vectors, dim=-1) if self.normalises else vectors


def _pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    places = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        index = (mask if mode == "cls" else mask * places).argmax(1)
        return hidden.gather(1, index[:, None, None].expand(-1, 1, hidden.shape[-1]))[:, 0]
    weights = mask * places if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True)
    return (hidden * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def read_pooling(model: ModelSettings) -> Pooling | None:
    """Reads a model's pooling, or returns None if sentence-transformers didn't save the model."""
    if not (modules := read_json(model, _MODULES)):
        return None
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    tail = kinds[2:-1] if kinds[-1] == "Normalize" else kinds[2:]
    if modules[0]["path"]:
        raise UserError(
            f"{model.name} keeps its model in a subfolder. Save it again with today's sentence-transformers."
        )
    if kinds[:2] != ["Transformer", "Pooling"] or set(tail) - {"Dense"}:
        raise UserError(
            f"{model.name} is made of {', '.join(kinds)}. Choose a model of a Transformer, a Pooling, and perhaps "
            "Dense layers and a Normalize."
        )
    pooling = read_json(model, f"{modules[1]['path']}/config.json") or {}
    transformer, prompts = read_json(model, _TRANSFORMER) or {}, read_json(model, _PROMPTS) or {}
    modes = pooling.get("pooling_mode") or [mode for mode, key in _SWITCHES.items() if pooling.get(key)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not modes or set(modes) - _SWITCHES.keys():
        raise UserError(f"{model.name} has an unknown pooling in {modules[1]['path']}/config.json.")
    return Pooling(
        modes,
        tuple(_read_dense(model, module["path"]) for module in modules[2 : 2 + len(tail)]),
        kinds[-1] == "Normalize",
        TextFormat(
            prompts.get("prompts") or {},
            prompts.get("default_prompt_name"),
            pooling.get("include_prompt", True),
            transformer.get("do_lower_case", False),
        ),
        transformer.get("max_seq_length"),
        prompts.get("similarity_fn_name") or "cosine",
        "message" in (transformer.get("modality_config") or ()),
    )


def _read_dense(model: ModelSettings, folder: str) -> Dense:
    config = read_json(model, f"{folder}/config.json") or {}
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    path = find_file(model, f"{folder}/model.safetensors") or find_file(model, f"{folder}/pytorch_model.bin")
    if path is None or not hasattr(nn, activation) or config.get("use_residual"):
        raise UserError(f"The layer {folder} of {model.name} has no weights, or is more than a plain Dense layer.")
    tensors = load_state_dict(str(path))
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation)


def write_pooling(pooling: Pooling, width: int, max_length: int, folder: Path) -> None:
    """Writes sentence-transformers' files for the pooling. `width` is that of a token's vector."""
    text_format, kinds = pooling.text_format, ["Pooling", *["Dense"] * len(pooling.dense)]
    kinds += ["Normalize"] * pooling.normalises
    modules = [("", "Transformer"), *((f"{number}_{kind}", kind) for number, kind in enumerate(kinds, start=1))]
    switches: dict[str, Any] = {key: mode in pooling.modes for mode, key in _SWITCHES.items()}
    if list(pooling.modes) != [mode for mode in _SWITCHES if mode in pooling.modes]:  # an order that those can't say
        switches = {"pooling_mode": pooling.modes}
    files: dict[str, Mapping[str, Any] | list[Any]] = {
        _MODULES: [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(modules)
        ],
        _TRANSFORMER: {"max_seq_length": max_length, "do_lower_case": text_format.lower_case},
        _PROMPTS: {
            "prompts": text_format.prompts,
            "default_prompt_name": text_format.default_prompt,
            "similarity_fn_name": pooling.similarity,
        },
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            **switches,
            "include_prompt": text_format.pools_prompt,
        },
    }
    for (path, _), layer in zip(modules[2:], pooling.dense, strict=False):
        outputs, inputs = layer.weight.shape
        files[f"{path}/config.json"] = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": layer.bias is not None,
            "activation_function": f"{getattr(nn, layer.activation).__module__}.{layer.activation}",
        }
        tensors = {"linear.weight": layer.weight, "linear.bias": layer.bias}
        (folder / path).mkdir()
        save_file(
            {name: tensor.detach().cpu().clone() for name, tensor in tensors.items() if tensor is not None},
            folder / path / "model.safetensors",
        )
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
