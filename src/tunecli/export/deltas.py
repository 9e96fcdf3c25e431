"""Works out what a saved LoRA adapter does to each tensor of its base."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tunecli.errors import UserError, first_line
from tunecli.kernels.linear import ADAPTER
from tunecli.models.adapters import add_adapter_like, explain_mismatch, mismatch_error
from tunecli.models.saved_adapters import PREFIX, read_adapter
from tunecli.models.stored import NotStreamable, tied_names
from tunecli.runs.folder import RunFolder

_ROWS = "token_adapter.trainable_tokens_delta"  # new values, despite the name
_WRAPPERS = ("", "base_layer.", "token_adapter.base_layer.")
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its like rewrite it as they load


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a` to a weight. For stacked experts, each has a first dimension that counts them."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool  # the weight is [inputs, outputs]
    magnitude: Tensor | None = None  # DoRA's

    def __call__(self, weight: Tensor) -> None:
        rows = weight.mT if self.is_transposed else weight
        (rows.baddbmm_ if rows.ndim == 3 else rows.addmm_)(self.b.float(), self.a.float(), alpha=self.scale)
        if self.magnitude is not None:
            norms = rows.norm(dim=1)
            rows.mul_(torch.where(norms == 0, 0, self.magnitude / norms)[:, None])  # an all-zero row stays zero


def _open_adapter(folder: Path) -> dict[str, Tensor]:
    config, path = RunFolder(folder).read_adapter_config(), folder / SAFETENSORS_WEIGHTS_NAME
    if config.get("peft_type") != "LORA":
        raise NotStreamable(f"the adapter's type is {config.get('peft_type')}")
    if config.get("init_lora_weights", True) not in _KEEPS_THE_BASE or config.get("layer_replication"):
        raise NotStreamable("the adapter changes its base as it loads")
    if not path.is_file():
        raise NotStreamable(f"the adapter has no {SAFETENSORS_WEIGHTS_NAME}")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}); fetch it again.") from error


class Deltas:
    """Applies an adapter one tensor at a time. peft's adapter on a weightless model says what each tensor is for."""

    def __init__(self, skeleton: Any, folder: Path) -> None:
        """The skeleton is used up."""
        self.replacements: dict[str, str] = {}  # a tensor's name, and the key of the saved one that takes its place
        self.steps: dict[str, list[Callable[[Tensor], object]]] = defaultdict(list)
        self._folder, self._mismatch = folder, partial(mismatch_error, folder, skeleton.name_or_path)
        self._used: set[str] = set()
        shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        stored, ties = _open_adapter(folder), tied_names(skeleton)
        with explain_mismatch(skeleton, folder):
            renamed = read_adapter(skeleton, folder).renamed
        adapted = add_adapter_like(skeleton, folder)
        with explain_mismatch(skeleton, folder):  # as peft reads one that was saved for an older layout of the model
            self._saved = convert_peft_adapter_state_dict_for_transformers(
                adapted, adapted.peft_config[ADAPTER], {renamed(key): tensor for key, tensor in stored.items()}
            )
        for key, tensor in get_peft_model_state_dict(adapted, save_embedding_layers=False).items():
            self._check_shape(key, tuple(tensor.shape))

        modules = dict(skeleton.named_modules(remove_duplicate=False))
        copies = tuple(f"{path}." for path, module in modules.items() if isinstance(module, ModulesToSaveWrapper))
        for name, shape in shapes.items():
            path, _, leaf = name.rpartition(".")
            for key in (f"{path}.{wrapper}{leaf}" for wrapper in _WRAPPERS):
                if PREFIX + key in self._saved:
                    self._check_shape(self._take(key), shape)
                    # A saved module is a copy; any other tensor is loaded in place, for all who share it.
                    sharing = [name] if name.startswith(copies) else [n for n in ties[name] if not n.startswith(copies)]
                    self.replacements |= dict.fromkeys(sharing, PREFIX + key)
        for path, module in modules.items():
            if isinstance(module, TrainableTokensWrapper):
                self._plan_rows(path, module.token_adapter, modules)
            elif isinstance(module, lora.ParamWrapper):
                self._plan_parameter(path, module)
            elif isinstance(module, BaseTunerLayer) and not path.endswith(".token_adapter"):
                self._plan_lora(path, module, shapes)

        known = {key.replace(f".{ADAPTER}", "") for key in adapted.state_dict()}
        if unused := sorted(self._saved.keys() - self._used):
            if unknown := [key for key in unused if key not in known]:
                raise self._mismatch(f"the model has no place for {unknown[0]}")
            raise NotStreamable(f"the adapter has tensors such as {unused[0]}")

    def touches(self, name: str) -> bool:
        return self.replaces(name) or name in self.steps

    def replaces(self, name: str) -> bool:
        return name in self.replacements

    def apply(self, name: str, base: Tensor | None) -> Tensor:
        """Returns a new tensor with the adapter applied. `base` is None only for one that the adapter replaces."""
        start = self._saved[self.replacements[name]] if base is None or self.replaces(name) else base
        tensor = start.to(torch.float32 if start.is_floating_point() else start.dtype, copy=True)
        for step in self.steps.get(name, ()):
            step(tensor)
        return tensor

    def _plan_rows(self, path: str, layer: Any, modules: Mapping[str, Any]) -> None:
        if isinstance(layer.base_layer, BaseTunerLayer):
            raise NotStreamable(f"{path} has both trained tokens and a LoRA")
        owner = next(name for name, module in modules.items() if module is (layer.tied_adapter or layer))
        key, rows = self._take(f"{owner}.trainable_tokens_delta"), layer.token_indices[ADAPTER]
        for repeated in (_ROWS, "token_adapter.trainable_tokens_original"):  # saved along with whole embeddings
            self._take(f"{path}.{repeated}")
        self.steps[f"{path}.weight"].append(
            lambda weight: weight.index_copy_(0, torch.tensor(rows), self._saved[key].float())
        )

    def _plan_lora(self, path: str, layer: Any, shapes: Mapping[str, Any]) -> None:
        is_dora = ADAPTER in getattr(layer, "lora_magnitude_vector", ())
        is_plain = type(layer) in (lora.Linear, lora.Embedding) and (is_dora or not layer.lora_variant)
        if not is_plain or f"{path}.weight" not in shapes:
            raise NotStreamable(f"{path} has a variant of LoRA, or isn't a linear layer")
        is_embedding, scale = type(layer) is lora.Embedding, layer.scaling[ADAPTER]
        factors = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        parts = (*factors, *["lora_magnitude_vector"] * is_dora)
        a, b, *magnitude = (self._saved[self._take(f"{path}.{part}")] for part in parts)
        self.steps[f"{path}.weight"].append(LowRank(a, b, scale, is_embedding or layer.fan_in_fan_out, *magnitude))
        if layer.lora_bias.get(ADAPTER):
            if f"{path}.bias" not in shapes:
                raise UserError(f"The adapter in {self._folder} can't be merged: it adds a bias, and {path} has none.")
            key = self._take(f"{path}.lora_B.bias")
            self.steps[f"{path}.bias"].append(lambda bias: bias.add_(self._saved[key], alpha=scale))

    def _plan_parameter(self, path: str, layer: Any) -> None:
        """Plans a LoRA on a bare tensor, such as stacked experts or a router. Those of one module are nested."""
        a, b = (self._saved[self._take(f"{path}.lora_{part}.weight")] for part in "AB")
        is_transposed = False
        if layer.get_param().ndim == 3:
            a, b = a.unflatten(0, (layer.num_experts, -1)), b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
        name = f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
        self.steps[name].append(LowRank(a, b, layer.scaling[ADAPTER], is_transposed))

    def _take(self, key: str) -> str:
        self._used.add(PREFIX + key)
        return PREFIX + key

    def _check_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if key not in self._saved:
            raise self._mismatch(f"it has no {key}")
        if self._saved[key].shape != shape:
            raise self._mismatch(f"{key} is {list(self._saved[key].shape)}, and the model needs {list(shape)}")
