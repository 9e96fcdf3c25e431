"""`init` and `check`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import tunecli
from tunecli import terminal
from tunecli.cli.app import ConfigFile, Json, Overrides, app, printing
from tunecli.cli.check_screen import show_check


@app.command()
def init(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A file, folder, quoted glob or Hub data set.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A Hub id or a folder; by default a small one.")] = None,
    method: Annotated[str | None, typer.Option(help="By default, the one that the data is shaped for.")] = None,
    output: Annotated[Path, typer.Option(help="The config file to write.")] = Path("tune.yaml"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the config file.")] = False,
) -> None:
    """Write a commented config for your data, or for the bundled sample."""
    tunecli.init(data, model=model, method=method, output=output, overwrite=overwrite)
    name = shlex.quote(str(output))
    terminal.write(terminal.printable(f"Wrote {output}. Next:\n  tunecli check {name}\n  tunecli train {name}\n"))


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(metavar="N", help="Show the first N kept rows as they are trained.")] = 2,
    as_json: Json = False,
) -> None:
    """Show what would be trained, without loading weights."""
    with printing(as_json, show_check) as give:
        give(tunecli.check(config, overrides=overrides or (), show=show))
