"""Reads a sweep's arguments: KEY=A,B,C is a list, KEY=LOW..HIGH a range, and any other a plain override."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunecli.config.document import Origins, guess_types, read_override
from tunecli.errors import UserError

_NUMBER = r"-?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})(?:\.\.|:)({_NUMBER})")
_PIECE = re.compile(r""""[^"]*"|(?<![^,\[{ ])'[^']*'|.""", re.DOTALL)
TRIALS_FOR_RANGES = 8


@dataclass
class Space:
    lists: dict[str, list[str]] = field(default_factory=dict)  # each value as it was typed
    ranges: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "Space":
        space = cls()
        for argument in arguments:
            key, _, text = argument.partition("=")
            if key in space.keys:
                raise UserError(f"{key} is given twice. List all its values once, as in {key}=A,B,C.")
            if found := _RANGE.fullmatch(text):
                low, high = map(typed, found.groups())
                if not low < high:
                    raise UserError(f"{argument}: a range goes from the lower number to the higher.")
                space.ranges[key] = low, high
            elif len(values := _split(text)) > 1:
                if key == "output" or "" in values:
                    raise UserError(
                        f"{argument}: {'`output` has one value' if key == 'output' else 'a value is empty'}."
                    )
                space.lists[key] = list(dict.fromkeys(values))
            else:
                space.overrides.append(argument)
        return space

    @property
    def keys(self) -> list[str]:
        return [*self.lists, *self.ranges]

    def listed_trials(self, trials: int | None) -> tuple[list[dict[str, str]], int]:
        """Returns the first trials' values of the lists, which try every one of them, and the number of all trials."""
        longest, combinations = max(map(len, self.lists.values()), default=1), math.prod(map(len, self.lists.values()))
        if trials is not None and trials < longest:
            raise UserError(
                f"--trials can't be {trials}, since every listed value is tried; expected at least {longest}."
            )
        if not self.ranges and (trials or combinations) >= combinations:
            grid = [dict(zip(self.lists, each, strict=True)) for each in itertools.product(*self.lists.values())]
            return grid, len(grid)
        first = [{key: values[number % len(values)] for key, values in self.lists.items()} for number in range(longest)]
        return first, trials or max(TRIALS_FOR_RANGES, longest)

    def suggest(self, trial: Any) -> dict[str, str]:
        """Has an Optuna trial choose each key's value. A range of tenfold or more is searched by its logarithm."""
        chosen = {key: trial.suggest_categorical(key, values) for key, values in self.lists.items()}
        for key, (low, high) in self.ranges.items():
            is_log = low > 0 and high >= 10 * low
            if isinstance(low, int) and isinstance(high, int):
                chosen[key] = str(trial.suggest_int(key, low, high, log=is_log))
            else:
                chosen[key] = f"{min(max(float(f'{trial.suggest_float(key, low, high, log=is_log):.3g}'), low), high)}"
        return chosen


def typed(text: str) -> Any:
    return guess_types(read_override(text, (), Origins(), text))


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotation marks."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]
