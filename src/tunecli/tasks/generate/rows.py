"""The kinds of rows that a generating model trains on and answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tunecli.data.dataset.statistics import length_bias
from tunecli.data.examples import PromptRow
from tunecli.data.layouts import names, readers
from tunecli.data.layouts.cells import Cells, as_bool
from tunecli.data.layouts.layout import FileLayout, Layout, Names
from tunecli.data.layouts.names import list_names, spell_columns
from tunecli.data.layouts.pictures import MARK, TYPED_MARKER, map_inputs
from tunecli.data.layouts.recognition import guess_rest, possible_labels
from tunecli.data.layouts.turns import as_turns, read_turns
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import (
    BadRow,
    Completion,
    Conversation,
    Label,
    Message,
    Record,
    Row,
    Sample,
    UnclearColumns,
    UnusableRow,
)
from tunecli.errors import UserError
from tunecli.tasks.registry import Task

if TYPE_CHECKING:
    from tunecli.data.dataset.splits import Splits
    from tunecli.data.dataset.store import ExampleSet
    from tunecli.data.examples import Example, TokenSequence
    from tunecli.data.tokenize.encoder import ChatEncoder
    from tunecli.data.tokenize.vocabulary import Passage

_NEARLY_ALWAYS = 0.85
_FEWEST_PAIRS = 8  # fewer can all lean one way by chance
_PICTURE_ROLES = {"image": "images"}
_CHAT: Names = {"system": names.SYSTEM, "tools": names.TOOLS}
_CONTEXT: Names = {"input": (), "history": names.HISTORY, **_CHAT}


def _completion(prompt: tuple[str, ...], completion: tuple[str, ...]) -> Layout:
    needs, takes = {"prompt": prompt, "completion": completion}, {**_CONTEXT, "reasoning": ("reasoning_content",)}
    return Layout("prompt-completion", readers.read_completion, needs, takes, trains_answer=True)


def _question(prompt: tuple[str, ...]) -> Layout:
    return Layout("prompt", readers.read_question, {"prompt": prompt}, _CONTEXT)


# Beside an instruction, a "prompt" tends to be a rendering of the whole row, answer and all.
_INSTRUCTION_FIRST = ("instruction", *names.PROMPT)
_MESSAGES = Layout("messages", readers.read_messages, {"messages": names.MESSAGES}, _CHAT, trains_answer=True)
_PREFERENCE = Layout(
    "preference",
    readers.read_pair,
    {"chosen": names.CHOSEN, "rejected": names.REJECTED},
    {"prompt": (*names.PROMPT, *names.MESSAGES, "context"), **_CONTEXT},
    has_sides=True,
)
# Tried last, since rows with these names may hold a plain answer too.
_NAMED_SIDES = replace(_PREFERENCE, needs={"chosen": names.ANY_CHOSEN, "rejected": names.ANY_REJECTED})
_ANSWER_AND_REJECTED = replace(
    _PREFERENCE, needs={"chosen": (*names.COMPLETION, *names.MESSAGES), "rejected": names.ANY_REJECTED}
)
_CHATS_AND_COMPLETIONS = (
    replace(_PREFERENCE, unless=("completion",)),
    replace(_completion(names.MESSAGES, names.COMPLETION), suits=readers.awaits_answer),
    replace(_completion(("dialogue",), ("summary",)), suits=readers.is_plain_prompt),
    _MESSAGES,
    _completion(("prompt",), ("completion",)),
    _completion(_INSTRUCTION_FIRST, names.COMPLETION),
    *(_completion(prompt, completion) for prompt, completion in names.PROMPT_COMPLETION_PAIRS),
)
_INPUT_READERS = {"preference": readers.read_shared_prompt, "messages": readers.read_open_chat}
_GOOD, _BAD = ("yes", "good", "up", "desirable", "positive"), ("no", "bad", "down", "undesirable", "negative", "-1")


def read_verdict(cells: Cells) -> Label:
    word = str(cell := cells.need("label")).strip().lower()
    if (verdict := word in _GOOD if word in _GOOD + _BAD else as_bool(cell)) is None:
        raise cells.fault("label", f"holds {word[:40]!r}; it must be true for a good answer and false for a bad one")
    return float(verdict)


def _as_prompt(layout: Layout) -> Layout:
    """Returns a layout that reads only the prompt of a training row, as training would write it."""
    read = _INPUT_READERS.get(layout.name, readers.read_question)
    return replace(layout, read=read, has_sides=False, trains_answer=False)


class _ChatRows(RowKind):
    task = Task()
    takes_pictures = True
    role_aliases = _PICTURE_ROLES
    _verb = "train"

    @property
    def roles(self) -> list[str]:
        """Lists the roles of every chat kind, so that one data section serves SFT, preferences and `predict`."""
        layouts = (*ANSWERS.layouts, *PAIRS.layouts, *PROMPTS.layouts)
        return [*dict.fromkeys(role for layout in layouts for role in (*layout.needs, *layout.takes)), "images"]

    def unclear_columns(
        self, rows: Sequence[Row], layout: FileLayout, guess: dict[str, str], roles_fit: bool
    ) -> UnclearColumns:
        if not roles_fit:
            given = list_names(role for role, column in layout.named.items() if column is not None)
            return UnclearColumns(
                f"data.columns: the roles {given} don't go together. Give messages; prompt and completion; "
                "chosen and rejected; or text alone."
            )
        message = f"{rows[0].source}: it is unclear what to {self._verb} among the columns {list_names(layout.found)}."
        if guess:
            return UnclearColumns.offering(message, guess)
        return UnclearColumns(
            f"{message} A row needs messages, a prompt and a completion, or a text: see data.columns."
        )


class Answers(_ChatRows):
    name = "answers"
    layouts = (*_CHATS_AND_COMPLETIONS, Layout("text", readers.read_text, {"text": names.TEXT}), _NAMED_SIDES)
    needed_roles = ("prompt", "completion")
    sample = ("tickets.jsonl", "each with its ticket in JSON")

    def check_layout(self, rows: Sequence[Row], layout: FileLayout, columns: Mapping[str, str]) -> None:
        if "text" not in layout.named and (labels := possible_labels(layout)):
            text = next(bound.columns["text"] for _, bound in layout.first_rows if "text" in bound.columns)
            guess = guess_rest(rows, {}, self)
            if text not in guess.values() or len(guess) < 2:
                guess = {"prompt": text, "completion": labels[0]}
            raise UnclearColumns(
                f"{rows[0].source}: it is unclear what to train, since {list_names(labels)} stands beside '{text}'.\n"
                f"To answer with the {guess['completion']}, set data.columns, under `data:` in the config:\n"
                f"  columns: {spell_columns(guess)}\n"
                "To train a classifier, use `method: classify`.\n"
                f"To learn the texts alone, set data.columns to {spell_columns({'text': text})}.",
                guess,
            )
        for row, bound in layout.first_rows:
            if layout.is_bad_answer(row.values, bound):
                raise UserError(
                    f"{row.source}, line {row.line}: '{bound.verdict}' is false. These rows look like feedback on good "
                    "and bad answers, and this method would learn the bad ones too. Use `method: kto`, which learns "
                    "from both; keep only the rows where it is true; or, if the column means something else, set "
                    "data.columns under `data:` in the config:\n"
                    f"  columns: {spell_columns({**columns, 'label': names.NONE})}"
                )

    def render(self, encoder: ChatEncoder, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        return encoder.passages(samples[0], notes)


class Pairs(_ChatRows):
    name = "pairs"
    layouts: tuple[Layout, ...] = (_PREFERENCE, _NAMED_SIDES, _ANSWER_AND_REJECTED)
    needed_roles = ("prompt", "chosen", "rejected")
    has_sides = True
    sequence_names = ("chosen", "rejected")
    sample = ("ticket-pairs.jsonl", "each with a right and a wrong ticket")

    def unclear_columns(
        self, rows: Sequence[Row], layout: FileLayout, guess: dict[str, str], roles_fit: bool
    ) -> UnclearColumns:
        message = f"{rows[0].source}: this method needs rows with a chosen and a rejected answer"
        message += f", and the file has {list_names(layout.found)}."
        for_sft = FileLayout(rows, layout.named, ANSWERS)
        spare = {name for name in map(names.normal, for_sft.unused) if not names.is_metadata(name)}
        if not (roles_fit and guess) or (for_sft.name and not spare.difference(names.LABEL, names.VERDICT)):
            return UnclearColumns(f"{message} Name them in data.columns, or use `method: sft`.")
        return UnclearColumns.offering(message, guess)

    def render(self, encoder: ChatEncoder, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        return encoder.final_answers(samples, notes)

    def check_sequences(self, whole: list[TokenSequence], kept: list[TokenSequence], limit: int) -> None:
        super().check_sequences(whole, kept[1:], limit)
        if kept[0].ids.tobytes() == kept[1].ids.tobytes():
            how = "are equal" if kept is whole else f"differ only beyond data.max_length ({limit})"
            raise UnusableRow(f"the chosen and rejected answers {how}")

    def warnings(self, splits: Splits) -> Iterator[str]:
        bias = length_bias(splits)
        share = bias["chosen_longer"] / bias["pairs"] if bias and bias["pairs"] >= _FEWEST_PAIRS else 0
        if share >= _NEARLY_ALWAYS:
            yield (
                f"The chosen answer is the longer one in {share:.0%} of the pairs, so the model may learn length "
                "rather than quality. Add pairs in which the shorter answer is chosen."
            )


class Feedback(RowKind):
    name = "feedback"
    takes_pictures = True
    role_aliases = _PICTURE_ROLES
    task = Task()
    layouts = tuple(layout.with_label(names.VERDICT, read_verdict) for layout in _CHATS_AND_COMPLETIONS[1:])
    needed_roles = ("prompt", "completion", "label")
    description = "a prompt and a completion, or messages, and a true or false label"
    sample = ("ticket-feedback.jsonl", "each with a ticket that is right or wrong")

    def render(self, encoder: ChatEncoder, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        return encoder.final_answers(samples, notes)

    def complete(self, example: Example, examples: ExampleSet) -> Example:
        return replace(example, mismatched=examples.mismatched(example))

    def has_expected_answer(self, label: Label) -> bool:
        return bool(label)

    def describe_label(self, label: Any) -> str:
        return "label good" if label else "label bad"

    def label_counts(self, examples: ExampleSet) -> dict[str, int]:
        good = int(examples.column("label").sum())
        return {"good": good, "bad": len(examples) - good}

    def warnings(self, splits: Splits) -> Iterator[str]:
        counts = self.label_counts(splits.train)
        if max(counts.values()) >= _NEARLY_ALWAYS * len(splits.train):
            yield (
                f"{counts['good']:,} answers are good and {counts['bad']:,} are bad. Add some of the rarer kind, or "
                "weigh them up with method.desirable_weight or method.undesirable_weight."
            )


class Prompts(_ChatRows):
    """The input side of a row, for `predict`."""

    layouts = (
        *map(_as_prompt, _CHATS_AND_COMPLETIONS),
        _question(_INSTRUCTION_FIRST),
        _question((*names.TEXT, *(name for prompt, _ in names.PROMPT_COMPLETION_PAIRS for name in prompt))),
        _as_prompt(_NAMED_SIDES),
    )
    needed_roles = ("prompt",)
    _verb = "answer"


def _read_expected(layout: Layout, cells: Cells) -> Message | None:
    """Reads a prompt's own answer. What is none, such as a list of test cases, is left to a reward that knows it."""
    try:
        sample = layout.read(replace(cells, notes=[]))[0]
    except (BadRow, UnusableRow):
        return None
    if isinstance(sample, Completion):
        return {"role": "assistant", "content": sample.answer}
    return (
        sample.messages[-1] if isinstance(sample, Conversation) and sample.messages[-1]["role"] == "assistant" else None
    )


