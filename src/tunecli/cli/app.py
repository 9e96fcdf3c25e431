"""The application, and the arguments that its commands have in common."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file; `tunecli init` writes one.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, its config file, a checkpoint, or a PEFT adapter.")
]
AllowChangedBase = Annotated[
    bool, typer.Option("--allow-changed-base", help="Go on although the base's weights changed after training.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, to standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tunecli {version('tunecli')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks and other libraries' messages.")] = False,
) -> None:
    """Fine-tune open models from one YAML file. Start with `tunecli init`."""
