"""Reads a model's safetensors files one tensor at a time, and writes new ones with the same names and layout.

transformers renames and rearranges tensors as it loads them, and skips some. Here a `key` is what the files call a
tensor, and a `name` what the loaded model does.
"""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from tunecli.errors import UserError, first_line
from tunecli.models.base import BaseModel
from tunecli.models.hub import explain_hub_errors, find_file
from tunecli.models.quantisation import dequantising_config, stored_quantisation
from tunecli.models.weights import build_skeleton

Shape = tuple[int, ...]

SHARD_BYTES = 2**30


class NotStreamable(Exception):
    """Raised when a model has to be held whole in memory. The message says why."""


class _Files:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.types: dict[str, str] = {}  # as safetensors calls them
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt", backend="pread") as file:
                    for key in file.offset_keys():
                        header, self._paths[key] = file.get_slice(key), path
                        self.shapes[key], self.types[key] = tuple(header.get_shape()), header.get_dtype()
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged ({first_line(error)}); fetch it again.") from error

    def read(self, key: str, *, as_stored: bool = False) -> Tensor:
        """Returns a copy of the tensor, by default in fp32 unless it holds integers."""
        # Not memory-mapped, since pages that were read would stay in the process.
        with safe_open(self._paths[key], "pt", backend="pread") as file:
            tensor = file.get_tensor(key)
        return tensor.float() if tensor.is_floating_point() and not as_stored else tensor


@dataclass(eq=False)
class _Group:
    """Stored tensors that are loaded together, such as the experts that transformers stacks. Most groups have one."""

    names: list[str]
    converter: Any = None
    keys: dict[str, str] = field(default_factory=dict)  # each with the converter's pattern that it matches
    is_reversible: bool = True  # loading only moves its values around


