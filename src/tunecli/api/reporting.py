"""The events of one command, with the screen listening unless it is quiet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tunecli.callbacks.console import ConsoleReporter
from tunecli.events import Events
from tunecli.terminal import quiet_libraries


@contextmanager
def reporting(quiet: bool, listeners: Sequence[object] = ()) -> Iterator[Events]:
    screen = ConsoleReporter()
    try:
        with quiet_libraries():
            yield Events(listeners if quiet else [screen, *listeners])
    finally:
        screen.close()
