"""Resolves what the user names as data (a file, a folder, a glob or a Hub data set) to the files that hold it."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecli.data.formats.file import (
    BINARY_SUFFIXES,
    JSON_SUFFIXES,
    PROSE_SUFFIXES,
    TABLE_SUFFIXES,
    inner_suffix,
    split_part,
)
from tunecli.data.rows import Row
from tunecli.errors import UserError, first_line, nearest, suggest

_HUB_PREFIX = "hf://datasets/"
_HUB = re.compile(r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?", re.ASCII)
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout"),
    "test": ("test", "testing"),
}
_STRAY = re.compile(
    r"[.~].*|__\w+__|__MACOSX|(readme|license|licence|notice|changelog)(\.\w+)?|requirements\.txt"
    r"|(dataset_infos?|dataset_dict|state|config|metadata|dataset-metadata)\.json",
    re.IGNORECASE,
)
_PICTURE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
_UNREADABLE = (".heic", ".heif")  # still pictures, so they are named as broken instead of passed over
_STRAY_PICTURE = re.compile(r"[.~].*|__\w+__|__MACOSX|@eaDir")


def resolve_files(
    sources: Sequence[str],
    *,
    held_out: bool = False,
    pictures: bool = False,
    local_only: bool = False,
    warn: Callable[[str], None] = lambda message: None,
) -> list[str]:
    """Returns the files for `read_rows`, in order.

    Of a source with splits, that is the training split, or with `held_out` the validation or test split. `warn` hears
    of the data that is left out. With `pictures`, a folder of them counts as one file. With `local_only`, a Hub
    data set has none.
    """
    files = []
    for source in sources:
        try:
            expansion = _Expansion(os.path.expanduser(source), held_out, local_only, warn)  # noqa: PTH111 (as typed)
            files += (pictures and expansion.picture_folders()) or expansion.files()
        except OSError as error:
            raise UserError(f"The data in {source} can't be read: {error.strerror}.") from None
    return files


@dataclass
class _Expansion:
    source: str
    held_out: bool
    local_only: bool
    warn: Callable[[str], None]

    def files(self) -> list[str]:
        if self.source.startswith(_HUB_PREFIX):
            return self._hub(self.source.removeprefix(_HUB_PREFIX))
        if "://" in self.source:
            raise UserError(f"{self.source} is an address. Download the file, or name a Hub data set as OWNER/NAME.")
        path, split = split_part(self.source)
        if self.source and path.is_dir():
            return self._folder(path, split)
        if self.source and path.exists():
            return [self.source]
        folder, colon, rest = self.source.rpartition(":")
        if colon and folder and Path(folder).is_dir():  # a clone of a Hub data set, with its configs
            config, _, split = rest.partition("@")
            return [] if self.local_only else self._choose(_download(folder, config), split or None)
        if re.search(r"[*?[]", self.source) and not re.search(r"@\w+\[", self.source):
            return self._glob()
        if self._may_be_on_hub():
            return self._hub(self.source)
        match = self._nearest()
        advice = f" Did you mean {match}?" if match else ""
        if not match and "/" in self.source and _HUB.fullmatch(self.source) and not _is_data(Path(self.source)):
            advice = f" If it is a data set on the Hub, write {_HUB_PREFIX}{self.source}."
        raise UserError(f"The data file {self.source} does not exist.{advice}")

    def picture_folders(self) -> list[str]:
        """Returns the source's folders of pictures, if any. A metadata table in one goes before its subfolders."""
        path, split = split_part(self.source)
        if not has_pictures(path):
            return []

        def content(folder: Path) -> list[str]:
            return [str(table) for table in sorted(folder.glob("metadata.*")) if _is_data(table)] or [str(folder)]

        folders = [each for each in sorted(path.iterdir()) if not _STRAY.fullmatch(each.name) and has_pictures(each)]
        splits = {each.name.lower(): content(each) for each in folders}
        are_splits = splits and all(any(name in words for words in _SPLIT_WORDS.values()) for name in splits)
        return self._choose(splits if are_splits and content(path) == [str(path)] else {"train": content(path)}, split)

    def _may_be_on_hub(self) -> bool:
        if not (match := _HUB.fullmatch(self.source)):
            return False
        name = match["name"]
        is_local = Path(name).parent.is_dir() if "/" in name else self._nearest() is not None
        return not is_local and not re.search(r"\.[A-Za-z]\w{0,8}$", name)

    def _nearest(self) -> str | None:
        path = Path(self.source.partition("@")[0] or self.source)
        names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        stems = {name.partition(".")[0]: name for name in names}
        match = nearest(path.name, names) or stems.get(nearest(path.name, stems) or "/")
        return match and str(path.with_name(match))

    def _hub(self, text: str) -> list[str]:
        if not (match := _HUB.fullmatch(text)):
            raise UserError(f"{self.source}: a Hub data set is written OWNER/NAME, or OWNER/NAME:CONFIG@SPLIT.")
        if re.search(r"[\[+]", match["split"] or ""):
            raise UserError(f"{self.source}: name one whole split. data.limit takes fewer rows, and a list takes more.")
        return [] if self.local_only else self._choose(_download(match["name"], match["config"]), match["split"])

    def _glob(self) -> list[str]:
        paths = sorted(map(Path, glob.glob(self.source, recursive=True)), key=_natural)  # noqa: PTH207 (may be absolute)
        files = [path for path in paths if path.is_file() and not _STRAY.fullmatch(path.name)]
        files = [path for path in files if _is_data(path)] or files
        if not files:
            folders = [path for path in paths if path.is_dir() and "**" not in self.source]
            if not folders:
                raise UserError(f"No data file matches {self.source}.")
            return [file for folder in folders for file in self._folder(folder, None)]
        root = Path(os.path.commonpath([path.parent for path in files]))
        tests = [path for path in files if _split_of(path.relative_to(root)) != "train"]
        if not self.held_out and 0 < len(tests) < len(files):
            self.warn(f"{self.source} also matches {_some(tests)}, which would be trained on. Is that a held-out set?")
        return list(map(str, files))

    def _folder(self, folder: Path, split: str | None) -> list[str]:
        if (folder / "dataset_dict.json").is_file():
            names = _listed(folder / "dataset_dict.json", "splits")
            return self._choose({name: _shards(folder / name) for name in names}, split)
        if (folder / "state.json").is_file() and any(folder.glob("*.arrow")):
            return self._choose({"train": _shards(folder)}, split)
        found = sorted(_walk(folder), key=_natural)
        files = [path for path in found if inner_suffix(path.name) not in PROSE_SUFFIXES] or found
        if not files:
            hint = " Its pictures are for `method: classify-image`." if has_pictures(folder) else ""
            raise UserError(f"The folder {folder} has no data files, such as .jsonl, .csv, .parquet or .txt.{hint}")
        if len(files) < len(found):
            self.warn(f"{folder}: the text in {_some(sorted(set(found) - set(files)))} is left out beside the rows.")
        splits: dict[str, list[str]] = {}
        for path in files:
            splits.setdefault(_split_of(path.relative_to(folder)), []).append(str(path))
        return self._choose(splits, split)

    def _choose(self, splits: Mapping[str, list[str]], split: str | None) -> list[str]:
        if split is not None:
            name = split if split in splits else next((k for k, words in _SPLIT_WORDS.items() if split in words), "")
            if name not in splits:
                raise UserError(f"{self.source}: there is no split '{split}'. {suggest(split, splits)}")
        else:
            name = self._default_split(list(splits))
        if not splits[name]:
            raise UserError(f"{self.source} has no rows.")
        return splits[name]

    def _default_split(self, names: list[str]) -> str:
        wanted = ("validation", "test") if self.held_out else ("train",)
        fitting = next((fit for kind in wanted if (fit := [n for n in names if _kind(n) == kind])), [])
        fitting = [name for name in fitting if name in wanted] or fitting or names
        if len(fitting) != 1:
            example = f"{self.source}@{fitting[0] if fitting else 'train'}"
            raise UserError(f"{self.source} has the splits {', '.join(names)}. Choose one, as in {example}.")
        name = fitting[0]
        if others := [other for other in names if other != name]:
            self.warn(
                f"{self.source}: the {name} split is read, and not {', '.join(others)}. "
                f"Another is named as in {self.source}@{others[0]}."
            )
        elif not self.held_out and _split_of(Path(name)) != "train":
            self.warn(f"{self.source} has only a {name} split, so that is trained on.")
        return name


