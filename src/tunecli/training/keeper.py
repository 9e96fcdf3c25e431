"""When checkpoints are written, and which are kept."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from tunecli import files
from tunecli.events import Events, Save
from tunecli.methods import lower_is_better
from tunecli.models.processes import Processes
from tunecli.runs import RunFolder
from tunecli.runs.checkpoints import SavedState
from tunecli.training.state import TrainingState

_SECONDS_BETWEEN = 600
_LAST_KEPT = 2
MOST_ON_DISK = _LAST_KEPT + 2  # with the best, and one that is being written
_FILE_BYTES = 2**30  # and so about the memory that saving needs


class Keeper:
    def __init__(
        self,
        folder: RunFolder,
        processes: Processes,
        events: Events,
        *,
        every: int | None,
        metric: str,
        add_result: Callable[[Path], None] | None,
    ) -> None:
        """`metric` decides which checkpoint is the best; `add_result` makes one usable as a run's folder."""
        self._folder, self._processes, self._events = folder, processes, events
        self._every, self.metric, self._add_result = every, metric, add_result
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 if self._every else self.is_due_by_clock()

    def is_due_by_clock(self) -> bool:
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN

    def best_step(self, evaluations: Mapping[int, Mapping[str, float]]) -> int | None:
        sign = 1 if lower_is_better(self.metric) else -1
        return min(evaluations, key=lambda step: (sign * evaluations[step][self.metric], step), default=None)

    def save(self, saved: SavedState, state: TrainingState) -> None:
        if self._processes.is_main:
            self._write(saved, state)
        elif state.is_sharded:
            for _ in state.tensors():  # the main process needs this one's part of each
                pass
        self._saved_at = time.monotonic()

    def _write(self, saved: SavedState, state: TrainingState) -> None:
        checkpoints, step = self._folder.checkpoints, saved.record.steps
        files.sync(self._folder.metrics)
        with checkpoints.writing(saved) as draft:
            for number, tensors in enumerate(_grouped(state.tensors()), start=1):
                save_file(tensors, draft.tensor_file(number))
            if self._add_result:
                self._add_result(draft.path)
        steps = checkpoints.steps()
        best = self.best_step({each: saved.evaluations[each] for each in steps if each in saved.evaluations})
        checkpoints.keep_only([*steps[-_LAST_KEPT:], *([] if best is None else [best])])
        self._folder.write_record(saved.record)
        self._events.emit(Save(step, checkpoints.at(step).path))

    def damage(self, step: int) -> str | None:
        return self._processes.from_main(self._folder.checkpoints.at(step).damage)

    def load(self, step: int, state: TrainingState, *, weights_only: bool = False) -> None:
        """The main process reads and passes on, so the others need no access to the run folder."""
        for path in self._processes.from_main(self._folder.checkpoints.at(step).tensor_files):
            state.load(self._processes.from_main(partial(load_file, path)), weights_only=weights_only)


def _grouped(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size > _FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = tensor
        size += tensor.nbytes
    yield group
