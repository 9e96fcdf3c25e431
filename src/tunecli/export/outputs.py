"""Writes an export to a staging folder, and overwrites only earlier exports of tunecli's."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tunecli import files
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.terminal import gibibytes

MANIFEST = "tunecli-merge.json"


@contextmanager
def writing(output: Path, size: int) -> Iterator[Path]:
    """Gives an empty folder on the output's disk, for about `size` bytes. The output itself is not made yet."""
    existing = next(path for path in (output, *output.absolute().parents) if path.is_dir())
    if (free := shutil.disk_usage(existing).free) < size:
        raise UserError(f"The output takes {gibibytes(size)}, and the disk of {existing} has {gibibytes(free)} free.")
    try:
        with files.staging(existing) as private:
            (private / "new").mkdir()  # with the permissions of an ordinary folder
            yield private / "new"
    except (OSError, SafetensorError) as error:
        raise TunecliError(f"Writing to {output} failed: {first_line(error)}. Is the disk full?") from error


def check_folder(folder: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> list[str]:
    """Refuses a folder in which a merge would destroy something. Returns the names that it may remove."""
    files.check_writable(folder)
    if any(folder.resolve() == path.resolve() for path in inputs):
        raise UserError(f"{folder} is what the merge reads from. Choose a new or empty folder.")
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise UserError(f"{folder} already exists, as a file. Choose a new or empty folder.")
    present = [path.name for path in folder.iterdir() if not path.name.startswith(files.STAGING_PREFIX)]
    if not present:
        return []
    try:
        ours = {*json.loads((folder / MANIFEST).read_bytes())["files"], MANIFEST}
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder} already exists, with files that merge-adapter didn't write. Choose a new or empty folder."
        ) from None
    if not overwrite:
        raise UserError(f"{folder} already exists. Choose another folder, or pass --overwrite to replace its model.")
    return [name for name in present if name in ours]


def publish_folder(stage: Path, folder: Path, overwrite: bool, facts: Mapping[str, Any]) -> None:
    """Moves a staged merge into `folder`. `facts` go into the manifest, beside the files' names."""
    old = set(check_folder(folder, overwrite))  # again, as a merge takes a while
    new = {path.name for path in stage.iterdir()}
    if taken := sorted(name for name in new - old if (folder / name).exists()):
        raise UserError(f"{folder / taken[0]} is in the way, and tunecli didn't write it. Move it, and merge again.")
    (stage / MANIFEST).write_text(_manifest(new, facts), encoding="utf-8")
    files.sync_tree(stage)
    files.sync(stage)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        stage.rename(folder)
        files.sync(folder.parent)
        return
    # If this is cut short, old and new shards never mix, and --overwrite still knows every file.
    files.write_text(folder / MANIFEST, _manifest(old | new, {}))
    for name in old - {MANIFEST}:
        files.remove(folder / name)
    files.publish(stage, folder, last=("config.json", MANIFEST))


def check_file(path: Path, overwrite: bool, mark: bytes) -> None:
    """Refuses to replace a file that tunecli didn't write. Its own files have `mark` near their start."""
    if path.is_file() and not is_marked(path, mark):
        raise UserError(f"{path} already exists, and tunecli didn't write it. Choose another name.")
    files.check_new_file(path, overwrite)


def is_marked(path: Path, mark: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return mark in file.read(4096)
    except OSError:
        return False


def _manifest(names: set[str], facts: Mapping[str, Any]) -> str:
    return json.dumps({"files": sorted(names - {MANIFEST}), **facts}, indent=2) + "\n"
