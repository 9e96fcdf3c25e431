"""Reads the rows that `eval` measures a model on."""

from collections.abc import Collection, Mapping

import numpy as np

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.cache import load_tokens
from tunecli.data.dataset.splits import load_splits, subsample
from tunecli.data.dataset.statistics import store_warnings
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.layouts.names import NONE
from tunecli.data.row_kind import RowEncoder, RowKind
from tunecli.data.rows import RowsRefused
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.trained import TrainedModel
from tunecli.runs.rows import correction_notice, is_same_data, legacy_data_settings

Place = tuple[str, int]  # a row's file and line


class RowReader:
    def __init__(self, trained: TrainedModel, kind: RowKind, events: Events) -> None:
        self._trained, self._target, self._encoder = trained, trained.target, trained.encoder
        self._settings, self._kind, self._events = trained.config.data, kind, events

    def held_out(self) -> ExampleSet:
        target = self._target
        settings = self._settings = legacy_data_settings(self._settings, target.record)
        if target.record is None or not target.record.data_fingerprints["eval"]:
            raise UserError(f"{target.name} has no held-out rows. Give some with --data FILE.")
        try:
            if isinstance(settings.eval, list):
                rows: ExampleSet | None = self._read(settings.eval, self._encoder, settings, self._kind)
            else:
                rows = load_splits(settings, self._encoder, self._kind, target.config.train.seed, self._events).held_out
        except UserError as error:
            raise UserError(f"{error} So {target.name} has no held-out rows: give some with --data FILE.") from error
        if rows is None or not is_same_data(target.record, "eval", rows):
            raise UserError(
                f"The data of {target.name} has changed since it was trained, so its held-out rows can't be found "
                "again. Give some with --data FILE."
            )
        if notice := correction_notice(target.record, settings, eval=rows):
            self._events.warn(notice)
        return rows

    def given(self, source: str, columns: Mapping[str, str]) -> ExampleSet:
        """Reads the rows of --data. Those without a system prompt get the one that was trained."""
        self._settings = self._settings.model_copy(update={"columns": dict(columns)} if columns else {})
        if self._kind.takes_pictures:
            own = legacy_data_settings(self._settings, self._target.record).columns
            self._settings = self._settings.model_copy(update={"columns": own})
        try:
            rows = self._read([source], self._encoder, self._settings, self._kind)
        except UserError as error:
            pictures = self._settings.columns.get("images") or self._settings.columns.get("image")
            # Without its column, a row with a broken picture would be read as one that has none.
            if (
                columns
                or not self._settings.columns
                or (isinstance(error, RowsRefused) and pictures not in (None, NONE))
            ):
                raise
            kept = {"images": NONE} if pictures == NONE else {}  # the others were for another file
            self._settings = self._settings.model_copy(update={"columns": kept})
            try:
                rows = self._read([source], self._encoder, self._settings, self._kind)
            except UserError:
                raise error from None
        system = self._target.description.system
        if system and system.strip() not in self._encoder.decode(rows[0].sequences[0]):
            rows = self._read([source], self._encoder.with_system(system), self._settings, self._kind)
        return self._with_warnings(rows)

    def general(self, source: str, kind: RowKind) -> ExampleSet:
        """Reads text from outside the task, so without the task's columns and system prompt."""
        settings = self._settings.model_copy(update={"columns": {}, "overlong": "truncate"})
        return self._with_warnings(self._read([source], self._encoder.with_system(None), settings, kind))

    def under_system(self, rows: ExampleSet, sources: list[str], system: str) -> ExampleSet:
        """Returns the same rows, with another system prompt for those that have none of their own."""
        again = self._read(sources, self._encoder.with_system(system), self._settings, self._kind)
        again = at_places(again, set(row_places(rows)))
        if not again:
            raise UserError("With this --system, no row fits in data.max_length. Shorten it.")
        if len(again) < len(rows):
            self._events.warn(f"With this --system, only {len(again):,} of {len(rows):,} rows fit in data.max_length.")
        if again.fingerprint() == rows.fingerprint() and system != self._target.description.system:
            self._events.warn("--system changes nothing here: it is for rows with a prompt and no system prompt.")
        return again

    def count_trained(self, rows: ExampleSet) -> int | None:
        """Counts the training rows among these, if that can be told."""
        trained, warn = self._trained.training_rows, self._events.warn
        if trained is None:
            if self._target.record:
                warn("The training data is gone or has changed, so it is unknown whether these rows were trained on.")
            return None
        is_same = np.isin(rows.column("content"), trained.column("content"))
        if same := int(is_same.sum()):
            warn(f"{same:,} of these {len(rows):,} rows were trained on, so the figures flatter the tuned model.")
        if alike := int((np.isin(rows.column("prompt"), trained.column("prompt")) & ~is_same).sum()):
            warn(f"In {alike:,} of these {len(rows):,} rows the prompt was trained on, with another answer.")
        return same

    def _read(self, sources: list[str], encoder: RowEncoder, settings: DataSettings, kind: RowKind) -> ExampleSet:
        return ExampleSet.whole(load_tokens(sources, encoder, settings, kind, self._events))

    def _with_warnings(self, rows: ExampleSet) -> ExampleSet:
        for warning in store_warnings(rows.store):
            self._events.warn(warning)
        return rows


def row_places(rows: ExampleSet) -> list[Place]:
    sources = rows.store.report.sources
    return [
        (sources[source], line)
        for source, line in zip(*(rows.column(name).tolist() for name in ("source", "line")), strict=True)
    ]


def at_places(rows: ExampleSet, places: Collection[Place]) -> ExampleSet:
    return rows.subset(np.flatnonzero([place in places for place in row_places(rows)]))


def limited(rows: ExampleSet, limit: int | None, trained: TrainedModel) -> ExampleSet:
    """Draws `limit` rows at random or, where prompts have several references, whole prompts with up to that many."""
    keys, prompts, sizes = np.unique(rows.column("prompt"), return_inverse=True, return_counts=True)
    has_references = len(keys) < 0.9 * len(rows) <= len(np.unique(rows.column("content")))
    seed = trained.config.train.seed
    if limit is None or not (has_references and trained.generates):
        return subsample(rows, limit, seed)
    order = np.random.default_rng(seed).permutation(len(keys))
    drawn = order[: max(1, int(np.searchsorted(sizes[order].cumsum(), limit, "right")))]
    return rows.subset(np.flatnonzero(np.isin(prompts, drawn)))
