"""The encoder that suits a base model's task."""

from datetime import date

from PIL import Image

from tunecli.config import Config
from tunecli.data.encoder import Encoder
from tunecli.data.pictures import PictureEncoder
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.text_encoder import TextEncoder, TextFormat
from tunecli.errors import UserError
from tunecli.models.base import BaseModel

_USUAL_PATCH = 16  # pixels; it stands in where a model has no patches, since only memory is planned by it


def create_encoder(config: Config, base: BaseModel, today: date) -> RowEncoder:
    """Also resolves the data settings that depend on the model."""
    variables = config.model.chat_template_kwargs
    place = f"{config.where('model', 'chat_template_kwargs')}: model.chat_template_kwargs"
    if variables and not base.task.generates:
        raise UserError(f"{place} has no effect with method {config.method.name}; remove it.")
    if base.task.name == "classify-image":
        return PictureEncoder(_patches(base))
    data = config.data
    data.max_length = min(data.max_length, base.max_length or data.max_length)
    if not base.task.generates:
        base.tokenizer.model_max_length = data.max_length  # it is saved, so other programs cut texts as training did
        return TextEncoder(base.tokenizer, base.pooling.text_format if base.pooling else TextFormat())
    encoder = Encoder(base.tokenizer, data, base.stop_ids, today, config.model.add_tokens)
    if variables:
        try:
            encoder.set_variables(variables)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    data.chat = encoder.wraps_prompts
    return encoder


def _patches(base: BaseModel) -> int:
    height, width = base.tokenizer(images=Image.new("RGB", (32, 32)), return_tensors="pt")["pixel_values"].shape[-2:]
    config, size = base.config, base.task.image_size
    patch = config.patch_size if isinstance(getattr(config, "patch_size", None), int) else _USUAL_PATCH
    if size and (
        size < patch or (not config.model_type.startswith("dino") and size != getattr(config, "image_size", size))
    ):
        sizes = f"at least {patch}" if size < patch else f"only {config.image_size}"
        raise UserError(f"method.image_size can't be {size}: {base.settings.name} takes {sizes} pixels a side.")
    return (height // patch) * (width // patch) + 1
