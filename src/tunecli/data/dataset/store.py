"""Stores tokenised rows on disk, memory-mapped, so that the size of the data doesn't decide that of the process."""

import hashlib
import json
import math
import re
import struct
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunecli.data.examples import Example, InputSequence, Tokens, TokenSequence
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Label, Problem
from tunecli.data.tokenize.catalog import PictureCatalog, PictureFile

ROW = np.dtype(
    [
        ("source", "<u4"),  # an index into DataReport.sources
        ("line", "<i8"),
        ("first_sequence", "<i8"),
        ("sequences", "<u4"),
        ("length", "<u4"),  # of its longest sequence, before truncation
        ("tokens", "<u4"),
        ("trained", "<u4"),
        ("trained_lost", "<u4"),  # to truncation
        ("picture_tokens", "<u4"),  # of the sequence that has the most
        ("prompt", "<u8"),  # a hash of what precedes the first trained token
        ("content", "<u8"),  # a hash of it all
        ("label", "<f8"),  # a number, an index into DataReport.label_sets or else .labels, or NaN
        ("texts_start", "<i8"),
        ("texts_stop", "<i8"),
    ]
)
_SEQUENCE = np.dtype([("start", "<i8"), ("stop", "<i8"), ("second", "<u4")])
_PACK_ROW = struct.Struct("<IqqIIIIII8s8sdqq").pack  # far quicker than numpy
_PACK_SEQUENCE = struct.Struct("<qqI").pack
_ARRAYS: dict[str, Any] = {"ids": "<i4", "trained": "?", "texts": "u1", "sequences": _SEQUENCE, "rows": ROW}
_NEIGHBOURS_TRIED = 64
_WORD_BREAK = re.compile(r"[\s_]+(?:-+[\s_]+)?|(?<=[^\W_])-+(?=[^\W_])")  # not the dash of -1 or A-, which is a sign


def label_key(name: str) -> str:
    """Returns what two spellings of one label share, such as `NOT_SPAM` and `not spam`."""
    return _WORD_BREAK.sub(" ", unicodedata.normalize("NFKC", name).casefold().strip())


@dataclass
class DataReport:
    """Records what became of the rows."""

    max_length: int = 0
    sources: list[str] = field(default_factory=list)
    layouts: list[dict[str, Any]] = field(default_factory=list)  # each source's format, columns and unused columns
    rows: int = 0
    dropped: list[Problem] = field(default_factory=list)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # note: how many rows, and the first one's place
    corrections: dict[str, tuple[int, str]] = field(default_factory=dict)  # likewise, for each `Correction`
    overlong: int = 0  # rows over max_length, whatever became of them
    long_texts: int = 0  # those of them that are bare text, which can be split
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end answers
    labels: list[str] = field(default_factory=list)  # in the order in which they first came
    label_sets: list[list[int]] = field(default_factory=list)  # of multi-label rows, as indices into `labels`
    kept_columns: dict[str, None] = field(default_factory=dict)  # those of any row, which the others then have empty
    fingerprint: str = ""  # of the tokens

    @property
    def has_text_pairs(self) -> bool:
        return any("text_pair" in layout["columns"] for layout in self.layouts)


