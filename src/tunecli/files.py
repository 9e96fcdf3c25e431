"""Writes that are whole or absent, and that never replace what they weren't asked to."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunecli.errors import UserError

STAGING_PREFIX = ".partial-"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunecli"
    return Path(os.environ.get("TUNECLI_CACHE") or default)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder inside `folder`, so on the same disk, that is gone afterwards."""
    stage = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def publish(stage: Path, folder: Path) -> list[str]:
    """Move each staged entry into `folder` once all are on the disk. Returns their names."""
    for path in stage.rglob("*"):
        sync(path)
    names = sorted(path.name for path in stage.iterdir())
    for name in names:
        if (folder / name).is_dir():
            remove(folder / name)
        (stage / name).replace(folder / name)
    sync(folder)
    return names


def write_text(path: Path, text: str) -> None:
    with staging(path.parent) as stage:
        (stage / path.name).write_text(text, encoding="utf-8")
        publish(stage, path.parent)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        with staging(path.parent) as stage:  # renamed first, so that a kill can't leave half of it
            path.replace(stage / path.name)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """What a killed process had staged. Only for a folder that no other process is writing to."""
    for path in folder.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def free_space(path: Path) -> int:
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if place.exists())).free


def check_writable(path: Path) -> None:
    """Refuse now an output that would fail only once the work is done."""
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if not existing.is_dir() or not os.access(path if path.exists() else existing, os.W_OK):
        raise UserError(f"{path} can't be written: {existing} is not a folder that you may write to.")


def check_new_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")
    check_writable(path)
