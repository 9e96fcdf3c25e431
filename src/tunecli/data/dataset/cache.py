"""Caches one token store for each combination of data, tokenizer, template and settings."""

import hashlib
import inspect
import json
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from tunecli import charsets
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.builder import StoreBuilder
from tunecli.data.dataset.store import TokenStore
from tunecli.data.formats import read_rows
from tunecli.data.formats.file import ReadOptions, split_part
from tunecli.data.formats.sources import resolve_files, resolve_path
from tunecli.data.row_kind import RowEncoder, RowKind
from tunecli.data.rows import Row
from tunecli.data.tokenize.catalog import file_state
from tunecli.errors import UserError
from tunecli.events import Events, Notice
from tunecli.files import cache_root, sync

_MANIFEST = "manifest.json"


def cache_folder() -> Path:
    return cache_root() / "tokens"


def load_tokens(
    sources: Sequence[str], encoder: RowEncoder, settings: DataSettings, kind: RowKind, events: Events
) -> TokenStore:
    """Returns the sources' token store, built if need be. All but `settings.train` are read as held-out data."""
    held_out = sources is settings.eval or list(sources) != settings.train
    files = resolve_files(sources, held_out=held_out, pictures=kind.has_pictures, warn=events.warn)
    is_run_data = list(sources) in (settings.train, settings.eval)
    builder = StoreBuilder(encoder, settings, kind, events, is_run_data=is_run_data)
    content = _content(files, builder)
    folder = cache_folder() / _key(content, builder)
    try:
        if (guesses := _cached_warnings(folder)) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            for partial in folder.parent.glob("*.partial"):  # what killed runs were building
                with suppress(OSError), FileLock(partial.with_suffix(".lock"), timeout=0):  # Timeout is an OSError
                    shutil.rmtree(partial)
            with _wait_for(folder, events):
                if (guesses := _cached_warnings(folder)) is None:
                    guesses = _build(folder, content, builder)
        store = TokenStore(folder, kind)
    except OSError as error:
        raise UserError(
            f"The token cache in {folder.parent} can't be used: {error.strerror}. Set TUNECLI_CACHE to another folder."
        ) from error
    if encoder.pictures:
        encoder.pictures.known |= {picture.id: picture for picture in store.pictures}
    for guess in guesses:
        events.warn(guess)
    return store


def _wait_for(folder: Path, events: Events) -> AbstractContextManager[object]:
    """Locks a store, waiting for any other run that builds it. The system frees the lock of a killed process."""
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        events.emit(Notice("Another run is preparing the same data; waiting for it."))
        return lock.acquire()


def _build(folder: Path, content: list[tuple[str, str]], builder: StoreBuilder) -> list[str]:
    files, partial = [file for file, _ in content], folder.with_suffix(".partial")
    for leftover in (partial, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        builder.write(files, partial)
        # Otherwise the new content's tokens would be kept under the old content's key.
        if changed := set(content) - set(_content(files, builder)):
            raise UserError(f"{min(changed)[0]} changed while it was being read. Run again once it is written.")
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        pictures = builder.encoder.pictures.opened if builder.encoder.pictures else {}
        manifest = {"sizes": sizes, "warnings": builder.warnings, "pictures": pictures}
        (partial / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        for path in partial.iterdir():
            sync(path)
        partial.rename(folder)  # so a store is whole or absent
        return builder.warnings
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _cached_warnings(folder: Path) -> list[str] | None:
    """Returns a store's warnings, or None if it is absent, has lost a part, or a picture of its rows has changed."""
    with suppress(OSError, ValueError, KeyError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        is_whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        if is_whole and all(file_state(path) == state for path, state in manifest["pictures"].items()):
            return manifest["warnings"]
    return None


def _key(content: list[tuple[str, str]], builder: StoreBuilder) -> str:
    kind = builder.kind
    code = _code_version(*(Path(inspect.getfile(type(each))) for each in (kind, builder.encoder)))
    relevant = builder.settings.model_dump(exclude={"train", "eval", "limit"})
    applies = builder.options.is_run_data or relevant["encoding"] == relevant["header"] == "auto"  # to these files
    parts = [code, relevant, applies, content, kind.name, kind.options, kind.keeps_columns]
    parts += [builder.encoder.fingerprint()]
    parts += [] if kind.has_targets else [builder.encoder.saved_template]  # whose generation prompt may be its own
    parts += [str(Path.cwd())] if builder.encoder.pictures else []  # where the paths of pictures may start
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@cache
def _code_version(*plug_ins: Path) -> list[str]:
    """Identifies the code that makes the tokens, so that no change to it can leave a stale store."""
    package = Path(charsets.__file__).parent
    paths = {*package.glob("data/**/*.py"), *package.glob("tasks/**/*.py"), Path(charsets.__file__), *plug_ins}
    return [*map(_digest, sorted(paths)), *map(version, ("tokenizers", "transformers", "jinja2", "chardet"))]


def _content(files: Sequence[str], builder: StoreBuilder) -> list[tuple[str, str]]:
    named = (_named_files(file, builder.options) if builder.kind.has_pictures else "" for file in files)
    return [(file, _digest(split_part(file)[0]) + more) for file, more in zip(files, named, strict=True)]


def _named_files(source: str, options: ReadOptions) -> str:
    """Hashes the size and date of every file that a cell names. Reading them all would take as long as a build."""
    digest = hashlib.sha256()
    for row in read_rows(source, options):
        for cell in row.values.values() if isinstance(row, Row) else ():
            with suppress(OSError, ValueError):
                if (path := Path(resolve_path(source, str(cell)))).is_file():
                    digest.update(json.dumps([str(path), path.stat().st_size, path.stat().st_mtime_ns]).encode())
    return digest.hexdigest()


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""  # the reader will say what is wrong with it
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"The data file {path} can't be read: {error.strerror}.") from None
