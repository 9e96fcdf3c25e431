"""What the commands print to standard output."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console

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
