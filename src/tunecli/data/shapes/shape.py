"""A file's shape. Each row is read by its own columns, so one that differs from the first rows loses nothing."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.data.records import Record
from tunecli.data.rows import BadRow, Row
from tunecli.data.shapes import names
from tunecli.data.shapes.cells import Cells, as_verdict, is_empty
from tunecli.data.shapes.layouts import LAYOUTS, Layout, find
from tunecli.data.shapes.turns import as_turns
from tunecli.data.shapes.wording import list_names, spell_columns

_KEY_SETS_KEPT = 1024
_CHOSEN_ONLY = "the rows are preference pairs, of which this method trains the chosen answer only"


@dataclass(frozen=True, eq=False)
class Reading:
    """A layout, bound to the columns of some rows."""

    layout: Layout
    columns: dict[str, str]
    unused: tuple[str, ...]
    verdict: str | None  # an unused column that may say whether the answer is a good one

    def suits(self, values: Mapping[str, Any]) -> bool:
        """A table that merges several shapes has every column in every row, and leaves the other shapes' empty."""
        if all(is_empty(values[self.columns[role]]) for role in self.layout.needs):
            return False
        return not self.layout.suits or self.layout.suits(Cells(values, self.columns))


class Shape:
    """`name`, `columns` and `unused` describe the first rows. Where a later row departs, its record has a note."""

    def __init__(self, rows: Sequence[Row], named: Mapping[str, str | None], kind: str) -> None:
        self._named = named
        self._layouts = LAYOUTS[kind]
        self._candidates: dict[tuple[str, ...], list[Reading]] = {}
        self.found = list(dict.fromkeys(column for row in rows for column in row.values))
        self.first_rows = [(row, reading) for row in rows if (reading := self._reading(row.values))]
        counts = Counter(reading.layout.name for _, reading in self.first_rows)
        self._usual = counts.most_common(1)[0][0] if counts else ""
        usual = [(row, reading) for row, reading in self.first_rows if reading.layout.name == self._usual]
        self.name = _dialect(*usual[0]) if usual else ""
        self.kind = usual[0][1].layout.kind if usual else kind
        self.columns: dict[str, str] = {}  # role: column
        for _, reading in usual:
            self.columns |= {role: column for role, column in reading.columns.items() if role not in self.columns}
        used = {column for _, reading in self.first_rows for column in reading.columns.values()}
        self.unused = [column for column in self.found if column not in used]
        # A column with other values than true and false is some other kind of label.
        self._no_verdicts = {
            reading.verdict
            for row, reading in self.first_rows
            if reading.verdict and not is_empty(cell := row.values[reading.verdict]) and as_verdict(cell) is None
        }

    def read(self, values: Mapping[str, Any]) -> Record:
        if not (reading := self._reading(values)):
            raise BadRow(self._misfit(values))
        if self.is_bad_answer(values, reading):
            raise BadRow(f"its '{reading.verdict}' is false, which marks an answer that should not be learnt")
        cells = Cells(values, reading.columns)
        samples = reading.layout.read(cells)
        notes = cells.notes
        if len(samples) > 1 and self.kind == "answers":
            samples = samples[:1]
            notes.append(_CHOSEN_ONLY)
        if not reading.columns.items() <= self.columns.items():
            notes.append(f"other columns are read than in the rest: {spell_columns(reading.columns)}")
        for column in reading.unused:
            if column not in self.unused and not is_empty(values[column]):
                notes.append(f"the column '{column}' is not used")
        return Record(samples, tuple(dict.fromkeys(notes)) if notes else ())

    def is_bad_answer(self, values: Mapping[str, Any], reading: Reading) -> bool:
        column = reading.verdict
        return column is not None and column not in self._no_verdicts and as_verdict(values[column]) is False

    def _reading(self, values: Mapping[str, Any]) -> Reading | None:
        keys = tuple(values)
        if (candidates := self._candidates.get(keys)) is None:
            if len(self._candidates) >= _KEY_SETS_KEPT:
                self._candidates.clear()
            candidates = self._candidates[keys] = list(self._bind(list(keys)))
        for reading in candidates:
            if reading.suits(values):
                return reading
        # Its reader will say which cell is empty.
        return next((reading for reading in candidates if not reading.layout.suits), None)

    def _bind(self, keys: list[str]) -> Iterable[Reading]:
        named = self._named
        if not any(column is not None and find(column, keys) is not None for column in named.values()):
            # data.columns is about other rows than these.
            named = {role: column for role, column in named.items() if column is None}
        for layout in self._layouts:
            if (columns := layout.bind(keys, named)) is not None:
                unused = tuple(key for key in keys if key not in columns.values())
                verdicts = [key for key in unused if names.normal(key) in names.VERDICT]
                is_judged = layout.kind == "answers" and layout.name != "text" and "label" not in named
                yield Reading(layout, columns, unused, verdicts[0] if verdicts and is_judged else None)

    def _misfit(self, values: Mapping[str, Any]) -> str:
        needed = next(reading for _, reading in self.first_rows if reading.layout.name == self._usual)
        columns = [needed.columns[role] for role in needed.layout.needs]
        missing = [column for column in columns if find(column, list(values)) is None] or columns
        return f"it has no column {list_names(missing, ' or ')}, only {list_names(values) or 'an empty object'}"


def _dialect(row: Row, reading: Reading) -> str:
    """The name by which people know this spelling of the layout."""
    name, columns = reading.layout.name, reading.columns
    if name == "messages" and (turns := as_turns(row.values[columns["messages"]])):
        return "sharegpt" if "from" in map(names.normal, turns[0]) else name
    return "alpaca" if name == "prompt-completion" and names.normal(columns["prompt"]) == "instruction" else name
