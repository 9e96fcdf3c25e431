"""Settles a file's shape from its first rows and data.columns, or says why it can't."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunecli.data import names
from tunecli.data.records import Completion, Conversation, Document, Prompt
from tunecli.data.rows import Row
from tunecli.data.shapes.guessing import guess_rest, possible_labels
from tunecli.data.shapes.layouts import GENERATING, LAYOUTS, find, roles_of
from tunecli.data.shapes.shape import Shape
from tunecli.data.shapes.wording import list_names, spell_columns
from tunecli.errors import UserError, nearest, suggest

_ANSWER_ROLES = ("completion", "chosen", "rejected", "reasoning")
_AS_CLASSIFIER = {"prompt": "text", "completion": "label"}  # so that one data section serves sft and classify
_NEEDS = {
    "feedback": "a prompt and a completion, or messages, and a true or false label",
    "labels": "a text and a label",
    "numbers": "a text and a number as its label",
    "images": "a picture's path and a label",
    "anchors": "an anchor and a positive that belongs with it",
    "texts": "a text",
    "pictures": "a picture's path",
}


class UnclearColumns(UserError):
    """The columns' roles can't be told. `guess` is the value of data.columns that the message offers, if any."""

    def __init__(self, message: str, guess: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.guess = dict(guess or {})


def recognise(rows: Sequence[Row], columns: Mapping[str, str], kind: str) -> Shape:
    """The shape of a file. `columns` is data.columns, and `kind` what the method needs of a row."""
    named = _named_columns(rows, columns, kind)
    shape = Shape(rows, named, kind)
    if not shape.name:
        raise _unclear(rows, shape.found, named, kind)
    if "text" not in named and (labels := possible_labels(shape)):
        raise _text_and_label(rows, shape, labels)
    for row, reading in shape.first_rows:
        if shape.is_bad_answer(row.values, reading):
            raise UserError(
                f"{row.source}, line {row.line}: '{reading.verdict}' is false. These rows look like feedback on good "
                "and bad answers, and this method would learn the bad ones too. Use `method: kto`, which learns from "
                "both; keep only the rows where it is true; or, if the column means something else, "
                "set data.columns under `data:` in the config:" + _line({**columns, "label": names.NONE})
            )
    return shape


def read_prompt(
    rows: Sequence[Row], columns: Mapping[str, str], kind: str = "prompts"
) -> Callable[[Mapping[str, Any]], Prompt]:
    """A reader of the input side of a file's rows, which raises BadRow or UnusableRow for a row that has none.

    `columns` may be those of a training file: the ones that this file lacks are passed over.
    """
    found = _found(rows)
    present = {role: name for role, name in columns.items() if name == names.NONE or find(name, found) is not None}
    own, synonyms = {"prompts": "prompt", "texts": "text", "pictures": "image"}[kind], ("text", "prompt", "anchor")
    present = {own if role in synonyms else role: name for role, name in present.items()}
    present = {role: name for role, name in present.items() if role in roles_of(kind)}
    if "prompt" in present and not {"chosen", "rejected"} <= present.keys():
        present = {role: name for role, name in present.items() if role not in _ANSWER_ROLES}
    if len(found) == 1 and not present and not Shape(rows, {}, kind).name:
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


def _named_columns(rows: Sequence[Row], columns: Mapping[str, str], kind: str) -> dict[str, str | None]:
    """data.columns with the file's own spelling of each column, and None for `none`."""
    found, named, faults = _found(rows), dict[str, str | None](), []
    for given, name in columns.items():
        role, column = names.normal(given), find(name, found)
        role = _AS_CLASSIFIER.get(role, role) if kind in ("labels", "numbers") else role
        is_none = column is None and names.normal(name) == names.NONE
        if role not in roles_of(kind) and not (role == "label" and is_none):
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
    if "text" in named and "text_pair" in roles_of(kind):  # its partner is then read only if it is named too
        named.setdefault("text_pair", None)
    has_chosen = "chosen" in named or not set(map(names.normal, found)).isdisjoint(names.ANY_CHOSEN)
    answer = next((role for role in ("completion", "messages") if named.get(role)), None)
    if answer and not has_chosen and ("rejected" in named or kind == "pairs"):
        named["chosen"] = named.pop(answer)  # the answer beside a rejected one
    if "messages" in named and "prompt" not in named and (kind == "pairs" or named.keys() & set(_ANSWER_ROLES)):
        named["prompt"] = named.pop("messages")  # turns beside an answer are its prompt
    return named