class StoredModel:
    def __init__(self, base: BaseModel) -> None:
        """Reads only the files' headers."""
        self.skeleton = build_skeleton(base, whole=True).float()
        if self.skeleton.is_custom_code():
            raise NotStreamable("the model comes with its own code")
        self.ties = tied_names(self.skeleton)
        self.shapes: dict[str, Shape] = {}  # by name, of what the files hold
        self._base, self._in_fp32 = base, _kept_in_fp32(self.skeleton)
        conversions = get_model_conversion_mapping(self.skeleton, hf_quantizer=_dequantiser(base.config))
        self._files = _open_files(base)
        self._skipped: list[str] = []
        self._groups = {name: group for group in self._find_groups(conversions) for name in group.names}
        sizes = defaultdict[str, int](int)
        for key, shape in self._files.shapes.items():
            sizes[self._files.types[key]] += math.prod(shape)
        self._is_mixed = 2 * sizes["F32"] < sum(sizes.values())  # so what it holds in fp32 is meant to stay so

    def read(self, name: str) -> Tensor:
        """Returns a tensor as it is loaded in fp32."""
        return self._convert(self._groups[name], self._files.read)[name]

    def is_rearranged(self, name: str) -> bool:
        return name in self._groups and self._groups[name].converter is not None and self._groups[name].is_reversible

    def write(
        self, folder: Path, names: Collection[str], read: Callable[[str, torch.dtype], Tensor], dtype: torch.dtype
    ) -> None:
        """Writes the whole model in `dtype`. The tensors with these `names` come from `read`, and the rest as they are.

        A tied tensor is named once. A model of another class than the files', such as a new classifier, is written as
        transformers would save it.
        """
        _write_shards(folder, self._new_tensors(names, read, dtype))

    def _new_tensors(
        self, names: Collection[str], read: Callable[[str, torch.dtype], Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        def owner(name: str) -> str | None:
            return next((each for each in (name, *self.ties.get(name, ())) if each in names), None)

        def new(name: str) -> Tensor:
            keys = self._groups[name].keys if name in self._groups else ()
            kind = self._type_for(name, keys, dtype)
            return read(source, kind) if (source := owner(name)) else _cast(self.read(name), kind)

        is_own_class = type(self.skeleton).__name__ in (self._base.config.architectures or ())
        groups = list(dict.fromkeys(self._groups.values()))
        copied, written = list(self._skipped) if is_own_class else [], {owner(name) for name in self._groups}
        for group in [*groups, *(_Group([name], is_reversible=False) for name in names if name not in written)]:
            if group.names[0].startswith(self._base.separate_modules):
                continue
            if not (is_own_class and group.is_reversible):
                yield from revert_weight_conversion(self.skeleton, {name: new(name) for name in group.names}).items()
            elif any(map(owner, group.names)):
                yield from self._restore(group, {name: new(name) for name in group.names}).items()
            else:
                copied += group.keys
        for key in copied:
            yield key, _cast(self._files.read(key, as_stored=True), self._type_for(key, [key], dtype))

    def _type_for(self, name: str, keys: Iterable[str], dtype: torch.dtype) -> torch.dtype:
        stored = {self._files.types[key] for key in keys}
        is_exact = stored == {"BF16" if dtype == torch.bfloat16 else "F16"}
        return (
            torch.float32
            if (name in self._in_fp32 and not is_exact) or (self._is_mixed and stored == {"F32"})
            else dtype
        )

    def _find_groups(self, conversions: list[Any]) -> Iterator[_Group]:
        """Matches keys to names as `from_pretrained` does."""
        state, prefix = self.skeleton.state_dict(), self.skeleton.base_model_prefix
        renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
        converters = [step for step in conversions if isinstance(step, WeightConverter)]
        by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
        groups: dict[str, _Group] = {}
        for key in sorted(self._files.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state or (name in groups and not pattern):
                self._skipped.append(key)
            else:
                groups.setdefault(name, _Group([name], by_pattern.get(pattern))).keys[key] = pattern
        for name, group in groups.items():
            if any(hasattr(step, "hf_quantizer") for step in getattr(group.converter, "operations", ())):
                loaded, group.is_reversible = {name: state[name]}, False
            else:
                try:
                    loaded = self._convert(group, lambda key: torch.empty(self._files.shapes[key], device="meta"))
                except (RuntimeError, ValueError, KeyError, IndexError) as error:
                    raise NotStreamable(f"{name} can't be put together from the model's files") from error
                group.is_reversible = sum(map(torch.numel, loaded.values())) == sum(self._sizes(group))
            group.names = list(loaded)
            self.shapes |= {name: tuple(tensor.shape) for name, tensor in loaded.items()}
            yield group

    def _sizes(self, group: _Group) -> list[int]:
        return [math.prod(self._files.shapes[key]) for key in group.keys]

    def _convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.names[0]: read(next(iter(group.keys)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.keys.items():
            converter.add_tensor(group.names[0], key, pattern, read(key))
        loaded = converter.convert(group.names[0], model=self.skeleton, config=self.skeleton.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in loaded.items()}

    def _restore(self, group: _Group, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns the group's tensors by key.

        Converting each value's position shows where it came from. transformers' own reversal doesn't look at the files,
        and gives another layout where a family has two.
        """
        if group.converter is None:
            return dict(zip(group.keys, tensors.values(), strict=True))
        if any(tensor.shape != self.shapes[name] for name, tensor in tensors.items()):
            return revert_weight_conversion(self.skeleton, tensors)
        total = sum(sizes := self._sizes(group))

        def by_key(flat: Tensor) -> dict[str, Tensor]:
            parts = zip(group.keys, flat.split(sizes), strict=True)
            return {key: part.view(self._files.shapes[key]) for key, part in parts}

        origins = self._convert(group, by_key(torch.arange(total, dtype=torch.int32 if total < 2**31 else None)).pop)
        values = tensors[group.names[0]].new_empty(total)
        for name, tensor in tensors.items():
            values[origins.pop(name)] = tensor.to(values.dtype)
        return {key: part.clone() for key, part in by_key(values).items()}


def _open_files(base: BaseModel) -> _Files:
    name = base.settings.name
    if single := find_file(base.settings, SAFE_WEIGHTS_NAME):
        return _Files([single])
    if not (index := find_file(base.settings, SAFE_WEIGHTS_INDEX_NAME)):
        raise NotStreamable("the model has no safetensors files")
    with explain_hub_errors(name, "model"):
        shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        return _Files(Path(cached_file(name, file, revision=base.settings.revision)) for file in sorted(shards))


def _dequantiser(config: Any) -> Any:
    """Returns the quantizer that expands the stored tensors one at a time, as MXFP4's and FP8's do."""
    if not stored_quantisation(config):
        return None
    options = dequantising_config(config)
    quantizer = options and AutoHfQuantizer.from_config(options, pre_quantized=True)
    if hasattr(quantizer, "get_load_operations"):
        expands = "dequantize" in quantizer.get_load_operations()
    else:  # transformers 5.17 can't be asked
        expands = quantizer and options.quant_method in ("mxfp4", "fp8")
    if not expands:
        raise NotStreamable("the base is stored quantised")
    return quantizer


def tied_names(model: Any) -> dict[str, list[str]]:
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


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype`. Integers, 8-bit floats and values beyond its range stay as they are."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.dtype == dtype:
        return tensor
    cast = tensor.to(dtype)
    return cast if torch.equal(cast.isinf(), tensor.isinf()) else tensor


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    shard: dict[str, Tensor] = {}
    shards: list[list[str]] = []
    total = held = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        shard[key], held, total = tensor.contiguous(), held + tensor.nbytes, total + tensor.nbytes
        del tensor
    flush()
    places: dict[str, str] = {}
    for number, keys in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SAFE_WEIGHTS_NAME
        (folder / f"{number}.part").rename(folder / file)
        places |= dict.fromkeys(keys, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
