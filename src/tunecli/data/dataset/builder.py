"""Streams rows into a token store, and accounts for each one that doesn't get there."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.store import StoreWriter
from tunecli.data.dataset.walk import ERRORS_SHOWN, RowWalk
from tunecli.data.examples import Tokens, TokenSequence
from tunecli.data.layouts.layout import FileLayout
from tunecli.data.row_kind import RowEncoder, RowKind
from tunecli.data.rows import BadRow, Correction, Document, Label, Problem, Row, RowsRefused, UnusableRow
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import UserError
from tunecli.events import Events, Progress

_BATCH, _BATCH_CHARACTERS = 512, 2**21  # a tokenizer needs about a hundred bytes for each character


@dataclass(frozen=True, slots=True)
class _Rendered:
    line: int
    passages: list[Passage]
    notes: set[str]
    label: Label
    is_text: bool
    details: dict[str, Any]


class StoreBuilder(RowWalk[_Rendered]):
    """Makes one pass over some sources. `is_run_data` says that the settings were written for them."""

    kind: RowKind

    def __init__(
        self, encoder: RowEncoder, settings: DataSettings, kind: RowKind, events: Events, *, is_run_data: bool = True
    ) -> None:
        super().__init__(settings, kind, is_run_data=is_run_data)
        self.encoder = encoder
        self.events = events
        self._stop_ids: set[int] = set()

    def write(self, sources: Sequence[str], folder: Path) -> None:
        with ExitStack() as stack:
            writer = StoreWriter(folder, stack)
            for source in sources:
                self._write_source(source, writer)
            self.events.emit(Progress("Reading rows", self.report.rows, self.report.rows))
            self.raise_errors()
            if not writer.kept:
                reasons = "".join(f"\n{problem}" for problem in self.report.dropped[:ERRORS_SHOWN])
                message = f"{', '.join(sources)}: no rows are left to train on.{reasons}"
                raise RowsRefused(message, overlong=self.report.overlong > 0)
            self.report.stop_ids = sorted(self._stop_ids or self.encoder.end_of_turn_ids)
            self.report.dropped.sort(key=lambda problem: (self.report.sources.index(problem.source), problem.line))
            writer.finish(self.report, self.encoder.pictures)

    def _write_source(self, source: str, writer: StoreWriter) -> None:
        rows_before = self.report.rows
        # The tokenizer works outside Python's lock, so one batch is tokenised while the next is rendered.
        with ThreadPoolExecutor(1) as worker:
            waiting: list[tuple[list[_Rendered], Future[list[TokenSequence]]]] = []
            for rows in _batches(filter(None, self.walk(source))):
                passages = [passage for row in rows for passage in row.passages]
                waiting.append((rows, worker.submit(self.encoder.tokenize, passages)))
                if len(waiting) > 1:
                    self._store(source, *waiting.pop(0), writer)
                self.events.emit(Progress("Reading rows", self.report.rows, None))
            for batch in waiting:
                self._store(source, *batch, writer)
        if self.report.rows == rows_before:
            raise UserError(f"{source} has no rows.")

    def _read(self, row: Row, layout: FileLayout) -> _Rendered | None:
        notes = set(row.notes)
        try:
            record = layout.read(row.values)
            notes.update(record.notes)
            samples = record.samples
            passages = self.kind.render(self.encoder, samples, notes)
            for passage in passages:
                (passage.text + (passage.second or "")).encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            self._reject(Problem(row.source, row.line, f"it has {half}, half of a character whose other half is lost"))
        except BadRow as error:
            self._reject(Problem(row.source, row.line, str(error)))
            if isinstance(error.args[0], Correction):
                self._count(Correction(f"the row is left out, since {error}"), row.source, row.line)
        except UnusableRow as error:
            self.report.dropped.append(Problem(row.source, row.line, str(error)))
        else:
            is_text = self.kind.has_targets and isinstance(samples[0], Document)
            details = self.kind.details(record, passages) | ({"columns": record.columns} if record.columns else {})
            self.report.kept_columns |= dict.fromkeys(record.columns or ())
            return _Rendered(row.line, passages, notes, record.label, is_text, details)
        return None

    def _store(
        self, source: str, rows: list[_Rendered], tokens: Future[list[TokenSequence]], writer: StoreWriter
    ) -> None:
        sequences = iter(tokens.result())
        for row in rows:
            whole = list(itertools.islice(sequences, len(row.passages)))
            is_long = max(map(len, whole)) > self.settings.max_length and not self.kind.has_pictures
            self.report.overlong += is_long
            self.report.long_texts += is_long and row.is_text
            index, details = len(self.report.sources) - 1, row.details
            if is_long and row.is_text and self.settings.overlong == "split":
                group = hashlib.blake2b(whole[0].ids.tobytes(), digest_size=8).digest()  # keeps the parts on one side
                for part in _parts(whole[0], self._opening, self.settings.max_length):
                    writer.add(index, row.line, [part], [part], None, details, group)
            else:
                try:
                    writer.add(index, row.line, whole, self._fit(row.passages, whole), row.label, details)
                except UnusableRow as error:
                    self.report.dropped.append(Problem(source, row.line, str(error)))
                    continue
                except BadRow as error:
                    self._errors.append(Problem(source, row.line, str(error)))
                    continue
            for sequence in whole if self.kind.has_targets else ():
                self._stop_ids.update([sequence.ids.item(span.stop - 1) for span in sequence.spans()])
            for note in row.notes:
                self._count(note, source, row.line)

    @cached_property
    def _opening(self) -> Tokens:
        """Returns what the tokenizer puts before a text, such as BOS."""
        return self.encoder.tokenize([Passage("", [], templated=False)])[0].ids

    def _count(self, note: str, source: str, line: int) -> None:
        counts = self.report.corrections if isinstance(note, Correction) else self.report.notes
        count, first = counts.get(note) or (0, f"{source}, line {line}")
        counts[note] = (count + 1, first)

    def _fit(self, passages: list[Passage], whole: list[TokenSequence]) -> list[TokenSequence]:
        limit, longest = self.settings.max_length, max(map(len, whole))
        if not all(sequence.trained_count for sequence in whole):
            raise UnusableRow("it has no token to train")
        self.kind.check_sequences(whole, whole, limit)
        if longest <= limit or self.kind.has_pictures:
            return whole
        too_long = f"it has {longest} tokens, over data.max_length ({limit})"
        if self.settings.overlong == "error":
            raise BadRow(f"{too_long}; raise that, or set data.overlong to truncate or drop")
        if self.settings.overlong == "drop":
            raise UnusableRow(too_long)
        cuts = map(self.encoder.shorten, passages, whole, itertools.repeat(limit))
        kept = [cut for cut in cuts if cut.trained.any()]
        self.kind.check_sequences(whole, kept, limit)
        return kept


def _parts(text: TokenSequence, opening: Tokens, limit: int) -> Iterator[TokenSequence]:
    """Cuts a text into parts of about equal length, in which each of its targets is trained once.

    Nothing predicts a part's first token, so that is the tokenizer's opening, or else the last of the part before.
    """
    opening = opening[: limit - 1]
    first = max(len(opening), 1)
    count = -(-(len(text) - first) // (limit - first))
    for start, stop in itertools.pairwise(first + (len(text) - first) * part // count for part in range(count + 1)):
        ids = np.r_[opening if len(opening) else text.ids[start - 1 : start], text.ids[start:stop]]
        yield TokenSequence(ids, np.arange(len(ids)) >= first)


def _batches(rows: Iterator[_Rendered]) -> Iterator[list[_Rendered]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(passage.text) + len(passage.second or "") for passage in row.passages)
        if len(batch) == _BATCH or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
