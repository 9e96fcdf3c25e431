"""Builds the merged model one tensor at a time from the base's files."""

import copy
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tunecli.events import Events, Progress
from tunecli.export.deltas import Deltas
from tunecli.export.rounding import rounded
from tunecli.export.source import Source
from tunecli.models.stored import NotStreamable, Shape, StoredModel
from tunecli.models.weights import build_skeleton, unquantised_modules


class StreamedModel:
    def __init__(self, source: Source) -> None:
        """Reads only the files' headers, unless tied tensors have to be compared."""
        self._stored = stored = StoredModel(source.base)
        skeleton = build_skeleton(source.base)
        self.config = copy.deepcopy(skeleton.config)
        self.config.architectures = [type(skeleton).__name__]
        for config in (self.config, self.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        self._buffers = {name for name, _ in skeleton.named_buffers()}
        self._is_tuned_whole = source.is_tuned and not source.adapter
        self._quantisation = Quantisation(skeleton, stored.skeleton, source) if source.bits else None
        self._origins = {  # the files may hold a tied tensor under another of its names
            name: next((each for each in (name, *stored.ties[name]) if each in stored.shapes), name)
            for name in self.shapes
        }
        self._deltas = Deltas(skeleton, source.adapter) if source.adapter else None
        for name in self.shapes:
            self._check_covered(name)
        self._resolve_ties({name: first for name in self.shapes if (first := stored.ties[name][0]) != name})

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._deltas and self._deltas.touches(name):
            is_new = self._deltas.replaces(name) and self._stored.shapes.get(self._origins[name]) != self.shapes[name]
            base = None if is_new else self._read_base(name)
            tensor = self._deltas.apply(name, base)
            changed = True if base is None else tensor != base
        else:
            tensor, changed = self._read_base(name), self._is_tuned_whole
        if name in self._buffers and tensor.is_floating_point():  # not trained, and a bound may be infinite
            return tensor.to(dtype)
        return rounded(name, tensor, dtype, changed)

    def save(self, folder: Path, dtype: torch.dtype, events: Events) -> None:
        names, done = dict.fromkeys(itertools.filterfalse(self._is_copied, self.shapes)), set[str]()

        def read(name: str, dtype: torch.dtype) -> Tensor:
            done.add(name)
            events.emit(Progress("Merging", len(done), len(names)))
            return self.read(name, dtype)

        self._stored.write(folder, names, read, dtype)

    def _is_copied(self, name: str) -> bool:
        """Tells whether the tensor would be put together only to be taken apart, as frozen experts would."""
        changes = [each for each in (self._deltas, self._quantisation) if each and each.touches(name)]
        is_same = not (changes or self._is_tuned_whole) and self._stored.shapes.get(name) == self.shapes[name]
        return is_same and self._stored.is_rearranged(name)

    def _check_covered(self, name: str) -> None:
        """Checks that every value of the tensor comes from the base's files or from the adapter."""
        stored, shape = self._stored.shapes.get(self._origins[name]), self.shapes[name]
        if stored == shape or (self._deltas and self._deltas.replaces(name)):
            return
        if stored is None:
            raise NotStreamable(f"the model's files have no tensor named {name}")
        if stored[1:] != shape[1:] or not stored[0] < shape[0] == self.config.get_text_config().vocab_size:
            raise NotStreamable(f"{name} is {list(stored)} in the model's files, and {list(shape)} once loaded")

    def _read_base(self, name: str) -> Tensor:
        tensor, shape = self._stored.read(self._origins[name]), self.shapes[name]
        if tensor.shape != shape:  # added tokens start as the mean row, as they do in loading
            tensor = torch.cat([tensor, tensor.mean(0).expand(shape[0] - len(tensor), *shape[1:])])
        return self._quantisation.apply(name, tensor) if self._quantisation else tensor

    def _resolve_ties(self, aliases: dict[str, str]) -> None:
        """Drops a tied head, or unties it if the adapter or the files make it differ from the embeddings."""

        def differ(*names: str) -> bool:
            is_touched = self._deltas and any(map(self._deltas.touches, names))
            may_differ = is_touched or self._origins[names[0]] != self._origins[names[1]]
            return bool(may_differ) and not torch.equal(*map(self.read, names))

        if any(differ(*pair) for pair in aliases.items()):
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        else:
            self.shapes = {name: shape for name, shape in self.shapes.items() if name not in aliases}


class Quantisation:
    def __init__(self, skeleton: Any, whole: Any, source: Source) -> None:
        """Reproduces the weights that QLoRA saw: cast to the run's type, quantised and expanded again.

        `skeleton` has the towers that training loaded, and `whole` all of them.
        """
        self._bits, self._dtype = source.bits, source.trained_in
        spared = unquantised_modules(whole, source.base.trained_names)
        skipped = HfQuantizer.get_modules_to_not_convert(whole, spared, whole._keep_in_fp32_modules)
        self._is_transposed = {
            f"{name}.weight": isinstance(module, Conv1D)
            for name, module in skeleton.named_modules()
            if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped)
        }

    def touches(self, name: str) -> bool:
        return name in self._is_transposed

    def apply(self, name: str, weight: Tensor) -> Tensor:
        if not self.touches(name):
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
