"""`eval`."""

from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from tunecli.api.entry import evaluation as api
from tunecli.cli import results
from tunecli.cli.app import Json, Run, app
from tunecli.cli.results import Result


@app.command("eval")
def evaluate(
    run: Run,
    data: Annotated[str | None, typer.Option(help="Rows to score instead of the held-out set.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score this many rows, drawn at random.")] = None,
    as_json: Json = False,
) -> None:
    """Measure the base and the tuned model on the same rows."""
    with results.printing(as_json, _show) as show:
        show(api.evaluate(run, data=data, limit=limit))


def _show(console: Console, result: Result) -> None:
    table = Table(f"{result['examples']:,} examples", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("base", "tuned", "change") if result["tuned"] else ("model",):
        table.add_column(heading, justify="right")
    for name, values in result["metrics"].items():
        base, tuned = values["base"], values["tuned"]
        table.add_row(name, f"{base:.4f}", *([f"{tuned:.4f}", f"{tuned - base:+.4f}"] if result["tuned"] else []))
    console.print(table)
