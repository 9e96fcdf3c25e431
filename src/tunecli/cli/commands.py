"""The commands."""

import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from tunecli import api
from tunecli.api.starter import DEFAULT_MODEL, write_starter
from tunecli.cli import results

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file; `tunecli init` writes one.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, its config file, or a PEFT adapter.")]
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


@app.command()
def init(
    model: Annotated[str, typer.Option(help="A Hub id or a folder.")] = DEFAULT_MODEL,
    method: Annotated[str, typer.Option(help="sft, dpo or orpo.")] = "sft",
    output: Annotated[Path, typer.Option(help="The config file to write.")] = Path("tune.yaml"),
) -> None:
    """Write a commented config for the bundled sample."""
    write_starter(output, model, method)
    typer.echo(f"Wrote {output}. Next: tunecli train {shlex.quote(str(output))}")


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")] = False,
    as_json: Json = False,
) -> None:
    """Train an adapter, or a whole model."""
    with results.printing(as_json) as show:
        show(api.train(config, overrides=overrides or (), overwrite=overwrite))


@app.command("eval")
def evaluate(
    run: Run,
    data: Annotated[str | None, typer.Option(help="Rows to score instead of the held-out set.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score this many rows, drawn at random.")] = None,
    as_json: Json = False,
) -> None:
    """Measure the base and the tuned model on the same rows."""
    with results.printing(as_json, results.evaluation) as show:
        show(api.evaluate(run, data=data, limit=limit))


@app.command("merge-adapter")
def merge_adapter(
    run: Run,
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="By default, the base's.")] = None,
    as_json: Json = False,
) -> None:
    """Fold an adapter into its base, as a folder that plain transformers loads."""
    with results.printing(as_json, results.merge) as show:
        show(api.merge_adapter(run, output, dtype=dtype))
