"""Ctrl-C, SIGTERM and SIGHUP, held back until the run can save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunecli.models.processes import Processes


@contextmanager
def deferred_signals(processes: Processes) -> Iterator[None]:
    """Notes a signal in `processes`. A second Ctrl-C leaves at once, which is as safe as any kill."""

    def note(number: int, _: object) -> None:
        if processes.signal is None:
            processes.signal = number
            with suppress(OSError):  # not through the console, which the interrupted code may be holding
                os.write(2, b"\nStopping after a checkpoint. Ctrl-C again leaves at once.\n")
        elif number == signal.SIGINT:
            with suppress(OSError):
                os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # the progress bar hides the cursor
            os._exit(128 + number)

    is_possible = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, note) for number in numbers if is_possible}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
