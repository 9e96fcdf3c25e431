"""Reads a grid of cells as rows, for CSV and Excel, and finds the header among titles and gaps."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tunecli.data.formats.file import DataFile
from tunecli.data.formats.limits import CELL_BYTES, MAX_COLUMNS, TOO_WIDE, too_wide
from tunecli.data.layouts import names
from tunecli.data.rows import Correction, Problem, Row
from tunecli.errors import UserError

Cells = tuple[int, list[str]]  # a line, and the cells that start on it; an empty line has none
Grid = Sequence[Sequence[str]]

SAMPLE = 100  # rows that decide where the header is
# Only to tell a header from what surrounds it; what a column means is decided with the layout.
COLUMN_NAMES = frozenset(
    """answer assistant category chosen completion content context conversations id input instruction intent label
    message messages output prompt query question rejected reply response sentence system target text user""".split()  # noqa: SIM905
)
_RULE = re.compile(r"\s*(?:[-=_]{3,}\s*)?")
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?")
_OTHER_HEADER = (Correction("a row that has the names of columns in its cells is no longer taken for the header"),)


def known_names(cells: Sequence[str]) -> int:
    return len({cell.strip().lower() for cell in cells} & COLUMN_NAMES)


def filled(cells: Sequence[str]) -> int:
    return sum(not _RULE.fullmatch(cell) for cell in cells)


def find_header(grid: Grid, wanted: Sequence[str] = ()) -> int | None:
    """Returns the header's index among a table's first rows; None if they are all blank. It has the `wanted` names."""
    counts = [filled(cells) for cells in grid]
    used = [index for index, count in enumerate(counts) if count]
    if not used:
        return None
    if fitting := [index for index in used[:20] if _has_names(grid[index], wanted)]:
        return max(fitting, key=lambda index: counts[index] > 1)  # a title may be a column's name
    for index in used[:20]:
        if known_names(grid[index]) >= 2 and not _continues_table(grid, counts, index):
            return index
    wide = [index for index in used if counts[index] > 1]
    if not wide:
        first, named = used[0], [index for index in used[:5] if known_names(grid[index])]
        return named[0] if named and not _usual(grid[first]) else first
    usual = Counter(counts[index] for index in wide).most_common(1)[0][0]
    for index in used[:20]:
        is_indexed = len(grid[index]) > 1 and not grid[index][0].strip() and known_names(grid[index])
        is_note = grid[index][0].rstrip().endswith(":") or grid[index][0].startswith("# ")
        # Notes of two cells, such as a date, stand apart from the table by a blank row.
        gap = next((later for later in range(index, min(index + 10, len(grid) - 1)) if not counts[later]), None)
        is_note = is_note or (gap is not None and max(counts[index:gap]) < usual == counts[gap + 1])
        if (counts[index] > 1 or is_indexed) and 2 * counts[index] >= usual and not is_note:
            return index
    return used[0]


def _has_names(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    return bool(wanted) and set(map(names.normal, wanted)) <= set(map(names.normal, cells))


def _usual(cells: Sequence[str]) -> int:
    return sum(names.normal(cell) in names.ALL for cell in cells)


def _continues_table(grid: Grid, counts: list[int], index: int) -> bool:
    """Tells a row whose cells happen to be `user` and `question` from a header below a title."""
    cells = grid[index]
    if max(counts[:index], default=0) < counts[index]:
        return False
    above = list(itertools.takewhile(lambda row: counts[row] >= counts[index], reversed(range(index))))
    is_below_rows = len(above) > 1 or any(_usual(grid[row]) for row in above)
    is_odd = _usual(cells) < counts[index] and (is_below_rows or any(map(_is_sentence, cells)))
    return is_odd or _recurs(grid, index)


def _recurs(grid: Grid, index: int) -> bool:
    """Returns whether a cell of this row comes again in its column, as a label does."""
    others = (cells for cells in grid if list(cells) != list(grid[index]))
    return any(cell == own and cell.strip() for cells in others for cell, own in zip(cells, grid[index], strict=False))


def _looks_like_row(grid: Grid, index: int) -> bool:
    signs = any(_is_sentence(cell.strip()) for cell in grid[index]), _recurs(grid, index)
    return all(signs) if _usual(grid[index]) else any(signs)


def _usual_width(grid: Grid) -> int:
    return Counter(len(cells) for cells in grid if cells).most_common(1)[0][0]


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 3 or cell.endswith((".", "?", "!"))


def _header(file: DataFile, grid: Grid, start: int, line: int) -> tuple[list[str], bool]:
    """Returns the columns' names, and whether the row at `start` holds them."""
    options, cells = file.options, [cell.strip() for cell in grid[start]]
    is_named, is_row = _has_names(cells, options.names), _looks_like_row(grid, start)
    setting = options.header
    if not options.is_run_data and (setting is True or (not is_row and (is_named or _usual(cells)))):
        setting = "auto"
    if setting is True:
        return cells, True
    is_list = not options.names or "text" in options.names if setting is False else _is_sentence(max(cells, key=len))
    if filled(cells) == 1 and is_list and (setting == "auto" or _usual_width(grid) == 1):
        return ["text" if cell else "" for cell in cells], False
    if setting == "auto" and is_row and filled(cells) > 1:
        taken, other = ("the header", "false") if is_named else ("a row, in columns named by their place", "true")
        file.warnings.append(
            f"{file.source}: line {line} is read as {taken}, which is a guess: {', '.join(cells)[:120]!r}. "
            f"If that is right, set `data.header: {str(is_named).lower()}`; if not, `data.header: {other}`."
        )
        setting = is_named
    if setting is False:
        return [names.by_position(index) for index in range(max(len(cells), _usual_width(grid)))], False
    return cells, True


