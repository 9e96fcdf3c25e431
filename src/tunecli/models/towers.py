"""Leaves out the towers that a run doesn't need, so that their weights are never read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tunecli.models.base import BaseModel
from tunecli.models.structure import towers, unwrapped, vision_tower


class Unloaded(nn.Module):
    """Stands in for a tower. A wrapper calls none on text, but may ask one for its config or its device."""

    def __init__(self, weightless: nn.Module) -> None:
        super().__init__()
        vars(self)["_weightless"] = weightless  # not as a child, which would have parameters

    def __getattr__(self, name: str) -> Any:
        is_about_weights = name.startswith("_") or name == "all_tied_weights_keys"
        return super().__getattr__(name) if is_about_weights else getattr(self._weightless, name)


def drop_unused_towers(model: Any, base: BaseModel) -> None:
    """Replaces each tower that the rows don't need, unless the adapter has a tensor in it."""
    trained = {part for name in base.trained_names for part in name.split(".")}  # older files nest them otherwise
    for name, tower in towers(model).items():
        if not (base.uses_pictures and tower is vision_tower(model)) and name.rpartition(".")[2] not in trained:
            unwrapped(model).set_submodule(name, Unloaded(tower))


@contextmanager
def towers_like(skeleton: Any) -> Iterator[None]:
    """Makes a model that is built meanwhile lack the towers that the skeleton lacks.

    A device map can't do it: it puts accelerate's hooks on every module, and bitsandbytes refuses most such maps.
    """
    holder = skeleton.base_model
    dropped = {name for name, child in holder.named_children() if isinstance(child, Unloaded)}

    def replace(parent: nn.Module, name: str, child: nn.Module) -> Any:
        return Unloaded(child) if type(parent) is type(holder) and name in dropped else None

    with register_module_module_registration_hook(replace):
        yield
