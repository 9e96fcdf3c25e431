"""Recognises a file's layout from its first rows and data.columns, or guesses the roles and says why it can't."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunecli.data.layouts import names
from tunecli.data.layouts.cells import as_list, is_empty
from tunecli.data.layouts.layout import FileLayout, columns_of, find
from tunecli.data.layouts.names import list_names, spell_columns
from tunecli.data.layouts.pictures import holds_pictures
from tunecli.data.layouts.readers import read_text
from tunecli.data.layouts.turns import as_turns
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Completion, Document, Prompt, Row, UnclearColumns
from tunecli.errors import UserError, nearest, suggest

_ANSWER_ROLES = ("completion", "chosen", "rejected", "reasoning")
_ROWS_SEEN = 200
_LONGEST_LABEL = 40  # characters, on average
_HINTS = {
    **names.USUAL,
    "prompt": (*names.PROMPT, *names.TEXT, "sentence", "review", "message", "mr", "src"),
    "completion": (*names.COMPLETION, *names.LABEL, "ref", "reference", "tgt"),
    "chosen": (*names.CHOSEN, "good", "better", "best", "winner", "positive"),
    "rejected": (*names.REJECTED, "bad", "worse", "worst", "loser", "negative"),
    "text": names.PASSAGE,
    "label": (*names.CLASS, *names.CLASSES, *names.VERDICT),
    "image": names.IMAGE,
    "anchor": names.ANCHOR,
    "positive": names.POSITIVE,
}


def recognise(rows: Sequence[Row], columns: Mapping[str, str], kind: RowKind) -> FileLayout:
    """Returns the layout of a file that starts with these rows. `columns` is data.columns."""
    named = _named_columns(rows, columns, kind)
    layout = FileLayout(rows, named, kind)
    if not layout.found:
        raise UnclearColumns(f"{rows[0].source}, line {rows[0].line}: the rows have no columns.")
    if not layout.name:
        given = {role: column for role, column in named.items() if column is not None}
        roles_fit = any(given.keys() - {"images"} <= each.needs.keys() | each.takes.keys() for each in kind.layouts)
        raise kind.unclear_columns(rows, layout, guess_rest(rows, given, kind), roles_fit)
    kind.check_layout(rows, layout, columns)
    return layout


def read_prompt(
    rows: Sequence[Row], columns: Mapping[str, str], kind: RowKind
) -> Callable[[Mapping[str, Any]], Prompt]:
    """Returns a reader of the input side of a file's rows, which raises BadRow or UnusableRow for a row that has none.

    `columns` may be those of a training file: the ones that this file lacks are passed over.
    """
    found = columns_of(rows)
    present = {role: name for role, name in columns.items() if name == names.NONE or find(name, found) is not None}
    own, synonyms = kind.needed_roles[0], ("text", "prompt", "anchor")
    present = {own if role in synonyms else role: name for role, name in present.items()}
    present = {role: name for role, name in present.items() if kind.role_aliases.get(role, role) in kind.roles}
    if "prompt" in present and not {"chosen", "rejected"} <= present.keys():
        present = {role: name for role, name in present.items() if role not in _ANSWER_ROLES}
    if len(found) == 1 and not present and not FileLayout(rows, {}, kind).name:
        present = guess_rest(rows, {}, kind)
    layout = recognise(rows, present, kind)

    def read(values: Mapping[str, Any]) -> Prompt:
        sample, *more = samples = layout.read(values).samples
        if isinstance(sample, Document):
            return Prompt(sample.text, second=next((each.text for each in more if isinstance(each, Document)), None))
        if isinstance(sample, Completion):
            return Prompt(sample.prompt, sample.system, samples=samples)
        return Prompt(sample.messages, tools=sample.tools, samples=samples)

    return read


def _named_columns(rows: Sequence[Row], columns: Mapping[str, str], kind: RowKind) -> dict[str, str | None]:
    """Returns data.columns with the file's own spelling of each column, and None for `none`."""
    found, named, faults = columns_of(rows), dict[str, str | None](), []
    for given, name in columns.items():
        role, column = names.normal(given), find(name, found)
        role = kind.role_aliases.get(role, role)
        is_none = column is None and names.normal(name) == names.NONE
        if role not in kind.roles and not (role in ("label", "images") and is_none):
            faults.append(f"data.columns: '{given}' is not a role. {_advise_role(given, name, found, kind)}")
        elif column is None and not is_none:
            advice = suggest(name, found) if nearest(name, found) else f"Its columns are {list_names(found)}."
            if name.lower().removeprefix("column ").isdecimal():
                advice += " If its first line is a row and not a header, set `data.header: false`."
            faults.append(f"{rows[0].source} has no column '{name}', which data.columns gives as {role}. {advice}")
        elif column is not None and column in named.values():
            faults.append(f"data.columns gives the column '{name}' two roles. Give each role a column of its own.")
        named[role] = column
    if faults:
        raise UserError("\n".join(faults))
    if "text" in named and "text_pair" in kind.roles:  # its partner is then read only if it is named too
        named.setdefault("text_pair", None)
    has_chosen = "chosen" in named or not set(map(names.normal, found)).isdisjoint(names.ANY_CHOSEN)
    answer = next((role for role in ("completion", "messages") if named.get(role)), None)
    if answer and not has_chosen and ("rejected" in named or kind.has_sides):
        named["chosen"] = named.pop(answer)  # the answer beside a rejected one
    if "messages" in named and "prompt" not in named and (kind.has_sides or named.keys() & set(_ANSWER_ROLES)):
        named["prompt"] = named.pop("messages")  # turns beside an answer are its prompt
    return named


