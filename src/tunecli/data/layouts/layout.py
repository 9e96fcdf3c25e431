"""A layout is one way to spell a kind of row in columns. Each row is read by the first layout that fits it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunecli.data.layouts import names
from tunecli.data.layouts.cells import Cells, as_bool, is_empty
from tunecli.data.layouts.names import list_names, spell_columns
from tunecli.data.layouts.pictures import BARE_MARK, has_marks, holds_pictures, listed_sources, with_pictures
from tunecli.data.layouts.readers import check_answers
from tunecli.data.layouts.turns import as_turns
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Formatted, Label, Message, Record, Row, Sample, UnusableRow

Reader = Callable[[Cells], tuple[Sample, ...]]
Names = Mapping[str, tuple[str, ...]]  # role: the column names that play it without being told to


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    read: Reader
    needs: Names
    takes: Names = field(default_factory=dict)
    unless: tuple[str, ...] = ()  # column names that rule it out, unless data.columns asks for it
    suits: Callable[[Cells], bool] | None = None  # for where names alone don't decide
    read_label: Callable[[Cells], Label] | None = None
    read_expected: Callable[[Cells], Message | None] | None = None
    has_sides: bool = False  # whether it reads a chosen and a rejected answer
    trains_answer: bool = False  # whether a false label beside it would mark an answer that shouldn't be learnt

    def with_label(self, usual: tuple[str, ...], read: Callable[[Cells], Label]) -> "Layout":
        needs = {**self.needs, "label": usual}
        return replace(self, name=f"{self.name}-label", needs=needs, read_label=read, trains_answer=False)

    def bind(self, columns: Iterable[str], named: Mapping[str, str | None]) -> dict[str, str] | None:
        """Maps roles to columns, or returns None if the layout doesn't fit. `named` has None for `none`."""
        wanted = {role for role, column in named.items() if column is not None}
        if not wanted <= self.needs.keys() | self.takes.keys():
            return None
        columns = list(columns)
        bound = {role: found for role in wanted if (found := find(named[role] or "", columns)) is not None}
        free: dict[str, str] = {}
        for column in columns:
            if column not in bound.values() and (column == (name := names.normal(column)) or name not in free):
                free[names.normal(column)] = column
        if any(name in free for name in self.unless) and not wanted & self.needs.keys():
            return None
        for role, usual in {**self.needs, **self.takes}.items():
            if role == "input" and "prompt" in bound and "prompt" not in named:
                usual = names.INPUT_BESIDE.get(names.normal(bound["prompt"]), ())
            if role not in named and (name_found := next((name for name in usual if name in free), None)):
                bound[role] = free.pop(name_found)
        if not self.needs.keys() <= bound.keys():
            return None
        return {role: bound[role] for role in sorted(bound, key=lambda role: columns.index(bound[role]))}


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.values))


def find(name: str, columns: list[str]) -> str | None:
    """Returns the column that the user means by `name`."""
    if name in columns:
        return name
    for spelling in (name, names.by_position(int(name) - 1)) if name.isdecimal() and len(name) < 6 else (name,):
        wanted = names.normal(spelling)
        if (found := next((column for column in columns if names.normal(column) == wanted), None)) is not None:
            return found
    return None


_KEY_SETS_KEPT = 1024
_ANY_LAYOUT = ("system", "tools", "history", "input", "reasoning")  # roles that say nothing of a row's layout
_CHOSEN_ONLY = "the rows are preference pairs, of which this method trains the chosen answer only"


@dataclass(frozen=True, eq=False)
class BoundLayout:
    """Pairs a layout with the columns of some rows."""

    layout: Layout
    columns: dict[str, str]
    unused: tuple[str, ...]
    verdict: str | None  # an unused column that may say whether the answer is a good one
    needed: tuple[str, ...]  # the columns that it can't do without
    pictures: tuple[str, ...]  # the columns, unused or the prompt's, whose names say that they may hold pictures