def _kind(name: str) -> str | None:
    words = set(re.split(r"[^a-z]+", name.lower()))
    return next((split for split, spellings in _SPLIT_WORDS.items() if words.intersection(spellings)), None)


def _split_of(path: Path) -> str:
    """Returns the split that the words in a file's name suggest, or else those in its folders' names."""
    return next(filter(None, map(_kind, reversed(path.parts))), "train")


def _is_data(path: Path) -> bool:
    return inner_suffix(path.name) in (*JSON_SUFFIXES, *TABLE_SUFFIXES, *BINARY_SUFFIXES, *PROSE_SUFFIXES)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return []
    files = []
    for path in folder.iterdir():
        if _STRAY.fullmatch(path.name):
            continue
        if not path.is_dir():
            files += [path] if _is_data(path) else []
        elif not any((path / name).exists() for name in ("tokenizer_config.json", "run.json", "pyvenv.cfg")):
            files += _walk(path, (*above, real))  # a model, a run or an environment has JSON too, but no rows
    return files


def _shards(folder: Path) -> list[str]:
    """Returns only the files that `save_to_disk` listed, since `map` leaves its own caches beside them."""
    return [str(folder / name) for name in _listed(folder / "state.json", "_data_files")]


def _listed(path: Path, key: str) -> list[str]:
    try:
        entries = json.loads(path.read_bytes())[key]
        return [str(entry["filename"] if isinstance(entry, dict) else entry) for entry in entries]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Save the data set again.") from None


