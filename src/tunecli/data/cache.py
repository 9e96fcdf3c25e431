"""The token cache: one store for each combination of data, tokenizer, template and settings."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tunecli.config.schema import DataSettings
from tunecli.data.encoder import Encoder
from tunecli.data.store import TokenStore
from tunecli.data.tokenizing import Tokenizing
from tunecli.errors import UserError
from tunecli.events import Events


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunecli"
    return Path(os.environ.get("TUNECLI_CACHE") or default) / "tokens"


def tokenized(
    sources: Sequence[str], encoder: Encoder, settings: DataSettings, kind: str, events: Events
) -> TokenStore:
    folder = cache_folder() / _key(sources, encoder, settings, kind)
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            # A second run waits for the first; the rename means that a store is whole or absent.
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    _build(folder, sources, Tokenizing(encoder, settings, kind, events))
        return TokenStore(folder)
    except OSError as error:
        raise UserError(
            f"The token cache in {folder.parent} can't be used: {error.strerror}. Set TUNECLI_CACHE to another folder."
        ) from error


def _build(folder: Path, sources: Sequence[str], tokenizing: Tokenizing) -> None:
    partial = folder.with_suffix(".partial")
    partial.mkdir(exist_ok=True)
    try:
        tokenizing.write(sources, partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _key(sources: Sequence[str], encoder: Encoder, settings: DataSettings, kind: str) -> str:
    # The code that makes the tokens is part of the key, so no change to it can leave a stale store.
    code = [_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    libraries = [version(name) for name in ("tokenizers", "transformers")]
    relevant = settings.model_dump(include={"columns", "max_length", "overlong", "bad_rows"})
    content = [(source, _digest(Path(source))) for source in sources]
    parts = [code, libraries, relevant, content, kind, encoder.fingerprint()]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        raise UserError(f"The data file {path} does not exist.") from None
    except OSError as error:
        raise UserError(f"The data file {path} can't be read: {error.strerror}.") from None
