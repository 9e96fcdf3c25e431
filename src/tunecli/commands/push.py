from typing import Any

from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.runs.targets import find_target


def push(run: PathLike, repo: str, *, public: bool = False, quiet: bool = False) -> dict[str, Any]:
    """Upload a finished run or a merged folder to the Hub, without checkpoints, rows of data or local paths."""
    target = find_target(run, allow_changed_base=True)  # the base's weights are not read
    with reporting(quiet) as events:
        from tunecli.export.push import run_push

        return run_push(target, repo, events, public=public) | {"warnings": events.warnings}
