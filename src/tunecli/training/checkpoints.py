"""Decides when checkpoints are written and which are kept, and moves a run's tensors in and out of them."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tunecli import files
from tunecli.distributed.processes import buckets
from tunecli.distributed.sharding import distribute_like, full_tensor, is_dtensor
from tunecli.events import Events, Save
from tunecli.methods.base import LOWER, metric_direction
from tunecli.models.saved_adapters import PREFIX, Renaming
from tunecli.models.structure import is_within, other_parts
from tunecli.runs.checkpoint_files import SavedState
from tunecli.runs.folder import RunFolder
from tunecli.training.optimizers import trained_parameters
from tunecli.training.step import TrainState

_SECONDS_BETWEEN = 600
_LAST_KEPT = 2
MOST_ON_DISK = _LAST_KEPT + 2  # with the best, and one that is being written
_FILE_BYTES = 2**30  # and so about the memory that saving needs


@dataclass
class CheckpointManager:
    folder: RunFolder
    state: TrainState
    events: Events
    metric: str  # which decides the best checkpoint
    add_result: Callable[[Path], None] | None  # makes a checkpoint usable as a run's folder
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def _parameters(self) -> dict[str, nn.Parameter]:
        return trained_parameters(self.state.batcher.scorer.model)

    def is_due(self, step: int) -> bool:
        every = self.state.plan.config.train.save_every
        return step % every == 0 if every else self.is_due_by_clock()

    def is_due_by_clock(self) -> bool:
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN

    def best_step(self, evaluations: Mapping[int, Mapping[str, float]]) -> int | None:
        sign = 1 if metric_direction(self.state.method, self.metric) == LOWER else -1
        return min(evaluations, key=lambda step: (sign * evaluations[step][self.metric], step), default=None)

    def save(self, saved: SavedState) -> None:
        processes = self.state.batcher.processes
        frozen = {f"references/{name}": model.state(processes) for name, model in self.state.frozen.items()}
        tensors = chain(self._tensors(), ((name, each) for name, each in frozen.items() if each is not None))
        if processes.is_main:
            self._write(saved, tensors)
        elif any(map(is_dtensor, self._parameters.values())):
            for _ in tensors:  # the main process needs this one's shard of each
                pass
        self._saved_at = time.monotonic()

    def _write(self, saved: SavedState, tensors: Iterable[tuple[str, Tensor]]) -> None:
        checkpoints, step = self.folder.checkpoints, saved.record.steps
        files.sync(self.folder.metrics)
        with checkpoints.writing(saved) as draft:
            for number, group in enumerate(buckets(tensors, _FILE_BYTES, lambda item: item[1].nbytes), start=1):
                save_file(dict(group), draft.tensor_file(number))
            if self.add_result:
                self.add_result(draft.path)
        steps = checkpoints.steps()
        best = self.best_step({each: saved.evaluations[each] for each in steps if each in saved.evaluations})
        checkpoints.keep_only([*steps[-_LAST_KEPT:], *([] if best is None else [best])])
        self.folder.write_record(saved.record)
        self.events.emit(Save(step, checkpoints.at(step).path))

    def load(self, step: int, *, weights_only: bool = False) -> None:
        """Loads a checkpoint. The main process broadcasts it, so the others need no access to the run folder."""
        on_main = self.state.batcher.processes.run_on_main
        for path in on_main(self.folder.checkpoints.at(step).tensor_files):
            tensors = on_main(partial(load_file, path))
            self._load({name: each for name, each in tensors.items() if name.startswith("weight/") or not weights_only})
        self.state.batcher.scorer.weights_changed()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights and optimizer state unsharded, so that any number of processes can resume."""
        for name, parameter in self._parameters.items():
            yield f"weight/{name}", full_tensor(parameter)
            for key, value in self.state.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    yield f"optimizer/{key}/{name}", full_tensor(value)
                elif value is not None:  # such as a count of steps
                    exact = torch.int64 if isinstance(value, int) else torch.float64
                    yield f"optimizer-number/{key}/{name}", torch.tensor(value, dtype=exact)

    @torch.no_grad()
    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        parameters, optimizer = self._parameters, self.state.optimizer
        # Earlier releases trained some wrappers as their text-only class, and others with their towers.
        model = self.state.batcher.scorer.model
        renamed, parts = Renaming.of(model), other_parts(model)
        for full_name, tensor in tensors.items():
            *kind, name = full_name.split("/", 2)
            match [*kind, renamed(name)]:
                case [*_, name] if name not in parameters and is_within(name.removeprefix(PREFIX), parts):
                    pass
                case ["weight", name]:
                    parameters[name].copy_(distribute_like(tensor, parameters[name]))
                case ["optimizer", key, name]:
                    stays_on_cpu = key == "step" and not optimizer.defaults.get("fused")
                    value = tensor.clone() if stays_on_cpu else distribute_like(tensor, parameters[name])
                    optimizer.state[parameters[name]][key] = value
                case ["optimizer-number", key, name]:
                    optimizer.state[parameters[name]][key] = tensor.item()
                case ["references", name]:
                    self.state.frozen[name].load_state(tensor)
