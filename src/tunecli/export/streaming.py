"""Builds the merged model one tensor at a time from the base's files."""

import copy
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from tunecli.events import Events, Progress
from tunecli.export.deltas import Deltas, open_adapter
from tunecli.export.source import Source
from tunecli.export.tensors import NotStreamable, Shape, open_checkpoint, rounded
from tunecli.models.weights import build_skeleton, unquantised_modules

SHARD_BYTES = 2**30


class StreamedModel:
    def __init__(self, source: Source) -> None:
        """Reads only the files' headers, unless tied tensors have to be compared."""
        if getattr(source.base.config, "quantization_config", None):
            raise NotStreamable("the base is stored quantised")
        skeleton = build_skeleton(source.base)
        if skeleton.is_custom_code():
            raise NotStreamable("the model comes with its own code")
        if any(isinstance(step, WeightConverter) for step in get_model_conversion_mapping(skeleton, add_legacy=False)):
            raise NotStreamable("transformers rearranges this model's tensors as it loads them")
        saved = open_adapter(source.adapter) if source.adapter else None

        self.config = copy.deepcopy(skeleton.config)
        self.config.architectures = [type(skeleton).__name__]
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        self._in_fp32, self._separate = _kept_in_fp32(skeleton), source.base.separate_modules
        self._is_tuned_whole = source.is_tuned and not source.adapter
        self._quantisation = Quantisation(skeleton, source.bits, source.trained_in) if source.bits else None
        self._stored = open_checkpoint(source.base)
        ties = _ties(skeleton)
        self._keys = {name: self._find([name, *ties[name]], skeleton.base_model_prefix) for name in self.shapes}
        self._deltas = Deltas(skeleton, source.adapter, saved, ties) if source.adapter and saved else None
        for name in self.shapes:
            self._check_covered(name)
        self._resolve_ties({name: names[0] for name, names in ties.items() if name != names[0]})

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if not (self._deltas and self._deltas.touches(name)):
            return rounded(name, self._read_base(name), dtype, self._is_tuned_whole)
        is_new = self._deltas.replaces(name) and self._stored.shapes.get(str(self._keys[name])) != self.shapes[name]
        base = None if is_new else self._read_base(name)
        tensor = self._deltas.apply(name, base)
        return rounded(name, tensor, dtype, True if base is None else tensor != base)

    def save(self, folder: Path, dtype: torch.dtype, events: Events) -> None:
        sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in self.shapes.items()}
        sizes = {name: size for name, size in sizes.items() if not name.startswith(self._separate)}
        split = split_state_dict_into_shards_factory(
            sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
        )
        done = 0
        for file, names in split.filename_to_tensors.items():
            shard = {}
            for name in names:
                shard[name] = self.read(name, torch.float32 if name in self._in_fp32 else dtype)
                done += 1
                events.emit(Progress("Merging", done, len(sizes)))
            save_file(shard, folder / file, metadata={"format": "pt"})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def _find(self, names: list[str], prefix: str) -> str | None:
        """Returns the stored key. A checkpoint may be of the bare backbone, or have a head that this model hasn't."""
        keys = (key for name in names for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"))
        return next((key for key in keys if key in self._stored.shapes), None)

    def _check_covered(self, name: str) -> None:
        """Checks that every value of the tensor comes from the base's files or from the adapter."""
        key, shape = self._keys[name], self.shapes[name]
        if self._deltas and self._deltas.replaces(name):
            return
        if key is None:
            raise NotStreamable(f"the model's files have no tensor named {name}")
        if (stored := self._stored.shapes[key]) == shape:
            return
        if stored[1:] != shape[1:] or not stored[0] < shape[0] == self.config.get_text_config().vocab_size:
            raise NotStreamable(f"{name} is {list(stored)} in the model's files, and {list(shape)} once loaded")

    def _read_base(self, name: str) -> Tensor:
        tensor, shape = self._stored.read(str(self._keys[name])), self.shapes[name]
        if tensor.shape != shape:  # added tokens start as the mean row, as they do in loading
            tensor = torch.cat([tensor, tensor.mean(0).expand(shape[0] - len(tensor), *shape[1:])])
        return self._quantisation.apply(name, tensor) if self._quantisation else tensor

    def _resolve_ties(self, aliases: dict[str, str]) -> None:
        """Drops a tied head, or unties it if the adapter or the files make it differ from the embeddings."""

        def differ(*names: str) -> bool:
            is_touched = self._deltas and any(map(self._deltas.touches, names))
            may_differ = is_touched or self._keys[names[0]] != self._keys[names[1]]
            return bool(may_differ) and not torch.equal(*map(self.read, names))

        if any(differ(*pair) for pair in aliases.items()):
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        else:
            self.shapes = {name: shape for name, shape in self.shapes.items() if name not in aliases}


def _ties(model: Any) -> dict[str, list[str]]:
    """Returns all the names of each tensor."""
    tensors, groups = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in tensors.items():
        groups[id(tensor)].append(name)
    return {name: groups[id(tensor)] for name, tensor in tensors.items()}


def _kept_in_fp32(model: Any) -> set[str]:
    """Returns the names of buffers, and of the parameters that transformers loads in fp32 whatever is asked for."""
    strict = model._keep_in_fp32_modules_strict or ()
    parameters = {name for name, _ in model.named_parameters() if any(part in name for part in strict)}
    return parameters | {name for name, _ in model.named_buffers()}


class Quantisation:
    def __init__(self, skeleton: Any, bits: int, dtype: torch.dtype) -> None:
        """Reproduces the weights that QLoRA saw: cast to the run's `dtype`, quantised and expanded again."""
        self._bits, self._dtype = bits, dtype
        skipped = HfQuantizer.get_modules_to_not_convert(
            skeleton, unquantised_modules(skeleton), skeleton._keep_in_fp32_modules
        )
        self._is_transposed = {
            f"{name}.weight": isinstance(module, Conv1D)
            for name, module in skeleton.named_modules()
            if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped)
        }

    def apply(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._is_transposed:
            return weight
        return self._round(weight.T).T if self._is_transposed[name] else self._round(weight)

    def _round(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit
        from bitsandbytes.nn import Int8Params, Params4bit

        # Moving one of these to a device is what quantises it.
        weight = weight.to(self._dtype)
        if self._bits == 4:
            packed = Params4bit(weight, requires_grad=False, compress_statistics=True, quant_type="nf4").to("cpu")
            return dequantize_4bit(packed.data, packed.quant_state).float()
        packed = Int8Params(weight, requires_grad=False, has_fp16_weights=False).to("cpu")
        return packed.data.float().mul_(packed.SCB[:, None] * (1 / 127))