def read(file: DataFile, grid: Iterator[Cells | Problem], overflow: str | None) -> Iterator[Row | Problem]:
    """Yields the rows. `overflow` explains cells beyond the header's; without it, they are further columns."""
    source, options, grid = file.source, file.options, _within_limit(file, grid)
    sample = list(itertools.islice(grid, SAMPLE))
    while sample and not any(isinstance(entry, Problem) or filled(entry[1]) for entry in sample):
        sample = list(itertools.islice(grid, SAMPLE))
    top = [[] if isinstance(entry, Problem) else entry[1] for entry in sample]
    start = find_header(top, options.names)
    if options.header is False and options.is_run_data:  # so no row is taken for a title
        start = next((index for index, cells in enumerate(top) if filled(cells)), None)
    if start is None or not isinstance(entry := sample[start], tuple):
        yield from (problem for problem in sample if isinstance(problem, Problem))
        return
    header, is_header = _header(file, top, start, line := entry[0])
    named = {index: name for index, name in enumerate(header) if not _INDEX.fullmatch(name)}
    counts = Counter(header)
    if twice := next((name for name in named.values() if counts[name] > 1), None):
        raise UserError(
            f"{source}, line {line}: the header has '{twice}' {counts[twice]} times. Give each its own name."
        )
    if not named:
        raise UserError(f"{source}, line {line}: the columns have no names. Write a header, such as prompt,completion.")
    width, first, top_row = len(header), min(named), "header" if is_header else "first row"
    nameless = [index for index in range(first, width) if index not in named]
    every = [name if counts[name] == 1 else names.by_position(index) for index, name in enumerate(header)]
    notes = _OTHER_HEADER if known_names(header) < 2 and any(known_names(row) >= 2 for row in top[:20]) else ()
    rest = itertools.chain(sample[start + is_header :], grid)
    for entry in _with_gaps(rest, is_row=width == 1 or not overflow) if options.keep_all else rest:
        if isinstance(entry, Problem):
            yield entry
            continue
        line, cells = entry
        if not options.keep_all and all(_RULE.fullmatch(cell) for cell in cells[first:]):
            continue
        cells += [""] * (width - len(cells))
        if is_header and len(named) > 1 and all(cells[index].strip() == name for index, name in named.items()):
            continue  # the header again, as in files joined with `cat`
        if overflow and len(cells) > width and any(cell.strip() for cell in cells[width:]):
            yield Problem(source, line, f"it has {len(cells)} cells, and the {top_row} has {width}; {overflow}")
            continue
        values = {name: cells[index] for index, name in named.items()}
        values |= {names.by_position(index): cells[index] for index in nameless if cells[index].strip()}
        beyond = {names.by_position(index): cells[index] for index in range(width, len(cells)) if cells[index].strip()}
        columns = dict(zip(every, cells, strict=False)) | beyond if options.keep_all else None
        yield Row(source, line, values | beyond, notes, columns)


def _with_gaps(grid: Iterator[Cells | Problem], *, is_row: bool) -> Iterator[Cells | Problem]:
    """Leaves out empty lines, or only those at the end if one `is_row`, as it is in a sheet or a lone column."""
    gap: list[Cells] = []
    for entry in grid:
        if isinstance(entry, Problem) or entry[1]:
            yield from gap
            yield entry
            gap.clear()
        elif is_row:
            gap.append(entry)


def _within_limit(file: DataFile, grid: Iterator[Cells | Problem]) -> Iterator[Cells | Problem]:
    """Counts short rows at the width that they are filled to."""
    width = cells = 0
    for entry in grid:
        count = len(entry[1]) if isinstance(entry, tuple) else 0
        if isinstance(entry, tuple) and count > MAX_COLUMNS:
            if width < 2:
                raise too_wide(f"{file.source}, line {entry[0]}")
            entry = Problem(file.source, entry[0], TOO_WIDE)
        elif count > width:
            width = count
        cells += max(count, width) if count else 1
        file.check_expanded(CELL_BYTES * cells)
        yield entry
