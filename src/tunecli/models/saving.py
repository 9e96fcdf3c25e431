"""Saves a trained model or its adapter."""

from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from tunecli.errors import UserError
from tunecli.models.adapters import save_adapter
from tunecli.models.base import BaseModel
from tunecli.models.config_files import save_config, save_licences
from tunecli.models.stored import NotStreamable, StoredModel, tied_names
from tunecli.models.structure import towers
from tunecli.models.towers import Unloaded
from tunecli.models.weights import load_weights


def save_model(model: Any, base: BaseModel, folder: Path) -> None:
    """Writes a model or an adapter, with everything needed to use it as it was trained."""
    if isinstance(model, PeftModel):
        save_adapter(model, base, folder)
    else:
        save_weights(model, base, folder, torch.float32)
        save_config(model.config, [base.settings], folder)
        save_licences([base.settings], folder)
    base.save_other_files(folder, (), lambda name: attrgetter(name)(model))


def save_weights(model: Any, base: BaseModel, folder: Path, dtype: torch.dtype) -> None:
    """Writes the weights in the layout of the base's files, with the tensors of those that the model didn't load."""
    try:
        stored = StoredModel(base)
    except (NotStreamable, UserError):  # the base may be gone by now
        _load_towers(model, base, dtype)
        state = {name: each for name, each in model.state_dict().items() if not name.startswith(base.separate_modules)}
        model.save_pretrained(folder, state_dict=state)
        return
    state = model.state_dict()

    def read(name: str, dtype: torch.dtype) -> torch.Tensor:
        return state[name].to("cpu", dtype if state[name].is_floating_point() else None, copy=True)

    stored.write(folder, dict.fromkeys(names[0] for names in tied_names(model).values()), read, dtype)
    model.config.architectures, model.config.dtype = [type(stored.skeleton).__name__], dtype


def _load_towers(model: Any, base: BaseModel, dtype: torch.dtype) -> None:
    """Puts back the towers that were left out. If the base is gone, the trained weights are saved without them."""
    if names := [name for name, tower in towers(model).items() if isinstance(tower, Unloaded)]:
        with suppress(UserError):
            whole = load_weights(base, dtype, torch.device("cpu"), mapped=True, whole=True)
            whole = whole.dequantize(dtype) if getattr(whole, "hf_quantizer", None) else whole
            for name in names:
                model.set_submodule(name, whole.get_submodule(name))
