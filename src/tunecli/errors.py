"""The errors that reach the user as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class TunecliError(Exception):
    """A run failed after it had started."""

    exit_status = 1


class UserError(TunecliError):
    """Bad usage, config or data, found before anything was written."""

    exit_status = 2


class WriteError(TunecliError, OSError):
    """A file could not be written, as on a full disk."""


class RewardError(TunecliError):
    """A reward failed on a step's answers, before any weight changed."""


class Interrupted(TunecliError):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, signal: int, message: str = "") -> None:
        super().__init__(message)
        self.signal = signal
        self.exit_status = 128 + signal


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is most likely a misspelling of."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that leads from a wrong name to the right ones."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "It takes none."


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, or its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
