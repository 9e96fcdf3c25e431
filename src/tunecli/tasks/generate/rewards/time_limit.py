"""Runs the user's code, plain or async, within a time limit."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any


class TimeIsUp(BaseException):
    """It is no `Exception`, so that the code which it interrupts doesn't catch it."""


def call_within(seconds: float, work: Callable[[], Any]) -> Any:
    """Stays in the main thread where it can, since graders such as math-verify set alarms, which work only there."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        return _call_in_thread(seconds, work)
    is_over, is_late = threading.Event(), threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise TimeIsUp

    def watch(thread: int) -> None:
        while not is_over.wait(1 if is_late.is_set() else seconds):  # again and again, in case it is caught
            is_late.set()
            signal.pthread_kill(thread, signal.SIGUSR2)  # not SIGALRM, which is left to the code itself

    earlier = signal.signal(signal.SIGUSR2, interrupt)
    (watcher := threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)).start()
    try:
        result = work()
    finally:
        is_over.set()
        watcher.join()
        signal.signal(signal.SIGUSR2, earlier or signal.SIG_DFL)
    if is_late.is_set():
        raise TimeIsUp
    return result


def _call_in_thread(seconds: float, work: Callable[[], Any]) -> Any:
    future = Future[Any]()
    future.set_running_or_notify_cancel()  # so that work which ends late can still leave its result

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # an executor's would keep the process from ending
    return _result(future, seconds)


def start_within(seconds: float, awaitable: Awaitable[Any]) -> Callable[[], Any]:
    """Starts async work, and returns what waits for its result."""

    async def run() -> Any:
        return await awaitable

    future, deadline = asyncio.run_coroutine_threadsafe(run(), _loop()), time.monotonic() + seconds
    return lambda: _result(future, deadline - time.monotonic())


def _result(future: Future[Any], seconds: float) -> Any:
    if not wait([future], max(seconds, 0)).done:
        future.cancel()
        raise TimeIsUp
    return future.result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Returns one loop for all calls, since a function may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