def _advise_role(given: str, name: str, found: list[str], kind: str) -> str:
    known = [role for role in roles_of(kind) if not role[-1].isdigit()]
    if names.normal(name) in known and find(given, found) is not None:
        return f"The role comes first: write {spell_columns({names.normal(name): given})}."
    roles = {usual: role for role, usuals in names.USUAL.items() for usual in usuals} | {"label": "completion"}
    roles = {usual: role for usual, role in roles.items() if role in known} | {role: role for role in known}
    match = nearest(given, roles)
    return f"Did you mean '{roles[match]}'?" if match else suggest(given, known)


def _line(columns: Mapping[str, str]) -> str:
    return f"\n  columns: {spell_columns(columns)}"


def _unclear(rows: Sequence[Row], found: list[str], named: Mapping[str, str | None], kind: str) -> UserError:
    source, listed = rows[0].source, list_names(found)
    given = {role: column for role, column in named.items() if column is not None}
    if not found:
        return UnclearColumns(f"{source}, line {rows[0].line}: the rows have no columns.")
    guess = guess_rest(rows, given, kind)
    fits = any(given.keys() <= layout.needs.keys() | layout.takes.keys() for layout in LAYOUTS[kind])
    if kind not in GENERATING:
        message = f"{source}: this method needs {_NEEDS[kind]} in each row, and the file has {listed}."
        if not fits or not guess:
            return UnclearColumns(f"{message} Name them in data.columns.")
    elif kind == "pairs":
        message = f"{source}: this method needs rows with a chosen and a rejected answer, and the file has {listed}."
        if not fits or not guess or (Shape(rows, named, "answers").name and not _has_spare(rows, named)):
            return UnclearColumns(f"{message} Name them in data.columns, or use `method: sft`.")
    elif not fits:
        return UnclearColumns(
            f"data.columns: the roles {list_names(given)} don't go together. Give messages; prompt and completion; "
            "chosen and rejected; or text alone."
        )
    else:
        task = "answer" if kind == "prompts" else "train"
        message = f"{source}: it is unclear what to {task} among the columns {listed}."
    if not guess:
        return UnclearColumns(
            f"{message} A row needs messages, a prompt and a completion, or a text: see data.columns."
        )
    return UnclearColumns(
        f"{message} Set data.columns, under `data:` in the config. This is a guess:{_line(guess)}", guess
    )


def _has_spare(rows: Sequence[Row], named: Mapping[str, str | None]) -> bool:
    """Whether rows that suit SFT have a column left that could be a second answer."""
    unused = [names.normal(column) for column in Shape(rows, named, "answers").unused]
    return any(not names.is_metadata(name) and name not in names.LABEL + names.VERDICT for name in unused)


def _text_and_label(rows: Sequence[Row], shape: Shape, labels: list[str]) -> UserError:
    text = next(reading.columns["text"] for _, reading in shape.first_rows if "text" in reading.columns)
    guess = guess_rest(rows, {}, "answers")
    if text not in guess.values() or len(guess) < 2:
        guess = {"prompt": text, "completion": labels[0]}
    return UnclearColumns(
        f"{rows[0].source}: it is unclear what to train, since {list_names(labels)} stands beside '{text}'.\n"
        f"To answer with the {guess['completion']}, set data.columns, under `data:` in the config:{_line(guess)}\n"
        "To train a classifier, use `method: classify`.\n"
        f"To learn the texts alone, set data.columns to {spell_columns({'text': text})}.",
        guess,
    )
