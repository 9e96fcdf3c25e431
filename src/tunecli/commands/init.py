import os
from pathlib import Path

from tunecli import files, terminal
from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.data.dataset.early_faults import first_unreadable_row
from tunecli.data.formats.file import ReadOptions
from tunecli.errors import UserError
from tunecli.methods import find_method
from tunecli.runs.folder import RunFolder
from tunecli.runs.targets import includes
from tunecli.starter.importing import import_config
from tunecli.starter.writing import write_config, write_starter


def init(
    data: PathLike | None = None,
    *,
    model: str | None = None,
    method: str | None = None,
    from_config: PathLike | None = None,
    output: PathLike = "tune.yaml",
    overwrite: bool = False,
    quiet: bool = False,
) -> None:
    """Write a commented config for `data` or for the bundled sample, or translate the one of another tool."""
    path = Path(output).expanduser()
    folders = [RunFolder(name) for name in (model, path.parent) if name]
    if path.is_file() and any((each.is_run or each.has_model) and each.holds(path) for each in folders):
        raise UserError(f"{path} is a part of a model or a run. Name another file for the config with --output.")
    if data is None and from_config is None:
        write_starter(path, model, method or "sft", overwrite=overwrite)
        return
    source = "" if data is None else os.path.expanduser(data)  # noqa: PTH111 (keeps the spelling otherwise)
    if data is not None and includes(source, path):
        raise UserError(f"{path} is the data. Name another file for the config with --output.")
    other = None if from_config is None else Path(from_config).expanduser()
    if other and other.exists() and path.exists() and path.samefile(other):
        raise UserError(f"{path} is the config to translate. Name another file for the new one with --output.")
    files.check_new_file(path, overwrite)
    if method:
        find_method(method, "--method")
    if other:
        listing = import_config(other, path, method, model, source)
        if not quiet:
            terminal.write(listing)
        return
    first_unreadable_row(source, ReadOptions())  # for the faults of the whole file; stray rows are skipped
    with reporting(quiet) as events:
        from tunecli.starter.suggestions import suggest_settings

        write_config(path, suggest_settings(source, model, method, path, events))
