from pathlib import Path
from typing import Any

from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.runs.targets import find_target


def merge_adapter(
    run: PathLike,
    output: PathLike,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    check: bool = True,
    allow_changed_base: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write the base with the adapter folded in, as a folder that plain transformers loads."""
    target = find_target(run, allow_changed_base)
    with reporting(quiet) as events:
        from tunecli.export.merge import run_merge

        result = run_merge(target, Path(output).expanduser(), dtype, events, overwrite=overwrite, check=check)
        return result | {"warnings": events.warnings}
