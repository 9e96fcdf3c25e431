"""Writes a model or an adapter, with everything needed to use it as it was trained."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from tunecli.config.schema import ModelSettings
from tunecli.models.adapters import sorted_config
from tunecli.models.base import BaseModel
from tunecli.models.heads import POOLED_HEAD
from tunecli.models.own_files import save_config, save_generation_config, save_image_processor, save_tokenizer
from tunecli.models.pissa import plain_state
from tunecli.models.sentences import Dense, write_pooling
from tunecli.models.tasks import write_task


def save_weights(model: Any, base: BaseModel, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        save_whole(model, folder)
        save_config(model.config, [base.settings], folder)
        return
    # Added tokens' rows are in the adapter. The others never change, and peft would ask the Hub whether they have.
    tensors = get_peft_model_state_dict(model, plain_state(model), save_embedding_layers=False)
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = sorted_config(model)
    config.base_model_name_or_path, config.revision = base.settings.name, base.revision
    config.save_pretrained(str(folder))


def save_whole(model: Any, folder: Path) -> None:
    """Without a pooled head, which `save_companions` writes."""
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(POOLED_HEAD)}
    model.save_pretrained(folder, state_dict=state)


def save_companions(
    base: BaseModel,
    folder: Path,
    stop_ids: Iterable[int],
    pooled_head: Dense | None,
    origins: Sequence[ModelSettings] = (),
) -> None:
    """What goes with the weights: the tokenizer or image processor, and the stop tokens, labels or pooling.

    `origins` are the models whose own files are to be kept, the likeliest first; by default, the base.
    """
    if base.task.name == "classify-image":
        save_image_processor(base.tokenizer, origins or [base.settings], folder)
    else:
        save_tokenizer(base.tokenizer, origins or [_tokenizer_origin(base.settings)], folder)
    if base.task.generates:
        save_generation_config(_with_stops(base, stop_ids), origins or [base.settings], folder)
        return
    write_task(base.task, folder)
    if pooling := base.pooling:
        pooling = replace(pooling, dense=(pooled_head,), normalises=False) if pooled_head else pooling
        write_pooling(pooling, base.text_config.hidden_size, base.tokenizer.model_max_length, folder)


def _tokenizer_origin(settings: ModelSettings) -> ModelSettings:
    if settings.tokenizer in (None, settings.name):
        return settings
    return settings.model_copy(update={"name": settings.tokenizer, "revision": None})


def _with_stops(base: BaseModel, stop_ids: Iterable[int]) -> Any:
    generation = copy.deepcopy(base.generation)
    stops = list(dict.fromkeys([*stop_ids, *base.stop_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    if generation.pad_token_id is None:
        generation.pad_token_id = stops[0] if base.tokenizer.pad_token_id is None else base.tokenizer.pad_token_id
    generation._from_model_config = False  # or transformers would rebuild it from the model's config
    return generation
