"""`init` and `check`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecli import files
from tunecli.api.entry import PathLike
from tunecli.api.inheritance import inherit_adapter
from tunecli.api.reporting import reporting
from tunecli.api.starter import default_model, write_config, write_starter
from tunecli.api.targets import includes
from tunecli.callbacks import create_callbacks
from tunecli.config import ConfigSource, load_config
from tunecli.errors import UserError
from tunecli.methods import create_method, find_method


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
    if data is None:
        write_starter(path, model or default_model(method or "sft"), method or "sft", overwrite=overwrite)
        return
    source = os.path.expanduser(data)  # noqa: PTH111 (keeps the spelling otherwise)
    if includes(source, path):
        raise UserError(f"{path} is the data. Name another file for the config with --output.")
    files.check_new_file(path, overwrite)
    if method:
        find_method(method, "--method")
    with reporting(quiet) as events:
        from tunecli.api.survey import survey

        write_config(path, survey(source, model, method, path, events))


def check(config: ConfigSource, *, overrides: Sequence[str] = (), show: int = 2, quiet: bool = False) -> dict[str, Any]:
    """What a config would train, with its first `show` rows decoded. No weights are loaded."""
    if show < 0:
        raise UserError(f"show can't be {show}; expected 0 or more.")
    settings = load_config(config, overrides)
    method = create_method(settings)
    inherit_adapter(settings)
    create_callbacks(settings)  # for its errors
    with reporting(quiet) as events:
        from tunecli.api.checking import run_check

        return run_check(settings, method, show, events)
