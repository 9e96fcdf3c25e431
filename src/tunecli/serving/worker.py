"""The one thread that touches models and tokenizers. Between the engines' steps, it runs what it is handed."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tunecli.errors import first_line
from tunecli.events import Events
from tunecli.inference.request import Request
from tunecli.kernels.cpu.buffers import return_freed_memory
from tunecli.serving.protocol import ApiError
from tunecli.tasks.base import Completer

T = TypeVar("T")


class Worker(threading.Thread):
    def __init__(self, completers: Sequence[Completer], events: Events) -> None:
        super().__init__(daemon=True)
        self._completers, self._events = completers, events
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._on_failure: WeakKeyDictionary[Request, Callable[[ApiError], None]] = WeakKeyDictionary()

    def call(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.put((job, future := Future[T]()))
        return future

    def stop(self) -> None:
        self._jobs.put(None)
        self.join()

    def submit(self, completer: Completer, request: Request, on_failure: Callable[[ApiError], None]) -> None:
        """Starts an answer. Only a job may call this."""
        self._on_failure[request] = on_failure
        completer.engine.submit(request)

    def run(self) -> None:
        while True:
            is_idle = all(each.engine.is_idle for each in self._completers)
            for _ in range(max(self._jobs.qsize(), is_idle)):  # those that come meanwhile wait for a step
                if (item := self._jobs.get()) is None:
                    return
                _run_job(*item)
                del item  # which holds a whole request
            for completer in (each for each in self._completers if not each.engine.is_idle):
                self._step(completer)
                if completer.engine.is_idle:  # or the holes that passes of varying size leave would add up
                    return_freed_memory()

    def _step(self, completer: Completer) -> None:
        try:
            completer.engine.step()
        except Exception as error:  # such as memory running out, which ends these answers and not the server
            logging.getLogger("tunecli").debug("A step failed.", exc_info=True)
            self._events.say(f"Answers in progress were lost: {type(error).__name__}: {first_line(error)}")
            failed = [*completer.engine.running, *completer.engine.waiting]
            completer.restart()
            for request in failed:  # not the error itself, whose traceback holds the old cache
                self._on_failure.pop(request)(ApiError(500, f"The answer failed: {type(error).__name__}."))


def _run_job(job: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
