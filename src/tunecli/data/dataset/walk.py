"""Walks the rows of data files under their layouts, and collects the faulty ones."""

import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.store import DataReport
from tunecli.data.formats import first_rows, read_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.layouts.layout import FileLayout
from tunecli.data.layouts.recognition import recognise
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Problem, Row, RowsRefused

ERRORS_SHOWN = 10

Result = TypeVar("Result")


class RowWalk(Generic[Result]):
    """Without a `kind`, it finds only the rows that can't be read at all."""

    def __init__(self, settings: DataSettings, kind: RowKind | None, *, is_run_data: bool) -> None:
        self.settings = settings
        self.kind = kind
        self.report = DataReport(settings.max_length)
        self.options = ReadOptions.of(settings, is_run_data=is_run_data)
        self.warnings: list[str] = []  # the guesses that reading took
        self._errors: list[Problem] = []
        self._has_bad_rows = False

    def walk(self, source: str) -> Iterator[Result | None]:
        """Yields what `_read` makes of each row, until there are more errors than are shown."""
        self.report.sources.append(source)
        items = read_rows(source, self.options, self.warnings.append)
        layout = None
        while not layout and len(self._errors) <= ERRORS_SHOWN and (first := first_rows(items)):
            rows = [row for row in first if isinstance(row, Row)]
            layout = self._recognise(rows, self.kind) if rows and self.kind else None
            for item in itertools.chain(first, items if layout else ()):
                self.report.rows += 1
                if isinstance(item, Problem):
                    self._reject(item)
                else:
                    yield self._read(item, layout) if layout else None
                if len(self._errors) > ERRORS_SHOWN:
                    return

    def _read(self, row: Row, layout: FileLayout) -> Result | None:
        raise NotImplementedError

    def _recognise(self, rows: list[Row], kind: RowKind) -> FileLayout:
        layout = recognise(rows, self.settings.columns, kind)
        entry = {"source": rows[0].source, "name": layout.name, "columns": layout.columns, "unused": layout.unused}
        self.report.layouts.append(entry)
        return layout

    def _reject(self, problem: Problem) -> None:
        self._has_bad_rows = self.settings.bad_rows != "skip"
        (self._errors if self._has_bad_rows else self.report.dropped).append(problem)

    def raise_errors(self, *remarks: str) -> None:
        if not self._errors:
            return
        errors = sorted(self._errors, key=lambda problem: (self.report.sources.index(problem.source), problem.line))
        lines = [str(problem) for problem in errors[:ERRORS_SHOWN]]
        if len(errors) > ERRORS_SHOWN:
            lines.append("... and more.")
        lines += remarks
        if self._has_bad_rows:
            lines.append("Mend these rows, or set `data.bad_rows: skip` to leave them out.")
        raise RowsRefused("\n".join(lines), bad=self._has_bad_rows, overlong=self.report.overlong > 0)
