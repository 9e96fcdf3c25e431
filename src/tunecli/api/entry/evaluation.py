"""`eval`."""

import os
from typing import Any

from tunecli.api.entry import PathLike
from tunecli.api.reporting import reporting
from tunecli.api.targets import find_target
from tunecli.errors import UserError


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
