import os
from pathlib import Path

from tunecli import files
from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.errors import UserError
from tunecli.methods import find_method
from tunecli.runs.folder import RunFolder
from tunecli.runs.targets import includes
from tunecli.starter.writing import write_config, write_starter


def init(
    data: PathLike | None = None,
    *,
    model: str | None = None,
    method: str | None = None,
    output: PathLike = "tune.yaml",
    overwrite: bool = False,
    quiet: bool = False,
) -> None:
    """Write a commented config for `data`, or for the bundled sample."""
    path = Path(output).expanduser()
    folders = [RunFolder(name) for name in (model, path.parent) if name]
    if path.is_file() and any((each.is_run or each.has_model) and each.holds(path) for each in folders):
        raise UserError(f"{path} is a part of a model or a run. Name another file for the config with --output.")
    if data is None:
        write_starter(path, model, method or "sft", overwrite=overwrite)
        return
    source = os.path.expanduser(data)  # noqa: PTH111 (keeps the spelling otherwise)
    if includes(source, path):
        raise UserError(f"{path} is the data. Name another file for the config with --output.")
    files.check_new_file(path, overwrite)
    if method:
        find_method(method, "--method")
    with reporting(quiet) as events:
        from tunecli.starter.suggestions import suggest_settings

        write_config(path, suggest_settings(source, model, method, path, events))
