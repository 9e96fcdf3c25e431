"""Reads the inputs of `predict`, and joins its results to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.early_faults import first_unreadable_row
from tunecli.data.formats import first_rows, read_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.formats.sources import resolve_files
from tunecli.data.layouts import names
from tunecli.data.layouts.layout import find
from tunecli.data.layouts.names import some_columns
from tunecli.data.layouts.pictures import MARK, TYPED_MARKER, with_pictures
from tunecli.data.layouts.recognition import read_prompt
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Completion, Problem, Prompt, Row, UnusableRow
from tunecli.errors import UserError, suggest
from tunecli.events import Events
from tunecli.terminal import plural


@dataclass(frozen=True)
class Input:
    place: str
    values: Mapping[str, Any]  # the row's own columns
    prompt: Prompt | None
    problem: str = ""  # why it has no prompt

    @property
    def pictures(self) -> list[str]:
        """Returns the paths and data URLs of the prompt's pictures."""
        given = self.prompt.input if self.prompt else ""
        return MARK.findall(given if isinstance(given, str) else "".join(turn["content"] for turn in given))

    @property
    def shown(self) -> dict[str, Any]:
        """Returns the `input` of a result, and the `images` that its markers stand for."""
        if not self.prompt or self.prompt.second is not None:
            return {"input": self.prompt and [self.prompt.input, self.prompt.second]}
        given, sources = self.prompt.input, [None if each.startswith("data:") else each for each in self.pictures]
        if isinstance(given, str):
            shown: Any = MARK.sub(TYPED_MARKER, given)
        else:
            shown = [turn | {"content": MARK.sub(TYPED_MARKER, turn["content"])} for turn in given]
        return {"input": shown} | ({"images": sources} if sources else {})


def text_inputs(texts: Sequence[str], images: Sequence[str], events: Events) -> list[Input]:
    """Returns an input for each text, which is asked about all the `images`."""
    inputs = []
    for number, text in enumerate(texts or [""], start=1):
        if not isinstance(text, str) or any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError(f"Text {number} is not UTF-8 text. Put it in a file, and give that to --data.")
        prompt = Prompt(about_pictures(text, images)) if text.strip() or images else None
        inputs.append(Input(f"Text {number}", {"input": text}, prompt, "it is empty"))
    return checked(inputs, events)


def about_pictures(text: str, images: Sequence[str]) -> str:
    """Puts the pictures at a typed text's markers, or else before it."""
    try:
        return cast(Completion, with_pictures(Completion(text, ""), images or None)).prompt
    except BadRow as error:
        raise UserError(f"The prompt can't be used: {error}.") from None


def read_inputs(source: str, column: str | None, settings: DataSettings, kind: RowKind, events: Events) -> list[Input]:
    options = _read_options(column, settings)
    pictures = {role: name for role, name in settings.columns.items() if kind.role_aliases.get(role, role) == "images"}
    columns = {"prompt": column, **(pictures if kind.takes_pictures else {})} if column else settings.columns
    inputs: list[Input] = []
    for file in resolve_files([source], held_out=True, pictures=kind.has_pictures, warn=events.warn):
        rows = list(_whole_rows(file, options, events))
        first = [row for row in first_rows(rows) if isinstance(row, Row)]
        found = list(dict.fromkeys(name for row in first for name in row.values))
        if column and find(column, found) is None:
            raise UserError(f"--column: {file} has no column '{column}'. {suggest(column, found)}")
        try:
            read = read_prompt(first, columns, kind)
        except UserError as error:
            raise UserError(
                f"{file}: it is unclear which column to answer. Name it with --column: {some_columns(found)}."
            ) from error
        if len(found) == 1 and not (column or names.normal(found[0]) in names.ALL or found[0] in options.names):
            events.warn(f"{file}: '{found[0]}' is taken for the column's name. If it is a row, put `text` above it.")
        for row in rows:
            values, place = row.columns or row.values, f"{row.source}, line {row.line}"
            try:
                inputs.append(Input(place, values, read(row.values)))
            except (BadRow, UnusableRow) as error:
                inputs.append(Input(place, values, None, str(error)))
    return checked(inputs, events)


def check_inputs(source: str | None, column: str | None, settings: DataSettings) -> None:
    """Raises the faults of a file that can be found without the model."""
    if problem := first_unreadable_row(source, _read_options(column, settings)):
        raise _refusal(problem)


def _read_options(column: str | None, settings: DataSettings) -> ReadOptions:
    options = replace(ReadOptions.of(settings, is_run_data=False), keep_all=True)
    return replace(options, names=(column,)) if column else options


def _refusal(problem: Problem) -> UserError:
    return UserError(f"{problem}. Mend or remove the row.")  # it couldn't be kept in the output


def _whole_rows(file: str, options: ReadOptions, events: Events) -> Iterator[Row]:
    for row in read_rows(file, options, events.warn):
        if isinstance(row, Problem):
            raise _refusal(row)
        yield row


def checked(inputs: list[Input], events: Events) -> list[Input]:
    """Warns of rows without a prompt. They keep their place, so that the results line up with the inputs."""
    if blank := [item for item in inputs if not item.prompt]:
        first = f"{blank[0].place}: {blank[0].problem}"
        if len(blank) == len(inputs):
            raise UserError(f"There is nothing to answer. {first}.")
        events.warn(f"No answer is given for {len(blank):,} of {plural(len(inputs), 'row')}. The first is {first}.")
    return inputs


def joined(
    inputs: Sequence[Input], results: Sequence[Mapping[str, Any]], fields: Sequence[str], events: Events
) -> list[dict[str, Any]]:
    """Returns each row's own columns, then these fields of its result, renamed where they would clash."""
    taken, called = {column for item in inputs for column in item.values}, {field: field for field in fields}
    for field in fields:
        while called[field] in taken:
            called[field] = f"predicted_{called[field]}"
        if called[field] != field:
            events.say(f"The rows have a column '{field}' already, so the new one is '{called[field]}'.")
    pairs = zip(inputs, results, strict=True)
    return [{**item.values, **{called[field]: result[field] for field in fields}} for item, result in pairs]
