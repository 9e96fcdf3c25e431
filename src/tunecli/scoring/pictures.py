"""Turns tokens with pictures among them into a vision model's inputs: placeholders, features and positions."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformers.utils import ModelOutput

from tunecli.data.examples import Tokens
from tunecli.data.tokenize.catalog import PictureCatalog, PictureFile
from tunecli.errors import UserError
from tunecli.kernels.forest import Forest
from tunecli.models.structure import projectors, unwrapped, vision_tower
from tunecli.scoring.feature_cache import FeatureCache

# A picture's features: [tokens, width] for the embeddings, and then for each layer that takes some too (DeepStack).
Features = list[Tensor]
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_GRID = "image_grid_thw"  # from which M-RoPE takes a picture's positions
_OUTPUTS = "mm_encoder_outputs"  # transformers 5.17 has no such argument, and takes only pixels


class PictureInputs:
    def __init__(self, model: Any, catalog: PictureCatalog, cache: FeatureCache, dtype: torch.dtype) -> None:
        self.catalog, self._cache, self._dtype = catalog, cache, dtype
        self._model, self._device = unwrapped(model), model.device
        self._wrapper = self._model.base_model
        self._takes = inspect.signature(self._wrapper.forward).parameters
        if not (_OUTPUTS in self._takes or _places_features(self._model)) or vision_tower(model) is None:
            raise UserError(f"{model.name_or_path} can be trained on text, but not on pictures: it takes no features.")
        if _OUTPUTS not in self._takes and "get_image_features" not in vars(self._wrapper):
            if self._model.config.model_type in ("llama4", "granite4_vision"):  # which don't use `pooler_output` there
                raise UserError(f"Pictures need a newer transformers with {model.name_or_path}. Install 5.27 or later.")
            self._wrapper.get_image_features = partial(_attached_or_computed, self._wrapper.get_image_features)
        self._grids: dict[int, Tensor] = {}
        self._as_list = True, True  # whether the embeddings, and the layers, take a list of features or one tensor

    def of_sequence(self, ids: Tokens) -> dict[str, Any]:
        """Returns the arguments for one sequence, from which the model makes its own mask and positions."""
        return self._features_of(ids) | self._layout_of(ids)

    def of_forest(self, forest: Forest) -> dict[str, Any]:
        """Returns the arguments for a forest. No branch starts inside a picture, so each lies in it whole."""
        inputs = self._features_of(forest.ids) | self._types_of(forest.ids)
        if hasattr(self._wrapper, "get_rope_index"):  # M-RoPE: a picture's tokens have a row and a column
            positions = torch.from_numpy(forest.positions).to(self._device).repeat(3, 1, 1)
            for path in (path for path in forest.paths if forest.ids[path].min() < 0):
                ids = forest.ids[path]
                positions[..., path] = self._wrapper.get_rope_index(self._placeholders(ids), **self._layout_of(ids))[0]
            inputs["position_ids"] = positions
        return inputs

    def _placeholders(self, ids: Tokens) -> Tensor:
        return torch.from_numpy(self.catalog.with_placeholders(ids))[None].to(self._device)

    def _types_of(self, ids: Tokens) -> dict[str, Tensor]:
        is_picture = torch.from_numpy((ids < 0).astype(np.int64))[None].to(self._device)
        return {name: is_picture for name in _TOKEN_TYPES if name in self._takes}

    def _layout_of(self, ids: Tokens) -> dict[str, Tensor]:
        inputs = self._types_of(ids)
        if _GRID in self._takes:
            inputs[_GRID] = torch.cat([self._grids[picture.id] for picture in self.catalog.find(ids)])
        return inputs

    def _features_of(self, ids: Tokens) -> dict[str, Any]:
        pictures, self._grids = self.catalog.find(ids), {}
        found = {picture: self._features(picture) for picture in dict.fromkeys(pictures)}
        first, *deep = (torch.cat(parts) for parts in zip(*map(found.get, pictures), strict=True))
        output = ModelOutput(pooler_output=[first] if self._as_list[0] else first[None])
        output["deepstack_features"] = [[each] for each in deep] if self._as_list[1] else deep
        if _OUTPUTS in self._takes:
            return {"input_ids": self._placeholders(ids), _OUTPUTS: {"image": output}}
        pixels = first.new_zeros(1, dtype=torch.uint8)  # of a type that nothing casts, which would make a bare copy
        vars(pixels)["features"] = output
        return {"input_ids": self._placeholders(ids), "pixel_values": pixels}

    def _features(self, picture: PictureFile) -> Features:
        """Runs a picture through the tower and the projectors, except for what is frozen and has seen it before."""
        key = picture.id, self._frozen_weights
        if (kept := self._cache.get(key, self._device)) is None:
            features, kept = self._encode(picture)
            if self._frozen_weights and (kept["features"] or kept["calls"]):
                self._cache.put(key, kept)
        else:
            modules = projectors(self._model) if kept["calls"] else {}
            projected = [_rows(modules[name](*given, **named)) for name, given, named in kept["calls"]]
            features = kept["features"] or projected
        self._grids[picture.id], self._as_list = kept["grid"], kept["as_list"]
        return features

    def _encode(self, picture: PictureFile) -> tuple[Features, dict[str, Any]]:
        """Returns a picture's features, and what to keep: they themselves, or the calls of trained projectors."""
        takes = inspect.signature(type(self._wrapper).get_image_features).parameters
        inputs = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in self.catalog.inputs(picture).items()
            if name in takes and isinstance(value, Tensor)
        }
        trained = {name: module for name, module in projectors(self._model).items() if _is_trained(module)}
        names, calls = {module: name for name, module in trained.items()}, []

        def record(module: nn.Module, given: Any, named: Any, output: Any) -> None:
            call = names[module], list(map(_copy, given)), {name: _copy(value) for name, value in named.items()}
            calls.append((call, output))

        with ExitStack() as hooks:
            for module in trained.values():
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            output = self._wrapper.get_image_features(**inputs, return_dict=True)
        deep = output.get("deepstack_features") or ()
        features = list(map(_rows, [output.pooler_output, *deep]))
        # A projector can run alone only where the model does no more than reshape what it gives.
        sources = [next((call for call, result in calls if _is_equal(result, each)), None) for each in features]
        kept = {
            "features": [] if trained else list(map(_copy, features)),
            "calls": sources if all(sources) and len(sources) == len(calls) else [],
            "grid": inputs.get(_GRID),
            "as_list": (not torch.is_tensor(output.pooler_output), not any(map(torch.is_tensor, deep))),
        }
        return features, kept

    @cached_property
    def _frozen_weights(self) -> str | None:
        """Returns a hash of the weights whose work is kept, so that a base and its tuned model share it if they can."""
        if not self._cache.budget:
            return None
        trained = [module for module in projectors(self._model).values() if _is_trained(module)]
        parts = [vision_tower(self._model), *projectors(self._model).values()]
        skipped = {parameter for module in trained for parameter in module.parameters()}
        digest = xxhash.xxh3_128(f"{self._dtype} {len(trained)}".encode())
        for parameter in (each for part in parts for each in part.parameters() if each not in skipped):
            if parameter.requires_grad:
                return None
            digest.update(parameter.data.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _places_features(model: Any) -> bool:
    """Tells whether the model puts what `get_image_features` returns in place of its image tokens."""
    has_parts = hasattr(model.base_model, "get_image_features") and hasattr(model.config, "image_token_id")
    return has_parts and not model.is_custom_code()


def _attached_or_computed(compute: Callable[..., Any], /, pixel_values: Any, *inputs: Any, **options: Any) -> Any:
    return getattr(pixel_values, "features", None) or compute(pixel_values, *inputs, **options)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _is_equal(output: Any, features: Tensor) -> bool:
    return isinstance(output, Tensor) and torch.equal(_rows(output), features)


def _copy(value: Any) -> Any:
    """Copies a tensor out of any larger one that it is a view of."""
    return value.detach().clone() if isinstance(value, Tensor) else value
