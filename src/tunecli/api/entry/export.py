"""`merge-adapter` and `export`."""

from pathlib import Path
from typing import Any

from tunecli.api.entry import PathLike
from tunecli.api.reporting import reporting
from tunecli.api.targets import find_target


def merge_adapter(run: PathLike, output: PathLike, *, dtype: str | None = None, quiet: bool = False) -> dict[str, Any]:
    """Write the base with the adapter folded in, as a folder that plain transformers loads."""
    target = find_target(run)
    with reporting(quiet) as events:
        from tunecli.api.merging import run_merge

        return run_merge(target, Path(output), dtype, events)
