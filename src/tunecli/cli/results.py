"""What the commands print to standard output."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tunecli import terminal

Result = dict[str, Any]


@contextmanager
def printing(as_json: bool, render: Callable[[Console, Any], None] | None = None) -> Iterator[Callable[[Any], None]]:
    """Takes a command's result and prints it. For JSON, whatever else prints meanwhile goes to standard error."""
    results: list[Any] = []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield results.append
    for result in results:
        if as_json:
            print(json.dumps(_finite(result), indent=2))
        elif render:
            render(terminal.console(stderr=False), result)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def evaluation(console: Console, result: Result) -> None:
    table = Table(f"{result['examples']:,} examples", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("base", "tuned", "change") if result["tuned"] else ("model",):
        table.add_column(heading, justify="right")
    for name, values in result["metrics"].items():
        base, tuned = values["base"], values["tuned"]
        table.add_row(name, f"{base:.4f}", *([f"{tuned:.4f}", f"{tuned - base:+.4f}"] if result["tuned"] else []))
    console.print(table)


def merge(console: Console, result: Result) -> None:
    gap = result["gap"]
    console.print(terminal.printable(f"Wrote {result['output']} in {result['dtype']}."))
    console.print(
        f"The gap to base plus adapter on sample prompts: KL divergence {gap['kl_divergence']:.1e}, "
        f"the same top token at {gap['same_top_token']:.0%} of positions."
    )