class TokenStore:
    def __init__(self, folder: Path, kind: RowKind) -> None:
        self.kind = kind
        self.pictures = [PictureFile(*each) for each in json.loads((folder / "pictures.json").read_bytes())]
        values = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        self.report = DataReport(**values | {"dropped": [Problem(**problem) for problem in values["dropped"]]})
        self._ids, self._trained, self._texts, self._sequences, self.rows = (
            np.asarray(np.memmap(folder / name, dtype, mode="r")) for name, dtype in _ARRAYS.items()
        )

    def sequences(self, row: int) -> tuple[TokenSequence, ...]:
        first, count = int(self.rows["first_sequence"][row]), int(self.rows["sequences"][row])
        details = self.details(row) if self.kind.has_pictures or self.pictures else {}
        texts, pictures = details.get("texts", ()), details.get("pictures")
        places = self._sequences[first : first + count].tolist()
        return tuple(
            self.kind.stored_sequence(_widened(self._ids[part], pictures), self._trained[part], second, texts)
            for part, second in ((slice(start, stop), second) for start, stop, second in places)
        )

    def details(self, row: int) -> dict[str, Any]:
        """Returns the row's `texts`, `columns` and `pictures`, where it has them."""
        start, stop = self.rows["texts_start"][row], self.rows["texts_stop"][row]
        return json.loads(self._texts[start:stop].tobytes()) if stop > start else {}

    def label(self, row: int) -> Label:
        if math.isnan(value := float(self.rows["label"][row])):
            return None
        if self.report.label_sets:
            return [self.report.labels[number] for number in self.report.label_sets[int(value)]]
        return self.report.labels[int(value)] if self.report.labels else value

    def label_numbers(self, value: float) -> list[int]:
        """Returns the indices into `report.labels` that a value of the column `label` stands for."""
        return self.report.label_sets[int(value)] if self.report.label_sets else [int(value)]


def _widened(ids: Tokens, pictures: Sequence[int] | None) -> Tokens:
    """Restores the ids of pictures, which are stored as negative indices into their row's list."""
    return np.where(ids < 0, np.array(pictures)[ids.clip(max=0)], ids) if pictures else ids


def _narrowed(ids: Tokens, pictures: Sequence[int]) -> Tokens:
    return np.where(ids < 0, np.searchsorted(pictures, ids) - len(pictures), ids).astype(np.int32)


class StoreWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        """Opens the store's files, which `stack` closes."""
        self.folder = folder
        self.kept = 0
        self._tokens = self._sequences = 0
        self._labels: dict[str, int] = {}
        self._label_sets: dict[tuple[int, ...], int] = {}
        self._pictures: set[int] = set()
        self._fingerprint = hashlib.sha256()
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._text_bytes = self._files["texts"].write(b" ")  # an empty file can't be mapped

    def add(
        self,
        source: int,
        line: int,
        whole: Sequence[TokenSequence],
        kept: Sequence[TokenSequence],
        label: Label,
        details: Mapping[str, Any],
        group: bytes | None = None,
    ) -> None:
        """Stores the `kept` part of a row's `whole` sequences. A `group` of 8 bytes stands for the prompt's hash."""
        content, first_token, trained = hashlib.blake2b(digest_size=8), self._tokens, 0
        wide = [sequence.ids for sequence in kept if sequence.ids.itemsize > 4]
        if pictures := sorted({number for ids in wide for number in ids[ids < 0].tolist()}):
            details = {**details, "pictures": pictures}
            self._pictures.update(pictures)
        for sequence in kept:
            ids, mask = sequence.ids.tobytes(), sequence.trained.tobytes()
            self._files["ids"].write(_narrowed(sequence.ids, pictures).tobytes() if wide else ids)
            self._files["trained"].write(mask)
            second = sequence.second if isinstance(sequence, InputSequence) else 0
            self._files["sequences"].write(_PACK_SEQUENCE(self._tokens, self._tokens + len(mask), second))
            content.update(ids + mask)
            self._tokens += len(mask)
            trained += mask.count(1)
        if label is not None:
            content.update(json.dumps(label).encode())
        if "expected" in details:  # the tokens of such a row don't tell all that is learnt from it
            content.update(json.dumps([details["expected"], details.get("columns")], default=str).encode())
        digest = content.digest()
        self._fingerprint.update(digest)
        prompt = kept[0].context
        # Bare text has no prompt, so only equal texts belong together.
        prompt_digest = hashlib.blake2b(prompt.tobytes(), digest_size=8).digest() if len(prompt) > 1 else digest
        lost = 0 if kept is whole else sum(sequence.trained_count for sequence in whole) - trained
        picture_tokens = max((int((ids < 0).sum()) for ids in wide), default=0)
        sizes = (len(kept), max(map(len, whole)), self._tokens - first_token, trained, lost, picture_tokens)
        texts_start = self._text_bytes
        if details:
            self._text_bytes += self._files["texts"].write(json.dumps(details, default=str).encode())
        hashes = (group or prompt_digest)[::-1], digest[::-1]
        rest = self._number(label), texts_start, self._text_bytes
        self._files["rows"].write(_PACK_ROW(source, line, self._sequences, *sizes, *hashes, *rest))
        self._sequences += len(kept)
        self.kept += 1

    def _number(self, label: Label) -> float:
        if isinstance(label, list):
            return self._label_sets.setdefault(tuple(int(self._number(name)) for name in label), len(self._label_sets))
        if isinstance(label, str):
            return self._labels.setdefault(label, len(self._labels))
        return math.nan if label is None else label

    def finish(self, report: DataReport, catalog: PictureCatalog | None) -> None:
        pictures = [astuple(catalog.known[number]) for number in sorted(self._pictures)] if catalog else []
        (self.folder / "pictures.json").write_text(json.dumps(pictures), encoding="utf-8")
        report.fingerprint, report.labels = self._fingerprint.hexdigest(), list(self._labels)
        report.label_sets = list(map(list, self._label_sets))
        (self.folder / "report.json").write_text(json.dumps(asdict(report)), encoding="utf-8")


