"""Finds the faults of local data files before torch is imported, which takes seconds.

It raises what the full pass would. It looks for a second, and leaves the rest of a large file to that pass, as it does
the faults that depend on the model.
"""

import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.walk import RowWalk
from tunecli.data.formats import read_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.formats.sources import resolve_files
from tunecli.data.layouts.layout import FileLayout
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Problem, Row, UnusableRow
from tunecli.errors import UserError
from tunecli.terminal import plural

_SECONDS = 1.0


class _Scan(RowWalk[None]):
    def run(self, files: Sequence[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with warnings.catch_warnings(action="ignore"):
            for _ in (each for file in files for each in self.walk(file)):
                if time.monotonic() > deadline:
                    return self.raise_errors(f"Only the first {plural(self.report.rows, 'row')} had been read.")
        return self.raise_errors()

    def _read(self, row: Row, layout: FileLayout) -> None:
        try:
            with suppress(UnusableRow):
                layout.read(row.values)
        except BadRow as error:
            self._reject(Problem(row.source, row.line, str(error)))


def check_run_data(settings: DataSettings, kind: RowKind) -> None:
    sets = [settings.train, *([settings.eval] if isinstance(settings.eval, list) else [])]

    def scan(kind: RowKind) -> None:
        for place, sources in enumerate(sets):
            files = resolve_files(sources, held_out=place > 0, pictures=kind.has_pictures, local_only=True)
            _Scan(settings, kind, is_run_data=True).run(files, _SECONDS / len(sets))

    try:
        return scan(kind)
    except UserError:
        if not kind.has_open_options:
            raise
    return scan(kind.settled_by(settings))  # which may read all rows, so it has waited for a fault


def check_readable(source: str | None, settings: DataSettings, columns: Mapping[str, str]) -> None:
    """Checks a file that is given beside a run, whose kind of rows only the model tells.

    Columns help to find a table's header. Without any, those of the run may or may not be the file's.
    """
    if not (source and Path(source).is_file()):
        return
    is_run_data, faults = [source] in (settings.train, settings.eval), []
    for own in [columns] if columns or not settings.columns else [settings.columns, {}]:
        try:
            _Scan(settings.model_copy(update={"columns": own}), None, is_run_data=is_run_data).run([source], _SECONDS)
            return
        except UserError as fault:
            faults.append(fault)
    raise faults[0]


def first_unreadable_row(source: str | None, options: ReadOptions) -> Problem | None:
    """Checks a file for a command that treats such rows in its own way."""
    if not (source and Path(source).is_file()):
        return None
    deadline = time.monotonic() + _SECONDS
    with warnings.catch_warnings(action="ignore"):
        rows = takewhile(lambda _: time.monotonic() < deadline, read_rows(source, options))
        return next((row for row in rows if isinstance(row, Problem)), None)
