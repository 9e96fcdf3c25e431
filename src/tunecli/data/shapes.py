"""Recognises how a file's rows are laid out, and reads them as records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.data.records import Completion, Conversation, Document, Message, Record, Sample
from tunecli.data.rows import BadRow, Row
from tunecli.errors import UserError, suggest

_LAYOUTS = {
    "preference": ("prompt", "chosen", "rejected"),
    "messages": ("messages",),
    "prompt-completion": ("prompt", "completion"),
    "text": ("text",),
}
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Shape:
    name: str
    columns: dict[str, str]  # role: column
    unused: list[str]

    @property
    def kind(self) -> str:
        """What its records hold, in the words of `Method.rows`."""
        return "pairs" if "chosen" in self.columns else "answers"

    def read(self, values: Mapping[str, Any]) -> Record:
        cells = {role: values.get(column) for role, column in self.columns.items()}
        for role, cell in cells.items():
            if cell is None or cell == []:
                raise BadRow(f"the column '{self.columns[role]}' is empty")
        if "text" in cells:
            return Record((Document(str(cells["text"])),))
        if "messages" in cells:
            return Record((_conversation([], _turns(cells["messages"], "user")),))
        answers = [cells[role] for role in ("completion", "chosen", "rejected") if role in cells]
        return Record(tuple(_answered(cells["prompt"], answer) for answer in answers))


def recognise(rows: Sequence[Row], columns: Mapping[str, str], kind: str) -> Shape:
    """The shape of a file, from its first rows and `data.columns`."""
    found = list(dict.fromkeys(column for row in rows for column in row.values))
    available = {column: column for column in found if column not in columns.values()} | dict(columns)
    for name, roles in _LAYOUTS.items():
        if all(role in available for role in roles) and set(columns) <= set(roles):
            if kind == "pairs" and "chosen" not in roles:
                raise UserError(
                    f"{rows[0].source}: this method needs rows with a chosen and a rejected answer, and the file has "
                    f"{', '.join(rows[0].values)}. Name them in data.columns, or use `method: sft`."
                )
            used = {role: available[role] for role in roles}
            return Shape(name, used, [column for column in found if column not in used.values()])
    raise UserError(f"{rows[0].source}: it is unclear what to train among {', '.join(found)}. Set data.columns.")


def _answered(prompt: Any, answer: Any) -> Sample:
    if isinstance(prompt, str) and isinstance(answer, str):
        return Completion(prompt, answer)
    return _conversation(_turns(prompt, "user"), _turns(answer, "assistant"))


def _conversation(context: list[Message], turns: list[Message]) -> Conversation:
    trained = tuple(len(context) + index for index, turn in enumerate(turns) if turn["role"] == "assistant")
    if not trained:
        raise BadRow("it has no assistant turn to train")
    return Conversation(context + turns, trained)


def _turns(cell: Any, role: str) -> list[Message]:
    turns = cell if isinstance(cell, list) else [{"role": role, "content": cell}]
    for turn in turns:
        if not isinstance(turn, dict) or not isinstance(turn.get("content"), str):
            raise BadRow("a turn needs a 'role' and a 'content' that is text")
        if turn.get("role") not in _ROLES:
            raise BadRow(f"unknown role '{turn.get('role')}'. {suggest(str(turn.get('role')), _ROLES)}")
    return turns
