"""`report`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tunecli import terminal
from tunecli.cli.app import AllowChangedBase, Json, Overwrite, Result, app, printing
from tunecli.commands.report import write_report


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or their config files.")],
    output: Annotated[Path | None, typer.Option(help="By default NAME-report.html, in the working directory.")] = None,
    data: Annotated[str | None, typer.Option(help="Rows to score instead of the held-out set.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score this many rows, drawn at random.")] = None,
    generate: Annotated[bool, typer.Option("--generate", help="Answer every row, and judge the answers.")] = False,
    overwrite: Overwrite = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a run, or several side by side."""
    with printing(as_json, _show) as show:
        show(
            write_report(
                runs,
                output=output,
                data=data,
                limit=limit,
                generate=generate,
                overwrite=overwrite,
                allow_changed_base=allow_changed_base,
            )
        )


def _show(console: Console, result: Result) -> None:
    for run in result["runs"]:
        measured = run["evaluation"]
        verdict = f"{measured['verdict']}, by {measured['decided_by']}" if measured else "no verdict"
        console.print(terminal.printable("\n  ".join([f"{run['run']}: {verdict}.", *run["notes"]])))
    console.print(terminal.printable(f"Wrote {result['output']}."))
