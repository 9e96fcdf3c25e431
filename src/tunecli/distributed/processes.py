"""The processes that train together. With one process, every operation here is trivial."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from tunecli.distributed import launch
from tunecli.errors import Interrupted, TunecliError, UserError, first_line

T = TypeVar("T")

_TIMEOUT = timedelta(hours=1)  # for a process that is alive but silent; one that dies is noticed at once
_BUCKET = 2**26  # numbers in one reduction, which is a copy of them


class Processes:
    """Runs collectives. Messages go over gloo, which notices a dead peer, and tensors over the device's backend."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.caught: int | None = None  # a signal, which the other processes may not know of yet
        self.tensor_group: Any = None
        self._is_interruptible = True

    @property
    def signal(self) -> int | None:
        return self.caught if self._is_interruptible else None

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        self._is_interruptible = False
        try:
            yield
        finally:
            self._is_interruptible = True

    @property
    def is_main(self) -> bool:
        """Tells whether this process is the one that writes, prints and runs the callbacks."""
        return self.rank == 0

    def own_device(self, device: torch.device) -> torch.device:
        """Returns this process's own device of that kind."""
        if self.size == 1 or device.type == "cpu":
            return device
        if device.type != "cuda" or device.index is not None:
            raise UserError(f"Several processes can't share the device {device}. Set train.device to cuda or cpu.")
        if launch.local_rank() >= (count := torch.cuda.device_count()):
            raise UserError(f"This machine has {count} GPU(s) and more processes than that. Start one for each GPU.")
        torch.cuda.set_device(launch.local_rank())
        self.tensor_group = distributed.new_group(backend="nccl", timeout=_TIMEOUT)
        return torch.device("cuda", launch.local_rank())

    def gather(self, value: T) -> list[T]:
        """Returns every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with _connected():
                distributed.all_gather_object(values, value)
        return values

    def gather_or_stop(self, value: T) -> list[T]:
        """Gathers, but raises `Interrupted` in every process if any has caught a signal."""
        signals, values = zip(*self.gather((self.signal, value)), strict=True)
        if signal := next(filter(None, signals), None):
            raise Interrupted(signal)
        return list(values)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on the main process, and broadcasts its result or its `UserError`."""
        if self.size == 1:
            return work()
        message: list[Any] = [None, None]
        if self.is_main:
            try:
                message[0] = work()
            except UserError as error:
                message[1] = str(error)
        with _connected():
            distributed.broadcast_object_list(message)
        if message[1] is not None:
            raise UserError(message[1])
        return message[0]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the processes."""
        for bucket in buckets(tensors, _BUCKET, Tensor.numel) if self.size > 1 else ():
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            with _connected():
                distributed.all_reduce(flat, group=self.tensor_group)
            for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(total.view(tensor.shape))


def join_processes() -> Processes:
    """Joins the processes that the launcher started, if there are any."""
    if launch.size() == 1:
        return Processes()
    if not distributed.is_initialized():  # it then stays up, for a program that trains several times
        distributed.init_process_group("gloo", timeout=_TIMEOUT)
        atexit.register(_destroy_group)
    return Processes(distributed.get_rank(), distributed.get_world_size())


def _destroy_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TunecliError(f"Another process has ended, or can't be reached ({first_line(error)[:200]}).") from error


def buckets(items: Iterable[T], limit: int, size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Groups items in order, and ends a group once its size reaches `limit`."""
    bucket: list[T] = []
    size = 0
    for item in items:
        bucket.append(item)
        size += size_of(item)
        if size >= limit:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


@contextmanager
def deferred_signals(processes: Processes) -> Iterator[None]:
    """Notes a signal in `processes`. A second Ctrl-C leaves at once, which is as safe as any kill."""

    def note(number: int, _: object) -> None:
        if processes.caught is None:
            processes.caught = number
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
