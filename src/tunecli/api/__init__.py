"""Where the parts are put together. Each function does what its command does, and returns what `--json` prints.

torch takes seconds to import, so each function checks what it can before it imports the module that does the work.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunecli.api.inheritance import inherit_adapter
from tunecli.api.reporting import reporting
from tunecli.api.targets import find_target
from tunecli.callbacks import check_hooks, create_callbacks
from tunecli.callbacks.console import ConsoleReporter
from tunecli.config import ConfigSource, load_config
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods import create_method
from tunecli.runs import RunFolder
from tunecli.terminal import quiet_libraries

PathLike = str | os.PathLike[str]


def train(
    config: ConfigSource,
    callbacks: Iterable[object] = (),
    *,
    overrides: Sequence[str] = (),
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train from a config file or mapping, and return the content of run.json."""
    settings = load_config(config, overrides)
    method = create_method(settings)
    inherit_adapter(settings)
    own = list(callbacks)
    for callback in own:
        check_hooks(callback, "callbacks")
    listeners = [*create_callbacks(settings), *own]
    RunFolder(settings.output).check_free(overwrite)
    with reporting(quiet, listeners) as events:
        from tunecli.api.training import run_training

        return run_training(settings, method, events)


def evaluate(
    run: PathLike, *, data: PathLike | None = None, limit: int | None = None, quiet: bool = False
) -> dict[str, Any]:
    """Measure the base and the tuned model on the run's held-out set, or on `data`."""
    if limit is not None and limit < 1:
        raise UserError(f"limit can't be {limit}; expected at least 1.")
    target = find_target(run)
    with reporting(quiet) as events:
        from tunecli.api.evaluation import run_evaluation

        return run_evaluation(target, None if data is None else os.fspath(data), limit, events)


def merge_adapter(run: PathLike, output: PathLike, *, dtype: str | None = None, quiet: bool = False) -> dict[str, Any]:
    """Write the base with the adapter folded in, as a folder that plain transformers loads."""
    target = find_target(run)
    with reporting(quiet) as events:
        from tunecli.api.merging import run_merge

        return run_merge(target, Path(output), dtype, events)
