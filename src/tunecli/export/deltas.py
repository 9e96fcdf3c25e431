"""Works out what a saved LoRA adapter does to each tensor of its base."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor

from tunecli.errors import UserError
from tunecli.export.tensors import NotStreamable, StoredTensors
from tunecli.kernels.linear import ADAPTER
from tunecli.models.adapters import add_adapter_like, mismatch_error
from tunecli.runs.folder import RunFolder

_PREFIX = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"  # new values, despite the name
_WRAPPERS = ("", "base_layer.", "token_adapter.base_layer.")
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its like rewrite it as they load


def open_adapter(folder: Path) -> StoredTensors:
    config = RunFolder(folder).read_adapter_config()
    if config.get("peft_type") != "LORA":
        raise NotStreamable(f"the adapter's type is {config.get('peft_type')}")
    if config.get("init_lora_weights", True) not in _KEEPS_THE_BASE or config.get("layer_replication"):
        raise NotStreamable("the adapter changes its base as it loads")
    if not (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        raise NotStreamable(f"the adapter has no {SAFETENSORS_WEIGHTS_NAME}")
    return StoredTensors([folder / SAFETENSORS_WEIGHTS_NAME])


class Deltas:
    """Applies an adapter one tensor at a time. peft's adapter on a weightless model says what each tensor is for."""

    def __init__(self, skeleton: Any, folder: Path, saved: StoredTensors, ties: Mapping[str, Sequence[str]]) -> None:
        """`ties` gives, for each tensor of the model, every name that it goes by. The skeleton is used up."""
        self._folder, self._saved = folder, saved
        self._mismatch = partial(mismatch_error, folder, skeleton.name_or_path)
        self._used: set[str] = set()
        self._replacements: dict[str, str] = {}
        self._steps: dict[str, list[Callable[[Tensor], object]]] = defaultdict(list)
        shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        adapted = add_adapter_like(skeleton, folder)
        for key, tensor in get_peft_model_state_dict(adapted, save_embedding_layers=False).items():
            self._check_shape(key, tuple(tensor.shape))

        modules = dict(skeleton.named_modules(remove_duplicate=False))
        copies = tuple(f"{path}." for path, module in modules.items() if isinstance(module, ModulesToSaveWrapper))
        for name, shape in shapes.items():
            path, _, leaf = name.rpartition(".")
            for key in (f"{path}.{wrapper}{leaf}" for wrapper in _WRAPPERS):
                if _PREFIX + key in saved.shapes:
                    self._check_shape(self._take(key), shape)
                    # A saved module is a copy; any other tensor is loaded in place, for all who share it.
                    sharing = [name] if name.startswith(copies) else [n for n in ties[name] if not n.startswith(copies)]
                    self._replacements |= dict.fromkeys(sharing, _PREFIX + key)
        for path, module in modules.items():
            if isinstance(module, TrainableTokensWrapper):
                self._plan_rows(path, module.token_adapter, modules)
            elif isinstance(module, BaseTunerLayer) and not path.endswith(".token_adapter"):
                self._plan_lora(path, module, shapes)

        known = {key.replace(f".{ADAPTER}", "") for key in adapted.state_dict()}
        if unused := sorted(saved.shapes.keys() - self._used):
            if unknown := [key for key in unused if key not in known]:
                raise self._mismatch(f"the model has no place for {unknown[0]}")
            raise NotStreamable(f"the adapter has tensors such as {unused[0]}")

    def touches(self, name: str) -> bool:
        return self.replaces(name) or name in self._steps

    def replaces(self, name: str) -> bool:
        return name in self._replacements

    def apply(self, name: str, base: Tensor | None) -> Tensor:
        """Returns a new tensor with the adapter applied. `base` is None only for one that the adapter replaces."""
        tensor = self._saved.read(self._replacements[name]) if base is None or self.replaces(name) else base.clone()
        for step in self._steps.get(name, ()):
            step(tensor)
        return tensor

    def _plan_rows(self, path: str, layer: Any, modules: Mapping[str, Any]) -> None:
        if isinstance(layer.base_layer, BaseTunerLayer):
            raise NotStreamable(f"{path} has both trained tokens and a LoRA")
        owner = next(name for name, module in modules.items() if module is (layer.tied_adapter or layer))
        key, rows = self._take(f"{owner}.trainable_tokens_delta"), layer.token_indices[ADAPTER]
        for repeated in (_ROWS, "token_adapter.trainable_tokens_original"):  # saved along with whole embeddings
            self._take(f"{path}.{repeated}")
        self._steps[f"{path}.weight"].append(
            lambda weight: weight.index_copy_(0, torch.tensor(rows), self._saved.read(key))
        )

    def _plan_lora(self, path: str, layer: Any, shapes: Mapping[str, Any]) -> None:
        is_dora = ADAPTER in getattr(layer, "lora_magnitude_vector", ())
        is_plain = type(layer) in (lora.Linear, lora.Embedding) and (is_dora or not layer.lora_variant)
        if not is_plain or f"{path}.weight" not in shapes:
            raise NotStreamable(f"{path} has a variant of LoRA, or isn't a linear layer")
        is_embedding, scale = type(layer) is lora.Embedding, layer.scaling[ADAPTER]
        factors = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        keys = [self._take(f"{path}.{part}") for part in (*factors, *["lora_magnitude_vector"] * is_dora)]
        is_transposed = is_embedding or layer.fan_in_fan_out
        self._steps[f"{path}.weight"].append(partial(self._add_lora, keys, scale, is_transposed))
        if layer.lora_bias.get(ADAPTER):
            if f"{path}.bias" not in shapes:
                raise UserError(f"The adapter in {self._folder} can't be merged: it adds a bias, and {path} has none.")
            key = self._take(f"{path}.lora_B.bias")
            self._steps[f"{path}.bias"].append(lambda bias: bias.add_(self._saved.read(key), alpha=scale))

    def _add_lora(self, keys: list[str], scale: float, is_transposed: bool, weight: Tensor) -> None:
        a, b, *magnitude = map(self._saved.read, keys)
        rows = weight.T if is_transposed else weight  # [outputs, inputs]
        rows.addmm_(b, a, alpha=scale)
        if magnitude:
            norms = rows.norm(dim=1)
            rows.mul_(torch.where(norms == 0, 0, magnitude[0] / norms)[:, None])  # an all-zero row stays zero

    def _take(self, key: str) -> str:
        self._used.add(_PREFIX + key)
        return _PREFIX + key

    def _check_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if key not in self._saved.shapes:
            raise self._mismatch(f"it has no {key}")
        if self._saved.shapes[key] != shape:
            raise self._mismatch(f"{key} is {list(self._saved.shapes[key])}, and the model needs {list(shape)}")
