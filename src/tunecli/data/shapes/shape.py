"""A file's shape. Each row is read by its own columns, so one that differs from the first rows loses nothing."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.data import names
from tunecli.data.records import Record
from tunecli.data.rows import BadRow, Formatted, Row
from tunecli.data.shapes.cells import Cells, as_verdict, is_empty
from tunecli.data.shapes.layouts import LAYOUTS, Layout, find
from tunecli.data.shapes.pairs import check_answers
from tunecli.data.shapes.turns import as_turns
from tunecli.data.shapes.wording import list_names, spell_columns

_KEY_SETS_KEPT = 1024
_ANY_SHAPE = ("system", "tools", "history", "input", "reasoning")  # roles that say nothing of a row's shape
_CHOSEN_ONLY = "the rows are preference pairs, of which this method trains the chosen answer only"


@dataclass(frozen=True, eq=False)
class Reading:
    """A layout, bound to the columns of some rows."""

    layout: Layout
    columns: dict[str, str]
    unused: tuple[str, ...]
    verdict: str | None  # an unused column that may say whether the answer is a good one

    needed: tuple[str, ...]  # the columns that it can't do without


class Shape:
    """`name`, `columns` and `unused` describe the first rows. Where a later row departs, its record has a note."""

    def __init__(self, rows: Sequence[Row], named: Mapping[str, str | None], kind: str) -> None:
        self._named, self._source = named, rows[0].source if rows else ""
        self._layouts, self._wants_pairs = LAYOUTS[kind], kind == "pairs"
        self._candidates: dict[tuple[str, ...], list[Reading]] = {}
        self.found = list(dict.fromkeys(column for row in rows for column in row.values))
        self.first_rows = [(row, reading) for row in rows if (reading := self._reading(row.values, tuple(row.values)))]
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
        self._unused = set(self.unused)
        # A column with other values than true and false is some other kind of label.
        self._no_verdicts = {
            reading.verdict
            for row, reading in self.first_rows
            if reading.verdict and not is_empty(cell := row.values[reading.verdict]) and as_verdict(cell) is None
        }

    def read(self, values: Mapping[str, Any]) -> Record:
        if not (reading := self._reading(values, tuple(values))):
            raise BadRow(self._misfit(values))
        if self.is_bad_answer(values, reading):
            raise BadRow(f"its '{reading.verdict}' is false, which marks an answer that should not be learnt")
        cells = Cells(values, reading.columns, self._source)
        samples = reading.layout.read(cells)
        if reading.layout.kind == "pairs":
            check_answers(cells, samples if self._wants_pairs else samples[:1])
        notes = cells.notes
        for role, column in reading.columns.items():
            if (
                isinstance(cell := values[column], Formatted)
                and cell.note
                and (role, self.kind) != ("label", "numbers")
            ):
                notes.append(cell.note)
        if len(samples) > 1 and self.kind == "answers":
            samples = samples[:1]
            notes.append(_CHOSEN_ONLY)
        if not reading.columns.items() <= self.columns.items():
            notes.append(f"other columns are read than in the rest: {spell_columns(reading.columns)}")
        for column in reading.unused:
            if column not in self._unused and not is_empty(values[column]):
                notes.append(f"the column '{column}' is not used")
        label = reading.layout.read_label(cells) if reading.layout.read_label else None
        return Record(samples, tuple(dict.fromkeys(notes)) if notes else (), label)

    def is_bad_answer(self, values: Mapping[str, Any], reading: Reading) -> bool:
        column = reading.verdict
        return column is not None and column not in self._no_verdicts and as_verdict(values[column]) is False

    def _reading(self, values: Mapping[str, Any], keys: tuple[str, ...]) -> Reading | None:
        if (candidates := self._candidates.get(keys)) is None:
            if len(self._candidates) >= _KEY_SETS_KEPT:
                self._candidates.clear()
            candidates = self._candidates[keys] = list(self._bind(list(keys)))
        for reading in candidates:
            if reading.layout.suits and not reading.layout.suits(Cells(values, reading.columns)):
                continue
            for column in reading.needed:
                if not is_empty(values[column]):
                    return reading
            # A table that merges shapes leaves the others' columns empty. If none fits, the reader names the gap.
            return self._reading(values, tuple(key for key in keys if key not in reading.needed)) or reading
        return None

    def _bind(self, keys: list[str]) -> Iterable[Reading]:
        named = self._named
        own = {role: column for role, column in named.items() if column is not None and role not in _ANY_SHAPE}
        if not any(find(column, keys) is not None for column in own.values()):
            # These rows have another shape than the one that data.columns describes.
            named = {role: column for role, column in named.items() if role not in own}
        for layout in self._layouts:
            if (columns := layout.bind(keys, named)) is not None:
                unused = tuple(key for key in keys if key not in columns.values())
                verdicts = [key for key in unused if names.normal(key) in names.VERDICT]
                is_judged = layout.kind == "answers" and layout.name != "text" and "label" not in named
                needed = tuple(columns[role] for role in layout.needs)
                yield Reading(layout, columns, unused, verdicts[0] if verdicts and is_judged else None, needed)

    def _misfit(self, values: Mapping[str, Any]) -> str:
        columns = next(reading.needed for _, reading in self.first_rows if reading.layout.name == self._usual)
        missing = [column for column in columns if find(column, list(values)) is None] or list(columns)
        return f"it has no column {list_names(missing, ' or ')}, only {list_names(values) or 'an empty object'}"


def _dialect(row: Row, reading: Reading) -> str:
    """The name by which people know this spelling of the layout."""
    name, columns = reading.layout.name, reading.columns
    if name == "messages" and (turns := as_turns(row.values[columns["messages"]])):
        return "sharegpt" if "from" in map(names.normal, turns[0]) else name
    return "alpaca" if name == "prompt-completion" and names.normal(columns["prompt"]) == "instruction" else name
