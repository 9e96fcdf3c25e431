"""Opens a vision model's own processor, on Pillow and for pictures alone."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from transformers.utils import is_torchvision_available

from tunecli.config.schema import ModelSettings
from tunecli.errors import UserError
from tunecli.models.hub import explain_hub_errors, hub_options, read_json

_FILES = ("preprocessor_config.json", "processor_config.json")
_SMALL, _LARGE = 64, 2048  # pixels a side


class PictureProcessor:
    def __init__(self, settings: ModelSettings, config: Any, tokenizer: Any) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)  # some processors add tokens to theirs
        with explain_hub_errors(settings.name, "processor"), _explain_torchvision(settings.name):
            self._processor = _open(settings, config, self.tokenizer)
        token_id = getattr(config, "image_token_id", None)  # what the model replaces by a picture's features
        self.marker: str = getattr(self._processor, "image_token", "")  # what a chat template writes for a picture
        self.placeholder: str = self.tokenizer.convert_ids_to_tokens(token_id or 0)
        self._max_side: int | None = None
        if not (token_id is not None and self.marker and self._marks_pictures(token_id)):
            raise UserError(
                f"{settings.name} can be trained on text, but not on pictures: its processor doesn't write a picture "
                "as a run of the model's image token."
            )
        if settings.max_image_size:
            self._limit_size(settings.name, settings.max_image_size)

    def inputs(self, image: Image.Image) -> dict[str, Any]:
        """Returns the tensors that the vision tower takes."""
        output = self._process(image, return_tensors="pt")
        return {name: value for name, value in output.items() if not name.endswith(("input_ids", "token_type_ids"))}

    def expansion(self, width: int, height: int) -> str:
        """Returns the text that replaces the marker of a picture of this size."""
        output = self._process(Image.new("RGB", (width, height)), return_text_replacement_offsets=True)
        return output["text_replacement_offsets"][0][0]["replacement"]

    @property
    def needs_gaps(self) -> bool:
        """Tells whether the model reads pictures that touch as one, as those with M-RoPE do."""
        return "image_grid_thw" in self._processor.image_processor.model_input_names

    @cached_property
    def takes_several(self) -> bool:
        """Tells whether a picture has the same tokens beside another as alone. In LLaVA-OneVision it hasn't."""
        side = min(_SMALL, self._max_side or _SMALL)
        image = Image.new("RGB", (side, side))
        both = self._processor(text=[self.marker * 2], images=[[image, image]], return_text_replacement_offsets=True)
        return both["text_replacement_offsets"][0][1]["replacement"] == self.expansion(side, side)

    def _process(self, image: Image.Image, **options: Any) -> Any:
        if self._max_side:
            image.thumbnail((self._max_side, self._max_side))
        output = self._processor(text=[self.marker], images=[[image]], add_special_tokens=False, **options)
        output.pop("attention_mask", None)
        return output

    def _marks_pictures(self, token_id: int) -> bool:
        """Tells whether the processor does no more to a text than to replace each marker."""
        output = self._process(Image.new("RGB", (224, 224)), return_text_replacement_offsets=True)
        if not output.get("text_replacement_offsets"):
            return False
        ids = self.tokenizer.encode(output["text_replacement_offsets"][0][0]["replacement"], add_special_tokens=False)
        return token_id in ids and ids == list(output["input_ids"][0])

    def _limit_size(self, name: str, side: int) -> None:
        own = self._processor.image_processor
        if size := _limited_size(dict(getattr(own, "size", None) or {}), side):
            self._processor.image_processor = type(own).from_dict(own.to_dict() | {"size": size})
            return
        if self.expansion(_LARGE, _LARGE) == self.expansion(_SMALL, _SMALL):
            raise UserError(f"model.max_image_size has no effect: {name} gives any picture as many tokens. Remove it.")
        self._max_side = side


def _open(settings: ModelSettings, config: Any, tokenizer: Any) -> Any:
    """Opens a processor without its parts for video and sound. `AutoProcessor` would need torchvision for those."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

    names = [(read_json(settings, file) or {}).get("processor_class") for file in _FILES]
    name = next(filter(None, [*names, PROCESSOR_MAPPING_NAMES.get(config.model_type)]), None)
    if not (own := name and processor_class_from_name(name)):
        raise ValueError("transformers has no class for it")

    class ForPictures(own):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> Any:
            return part and super().check_argument_for_proper_class(name, part)

        @classmethod
        def _get_arguments_from_pretrained(cls, *_: Any, **given: Any) -> list[Any]:
            """Serves transformers 5.17, which would load even the parts that it is given."""
            pictures = AutoImageProcessor.from_pretrained(settings.name, backend="pil", **hub_options(settings))
            return [given.get(part, pictures) for part in cls.get_attributes()]

    absent = {part: False for part in own.get_attributes() if part not in ("image_processor", "tokenizer")}
    return ForPictures.from_pretrained(
        settings.name, backend="pil", tokenizer=tokenizer, **absent, **hub_options(settings)
    )


@contextmanager
def _explain_torchvision(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower() or is_torchvision_available():
            raise
        raise UserError(f"The processor of {name} needs torchvision for pictures: pip install torchvision") from error


def _limited_size(size: Mapping[str, Any], side: int) -> dict[str, int] | None:
    """Lowers a processor's `size`, if that is a limit. Where it has two, as in Qwen-VL, they are areas."""
    edges = {name: size[name] for name in ("shortest_edge", "longest_edge") if size.get(name)}
    limit = side ** len(edges)
    return {name: min(value, limit) for name, value in edges.items()} if "longest_edge" in edges else None


def processor_fingerprint(settings: ModelSettings) -> str | None:
    """Covers what decides a picture's tokens, without loading the processor. Returns None if there is none."""
    stored = [read_json(settings, name) for name in _FILES]
    return json.dumps([settings.max_image_size, *stored], sort_keys=True) if any(stored) else None


def save_size_limit(side: int, folder: Path) -> None:
    """Writes `model.max_image_size` into the processor's files in a folder, so that other programs follow it."""
    for path in (folder / name for name in _FILES if (folder / name).exists()):
        stored = json.loads(path.read_bytes())
        values = stored.get("image_processor", stored)
        older = ("min_pixels", "max_pixels")  # Qwen2-VL's names, which go first
        values |= {name: min(values[name], side**2) for name in older if values.get(name)}
        if isinstance(values.get("size"), dict) and (size := _limited_size(values["size"], side)):
            values["size"] = size
        path.write_text(json.dumps(stored, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
