"""An image classifier, whose image processor stands where a text model has its tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # 5.17's top-level one needs torchvision

from tunecli.config.schema import Config, ModelSettings
from tunecli.data.examples import Picture, TokenSequence
from tunecli.data.rows import Prompt
from tunecli.data.tokenize.pictures import PictureEncoder, augmented
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import UserError
from tunecli.inference.options import InferenceOptions
from tunecli.models.config_files import save_image_processor
from tunecli.models.hub import explain_hub_errors, hub_options
from tunecli.scoring.scorer import Scorer
from tunecli.scoring.sequence_scorer import SequenceScorer
from tunecli.tasks.base import Usage
from tunecli.tasks.classify.classifier import Classifier
from tunecli.tasks.classify_image import Pictures
from tunecli.tasks.registry import Task, write_task

_USUAL_PATCH = 16  # pixels; it stands in where a model has no patches, since only memory is planned by it


@dataclass(frozen=True)
class ImageClassifier(Classifier):
    suitable_models = "an image model, such as ViT or DINOv2"
    auto_class = transformers.AutoModelForImageClassification
    max_length = None
    input_kind = Pictures()

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        processor = _open_processor(settings, trained_in, task.image_size)
        return cls(settings, config, processor, task, own_task).with_labels(task.labels)

    def create_encoder(self, config: Config, today: date) -> PictureEncoder:
        pixels = self.tokenizer(images=Image.new("RGB", (32, 32)), return_tensors="pt")["pixel_values"]
        height, width = pixels.shape[-2:]
        own, size = self.config, self.task.image_size
        patch = own.patch_size if isinstance(getattr(own, "patch_size", None), int) else _USUAL_PATCH
        is_fixed = not own.model_type.startswith("dino")
        if size and (size < patch or (is_fixed and size != getattr(own, "image_size", size))):
            sizes = f"at least {patch}" if size < patch else f"only {own.image_size}"
            raise UserError(f"method.image_size can't be {size}: {self.settings.name} takes {sizes} pixels a side.")
        return PictureEncoder((height // patch) * (width // patch) + 1)

    def create_scorer(self, model: Any, dtype: torch.dtype) -> Scorer:
        scorer = _PictureScorer(model, dtype, self.tokenizer)
        scorer.keeps_only_class = self.has_one_label
        return scorer

    def render_input(self, encoder: PictureEncoder, prompt: Prompt, options: InferenceOptions) -> Passage:
        return encoder.passage(str(Path(str(prompt.input)).expanduser()))

    @property
    def usage(self) -> Usage:
        return self.with_advice(Usage("image-classification", "picture.jpg", "`AutoModelForImageClassification`"))

    def sample_inputs(self, encoder: PictureEncoder, max_length: int) -> list[TokenSequence]:
        return list(map(_noise, range(3)))

    def save_other_files(self, folder: Path, origins: Sequence[ModelSettings], read: Callable[[str], Tensor]) -> None:
        save_image_processor(self.tokenizer, origins or [self.settings], folder)
        write_task(self.task, folder)


class _PictureScorer(SequenceScorer):
    filler = Picture(np.zeros(2, np.int32), np.ones(2, np.bool_))

    def __init__(self, model: Any, dtype: torch.dtype, processor: Any) -> None:
        super().__init__(model, dtype)
        self._processor = processor

    def padded_inputs(self, sequences: Sequence[Picture]) -> dict[str, Tensor]:
        pixels = self._processor(images=list(map(augmented, sequences)), return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels.to(self.device, self.dtype)}

    def trial_inputs(self) -> list[Picture]:
        return [_noise(1), _noise(2)]


def _noise(seed: int) -> Picture:
    return Picture(np.array([seed], np.int32), np.ones(1, np.bool_))


def _open_processor(settings: ModelSettings, trained_in: Path | None, size: int | None) -> Any:
    is_saved = trained_in is not None and (trained_in / "preprocessor_config.json").exists()
    source, options = (trained_in, {}) if is_saved else (settings.name, hub_options(settings))
    with explain_hub_errors(settings.name, "image processor"):
        processor = AutoImageProcessor.from_pretrained(source, backend="pil", **options)
    if size:
        square = {"height": size, "width": size}
        return type(processor).from_dict(processor.to_dict() | {"size": square, "crop_size": square})
    return processor
