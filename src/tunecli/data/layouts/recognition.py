"""Settles a file's shape from its first rows and data.columns, or says why it can't."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunecli.data.layouts import names
from tunecli.data.layouts.guessing import guess_rest
from tunecli.data.layouts.layout import FileLayout, find
from tunecli.data.layouts.names import list_names, spell_columns
from tunecli.data.records import Completion, Conversation, Document, Prompt
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Row, UnclearColumns
from tunecli.errors import UserError, nearest, suggest

_ANSWER_ROLES = ("completion", "chosen", "rejected", "reasoning")


def recognise(rows: Sequence[Row], columns: Mapping[str, str], kind: RowKind) -> FileLayout:
    """Returns the layout of a file that starts with these rows. `columns` is data.columns."""
    named = _named_columns(rows, columns, kind)
    layout = FileLayout(rows, named, kind)
    if not layout.found:
        raise UnclearColumns(f"{rows[0].source}, line {rows[0].line}: the rows have no columns.")
    if not layout.name:
        given = {role: column for role, column in named.items() if column is not None}
        roles_fit = any(given.keys() <= each.needs.keys() | each.takes.keys() for each in kind.layouts)
        raise kind.unclear_columns(rows, layout, guess_rest(rows, given, kind), roles_fit)
    kind.check_layout(rows, layout, columns)
    return layout


def read_prompt(
    rows: Sequence[Row], columns: Mapping[str, str], kind: RowKind
) -> Callable[[Mapping[str, Any]], Prompt]:
    """A reader of the input side of a file's rows, which raises BadRow or UnusableRow for a row that has none.

    `columns` may be those of a training file: the ones that this file lacks are passed over.
    """
    found = _found(rows)
    present = {role: name for role, name in columns.items() if name == names.NONE or find(name, found) is not None}
    own, synonyms = kind.needed_roles[0], ("text", "prompt", "anchor")
    present = {own if role in synonyms else role: name for role, name in present.items()}
    present = {role: name for role, name in present.items() if role in kind.roles}
    if "prompt" in present and not {"chosen", "rejected"} <= present.keys():
        present = {role: name for role, name in present.items() if role not in _ANSWER_ROLES}
    if len(found) == 1 and not present and not FileLayout(rows, {}, kind).name:
        present = guess_rest(rows, {}, kind)
    shape = recognise(rows, present, kind)

    def read(values: Mapping[str, Any]) -> Prompt:
        sample, *more = shape.read(values).samples
        if isinstance(sample, Document):
            return Prompt(sample.text, second=next((each.text for each in more if isinstance(each, Document)), None))
        if isinstance(sample, Completion):
            return Prompt(sample.prompt, sample.system)
        assert isinstance(sample, Conversation)
        return Prompt(sample.messages, tools=sample.tools)

    return read


def _found(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.values))


def _named_columns(rows: Sequence[Row], columns: Mapping[str, str], kind: RowKind) -> dict[str, str | None]:
    """data.columns with the file's own spelling of each column, and None for `none`."""
    found, named, faults = _found(rows), dict[str, str | None](), []
    for given, name in columns.items():
        role, column = names.normal(given), find(name, found)
        role = kind.role_aliases.get(role, role)
        is_none = column is None and names.normal(name) == names.NONE
        if role not in kind.roles and not (role == "label" and is_none):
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
