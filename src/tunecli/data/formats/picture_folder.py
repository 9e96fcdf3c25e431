"""A folder of pictures as rows, each labelled by the folder that it is in."""

import re
from collections.abc import Iterator
from pathlib import Path

from tunecli.data.rows import Row

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_UNREADABLE = (".heic", ".heif")  # still pictures, so they are named as broken instead of passed over
_STRAY = re.compile(r"[.~].*|__\w+__|__MACOSX|@eaDir")


def pictures_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in sorted(folder.iterdir()):
        if _STRAY.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from pictures_in(path, (*above, real))
        elif is_picture(path):
            yield path


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES, *_UNREADABLE)


def has_pictures(folder: Path) -> bool:
    return folder.is_dir() and any(pictures_in(folder))


def read(source: str) -> Iterator[Row]:
    """A row's line is its picture's number."""
    folder = Path(source).absolute()
    for number, path in enumerate(pictures_in(folder), start=1):
        label = None if path.parent == folder else path.relative_to(folder).parts[0]
        yield Row(source, number, {"image": str(path), "label": label})