def _advise_role(given: str, name: str, found: list[str], kind: RowKind) -> str:
    known = [role for role in kind.roles if not role[-1].isdigit()]
    if names.normal(name) in known and find(given, found) is not None:
        return f"The role comes first: write {spell_columns({names.normal(name): given})}."
    roles = {usual: role for role, usuals in names.USUAL.items() for usual in usuals} | {"label": "completion"}
    roles = {usual: role for usual, role in roles.items() if role in known} | {role: role for role in known}
    match = nearest(given, roles)
    return f"Did you mean '{roles[match]}'?" if match else suggest(given, known)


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
        if not (is_empty(row.values[column]) or isinstance(row.values[column], dict) or _is_metadata(column))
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
    if kind.takes_pictures:
        pictures = [column for column, found in cells.items() if _are_pictures(column, found)]
        cells = {column: found for column, found in cells.items() if column not in pictures}
        others = [column for column in cells if not _is_metadata(column)]
        if pictures and not named and len(others) + 1 == len(kind.needed_roles) <= 2:  # no column is left to ask with
            if others and isinstance(cells[others[0]][0], list):
                return {"messages": others[0]}
            return dict(zip(kind.needed_roles, [pictures[0], *others], strict=True))
    guess = dict(named)
    wanted = [role for role in kind.needed_roles if role not in guess]
    free = [column for column in cells if not _is_metadata(column) and not _is_counter(cells[column])]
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


def _is_metadata(column: str) -> bool:
    return names.is_metadata(column) and not _is_named(column, "completion")


def _holds_labels(cells: list[Any]) -> bool:
    """Returns whether the cells are short and repeat. A long text that repeats is a prompt with several answers."""
    texts = [str(item) for cell in cells for item in as_list(cell) or [cell]]
    return 2 * len(set(texts)) <= len(texts) and sum(map(len, texts)) <= _LONGEST_LABEL * len(texts)


def _are_pictures(column: str, cells: list[Any]) -> bool:
    return names.normal(column) in names.IMAGES and holds_pictures(cells[0])


def _is_counter(cells: list[Any]) -> bool:
    return len(cells) > 1 and [str(cell) for cell in cells] in (
        [str(number) for number in range(start, start + len(cells))] for start in (0, 1)
    )


def _is_named(column: str, role: str) -> bool:
    return any(word in _HINTS[role] for word in names.normal(column).split("_"))


def _is_nearly_named(column: str, role: str) -> bool:
    return len(column) > 4 and nearest(column, _HINTS[role][:5]) is not None
