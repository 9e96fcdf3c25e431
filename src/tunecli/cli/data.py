"""`init` and `check`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tunecli.api.starter import DEFAULT_MODEL, write_starter
from tunecli.cli.app import app


@app.command()
def init(
    model: Annotated[str, typer.Option(help="A Hub id or a folder.")] = DEFAULT_MODEL,
    method: Annotated[str, typer.Option(help="sft, dpo or orpo.")] = "sft",
    output: Annotated[Path, typer.Option(help="The config file to write.")] = Path("tune.yaml"),
) -> None:
    """Write a commented config for the bundled sample."""
    write_starter(output, model, method)
    typer.echo(f"Wrote {output}. Next: tunecli train {shlex.quote(str(output))}")
