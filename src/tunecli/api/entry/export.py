"""`merge-adapter` and `export`."""

from pathlib import Path
from typing import Any

from tunecli.api.entry import PathLike
from tunecli.api.reporting import reporting
from tunecli.api.targets import find_target
from tunecli.errors import UserError


def merge_adapter(
    run: PathLike,
    output: PathLike,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    check: bool = True,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write the base with the adapter folded in, as a folder that plain transformers loads."""
    target = find_target(run)
    with reporting(quiet) as events:
        from tunecli.api.merging import run_merge

        result = run_merge(target, Path(output).expanduser(), dtype, events, overwrite=overwrite, check=check)
        return result | {"warnings": events.warnings}


def export_model(
    run: PathLike,
    output: PathLike,
    *,
    format: str = "gguf",
    quant: str = "f16",
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write a run, an adapter or a model as one GGUF file, with an Ollama Modelfile beside it."""
    if format != "gguf":
        raise UserError(f"There is no format '{format}'. Choose from: gguf.")
    target = find_target(run)
    with reporting(quiet) as events:
        from tunecli.api.exporting import run_gguf_export

        result = run_gguf_export(target, Path(output).expanduser(), quant, events, overwrite=overwrite)
        return result | {"warnings": events.warnings}
