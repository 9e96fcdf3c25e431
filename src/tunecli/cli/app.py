"""The application, and the arguments that its commands have in common."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from tunecli import terminal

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


Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token; above it, tokens are drawn at random.")]
System = Annotated[str | None, typer.Option(help="A system prompt in place of the trained one; '' for none.")]
OnlyLabels = Annotated[bool, typer.Option("--only-labels", help="Hold answers to the labels seen in training.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]


Result = dict[str, Any]


@contextmanager
def printing(as_json: bool, render: Callable[[Console, Any], None] | None = None) -> Iterator[Callable[[Any], None]]:
    """Takes a command's result and prints it. For JSON, whatever else prints meanwhile goes to standard error."""
    results: list[Any] = []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield results.append
    for result in results:
        if as_json:
            terminal.write(json.dumps(_finite(result), indent=2) + "\n")
        elif render:
            render(terminal.console(stderr=False), result)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
