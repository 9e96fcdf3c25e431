"""Runs an encoder's layers on texts that lie side by side in full rows, instead of one padded row for each.

Embeddings and heads still see the padded batch, so every model's own positions and pooling stay as they are.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.kernels.device import to_device
from tunecli.kernels.last_layer import gathered, scattered

_ROW = 96  # tokens; attention within a row this short costs little beside the linear layers


def layer_stack(backbone: nn.Module) -> nn.Module | None:
    """Returns the module that takes embeddings and a mask, in BERT and its kin."""
    return getattr(backbone, "encoder", None) or getattr(backbone, "transformer", None)


class Packing:
    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        longest = max(lengths)
        loads, places = [0] * math.ceil(sum(lengths) / max(longest, _ROW)), {}
        for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
            row = loads.index(min(loads))
            places[text] = row, loads[row]
            loads[row] += lengths[text]
        owners = np.full((len(loads), max(loads)), -1)
        sources, targets = np.zeros_like(owners), np.zeros((len(lengths), longest), np.int64)
        for text, (row, start) in places.items():
            tokens = np.arange(lengths[text])
            owners[row, start + tokens], sources[row, start + tokens] = text, text * longest + tokens
            targets[text, tokens] = row * owners.shape[1] + start + tokens
        tables = (to_device(each, device) for each in (owners, sources, targets))
        self._owners, self._sources, self._targets = tables

    @contextmanager
    def around(self, stack: nn.Module, *, skipped: float | None = None) -> Iterator[None]:
        """With `skipped`, the last layer works out each text's first token alone, and puts that for the others."""
        firsts, shape, fill = self._targets[:, 0], self._owners.shape, skipped or 0.0
        with ExitStack() as hooks:
            hooks.enter_context(stack.register_forward_pre_hook(self._pack, with_kwargs=True))
            hooks.enter_context(stack.register_forward_hook(self._unpack))
            for layer in () if skipped is None else _after_last_attention(stack):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: (gathered(given[0], firsts),)))
                hooks.enter_context(layer.register_forward_hook(lambda *each: scattered(each[2], firsts, shape, fill)))
            yield

    def _pack(self, _: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if len(inputs) > 1:
            raise ValueError("its layers take their mask in another form than BERT's")
        (hidden,) = inputs or [options.pop("hidden_states")]
        is_foreign = self._owners[:, None, :, None] != self._owners[:, None, None, :]
        mask = hidden.new_zeros(is_foreign.shape).masked_fill_(is_foreign, torch.finfo(hidden.dtype).min)
        return (_gather(hidden, self._sources),), options | {"attention_mask": mask}

    def _unpack(self, _: nn.Module, inputs: Any, output: Any) -> Any:
        output.last_hidden_state = _gather(output.last_hidden_state, self._targets)
        return output


def _after_last_attention(stack: nn.Module) -> list[nn.Module]:
    """Returns the last layer's linear layers, but for those of queries, keys and values, which come first."""
    last = next(child for child in stack.children() if isinstance(child, nn.ModuleList))[-1]
    linears = {name: module for name, module in last.named_modules() if hasattr(module, "in_features")}
    return [module for name, module in linears.items() if not any(name.startswith(f"{own}.") for own in linears)][3:]


def _gather(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1)
