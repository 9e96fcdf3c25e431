"""Writes a model or an adapter, with everything needed to use it as it was trained."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from tunecli.models.adapters import sorted_config
from tunecli.models.base import BaseModel
from tunecli.models.own_files import save_config
from tunecli.models.pissa import plain_state


def save_model(model: Any, base: BaseModel, folder: Path) -> None:
    _save_weights(model, base, folder)
    base.save_companions(folder, (), lambda name: attrgetter(name)(model))


def _save_weights(model: Any, base: BaseModel, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        save_whole(model, base, folder)
        save_config(model.config, [base.settings], folder)
        return
    # Added tokens' rows are in the adapter. The others never change, and peft would ask the Hub whether they have.
    tensors = get_peft_model_state_dict(model, plain_state(model), save_embedding_layers=False)
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = sorted_config(model)
    config.base_model_name_or_path, config.revision = base.settings.name, base.revision
    config.save_pretrained(str(folder))


def save_whole(model: Any, base: BaseModel, folder: Path) -> None:
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(base.separate_modules)}
    model.save_pretrained(folder, state_dict=state)
