"""The layouts that each kind of method can read, and how one finds its columns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tunecli.data import names
from tunecli.data.records import Label, Sample
from tunecli.data.shapes import answers, pairs, prompts, tasks
from tunecli.data.shapes.cells import Cells

Reader = Callable[[Cells], tuple[Sample, ...]]
Names = Mapping[str, tuple[str, ...]]  # role: the column names that play it without being told to


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    kind: str  # what its records hold, in the words of `Method.rows`
    read: Reader
    needs: Names
    takes: Names = field(default_factory=dict)
    unless: tuple[str, ...] = ()  # column names that rule it out, unless data.columns asks for it
    suits: Callable[[Cells], bool] | None = None  # for where names alone don't decide
    read_label: Callable[[Cells], Label] | None = None

    def bind(self, columns: Iterable[str], named: Mapping[str, str | None]) -> dict[str, str] | None:
        """Each role's column, or None if the layout doesn't fit. `named` is data.columns, with None for `none`."""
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


def find(name: str, columns: list[str]) -> str | None:
    """The column that the user means by `name`."""
    if name in columns:
        return name
    for spelling in (name, names.by_place(int(name) - 1)) if name.isdecimal() and len(name) < 6 else (name,):
        wanted = names.normal(spelling)
        if (found := next((column for column in columns if names.normal(column) == wanted), None)) is not None:
            return found
    return None


_CHAT: Names = {"system": names.SYSTEM, "tools": names.TOOLS}
_CONTEXT: Names = {"input": (), "history": names.HISTORY, **_CHAT}


def _completion(prompt: tuple[str, ...], completion: tuple[str, ...]) -> Layout:
    needs, takes = {"prompt": prompt, "completion": completion}, {**_CONTEXT, "reasoning": ("reasoning_content",)}
    return Layout("prompt-completion", "answers", answers.read_completion, needs, takes)


def _question(prompt: tuple[str, ...]) -> Layout:
    return Layout("prompt", "prompts", prompts.read_question, {"prompt": prompt}, _CONTEXT)


# Beside an instruction, a "prompt" tends to be a rendering of the whole row, answer and all.
_INSTRUCTION_FIRST = ("instruction", *names.PROMPT)
_MESSAGES = Layout("messages", "answers", answers.read_messages, {"messages": names.MESSAGES}, _CHAT)
_PREFERENCE = Layout(
    "preference",
    "pairs",
    pairs.read_pair,
    {"chosen": names.CHOSEN, "rejected": names.REJECTED},
    {"prompt": (*names.PROMPT, *names.MESSAGES, "context"), **_CONTEXT},
)
# Tried last, since rows with these names may hold a plain answer too.
_NAMED_SIDES = replace(_PREFERENCE, needs={"chosen": names.ANY_CHOSEN, "rejected": names.ANY_REJECTED})
_ANSWER_AND_REJECTED = replace(
    _PREFERENCE, needs={"chosen": (*names.COMPLETION, *names.MESSAGES), "rejected": names.ANY_REJECTED}
)
_CHATS_AND_COMPLETIONS = (
    replace(_PREFERENCE, unless=("completion",)),
    replace(_completion(names.MESSAGES, names.COMPLETION), suits=answers.awaits_answer),
    replace(_completion(("dialogue",), ("summary",)), suits=answers.is_plain_prompt),
    _MESSAGES,
    _completion(("prompt",), ("completion",)),
    _completion(_INSTRUCTION_FIRST, names.COMPLETION),
    *(_completion(prompt, completion) for prompt, completion in names.COUPLES),
)
_INPUT_READERS = {"preference": prompts.read_shared_prompt, "messages": prompts.read_open_chat}
_TEXTS = (
    *(
        Layout("text-pair", "texts", tasks.read_texts, {"text": (first,), "text_pair": (second,)})
        for first, second in names.TEXT_PAIRS
    ),
    Layout("text", "texts", tasks.read_texts, {"text": names.PASSAGE}, {"text_pair": ("text_pair", "text2")}),
)
_PICTURE = Layout("image", "pictures", tasks.read_picture, {"image": names.IMAGE})
_NUMBERED_NEGATIVES = {f"negative_{number}": (f"negative_{number}", f"negative{number}") for number in range(1, 65)}
_ANCHORS = Layout(
    "anchor-positive",
    "anchors",
    tasks.read_anchor,
    {"anchor": names.ANCHOR, "positive": names.POSITIVE},
    {"negative": names.NEGATIVE, "group": ("group",), **_NUMBERED_NEGATIVES},
    read_label=tasks.read_group,
)


def _labelled(
    layouts: Iterable[Layout], kind: str, usual: tuple[str, ...], read: Callable[[Cells], Label]
) -> tuple[Layout, ...]:
    return tuple(
        replace(one, name=f"{one.name}-label", kind=kind, needs={**one.needs, "label": usual}, read_label=read)
        for one in layouts
    )


# By what a method needs of a row. The first layout that fits a row reads it.
LAYOUTS: dict[str, tuple[Layout, ...]] = {
    "answers": (
        *_CHATS_AND_COMPLETIONS,
        Layout("text", "answers", answers.read_text, {"text": names.TEXT}),
        _NAMED_SIDES,
    ),
    "pairs": (_PREFERENCE, _NAMED_SIDES, _ANSWER_AND_REJECTED),
    "prompts": (
        # A row that has its answer gives the prompt that training would give it.
        *(
            replace(layout, kind="prompts", read=_INPUT_READERS.get(layout.name, prompts.read_question))
            for layout in _CHATS_AND_COMPLETIONS
        ),
        _question(_INSTRUCTION_FIRST),
        _question((*names.TEXT, *(name for prompt, _ in names.COUPLES for name in prompt))),
        replace(_NAMED_SIDES, kind="prompts", read=prompts.read_shared_prompt),
    ),
    "feedback": _labelled(_CHATS_AND_COMPLETIONS[1:], "feedback", names.VERDICT, tasks.read_verdict),
    "labels": _labelled(_TEXTS, "labels", names.CLASS, tasks.read_class),
    "numbers": _labelled(_TEXTS, "numbers", names.NUMBER, tasks.read_number),
    "images": _labelled([_PICTURE], "images", names.CLASS, tasks.read_class),
    "anchors": (
        replace(_ANCHORS, needs={**_ANCHORS.needs, "positive": names.POSITIVE[:3]}),
        replace(
            _ANCHORS, unless=(*names.NUMBER, "is_duplicate", "relevance", "relevant")
        ),  # which may say that the two don't belong together
    ),
    "texts": (*_TEXTS, replace(_TEXTS[-1], needs={"text": names.ANCHOR}, takes={})),
    "pictures": (_PICTURE,),
}
GENERATING = ("answers", "pairs", "prompts")


def roles_of(kind: str) -> list[str]:
    layouts = [one for each in (GENERATING if kind in GENERATING else [kind]) for one in LAYOUTS[each]]
    return list(dict.fromkeys(role for one in layouts for role in (*one.needs, *one.takes)))
