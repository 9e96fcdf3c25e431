"""Writes files so that they are whole or absent, and never replace what they weren't asked to."""

import math
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tunecli.errors import UserError, WriteError

STAGING_PREFIX = ".partial-"
_LOCKED_PREFIX = f"{STAGING_PREFIX}tunecli-"  # in a folder of the user's, nothing else is removed


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunecli"
    return Path(os.environ.get("TUNECLI_CACHE") or default)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder inside `folder`, so on its disk, and removes it. After a kill, the next call does."""
    for name in {path.name.removesuffix(".lock") for path in folder.glob(f"{_LOCKED_PREFIX}*")}:
        with suppress(OSError), _locked(folder / name):  # it times out while another process writes there
            pass
    with _locked(stage := folder / f"{_LOCKED_PREFIX}{secrets.token_hex(6)}"):
        stage.mkdir()
        yield stage


@contextmanager
def _locked(stage: Path) -> Iterator[None]:
    """Locks a staging folder, and then removes it. The system frees the lock of a process that is killed."""
    lock = FileLock(f"{stage}.lock")
    lock.acquire(blocking=False)
    try:
        yield
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def sync_tree(stage: Path) -> None:
    for path in stage.rglob("*"):
        if path.suffix == ".safetensors":  # its library ignores the umask, which the folder was made under
            path.chmod(stage.stat().st_mode & 0o666)
        sync(path)


def publish(stage: Path, folder: Path, last: Collection[str] = ()) -> None:
    """Moves each staged entry into `folder` once all are on the disk."""
    sync_tree(stage)
    for name in sorted(sorted(path.name for path in stage.iterdir()), key=last.__contains__):
        if (folder / name).is_dir():
            remove(folder / name)
        (stage / name).replace(folder / name)
    sync(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging(path.parent) as stage:
            yield stage / path.name
            publish(stage, path.parent)
    except OSError as error:
        raise WriteError(f"{path} can't be written: {error.strerror or error}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        with staging(path.parent) as stage:  # renamed first, so that a kill can't leave half of it
            path.replace(stage / path.name)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Removes what a killed process had staged. No other process may be writing to the folder."""
    for path in folder.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def free_space(path: Path) -> int:
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if place.exists())).free


def check_writable(path: Path) -> None:
    """Refuses now an output that would fail only once the work is done."""
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if not existing.is_dir() or not os.access(path if path.exists() else existing, os.W_OK):
        raise UserError(f"{path} can't be written: {existing} is not a folder that you may write to.")


def check_new_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")
    check_writable(path)


def json_safe(value: Any) -> Any:
    """Returns the value with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_safe, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
