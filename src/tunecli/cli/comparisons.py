"""Prints the tables of `eval`, `report` and `sweep`."""

import shlex
import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from tunecli import terminal
from tunecli.cli.screens import Result

_STYLES = {"better": "green", "worse": "red"}


def show_evaluation(console: Console, result: Result) -> None:
    if "runs" in result:
        for run in result["runs"]:
            console.print(terminal.printable(run["run"]), style="bold")
            show_evaluation(console, run)
            console.print()
        _show_ranking(console, result)
        return
    prompts = f", {result['prompts']:,} prompts" if result["prompts"] < result["examples"] else ""
    _show_table(console, f"{result['examples']:,} examples{prompts}", result, result["tuned"])
    if (judged := result["metrics"].get("win_rate", {})).get("ci95"):
        low, high = judged["ci95"]
        counts = "{wins:,} won, {ties:,} tied, {losses:,} lost".format(**judged)
        console.print(
            f"\nThe judge prefers the tuned answer in {judged['tuned']:.1%} ({low:.1%} to {high:.1%}): {counts}."
        )
    if general := result.get("general"):
        console.print()
        _show_table(console, f"{general['examples']:,} general texts", general, result["tuned"])
    if result.get("confusions"):
        console.print("\nMost confused (rows, expected -> answered):")
        for pair in result["confusions"]:
            expected, answer = (textwrap.shorten(pair[side], 120) for side in ("expected", "answer"))
            console.print(terminal.printable(f"  {pair['rows']:>4}  {expected} -> {answer}"))
    if verdict := result["finding"]:
        seen = f" But {result['trained_rows']:,} of these rows were trained on." if result["trained_rows"] else ""
        console.print(
            f"\nVerdict, by {result['decided_by']}: {verdict}.{seen}", style=f"bold {_STYLES.get(verdict, '')}"
        )


def _show_ranking(console: Console, result: Result) -> None:
    table, metric = _table("against the best"), result["decided_by"]
    for heading in (metric, "change", "95% interval"):
        table.add_column(heading, justify="right")
    table.add_column("verdict")
    for place in result["ranking"]:
        interval = " to ".join(_number(end, "+") for end in place["change_ci95"] or ())
        against = (
            [_number(place["change"], "+"), interval, place["finding"].removesuffix(" to tell")]
            if place["finding"]
            else []
        )
        table.add_row(
            terminal.printable(place["run"]), _number(place["value"]), *against, style=_STYLES.get(place["finding"])
        )
    _print_table(console, table)
    best, *others = result["ranking"]
    close = ", ".join(place["run"] for place in others if place["finding"] != "worse")
    line = (
        f"Winner, by {metric}: {best['run']}."
        if result["winner"]
        else f"No winner: by {metric}, {best['run']} can't be told from {close or 'the rest'}."
    )
    console.print(terminal.printable(f"\n{line}"), style="bold green" if result["winner"] else "bold")


def show_sweep(console: Console, result: Result) -> None:
    best, table = result["best"], _table("trial")
    metrics = {result["pruned_by"]: "held_out", result["metric"]: "metric"}
    for heading in (*best["settings"], "steps", *metrics):
        table.add_column(heading, justify="right")
    table.add_column("status")
    for trial in result["trials"]:
        figures = ("" if trial[key] is None else _number(trial[key]) for key in metrics.values())
        cells = [
            Path(trial["output"]).name,
            *trial["settings"].values(),
            f"{trial['steps']:,}",
            *figures,
            trial["status"],
        ]
        table.add_row(*(terminal.printable(str(cell)) for cell in cells), style="green" if trial == best else None)
    _print_table(console, table)
    finished = [best["output"], *(each["output"] for each in result["trials"] if each["status"] == "finished")]
    settings = " ".join(f"{key}={value}" for key, value in best["settings"].items())
    console.print(
        terminal.printable(f"\nThe best run, by {result['metric']}, is {best['output']}: {settings}."), style="bold"
    )
    lines = [f"Its config is {result['config']}, and the plots are in {result['report']}. Next:"]
    console.print(terminal.printable("\n  ".join([*lines, shlex.join(["tunecli", "eval", *dict.fromkeys(finished)])])))


def _table(title: str) -> Table:
    return Table(title, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)


def _show_table(console: Console, title: str, part: Result, is_tuned: bool) -> None:
    table = _table(title)
    for heading in ("base", "tuned", "change", "95% interval") if is_tuned else ("model",):
        table.add_column(heading, justify="right")
    if is_tuned:
        table.add_column("verdict")
    for name, metric in part["metrics"].items():
        base, tuned, verdict = metric["base"], metric["tuned"], metric["finding"] or ""
        cells = [
            name
            if metric["examples"] in (part["examples"], part.get("prompts"))
            else f"{name} ({metric['examples']:,})",
            _number(base),
        ]
        if is_tuned:
            interval = " to ".join(_number(end, "+") for end in metric["change_ci95"] or ())
            cells += [_number(tuned), _number(tuned - base, "+"), interval, verdict.removesuffix(" to tell")]
        table.add_row(*cells, style=_STYLES.get(verdict))
    _print_table(console, table)


def _print_table(console: Console, table: Table) -> None:
    # Lines that a narrow terminal wraps are better than figures cut short.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)


def _number(value: float, sign: str = "") -> str:
    size = abs(value)
    return f"{value:{sign}{'.4f' if size < 10 else '.2f' if size < 1e5 else '.2e'}}"


def show_report(console: Console, result: Result) -> None:
    for run in result["runs"]:
        measured = run["evaluation"]
        verdict = f"{measured['finding']}, by {measured['decided_by']}" if measured else "no verdict"
        console.print(terminal.printable("\n  ".join([f"{run['run']}: {verdict}.", *run["notes"]])))
    if "ranking" in result:
        _show_ranking(console, result)
    console.print(terminal.printable(f"Wrote {result['output']}."))
