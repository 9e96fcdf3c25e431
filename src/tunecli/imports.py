"""Shortens the wait for the large libraries, which is most of a short command's time."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_skips_teardown = False


def import_libraries() -> None:
    """Imports peft, and with it torch and transformers, whose million objects the collector then leaves alone.

    It would go through them many times as they load, and at every full collection. A program that has
    imported torch itself may hold models, which must stay collectable.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return
    atexit.register(_at_exit)  # before the libraries' own handlers, so that it runs after them
    gc.disable()
    try:
        import_module("peft")
        gc.freeze()
    finally:
        gc.enable()


def skip_teardown() -> None:
    """Lets a process that has succeeded, and has no file open, end without unloading the libraries."""
    global _skips_teardown
    _skips_teardown = True


def _at_exit() -> None:
    if _skips_teardown:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
    gc.unfreeze()  # or Triton's bindings report what is frozen as leaked


@contextmanager
def without_unused_bitsandbytes() -> Iterator[None]:
    """Keeps peft from importing bitsandbytes to look for its layers. A model that has any has imported it."""
    if "bitsandbytes" in sys.modules:
        yield
        return
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    def forget() -> None:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]  # Python's way to say that a module is absent
    forget()
    try:
        yield
    finally:
        del sys.modules["bitsandbytes"]
        forget()
