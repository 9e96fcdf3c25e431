"""A grid of cells to rows: finds the header among titles and gaps. Shared by CSV and Excel."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tunecli.data.rows import Problem, Row
from tunecli.errors import UserError

Cells = tuple[int, list[str]]  # a line, and the cells that start on it

SAMPLE = 100  # rows that decide where the header is
# Only to tell a header from what surrounds it; what a column means is decided with the shape.
COLUMN_NAMES = frozenset(
    """answer assistant category chosen completion content context conversations id input instruction intent label
    message messages output prompt query question rejected reply response sentence system target text user""".split()  # noqa: SIM905
)
_RULE = re.compile(r"\s*(?:[-=_]{3,}\s*)?")
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?")


def known_names(cells: Sequence[str]) -> int:
    return len({cell.strip().lower() for cell in cells} & COLUMN_NAMES)


def filled(cells: Sequence[str]) -> int:
    return sum(not _RULE.fullmatch(cell) for cell in cells)


def find_header(grid: Sequence[Sequence[str]]) -> int | None:
    """The header's index among a table's first rows; None if they are all blank."""
    counts = [filled(cells) for cells in grid]
    used = [index for index, count in enumerate(counts) if count]
    if not used:
        return None
    for index in used[:20]:
        if known_names(grid[index]) >= 2:
            return index
    wide = [index for index in used if counts[index] > 1]
    if not wide:
        first, named = used[0], [index for index in used[:5] if known_names(grid[index])]
        return named[0] if named else first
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


def read(source: str, grid: Iterator[Cells | Problem], overflow: str | None) -> Iterator[Row | Problem]:
    """`overflow` says why a row has cells beyond the header's; without it, they are further columns."""
    sample = list(itertools.islice(grid, SAMPLE))
    while sample and not any(isinstance(entry, Problem) or filled(entry[1]) for entry in sample):
        sample = list(itertools.islice(grid, SAMPLE))
    start = find_header([[] if isinstance(entry, Problem) else entry[1] for entry in sample])
    entry = None if start is None else sample[start]
    if start is None or not isinstance(entry, tuple):
        yield from (problem for problem in sample if isinstance(problem, Problem))
        return
    line, header = entry[0], [cell.strip() for cell in entry[1]]
    if filled(header) == 1 and _is_sentence(max(header, key=len)):  # a list of texts, with no header
        header, start = ["text" if name else "" for name in header], start - 1
    named = [(index, name) for index, name in enumerate(header) if not _INDEX.fullmatch(name)]
    for name, count in Counter(name for _, name in named).items():
        if count > 1:
            raise UserError(f"{source}, line {line}: the header has '{name}' {count} times. Give each its own name.")
    if not named:
        raise UserError(f"{source}, line {line}: the columns have no names. Write a header, such as prompt,completion.")
    width, first = len(header), named[0][0]
    nameless = [index for index in range(first, width) if _INDEX.fullmatch(header[index])]
    for entry in itertools.chain(sample[start + 1 :], grid):
        if isinstance(entry, Problem):
            yield entry
            continue
        line, cells = entry
        cells += [""] * (width - len(cells))
        if all(_RULE.fullmatch(cell) for cell in cells[first:]):
            continue
        if all(cells[index].strip() == name for index, name in named) and len(named) > 1:
            continue  # the header again, as in files joined with `cat`
        if overflow and len(cells) > width and any(cell.strip() for cell in cells[width:]):
            yield Problem(source, line, f"it has {len(cells)} cells, and the header has {width}; {overflow}")
            continue
        values = {name: cells[index] for index, name in named}
        for index in itertools.chain(nameless, range(width, len(cells))):
            if cells[index].strip():
                values[f"column {index + 1}"] = cells[index]
        yield Row(source, line, values)


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 3 or cell.endswith((".", "?", "!"))