class FileLayout:
    """Reads a file's rows. `name`, `columns` and `unused` describe the first; a later one that departs gets a note."""

    def __init__(self, rows: Sequence[Row], named: Mapping[str, str | None], kind: RowKind) -> None:
        self.named, self._source = named, rows[0].source if rows else ""
        self._kind = kind
        self._candidates: dict[tuple[str, ...], list[BoundLayout]] = {}
        self.found = columns_of(rows)
        # A folder of pictures on the Hub lists them in this file and column.
        self._picture_names = (*names.IMAGES, *["file_name"] * (Path(self._source).stem == "metadata"))
        self.first_rows = [(row, bound) for row in rows if (bound := self._bound_layout(row.values, tuple(row.values)))]
        counts = Counter(bound.layout.name for _, bound in self.first_rows)
        self._usual = counts.most_common(1)[0][0] if counts else ""
        usual = [(row, bound) for row, bound in self.first_rows if bound.layout.name == self._usual]
        self.name = _dialect(*usual[0]) if usual else ""
        self.has_sides = usual[0][1].layout.has_sides if usual else kind.has_sides
        self.columns: dict[str, str] = {}  # role: column
        for _, bound in usual:
            self.columns |= {role: column for role, column in bound.columns.items() if role not in self.columns}
        used = {column for _, bound in self.first_rows for column in bound.columns.values()}
        for row, bound in self.first_rows:
            if (column := self._picture_column(row.values, bound)) is not None:
                used.add(column)
                self.columns.setdefault("images", column)
        self.unused = [column for column in self.found if column not in used and not kind.keeps_columns]
        self._unused = set(self.unused)
        # A column with other values than true and false is some other kind of label.
        self._no_verdicts = {
            bound.verdict
            for row, bound in self.first_rows
            if bound.verdict and not is_empty(cell := row.values[bound.verdict]) and as_bool(cell) is None
        }

    def read(self, values: Mapping[str, Any]) -> Record:
        if not (bound := self._bound_layout(values, tuple(values))):
            raise BadRow(self._misfit(values))
        if self.is_bad_answer(values, bound):
            raise BadRow(f"its '{bound.verdict}' is false, which marks an answer that should not be learnt")
        cells, pictures = Cells(values, bound.columns, self._source), self._picture_column(values, bound)
        listed = None if pictures is None else listed_sources(values.get(pictures))
        prompt = bound.columns.get("prompt", "")
        if listed and (prompt == pictures or (prompt and not cells.get("prompt") and not cells.get("input"))):
            cells.values = {**values, prompt: BARE_MARK * len(listed)}  # the pictures are all that is asked
        samples, notes = bound.layout.read(cells), cells.notes
        if listed is not None or (self._kind.takes_pictures and any(map(has_marks, samples))):
            samples = tuple(with_pictures(sample, listed, self._source) for sample in samples)
        if bound.layout.has_sides:
            samples = samples if self._kind.has_sides else samples[:1]
            check_answers(cells, samples)
            notes += [] if self.has_sides else [_CHOSEN_ONLY]
        for role, column in bound.columns.items():
            is_number = role == "label" and self._kind.label_is_number  # which has no use for a cell's format
            if isinstance(cell := values[column], Formatted) and cell.note and not is_number:
                notes.append(cell.note)
        if not bound.columns.items() <= self.columns.items():
            notes.append(f"other columns are read than in the rest: {spell_columns(bound.columns)}")
        for column in () if self._kind.keeps_columns else bound.unused:
            if column not in self._unused and column != pictures and not is_empty(values[column]):
                notes.append(f"the column '{column}' is not used")
        label = bound.layout.read_label(cells) if bound.layout.read_label else None
        expected = bound.layout.read_expected(cells) if bound.layout.read_expected else None
        others = None
        if self._kind.keeps_columns:
            spent = [
                pictures,
                "prompt",
                *(name for role, name in bound.columns.items() if role not in self._kind.kept_roles),
            ]
            others = {name: cell for name, cell in values.items() if name not in spent}
        return Record(samples, tuple(dict.fromkeys(notes)) if notes else (), label, others, expected)

    def _picture_column(self, values: Mapping[str, Any], bound: BoundLayout) -> str | None:
        """Returns the column that lists the row's pictures. It goes with any layout."""
        if "images" in self.named:
            return find(named, list(values)) if (named := self.named["images"]) is not None else None
        found = [name for name in bound.pictures if holds_pictures(values[name], self._source)]
        found += [name for name in bound.pictures if values[name] == []]
        # Where other rows have their pictures, whatever this one has must be a picture too.
        return found[0] if found else self.columns.get("images")

    @property
    def has_pictures(self) -> bool:
        """Tells whether any of the first rows has a picture in its prompt."""
        for row, _ in self.first_rows if self._kind.takes_pictures else ():
            with suppress(BadRow, UnusableRow):
                if any(map(has_marks, self.read(row.values).samples)):
                    return True
        return False

    def is_bad_answer(self, values: Mapping[str, Any], bound: BoundLayout) -> bool:
        column = bound.verdict
        return column is not None and column not in self._no_verdicts and as_bool(values[column]) is False

    def _bound_layout(self, values: Mapping[str, Any], keys: tuple[str, ...]) -> BoundLayout | None:
        if (candidates := self._candidates.get(keys)) is None:
            if len(self._candidates) >= _KEY_SETS_KEPT:
                self._candidates.clear()
            candidates = self._candidates[keys] = list(self._bind(list(keys)))
        for bound in candidates:
            if bound.layout.suits and not bound.layout.suits(Cells(values, bound.columns)):
                continue
            for column in bound.needed:
                if not is_empty(values[column]):
                    return bound
            # A table that merges layouts leaves the others' columns empty. If none fits, the reader names the gap.
            return self._bound_layout(values, tuple(key for key in keys if key not in bound.needed)) or bound
        return None

    def _bind(self, keys: list[str]) -> Iterable[BoundLayout]:
        named = {role: column for role, column in self.named.items() if role != "images"}
        own = {role: column for role, column in named.items() if column is not None and role not in _ANY_LAYOUT}
        if not any(find(column, keys) is not None for column in own.values()):
            # These rows have another layout than the one that data.columns describes.
            named = {role: column for role, column in named.items() if role not in own}
        for layout in self._kind.layouts:
            if (columns := layout.bind(keys, named)) is not None:
                unused = tuple(key for key in keys if key not in columns.values())
                verdicts = [key for key in unused if names.normal(key) in names.VERDICT]
                is_judged = layout.trains_answer and "label" not in named
                needed = tuple(columns[role] for role in layout.needs)
                spare = (*unused, columns.get("prompt", "")) if self._kind.takes_pictures else ()
                pictures = [key for key in spare if names.normal(key) in self._picture_names]
                verdict = verdicts[0] if verdicts and is_judged else None
                yield BoundLayout(layout, columns, unused, verdict, needed, tuple(pictures))

    def _misfit(self, values: Mapping[str, Any]) -> str:
        columns = next(bound.needed for _, bound in self.first_rows if bound.layout.name == self._usual)
        missing = [column for column in columns if find(column, list(values)) is None] or list(columns)
        return f"it has no column {list_names(missing, ' or ')}, only {list_names(values) or 'an empty object'}"


def _dialect(row: Row, bound: BoundLayout) -> str:
    """Returns the name by which people know this spelling of the layout."""
    name, columns = bound.layout.name, bound.columns
    if name == "messages" and (turns := as_turns(row.values[columns["messages"]])):
        return "sharegpt" if "from" in map(names.normal, turns[0]) else name
    return "alpaca" if name == "prompt-completion" and names.normal(columns["prompt"]) == "instruction" else name
