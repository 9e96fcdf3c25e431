"""Tokenised rows on disk, memory-mapped, so that the size of the data doesn't decide the size of the process."""

import hashlib
import json
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tunecli.data.examples import Example, TokenSequence
from tunecli.data.rows import Problem

ROW = np.dtype(
    [
        ("source", "<u4"),  # an index into Report.sources
        ("line", "<i8"),
        ("first_sequence", "<i8"),
        ("sequences", "<u4"),
        ("length", "<u4"),  # of its longest sequence, before truncation
        ("tokens", "<u4"),
        ("trained", "<u4"),
        ("trained_lost", "<u4"),  # to truncation
        ("prompt", "<u8"),  # a hash of what precedes the first trained token
        ("content", "<u8"),  # a hash of it all
    ]
)
_SEQUENCE = np.dtype([("start", "<i8"), ("stop", "<i8")])
_PACK_ROW, _PACK_SEQUENCE = struct.Struct("<IqqIIIII8s8s").pack, struct.Struct("<qq").pack  # far quicker than numpy
_ARRAYS = {"ids": np.dtype("<i4"), "trained": np.dtype(np.bool_), "sequences": _SEQUENCE, "rows": ROW}


@dataclass
class Report:
    """What became of the rows."""

    sources: list[str] = field(default_factory=list)
    shapes: list[dict[str, Any]] = field(default_factory=list)  # each source's format, columns and unused columns
    rows: int = 0
    dropped: list[Problem] = field(default_factory=list)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # note: how many rows, and the first one's place
    reasoning: bool = False  # whether any trained answer has some
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end answers
    fingerprint: str = ""  # of the tokens


class TokenStore:
    def __init__(self, folder: Path) -> None:
        values = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        self.report = Report(**values | {"dropped": [Problem(**problem) for problem in values["dropped"]]})
        self._ids, self._trained, self._sequences, self.rows = (
            np.asarray(np.memmap(folder / name, dtype, mode="r")) for name, dtype in _ARRAYS.items()
        )

    def sequences(self, row: int) -> tuple[TokenSequence, ...]:
        first, count = int(self.rows["first_sequence"][row]), int(self.rows["sequences"][row])
        return tuple(
            TokenSequence(self._ids[start:stop], self._trained[start:stop])
            for start, stop in self._sequences[first : first + count].tolist()
        )


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kept = 0
        self._tokens = self._sequences = 0
        self._fingerprint = hashlib.sha256()

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._files = {name: self._stack.enter_context((self.folder / name).open("wb")) for name in _ARRAYS}
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, source: int, line: int, whole: Sequence[TokenSequence], kept: Sequence[TokenSequence]) -> None:
        """Store the `kept` part of a row's `whole` sequences."""
        content, first_token, trained = hashlib.blake2b(digest_size=8), self._tokens, 0
        for sequence in kept:
            ids, mask = sequence.ids.tobytes(), sequence.trained.tobytes()
            self._files["ids"].write(ids)
            self._files["trained"].write(mask)
            self._files["sequences"].write(_PACK_SEQUENCE(self._tokens, self._tokens + len(mask)))
            content.update(ids + mask)
            self._tokens += len(mask)
            trained += mask.count(1)
        digest = content.digest()
        self._fingerprint.update(digest)
        prompt = kept[0].ids[: kept[0].trained.argmax()]
        # Bare text has no prompt, so only equal texts belong together.
        prompt_digest = hashlib.blake2b(prompt.tobytes(), digest_size=8).digest() if len(prompt) > 1 else digest
        lost = 0 if kept is whole else sum(sequence.trained_count for sequence in whole) - trained
        sizes = (len(kept), max(map(len, whole)), self._tokens - first_token, trained, lost)
        self._files["rows"].write(_PACK_ROW(source, line, self._sequences, *sizes, prompt_digest[::-1], digest[::-1]))
        self._sequences += len(kept)
        self.kept += 1

    def finish(self, report: Report) -> None:
        report.fingerprint = self._fingerprint.hexdigest()
        (self.folder / "report.json").write_text(json.dumps(asdict(report)), encoding="utf-8")


@dataclass(frozen=True)
class ExampleSet:
    """Some rows of a store, in file order."""

    store: TokenStore
    rows: NDArray[np.int64]

    @classmethod
    def whole(cls, store: TokenStore) -> "ExampleSet":
        return cls(store, np.arange(len(store.rows)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return Example(self.store.sequences(int(self.rows[index])), int(index))

    def column(self, name: str) -> NDArray[Any]:
        """One field of ROW for each example."""
        return self.store.rows[name][self.rows]

    def subset(self, indices: NDArray[np.int64]) -> "ExampleSet":
        return ExampleSet(self.store, self.rows[np.sort(indices)])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("content").tobytes()).hexdigest()[:16]
