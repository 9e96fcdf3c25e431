"""Keeps track of the pictures in prompts, and writes their tokens as the model's own processor does.

Each token that stands for a part of a picture gets a negative id, a hash of the picture's file. So whatever compares
tokens, such as prefix sharing, splits and fingerprints, tells pictures apart without knowing of them.
"""

import base64
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tunecli import files
from tunecli.data.examples import Tokens, TokenSequence
from tunecli.data.layouts.pictures import BARE_MARK, TYPED_MARKER, source_of
from tunecli.data.rows import BadRow
from tunecli.data.tokenize.pictures import open_picture, read_picture
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import TunecliError, first_line


@dataclass(frozen=True, slots=True)
class PictureFile:
    id: int
    path: str
    width: int
    height: int
    tokens: int  # those that have its id


class PictureCatalog:
    """Knows each picture that an encoder has met, by its id. The processor is loaded for the first."""

    def __init__(self, open_processor: Callable[[], Any], token_id: int, fingerprint: str | None) -> None:
        self.token_id = token_id  # the model's own placeholder
        self.fingerprint = fingerprint  # of all that decides a picture's tokens; None without a processor's files
        self.known: dict[int, PictureFile] = {}
        self.opened: dict[str, list[int] | None] = {}  # each path that was tried, with its `file_state` then
        self.folder: Path | None = None  # for the pictures that have no file, in place of the cache's
        self._open_processor = open_processor
        self._expansion = lru_cache(4096)(self._expand)

    @cached_property
    def processor(self) -> Any:
        return self._open_processor()

    def add(self, source: str) -> PictureFile:
        """Checks the picture at a path or in a data URL. Raises BadRow."""
        is_embedded = source.startswith("data:")
        if not is_embedded:
            self.opened[source] = file_state(source)
        content = _decode_url(source) if is_embedded else read_picture(source)
        number = _picture_id(content)
        if number not in self.known:
            size = open_picture("in the row" if is_embedded else source, content).size
            path = _keep(content, number, self.folder) if is_embedded else source
            tokens = self._expansion(*size).count(self.processor.placeholder)
            self.known[number] = PictureFile(number, path, *size, tokens)
        path = self.known[number].path
        self.opened.setdefault(path, file_state(path))
        return self.known[number]

    def keep_only(self, prompts: Iterable[Tokens]) -> None:
        """Forgets the pictures in `folder` that these prompts lack, and deletes them."""
        for number in self.known.keys() - {int(each) for ids in prompts for each in np.unique(ids[ids < 0])}:
            if (path := Path(self.known[number].path)).parent == self.folder:
                del self.known[number], self.opened[str(path)]
                path.unlink(missing_ok=True)

    def expanded(self, passage: Passage, pictures: Sequence[PictureFile]) -> Passage:
        """Writes out the first of `pictures`, as many as the passage has places for."""
        token, text, spans = self.processor.marker, "", []
        edges = [0, *(edge for span in passage.spans for edge in span), len(passage.text)]
        waiting = list(pictures)
        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            first, *rest = passage.text[start:stop].replace(BARE_MARK, token).split(token)
            if len(rest) > len(waiting) or (rest and index % 2):
                raise BadRow(f"its text has {token} where there is no picture")
            if "" in rest[:-1] and self.processor.needs_gaps:
                raise BadRow("two pictures touch, which this model can't tell apart; put a space between their markers")
            spans += [(len(text), len(text) + len(first))] * (index % 2)
            text += first + "".join(self._text(waiting.pop(0)) + piece for piece in rest)
        shown = pictures[: len(pictures) - len(waiting)]
        if text.count(self.processor.placeholder) != sum(picture.tokens for picture in shown):
            raise BadRow(f"its text has {self.processor.placeholder} where there is no picture")
        if len(shown) > 1 and not self.processor.takes_several:
            raise BadRow("it has several pictures, and only one is supported for this model")
        return replace(passage, text=text, spans=spans, repeats=False, pictures=tuple(each.id for each in shown))

    def with_ids(self, sequence: TokenSequence, pictures: Sequence[int]) -> TokenSequence:
        """Replaces the model's placeholders by the ids of these pictures."""
        ids = sequence.ids.astype(np.int64)
        ids[ids == self.token_id] = np.repeat(pictures, [self.known[number].tokens for number in pictures])
        return TokenSequence(ids, sequence.trained)

    def smallest(self) -> PictureFile:
        """Returns a picture to try a model on: the known one with the fewest tokens, or else a new one."""
        if not self.known:
            Image.radial_gradient("L").save(content := io.BytesIO(), "PNG")
            self.add(source_of(content.getvalue()))
        return min(self.known.values(), key=lambda picture: picture.tokens)

    def with_placeholders(self, ids: Tokens) -> Tokens:
        return np.where(ids < 0, self.token_id, ids)

    def tokens(self, picture: PictureFile) -> Tokens:
        """Returns a picture's tokens alone, with those that frame it."""
        ids = np.array(self.processor.tokenizer.encode(self._text(picture), add_special_tokens=False))
        return np.where(ids == self.token_id, picture.id, ids)

    def find(self, ids: Tokens) -> list[PictureFile]:
        """Returns the pictures in these tokens, in order."""
        rest, found = ids[ids < 0], []
        while len(rest):
            found.append(self.known[int(rest[0])])
            rest = rest[found[-1].tokens :]
        return found

    def abridged(self, text: str, pictures: Iterable[PictureFile]) -> str:
        """Returns decoded text with a single marker in place of each picture's tokens."""
        for picture in pictures:
            text = text.replace(self._text(picture), TYPED_MARKER)
        return text

    def inputs(self, picture: PictureFile) -> dict[str, Any]:
        """Returns the processor's tensors for one picture."""
        try:
            if _picture_id(content := read_picture(picture.path)) != picture.id:
                raise BadRow(f"the picture {picture.path} has changed")
        except BadRow as error:
            raise TunecliError(f"Since the data was checked, {error}.") from error
        return self.processor.inputs(open_picture(picture.path, content))

    def _text(self, picture: PictureFile) -> str:
        return self._expansion(picture.width, picture.height)

    def _expand(self, width: int, height: int) -> str:
        try:
            return self.processor.expansion(width, height)
        except ValueError as error:
            raise BadRow(f"the model takes no picture of {width} by {height} pixels: {first_line(error)}") from error


def file_state(path: str) -> list[int] | None:
    """Returns what shows that a file has changed, without reading it."""
    with suppress(OSError, ValueError):
        state = Path(path).stat()
        return [state.st_size, state.st_mtime_ns, state.st_ctime_ns]
    return None


def _picture_id(content: bytes) -> int:
    return -1 - (int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1)


def _decode_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2] + "==")
    except ValueError as error:
        raise BadRow("the picture in the row can't be read: its data URL is not base64") from error


def _keep(content: bytes, number: int, folder: Path | None) -> str:
    """Writes a picture that has no file of its own to the cache."""
    path = (folder or files.cache_root().absolute() / "pictures") / f"{-number:016x}"
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft:
            draft.write_bytes(content)
    return str(path)
