"""`eval`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import tunecli
from tunecli import terminal
from tunecli.cli.app import (
    AllowChangedBase,
    Json,
    OnlyLabels,
    Overwrite,
    Result,
    Run,
    System,
    Temperature,
    app,
    printing,
)
from tunecli.commands.evaluate import NotBetter

_STYLES = {"better": "green", "worse": "red"}


@app.command("eval")
def evaluate(
    run: Run,
    data: Annotated[str | None, typer.Option(help="Rows to score instead of the held-out set.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score this many rows, drawn at random.")] = None,
    general: Annotated[
        str | None, typer.Option(help="Also score this general text, to see what was forgotten.")
    ] = None,
    generate: Annotated[bool, typer.Option("--generate", help="Also generate answers, and judge them.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="By default, ample for the expected answers.")] = None,
    temperature: Temperature = 0.0,
    system: System = None,
    only_labels: OnlyLabels = False,
    metric: Annotated[
        list[str] | None, typer.Option(help="Your own function of (answer, expected), as my_module:my_metric.")
    ] = None,
    decide_by: Annotated[str | None, typer.Option(help="The metric whose verdict is the overall one.")] = None,
    require_better: Annotated[
        bool, typer.Option("--require-better", help="Exit with status 3 unless the verdict is 'better'.")
    ] = False,
    output: Annotated[Path | None, typer.Option(help="Write each row to a .csv, .tsv, .jsonl or .json file.")] = None,
    overwrite: Overwrite = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Compare the base and the tuned model on the same rows."""
    missed = None
    with printing(as_json, _show) as show:
        try:
            result = tunecli.evaluate(
                run,
                data=data,
                limit=limit,
                general=general,
                generate=generate,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                system=system,
                only_labels=only_labels,
                metrics=metric or (),
                decide_by=decide_by,
                require_better=require_better,
                output=output,
                overwrite=overwrite,
                allow_changed_base=allow_changed_base,
            )
        except NotBetter as error:
            missed, result = error, error.result
        show(result)
    if missed:
        raise missed


def _show(console: Console, result: Result) -> None:
    _show_table(console, f"{result['examples']:,} examples", result, result["tuned"])
    if general := result.get("general"):
        console.print()
        _show_table(console, f"{general['examples']:,} general texts", general, result["tuned"])
    if result.get("confusions"):
        console.print("\nMost confused (rows, expected -> answered):")
        for pair in result["confusions"]:
            expected, answer = (textwrap.shorten(pair[side], 120) for side in ("expected", "answer"))
            console.print(terminal.printable(f"  {pair['rows']:>4}  {expected} -> {answer}"))
    if verdict := result["verdict"]:
        seen = f" But {result['trained_rows']:,} of these rows were trained on." if result["trained_rows"] else ""
        console.print(
            f"\nVerdict, by {result['decided_by']}: {verdict}.{seen}", style=f"bold {_STYLES.get(verdict, '')}"
        )


def _show_table(console: Console, title: str, part: Result, is_tuned: bool) -> None:
    table = Table(title, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for heading in ("base", "tuned", "change", "95% interval") if is_tuned else ("model",):
        table.add_column(heading, justify="right")
    if is_tuned:
        table.add_column("verdict")
    for name, metric in part["metrics"].items():
        base, tuned, verdict = metric["base"], metric["tuned"], metric["verdict"] or ""
        cells = [name if metric["examples"] == part["examples"] else f"{name} ({metric['examples']:,})", _number(base)]
        if is_tuned:
            interval = " to ".join(_number(end, "+") for end in metric["change_ci95"] or ())
            cells += [_number(tuned), _number(tuned - base, "+"), interval, verdict.removesuffix(" to tell")]
        table.add_row(*cells, style=_STYLES.get(verdict))
    # Lines that a narrow terminal wraps are better than figures cut short.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)


def _number(value: float, sign: str = "") -> str:
    size = abs(value)
    return f"{value:{sign}{'.4f' if size < 10 else '.2f' if size < 1e5 else '.2e'}}"
