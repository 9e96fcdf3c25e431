"""Writes a model or an adapter, with everything needed to prompt it as it was trained."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from tunecli.models.adapters import sorted_config
from tunecli.models.base import BaseModel


def save_weights(model: Any, base: BaseModel, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    # Added tokens' rows are in the adapter. The others never change, and peft would ask the Hub whether they have.
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = sorted_config(model)
    config.base_model_name_or_path, config.revision = base.settings.name, base.revision
    config.save_pretrained(str(folder))


def save_prompt_format(base: BaseModel, stop_ids: Iterable[int], folder: Path) -> None:
    """The tokenizer, its template, and a generation config that stops where the answers did."""
    base.tokenizer.save_pretrained(folder)
    generation = copy.deepcopy(base.generation)
    stops = list(dict.fromkeys([*stop_ids, *base.stop_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    if generation.pad_token_id is None:
        generation.pad_token_id = stops[0] if base.tokenizer.pad_token_id is None else base.tokenizer.pad_token_id
    generation._from_model_config = False  # or transformers would rebuild it from the model's config
    # Not save_pretrained, which refuses sampling settings that many published models have.
    generation.to_json_file(folder / "generation_config.json", use_diff=True)
