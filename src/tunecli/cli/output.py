"""Prints each command's result, as JSON or for a person to read. That of `check` is in `check_screen`."""

import json
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tunecli import files, terminal
from tunecli.terminal import gibibytes

Result = dict[str, Any]
_STYLES = {"better": "green", "worse": "red"}


@contextmanager
def printing(as_json: bool, render: Callable[[Console, Any], None] | None = None) -> Iterator[Callable[[Any], None]]:
    """Takes a command's result and prints it. For JSON, whatever else prints meanwhile goes to standard error."""
    results: list[Any] = []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield results.append
    for result in results:
        if as_json:
            terminal.write(json.dumps(files.json_safe(result), indent=2) + "\n")
        elif render:
            render(terminal.console(stderr=False), result)


def show_evaluation(console: Console, result: Result) -> None:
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


def show_predictions(console: Console, rows: list[Result]) -> None:
    """One answer stands alone; several stand under their inputs."""
    for row in rows:
        answer = "" if row["output"] is None else terminal.printable(str(row["output"]))
        if row.get("probabilities"):
            answer += f" ({row['confidence']:.1%})"
        if len(rows) > 1:
            asked = row["input"] or ""
            if isinstance(asked, list):  # turns, or a pair of texts
                asked = asked[-1]["content"] if isinstance(asked[-1], dict) else " | ".join(asked)
            asked = " ".join(asked.split())
            console.print(terminal.printable(asked if len(asked) <= 200 else f"{asked[:197]}..."), style="dim")
            answer = textwrap.indent(answer, "  ")
        console.print(answer)


def show_report(console: Console, result: Result) -> None:
    for run in result["runs"]:
        measured = run["evaluation"]
        verdict = f"{measured['verdict']}, by {measured['decided_by']}" if measured else "no verdict"
        console.print(terminal.printable("\n  ".join([f"{run['run']}: {verdict}.", *run["notes"]])))
    console.print(terminal.printable(f"Wrote {result['output']}."))


def _tuning_lines(result: Result) -> list[str]:
    if not (tuning := result["tuning"]):
        return []
    inputs = "training rows" if tuning["measured_on"] == "training rows" else "sample inputs"
    error = f"Rounding moves the outputs {tuning['error']:,.0%} as far as the tuning did"
    if tuning["kept"] is None:
        return [f"{error}, on {inputs}. That hides how much of the tuning it keeps."]
    return [f"It keeps {max(tuning['kept'], 0):.0%} of the tuning, measured against the base on {inputs}. {error}."]


def show_merge(console: Console, result: Result) -> None:
    lines = [f"Wrote {result['output']} in {result['dtype']}.", *_tuning_lines(result)]
    console.print(terminal.printable("\n".join(lines)))
    if "relative_error" in (gap := result["gap"] or {}):
        console.print(f"The gap to base plus adapter on sample inputs: relative error {gap['relative_error']:.1e}.")
    elif gap:
        console.print(
            f"The gap to base plus adapter on sample inputs: KL divergence {gap['kl_divergence']:.1e}, "
            f"the same first choice in {gap['same_top_token']:.0%} of cases."
        )


def show_onnx(console: Console, result: Result) -> None:
    lines = [
        f"Wrote {result['output']} ({result['bytes'] / 2**20:,.1f} MiB). It takes {', '.join(result['inputs'])}.",
        *_tuning_lines(result),
        f"In onnxruntime, its relative error on sample inputs is {result['relative_error']:.1e}.",
    ]
    console.print(terminal.printable("\n".join(lines)))


def show_gguf(console: Console, result: Result) -> None:
    model, system = result["output"], result["system"]
    if result["chat"]:
        options = ["--jinja", "-st", *(["-sys", system] if system else []), "-p", "Your question"]
    else:
        options = ["-no-cnv", "-p", f"{system}\n\nYour prompt" if system else "Your prompt"]
    lines = [
        f"Wrote {model} ({result['quant']}, {result['bytes'] / 2**20:,.1f} MiB) and {result['modelfile']}.",
        *_tuning_lines(result),
        "To use it:",
        "  " + shlex.join(["llama-completion", "-m", model, "--temp", "0", *options]),
        "  " + shlex.join(["ollama", "create", "my-model", "-f", result["modelfile"]]),
    ]
    console.print(terminal.printable("\n".join(lines)))


def show_environment(console: Console, result: Result) -> None:
    console.print(f"{result['platform']}, {result['threads']} thread(s)")
    for device in result["devices"]:
        console.print(f"\n{device['device']}: {device['name']}", style="bold")
        lines = [
            f"memory      {gibibytes(device['free_bytes'])} free of {gibibytes(device['memory_bytes'])}",
            f"precisions  {', '.join(device['precisions'])} at full speed; auto takes {device['precision']}",
            f"fast paths  {', '.join(device['fast_paths']) or 'none'}"
            + ", on native kernels" * device["native_kernels"],
            *device["notes"],
        ]
        console.print("\n".join(f"  {line}" for line in lines))
    console.print("\n" + "\n".join(f"{name:<13} {version}" for name, version in result["versions"].items()))
