"""Merges an adapter into its base with peft, holding the whole model in memory."""

import zlib
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from tunecli.errors import UserError, first_line
from tunecli.events import Events
from tunecli.export.rounding import rounded
from tunecli.export.source import Source
from tunecli.kernels.weights import dense_weight
from tunecli.models.adapters import load_adapter
from tunecli.models.saving import save_weights
from tunecli.models.stored import Shape
from tunecli.models.weights import load_weights

_CPU = torch.device("cpu")


class LoadedModel:
    def __init__(self, source: Source) -> None:
        base = load_dense_base(source, torch.float32)
        self._untouched = set(map(_checksum, base.parameters())) if source.adapter or not source.is_tuned else set()
        self._model = merge_in_memory(base, source)
        self.config, self._base = self._model.config, source.base
        self._tensors = dict(self._model.named_parameters())
        state = self._model.state_dict()
        self._buffers = {name: buffer for name, buffer in self._model.named_buffers() if name in state}
        self.shapes: dict[str, Shape] = {
            name: tuple(each.shape) for name, each in (self._tensors | self._buffers).items()
        }

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if name in self._buffers:
            return self._buffers[name]
        tensor = self._tensors[name].detach()
        return rounded(name, tensor, dtype, _checksum(tensor) not in self._untouched)

    def save(self, folder: Path, dtype: torch.dtype, events: Events) -> None:
        for name, parameter in self._tensors.items():
            parameter.data = self.read(name, dtype)
        save_weights(self._model, self._base, folder, dtype)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().numpy().data)


@torch.no_grad()
def load_dense_base(source: Source, dtype: torch.dtype) -> Any:
    """Loads the base as the adapter knows it, in plain layers.

    A quantised run merges into the dequantised weights, because its adapter has learnt to make up for their rounding.
    """
    model = load_weights(source.base, dtype, _CPU)
    if getattr(model, "hf_quantizer", None):
        try:
            model = model.dequantize(dtype)
        except NotImplementedError as error:
            raise UserError(
                f"{source.base.settings.name} is stored in a quantised form that can't be expanded. Name the "
                "unquantised model as the base."
            ) from error
        vars(model).pop("_weight_conversions", None)  # transformers 5.17 keeps the quantiser's, and then can't save
    elif source.bits:
        for name, module in load_weights(source.base, source.trained_in, _CPU, source.bits).named_modules():
            if isinstance(module, nn.Linear) and not module.weight.is_floating_point():
                target, weight = model.get_submodule(name), dense_weight(module, torch.float32)
                target.weight.copy_(weight if isinstance(target, nn.Linear) else weight.T)
    return model


@torch.no_grad()
def merge_in_memory(model: Any, source: Source) -> Any:
    """Returns the source's dense base with its adapter merged in by peft."""
    if source.adapter is None:
        return model
    adapted = load_adapter(model, source.adapter)
    if not hasattr(adapted, "merge_and_unload"):
        kind = adapted.active_peft_config.peft_type.value
        raise UserError(f"The adapter in {source.adapter} can't be merged: {kind} changes no weights.")
    if model.get_output_embeddings() is not None:
        _untie_adapted_embeddings(model)
    try:
        return adapted.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The adapter in {source.adapter} can't be merged: {first_line(error)}") from error


def _untie_adapted_embeddings(model: Any) -> None:
    """Unties the head from the embeddings if either has an adapter, since merging changes only that one."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    inner = [end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in ends]
    if inner != ends and inner[1] is not None and inner[0].weight is inner[1].weight:
        inner[1].weight = nn.Parameter(inner[1].weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