def _natural(path: Path) -> list[str | int]:
    """Returns a sort key by which part-2 comes before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _some(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (f" and {len(paths) - 3} more" if paths[3:] else "")


def _download(name: str, config: str | None) -> dict[str, list[str]]:
    """Returns the files of each split."""
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # the network, the Hub and each format's parser all have their own
        reason = first_line(error.__cause__ or error if "generating" in str(error) else error).rstrip(".")
        if "config" in reason.lower():
            choices = " ".join(line for line in str(error).splitlines()[1:] if "available configs" in line)
            raise UserError(f"{name}: {reason}. {choices}{'. ' * bool(choices)}Write it as {name}:CONFIG.") from error
        raise UserError(
            f"The file or folder {name} does not exist, and no such data set could be loaded from the Hub: {reason}. "
            "Check the name and the connection; for a private or gated one, run `hf auth login`."
        ) from error
    return {str(split): [file["filename"] for file in rows.cache_files] for split, rows in splits.items()}


def resolve_path(source: str, name: str) -> str:
    """Resolves a path that a table names: from the table's folder, or else from the working directory."""
    folder, spellings = split_part(source)[0].parent, (name.strip(), name.strip().replace("\\", "/"))
    paths = [start / spelling for start in (folder, Path()) for spelling in spellings]
    try:
        return str(next((path for path in paths if path.is_file()), paths[0]).absolute())
    except OSError:  # too long for a path; opening it will say so
        return name


def _pictures_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in sorted(folder.iterdir()):
        if _STRAY_PICTURE.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _pictures_in(path, (*above, real))
        elif is_picture(path):
            yield path


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in (*_PICTURE_SUFFIXES, *_UNREADABLE)


def has_pictures(folder: Path) -> bool:
    return folder.is_dir() and any(_pictures_in(folder))


def read_picture_folder(source: str) -> Iterator[Row]:
    """Yields a row for each picture, labelled by the folder that it is in. Its line is the picture's number."""
    folder = Path(source).absolute()
    for number, path in enumerate(_pictures_in(folder), start=1):
        label = None if path.parent == folder else path.relative_to(folder).parts[0]
        yield Row(source, number, {"image": str(path), "label": label})