def _read_opening(cells: Cells) -> tuple[Sample, ...]:
    """Reads a prompt, with the start of the answer if its last turn is the assistant's."""
    (sample,), turns = readers.read_question(cells), read_turns(as_turns(cells.get("prompt")) or [], [])
    if not (isinstance(sample, Conversation) and turns and turns[-1]["role"] == "assistant"):
        return (sample,)
    cells.notes.append("the prompt ends in an assistant's turn, which the sampled answers continue")
    return (replace(sample, messages=[*sample.messages, {"role": "assistant", "content": turns[-1]["content"]}]),)


def _with_expected(layout: Layout) -> Layout:
    return replace(_as_prompt(layout), read_expected=partial(_read_expected, layout))


class PromptsToSample(_ChatRows):
    """A prompt that the model answers in training. Any answer of the row's own is kept beside it, as text."""

    name = "prompts"
    layouts = (
        _with_expected(_CHATS_AND_COMPLETIONS[0]),
        # As in TRL, a column `prompt` goes before those that it was made from.
        replace(_with_expected(_completion(("prompt",), names.COMPLETION)), read=_read_opening),
        replace(_question(("prompt",)), read=_read_opening),
        *map(_with_expected, _CHATS_AND_COMPLETIONS[1:]),
        *Prompts.layouts[len(_CHATS_AND_COMPLETIONS) :],
    )
    needed_roles = ("prompt",)
    has_targets = False
    keeps_columns = True
    kept_roles = ("prompt", "completion", "chosen", "rejected", "reasoning", *_CONTEXT)
    sample = Answers.sample
    batch_size = 8, "prompts per step, each with several sampled answers"
    _verb = "answer"

    def render(self, encoder: ChatEncoder, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        if isinstance(sample := samples[0], Conversation):
            *earlier, last = sample.messages
            if last["role"] != "assistant":
                return [encoder.prompt_passage(sample.messages, None, sample.tools, notes)]
            passage = encoder.prompt_passage(earlier, None, sample.tools, notes)
            context = passage.text[: passage.spans[-1][0]] + last["content"]
            text = context + passage.text[passage.spans[-1][0] :]
            return [replace(passage, text=text, spans=[(len(context), len(text))])]
        assert isinstance(sample, Completion)
        return [encoder.prompt_passage(sample.prompt, sample.system, None, notes)]

    def details(self, record: Record, passages: Sequence[Passage]) -> dict[str, Any]:
        asked: Any = record.samples[0]
        sample = map_inputs(asked, lambda text: MARK.sub(TYPED_MARKER, text))
        prompt = sample.messages if isinstance(sample, Conversation) else sample.prompt
        return {"prompt": prompt, "expected": record.expected}

    def check_sequences(self, whole: list[TokenSequence], kept: list[TokenSequence], limit: int) -> None:
        super().check_sequences(whole, kept if len(whole[0]) < limit else [], limit)

    def complete(self, example: Example, examples: ExampleSet) -> Example:
        store, row = examples.store, examples.rows[example.index]
        source, line, details = (
            store.report.sources[store.rows["source"][row]],
            store.rows["line"][row],
            store.details(row),
        )
        return replace(example, row=PromptRow(source, int(line), details["prompt"], details["expected"]))


ANSWERS, PAIRS, FEEDBACK, PROMPTS = Answers(), Pairs(), Feedback(), Prompts()
