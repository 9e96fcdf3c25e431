"""Renders a chat template, and learns its properties from trial conversations."""

import bisect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import cached_property
from os.path import commonprefix
from typing import Any

import jinja2

from tunecli.data.layouts.pictures import BARE_MARK, as_parts
from tunecli.data.rows import BadRow, Message
from tunecli.data.tokenize.sandbox import Sandbox
from tunecli.data.tokenize.vocabulary import Vocabulary, any_of
from tunecli.errors import UserError, first_line

MARK, OTHER_MARK = "Zq7Mark", "Xj9Other"
QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": MARK}
_SYSTEM = {"role": "system", "content": MARK}
_GIVEN = ("messages", "tools", "documents", "add_generation_prompt")
_MARKER = re.compile(r"<\|\w+\|>")


@dataclass(frozen=True)
class TurnEnd:
    """Describes how the template ends an assistant's turn."""

    closer: str  # up to and including the end-of-turn token; empty if the template writes none
    trailer: str  # what follows the closer at the end of a conversation, such as a newline
    stop: str  # the token that generation must stop at


def shared_length(first: str, second: str) -> int:
    """Returns the length of two texts' common start. `commonprefix` would take a step of Python for each character."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(sizes, True, key=lambda size: not first.startswith(second[:size]))


class ChatTemplate:
    def __init__(
        self, source: str | Mapping[str, str], vocabulary: Vocabulary, known_stops: Collection[str], today: date
    ) -> None:
        self.sources = {"default": source} if isinstance(source, str) else dict(source)
        self.vocabulary = vocabulary
        self._known_stops = known_stops
        self._today = today
        self._added = any_of(vocabulary.added)
        # The date is fixed for the run, so that its tokens are the same tomorrow.
        variables = {**vocabulary.named_tokens, "strftime_now": datetime.combine(today, time()).strftime}
        try:
            self._compiled = {name: Sandbox(text, variables) for name, text in self.sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Mend it, or set model.chat_template to another."
            ) from None
        except (RecursionError, SyntaxError):  # Python's own limits on the code that Jinja writes
            raise UserError("The chat template is nested too deeply. Set model.chat_template to another.") from None
        self._wants_parts = False
        if not self.shows([QUESTION, _ANSWER]):
            self._wants_parts = True  # templates made for images take a list of parts
            if not self.shows([QUESTION, _ANSWER]):
                raise UserError(f"The chat template can't be used: {self._failure_reason()}. Set model.chat_template.")

    def with_source(self, source: str | Mapping[str, str]) -> "ChatTemplate":
        return ChatTemplate(source, self.vocabulary, self._known_stops, self._today)

    @cached_property
    def reserved_names(self) -> set[str]:
        """Returns the variables and functions that every template is given."""
        given = {name for sandbox in self._compiled.values() for name in sandbox.variables}
        return {*_GIVEN, *given, "bos_token", "eos_token", "pad_token", "unk_token"}

    @cached_property
    def variables(self) -> list[str]:
        """Returns the names that the template reads and that a caller may set."""
        return sorted(set().union(*(each.read_names() for each in self._compiled.values())) - self.reserved_names)

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False, **variables: Any) -> str:
        """Renders the turns. With `prompt`, the text ends where the assistant's answer is to begin."""
        if self._wants_parts or any(BARE_MARK in turn["content"] for turn in messages):
            messages = [{**turn, "content": as_parts(turn["content"])} for turn in messages]
        name = "tool_use" if tools and "tool_use" in self._compiled else "default"
        try:
            return self._compiled[name].render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt, **variables
            )
        except UserError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template rejects it ({first_line(error)})") from error

    def shows(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> bool:
        """Returns whether MARK, placed somewhere in the input, comes out."""
        return MARK in self.try_render(messages, tools, prompt=prompt)

    def try_render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False, **variables: Any) -> str:
        """Renders the turns, or returns an empty text if the template rejects them."""
        try:
            return self.render(messages, tools, prompt=prompt, **variables)
        except BadRow:
            return ""

    def _failure_reason(self) -> str:
        self._wants_parts = False
        try:
            self.render([QUESTION, _ANSWER])
        except BadRow as error:
            return str(error).replace("the chat template rejects it", "it rejects a question and its answer")
        return "it leaves out the assistant's answer"

    @cached_property
    def takes_system(self) -> bool:
        return self.shows([_SYSTEM, QUESTION], prompt=True)

    @cached_property
    def turn_end(self) -> TurnEnd:
        final = self.render([QUESTION, _ANSWER]).rpartition(MARK)[2]
        # What ends the turn whether or not another follows; some templates add EOS only at the very end.
        closer = self._through_stop(commonprefix([final, self._before_next("user")])) or self._through_stop(final)
        if closer:
            return TurnEnd(closer, final[len(closer) :], self._added.findall(closer)[-1])
        stop = self.next_marker("user") if not final.strip() else None
        if not (stop := stop or self.vocabulary.eos):
            raise UserError("Neither the chat template nor the tokenizer has a token that ends an answer.")
        return TurnEnd("", final[len(final.rstrip()) :], stop)

    def next_marker(self, role: str) -> str | None:
        """Returns the control token that opens this role's turn straight after an answer."""
        match = self._added.match(self._before_next(role).lstrip())
        return match[0] if match else None

    def final_token(self, text: str) -> str:
        """Returns the control token that the text ends in, if any."""
        tail = text[-100:]
        return next((match[0] for match in self._added.finditer(tail) if match.end() == len(tail)), "")

    @cached_property
    def takes_reasoning(self) -> bool:
        """Returns whether an answer's `reasoning_content` is rendered."""
        return self.shows([QUESTION, {**_ANSWER, "content": "The", "reasoning_content": MARK, "thinking": MARK}])

    @cached_property
    def structural_tokens(self) -> set[str]:
        """Returns the control tokens that open and close turns."""
        opening = self.try_render([QUESTION])
        header = self.try_render([QUESTION], prompt=True)[len(opening) :]
        opening += self.try_render([_SYSTEM, QUESTION]).partition(MARK)[0]
        ending = self.turn_end.closer + self.turn_end.stop
        framing = set(self._added.findall(opening)) - self.default_system_tokens
        return {*framing, *self._added.findall(ending), *self._added.findall(header)[:1], *self._known_stops}

    @cached_property
    def default_system_tokens(self) -> set[str]:
        """Returns the control tokens that only the default system prompt has, such as a <think> that it asks for."""
        default, own = self.try_render([QUESTION]), self.try_render([_SYSTEM, QUESTION])
        return set(self._added.findall(default)) - set(self._added.findall(own)) if MARK in own else set()

    @cached_property
    def written_tokens(self) -> set[str]:
        """Returns every control token that the template's text mentions."""
        return {token for source in self.sources.values() for token in self._added.findall(source)}

    @cached_property
    def spelled_markers(self) -> list[str]:
        """Returns what looks like a control token in an ordinary exchange, and is none to this tokenizer."""
        text = self._added.sub(" ", self.try_render([QUESTION, _ANSWER]))
        return list(dict.fromkeys(_MARKER.findall(text)))

    def _before_next(self, role: str) -> str:
        text = self.try_render([QUESTION, _ANSWER, {"role": role, "content": OTHER_MARK}], prompt=True)
        return text.partition(MARK)[2].partition(OTHER_MARK)[0]

    def _through_stop(self, tail: str) -> str:
        """Returns the tail up to its first known stop token, or else to the end of its first run of control tokens."""
        end = 0
        for match in self._added.finditer(tail):
            if end and match.start() > end:
                break
            end = match.end()
            if match[0] in self._known_stops:
                break
        return tail[:end]