@dataclass(frozen=True)
class ExampleSet:
    """Gives some rows of a store as examples, in file order."""

    store: TokenStore
    rows: NDArray[np.int64]
    classes: tuple[int | None, ...] | None = None  # the model's number for each of the store's labels

    @classmethod
    def whole(cls, store: TokenStore) -> "ExampleSet":
        return cls(store, np.arange(len(store.rows)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        store, row = self.store, int(self.rows[index])
        sequences, number = store.sequences(row), float(store.rows["label"][row])
        label, labels = None if math.isnan(number) else number, None
        if self.classes is not None and store.report.label_sets:
            classes = {self.classes[each] for each in store.label_numbers(number)}
            label, labels = None, tuple(sorted(each for each in classes if each is not None))
        elif self.classes is not None and label is not None:
            label = self.classes[int(number)]
        details = store.details(row)
        texts, columns = tuple(details.get("texts", ())), store.report.kept_columns | details.get("columns", {})
        return store.kind.complete(Example(sequences, int(index), label, texts, columns=columns, labels=labels), self)

    def mismatched(self, example: Example) -> TokenSequence:
        """Returns its prompt with an earlier row's answer: always the same, so that it needs one reference score."""
        index, own = example.index, example.sequences[0]
        prompts = self.store.rows["prompt"]
        earlier = self.rows.take(index - 1 - np.arange(_NEIGHBOURS_TRIED), mode="wrap")
        other = self.store.sequences(earlier[np.argmax(prompts[earlier] != prompts[self.rows[index]])])[0]
        start, answer = len(own.context), slice(len(other.context), None)
        mixed = TokenSequence(np.r_[own.context, other.ids[answer]], np.r_[own.trained[:start], other.trained[answer]])
        return mixed.truncated(self.store.report.max_length)

    def label_counts(self) -> dict[str, int]:
        values, counts = self.column("label"), Counter[int]()
        for value, rows in zip(*np.unique(values[~np.isnan(values)], return_counts=True), strict=True):
            counts.update(dict.fromkeys(self.store.label_numbers(value), int(rows)))
        return {self.store.report.labels[number]: counts[number] for number in sorted(counts)}

    def with_classes(self, names: Sequence[str]) -> "ExampleSet":
        """Numbers the labels as a model with these names does. transformers calls a class without a name LABEL_N."""
        numbers = {name: number for number, name in enumerate(names)}
        keys = Counter(map(label_key, numbers))
        by_key = {key: number for name, number in numbers.items() if keys[key := label_key(name)] == 1}
        classes = (
            numbers.get(name, numbers.get(f"LABEL_{name}", by_key.get(label_key(name))))
            for name in self.store.report.labels
        )
        return replace(self, classes=tuple(classes))

    def column(self, name: str) -> NDArray[Any]:
        """Returns one field of ROW for each example."""
        return self.store.rows[name][self.rows]

    def subset(self, indices: NDArray[np.int64]) -> "ExampleSet":
        return replace(self, rows=self.rows[np.sort(indices)])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("content").tobytes()).hexdigest()[:16]
