"""A best guess at the roles of columns whose names don't settle them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunecli.data.layouts import names
from tunecli.data.layouts.answers import read_text
from tunecli.data.layouts.cells import is_empty
from tunecli.data.layouts.layout import FileLayout
from tunecli.data.layouts.turns import as_turns
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Row
from tunecli.errors import nearest

_ROWS_SEEN = 200
_LONGEST_LABEL = 40  # characters, on average
_HINTS = {
    **names.USUAL,
    "prompt": (*names.PROMPT, *names.TEXT, "sentence", "review", "message", "mr", "src"),
    "completion": (*names.COMPLETION, *names.LABEL, "ref", "reference", "tgt"),
    "chosen": (*names.CHOSEN, "good", "better", "best", "winner", "positive"),
    "rejected": (*names.REJECTED, "bad", "worse", "worst", "loser", "negative"),
    "text": names.PASSAGE,
    "label": (*names.CLASS, *names.VERDICT),
    "image": names.IMAGE,
    "anchor": names.ANCHOR,
    "positive": names.POSITIVE,
}


def guess_columns(rows: Sequence[Row], kind: RowKind) -> dict[str, str]:
    """Returns a value for data.columns: the roles as recognised, or else a guess. Empty if there are too few."""
    layout = FileLayout(rows, {}, kind)
    return layout.columns if layout.name and not possible_labels(layout) else guess_rest(rows, {}, kind)


def possible_labels(layout: FileLayout) -> list[str]:
    """Returns the columns beside a bare text that may be what the user wants predicted from it."""
    columns = (
        column
        for row, bound in layout.first_rows
        if bound.layout.read is read_text
        for column in bound.unused
        if not (is_empty(row.values[column]) or isinstance(row.values[column], dict) or _is_aside(column))
    )
    return list(dict.fromkeys(columns))


def guess_rest(rows: Sequence[Row], named: Mapping[str, str], kind: RowKind) -> dict[str, str]:
    """Adds to `named` the roles that it lacks: by likeness of name first, then in the table's order."""
    cells: dict[str, list[Any]] = {}
    for row in rows[:_ROWS_SEEN]:
        for column, cell in row.values.items():
            if not is_empty(cell) and column not in named.values():
                cells.setdefault(column, []).append(cell)
    if not kind.has_sides:  # what was rejected is never the answer to learn
        cells = {column: found for column, found in cells.items() if not names.is_rejected(column)}
    guess = dict(named)
    wanted = [role for role in kind.needed_roles if role not in guess]
    free = [column for column in cells if not _is_aside(column) and not _is_counter(cells[column])]
    alone = {role for layout in kind.layouts for role in layout.needs if len(layout.needs) == 1}
    is_bare_text = "text" in alone and len(free) == 1
    if len(free) < len(wanted) and not is_bare_text:
        free = list(dict.fromkeys([*free, *cells]))
    if "messages" in alone and not guess:
        chats = [column for column in free if as_turns(cells[column][0])]
        if len(chats) == 1 and ("completion" not in wanted or len(as_turns(cells[chats[0]][0]) or ()) > 1):
            return {"messages": chats[0]}
        if "text" in alone and len(free) == 1:
            return {"text": free[0]}
    if kind.has_sides and "prompt" in wanted and len(free) < len(wanted):
        wanted.remove("prompt")
    for is_like in (_is_named, _is_nearly_named):
        for role in wanted:
            if role not in guess and (match := next((column for column in free if is_like(column, role)), None)):
                guess[role] = match
                free.remove(match)
    free.sort(key=lambda column: _holds_labels(cells[column]))  # more likely an answer than a prompt
    guess |= dict(zip([role for role in wanted if role not in guess], free, strict=False))
    return {role: guess[role] for role in (*named, *wanted)} if guess.keys() >= set(wanted) else {}


def _is_aside(column: str) -> bool:
    return names.is_metadata(column) and not _is_named(column, "completion")


def _holds_labels(cells: list[Any]) -> bool:
    """A long text that repeats is rather a prompt with several answers."""
    texts = list(map(str, cells))
    return 2 * len(set(texts)) <= len(texts) and sum(map(len, texts)) <= _LONGEST_LABEL * len(texts)


def _is_counter(cells: list[Any]) -> bool:
    return len(cells) > 1 and [str(cell) for cell in cells] in (
        [str(number) for number in range(start, start + len(cells))] for start in (0, 1)
    )


def _is_named(column: str, role: str) -> bool:
    return any(word in _HINTS[role] for word in names.normal(column).split("_"))


def _is_nearly_named(column: str, role: str) -> bool:
    return len(column) > 4 and nearest(column, _HINTS[role][:5]) is not None
