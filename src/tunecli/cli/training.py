"""`train`."""

from typing import Annotated

import typer

import tunecli
from tunecli.cli.app import ConfigFile, Json, Overrides, app, printing
from tunecli.distributed import launch


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint, if there is one.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")] = False,
    as_json: Json = False,
) -> None:
    """Train an adapter, or a whole model."""
    with printing(as_json and launch.rank() == 0) as show:
        show(tunecli.train(config, overrides=overrides or (), resume=resume, overwrite=overwrite))
