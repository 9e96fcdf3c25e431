"""Writes a LoRA as the GGUF file that llama.cpp's `--lora` applies to its base, and reads it back."""

from pathlib import Path
from typing import Any

import torch
from gguf import GGUFType, Keys
from torch import Tensor

from tunecli.export.deltas import Deltas, LowRank
from tunecli.export.llama_cpp.architecture import text_names
from tunecli.export.llama_cpp.families import find_architecture
from tunecli.export.llama_cpp.file import GgufFile, read_gguf
from tunecli.models.stored import NotStreamable, tied_names
from tunecli.runs.folder import RunFolder

_EMBEDDINGS = "token_embd.weight"


class Inexpressible(Exception):
    """Raised for a part of an adapter that llama.cpp's LoRA has no place for, which the message names."""


class GgufLora:
    def __init__(self, skeleton: Any, folder: Path) -> None:
        """The skeleton is used up."""
        self._architecture = find_architecture(skeleton.config)
        self._names, self._ties = text_names(skeleton), tied_names(skeleton)
        self._alpha = float(RunFolder(folder).read_adapter_config().get("lora_alpha") or 1)
        try:
            deltas = Deltas(skeleton, folder)
        except NotStreamable as reason:
            raise Inexpressible(f"this adapter, since {reason}") from None
        if deltas.replacements:
            raise Inexpressible(f"modules or biases that are trained in full, such as {min(deltas.replacements)}")
        self._updates = {name: self._plain_update(name, steps) for name, steps in deltas.steps.items()}

    def file(self, title: str) -> GgufFile:
        """llama.cpp scales every update by one alpha over its rank, so what differs from that goes into B."""
        architecture = self._architecture
        file = GgufFile(architecture, {"type": GGUFType.ADAPTER, "name": title})
        file.writer.add_string(Keys.Adapter.TYPE, "lora")
        file.writer.add_float32(Keys.Adapter.LORA_ALPHA, self._alpha)
        for name, update in self._updates.items():
            name, scale = self._names[name], update.scale * len(update.a) / self._alpha
            key, a = architecture.tensor_name(name), architecture.reorder(name, update.a, 1)
            b = architecture.reorder(name, update.b.float(), 0) * (scale * architecture.scale(name))
            for part, tensor in {"a": a.T if key == _EMBEDDINGS else a, "b": b}.items():
                file.add(f"{key}.lora_{part}", tuple(tensor.shape), tensor.to)
        return file

    @torch.no_grad()
    def apply(self, path: Path, model: Any) -> None:
        """Adds a written file's updates to a model's weights, as llama.cpp adds them to its outputs."""
        stored = read_gguf(path)
        for name in self._updates:
            key = self._architecture.tensor_name(self._names[name])
            a, b = stored[f"{key}.lora_a"](), stored[f"{key}.lora_b"]()
            update: Tensor = (a @ b.T if key == _EMBEDDINGS else b @ a) * (self._alpha / b.shape[1])
            model.get_parameter(name).data = model.get_parameter(name) + self._architecture.convert(
                self._names[name], update, back=True
            )

    def _plain_update(self, name: str, steps: list[Any]) -> LowRank:
        update = steps[0]
        if name not in self._names:
            raise Inexpressible(f"adapters outside the language model, such as that of {name}")
        if len(steps) > 1 or not isinstance(update, LowRank):
            raise Inexpressible(f"{'trained biases' if name.endswith('.bias') else 'added tokens'}, as in {name}")
        is_ignored = not self._architecture.takes_lora(self._names[name])
        refused = {
            "DoRA": update.magnitude is not None,
            "adapters on stacked experts": update.a.ndim == 3,
            "an adapter on tied embeddings or their head": len(self._ties[name]) > 1,
            f"an adapter on {name.split('.')[-2]}, which adapter.targets can leave out": is_ignored,
        }
        if reason := next((reason for reason, applies in refused.items() if applies), None):
            raise Inexpressible(reason)
        return update
