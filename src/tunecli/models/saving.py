"""Writes a model or an adapter, with everything needed to use it as it was trained."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from tunecli.models.adapters import sorted_config
from tunecli.models.base import BaseModel
from tunecli.models.heads import POOLED_HEAD
from tunecli.models.pissa import plain_state
from tunecli.models.sentences import Dense, write_pooling
from tunecli.models.tasks import write_task


def save_weights(model: Any, base: BaseModel, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        save_whole(model, folder)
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


def save_companions(base: BaseModel, folder: Path, stop_ids: Iterable[int], pooled_head: Dense | None) -> None:
    """What goes with the weights: the tokenizer or image processor, and the stop tokens, labels or pooling."""
    base.tokenizer.save_pretrained(folder)
    if base.task.generates:
        _save_stops(base, stop_ids, folder)
        return
    write_task(base.task, folder)
    if pooling := base.pooling:
        pooling = replace(pooling, dense=(pooled_head,), normalises=False) if pooled_head else pooling
        write_pooling(pooling, base.text_config.hidden_size, base.tokenizer.model_max_length, folder)


def _save_stops(base: BaseModel, stop_ids: Iterable[int], folder: Path) -> None:
    generation = copy.deepcopy(base.generation)
    stops = list(dict.fromkeys([*stop_ids, *base.stop_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    if generation.pad_token_id is None:
        generation.pad_token_id = stops[0] if base.tokenizer.pad_token_id is None else base.tokenizer.pad_token_id
    generation._from_model_config = False  # or transformers would rebuild it from the model's config
    # Not save_pretrained, which refuses sampling settings that many published models have.
    generation.to_json_file(folder / "generation_config.json", use_diff=True)
