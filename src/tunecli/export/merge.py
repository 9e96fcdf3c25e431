"""Folds an adapter into its base."""

from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from tunecli.fast.weights import dense_weight
from tunecli.models.adapters import load_adapter
from tunecli.models.base import BaseModel
from tunecli.models.loading import load_weights

_CPU = torch.device("cpu")


@torch.no_grad()
def merge_in_memory(base: BaseModel, adapter: Path, bits: int | None, trained_in: torch.dtype) -> Any:
    """The merged model in fp32.

    A quantised run merges into the dequantised weights, because its adapter has learnt to make up for their rounding.
    """
    model = load_weights(base, torch.float32, _CPU)
    if bits:
        for name, module in load_weights(base, trained_in, _CPU, bits).named_modules():
            if isinstance(module, nn.Linear) and not module.weight.is_floating_point():
                target, weight = model.get_submodule(name), dense_weight(module, torch.float32)
                target.weight.copy_(weight if isinstance(target, nn.Linear) else weight.T)
    adapted = load_adapter(model, adapter)
    _untie_adapted_embeddings(model)
    return adapted.merge_and_unload(safe_merge=True)


def _untie_adapted_embeddings(model: Any) -> None:
    """An adapter on the head or the embeddings changes one of them, so they can't go on sharing a tensor."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    inner = [end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in ends]
    if inner != ends and inner[0].weight is inner[1].weight:
        inner[1].weight = nn.Parameter(inner[1].weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
