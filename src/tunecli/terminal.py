"""Writes to the terminal. Results go to standard output, and everything else to standard error."""

import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.segment import Segment, Segments

from tunecli.errors import WriteError

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LIBRARIES = ["accelerate", "bitsandbytes", "datasets", "huggingface_hub", "kernels", "peft", "transformers"]
_LIBRARIES += ["onnx_ir", "onnxscript", "torch.distributed", "torch.onnx"]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discards further output, since a reader that has gone is no reason to end a run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError as error:
            self.on_broken_pipe()  # or Python would try again as it exits
            if error.errno not in (errno.EPIPE, errno.EIO):  # the second is a terminal that was closed
                raise WriteError(f"{self.file.name} can't be written: {error.strerror}.") from error


def console(*, stderr: bool) -> Console:
    """Returns a console without markup, since it prints users' text. Long lines are left for the terminal to wrap."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def write(text: str) -> None:
    """Writes the text to standard output as it is."""
    screen = console(stderr=False)
    screen.print(Segments([Segment(text)]), end="")


def printable(text: str) -> str:
    """Escapes control characters, so that users' text can't command the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keeps other libraries' chatter off the screen, unless tunecli's logger is at DEBUG. Downloads still show."""
    if logging.getLogger("tunecli").isEnabledFor(logging.DEBUG):
        yield
        return
    from huggingface_hub.utils import enable_progress_bars  # type: ignore[attr-defined]
    from transformers.utils import logging as transformers_logging

    had_bars = transformers_logging.is_progress_bar_enabled()
    levels = {logger: logger.level for logger in map(logging.getLogger, _LIBRARIES)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        transformers_logging.disable_progress_bar()
        if sys.stderr.isatty():
            enable_progress_bars()
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
            if had_bars:
                transformers_logging.enable_progress_bar()


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
