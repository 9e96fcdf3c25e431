"""The tensors of a checkpoint, by name. They are always whole, so any number of processes can take them up."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tunecli.models.references import References
from tunecli.models.sharding import is_part, own_part, placed_like, whole
from tunecli.training.optimizers import trained_parameters
from tunecli.training.step import Stepper


class TrainingState:
    def __init__(self, stepper: Stepper, references: Mapping[str, References]) -> None:
        self._scorer, self._optimizer, self._references = stepper.objective.scorer, stepper.optimizer, references
        self._parameters = trained_parameters(self._scorer.model)

    @property
    def is_sharded(self) -> bool:
        return any(map(is_part, self._parameters.values()))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            yield f"weight/{name}", whole(parameter)
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    yield f"optimizer/{key}/{name}", whole(value)
                elif value is not None:  # such as a count of steps
                    yield f"optimizer-number/{key}/{name}", torch.tensor(value, dtype=_exact_type(value))
        for name, references in self._references.items():
            yield f"references/{name}", torch.from_numpy(references.totals.copy())

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], *, weights_only: bool) -> None:
        for full_name, tensor in tensors.items():
            match full_name.split("/", 2):
                case ["weight", name]:
                    self._parameters[name].copy_(placed_like(tensor, self._parameters[name]))
                case ["optimizer", key, name] if not weights_only:
                    parameter = self._parameters[name]
                    stays_on_cpu = key == "step" and not self._optimizer.defaults.get("fused")
                    value = tensor.clone() if stays_on_cpu else placed_like(tensor, parameter)
                    self._optimizer.state[parameter][key] = value
                case ["optimizer-number", key, name] if not weights_only:
                    self._optimizer.state[self._parameters[name]][key] = tensor.item()
                case ["references", name] if not (weights_only or self._references[name].sealed):
                    self._references[name].totals = tensor.numpy().copy()
        self._scorer.weights_changed()

    def is_finite(self) -> bool:
        return all(own_part(parameter.detach()).isfinite().all() for parameter in self._parameters.values())


def _exact_type(number: Any) -> torch.dtype:
    return torch.int64 if isinstance(number, int) else torch.float64
