"""Finds a conversation's answers in what its template renders, for any template and without markers.

An answer is the difference between two renderings: the prompt that the model would get at inference, and the same
conversation with the answer added. So each answer is trained once, in the context that it will really have.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from tunecli.data.rows import BadRow, Conversation, Correction, Message
from tunecli.data.tokenize.omissions import OmissionCheck
from tunecli.data.tokenize.template import MARK, QUESTION, ChatTemplate, shared_length
from tunecli.data.tokenize.vocabulary import Passage, any_of

_FOLDED_SYSTEM = "the chat template has no system role, so the system prompt opens the first user turn"
_LITERAL_TOKENS = "control tokens typed in the text, such as {}, are trained as plain text"
_REWRITTEN = "the chat template rewrites earlier turns, so each answer is trained in a sequence of its own"
_EOS_ADDED = "the chat template ends an answer with no control token, so EOS is trained after each"
_SPELLED = "the tokenizer spells the chat template's markers in pieces; `model.add_tokens: {}` makes them tokens"
_PROMPT_DIFFERS = (
    "the chat template's generation prompt ends in {!r} and the answer starts otherwise, so it is trained without that"
)
_CUT_ANEW = Correction("an answer is trained alone and whole where the chat template rewrites the turns before it")
_MARKUP_KEPT = Correction("an answer's markup is no longer spelled out where the default system prompt mentions it")
_LONG_CHAT, _MIN_WINDOW, _MAX_WINDOW = 24, 4, 12  # turns
_UNFINISHED_MARKUP = re.compile(r"[<\[][^\s<>\[\]]{0,40}\Z")


class ChatRenderer:
    """Renders conversations as passages. Its methods add to `notes` what the user should hear about the row."""

    def __init__(self, template: ChatTemplate, usable: Collection[str] = (), reserved: Collection[str] = ()) -> None:
        """Rows may use the `usable` tokens, control tokens or not, unless they are `reserved` or frame turns."""
        self.template = template
        self.prompt_template = template  # as it is saved: its generation prompt is the trained one
        self._omissions = OmissionCheck(template)
        vocabulary = template.vocabulary
        structural = template.structural_tokens.union(reserved) & vocabulary.added.keys()
        control = (vocabulary.special | template.written_tokens).difference(usable) | structural
        vocabulary.protect(control)
        self._control = any_of(control)
        # An answer may use the template's own inner markup, such as <think> or <tool_call>.
        self._control_in_answers = any_of(control - (template.written_tokens - structural))

    def prompt(self, messages: list[Message], tools: Any = None) -> Passage:
        """Returns the saved template's generation prompt, as other tools will render it."""
        messages, _ = self._adapt(messages, set())
        tools = self._escape(tools, self._control, set())
        return Passage(self.prompt_template.render(messages, tools, prompt=True), [])

    def answer(self, text: str, reasoning: str = "") -> Message:
        """Returns an assistant's turn. Its reasoning is in the text if the template has no place for it."""
        if reasoning and self.template.takes_reasoning:
            return {"role": "assistant", "content": text, "reasoning_content": reasoning}
        return {"role": "assistant", "content": f"<think>\n{reasoning}\n</think>\n\n{text}" if reasoning else text}

    def split(self, messages: list[Message], tools: Any = None) -> tuple[str, str]:
        """Returns the context of the last turn, and the text that is trained of it. Nothing is checked."""
        turns, _ = self._adapt(messages, set())
        context, answer = self._split(turns, tools, set())
        return context, self._closed(answer, turns[-1], set())

    def passages(self, conversation: Conversation, notes: set[str]) -> list[Passage]:
        messages, shift = self._adapt(conversation.messages, notes)
        tools = conversation.tools and self._escape(conversation.tools, self._control, notes)
        if tools:
            self._omissions.check_tools(tools, notes)
        trained = [turn + shift for turn in conversation.trained]
        trailer = self.template.turn_end.trailer
        passages: list[Passage] = []
        is_long = len(trained) > 2 and len(messages) > _LONG_CHAT
        if is_long:
            found: set[str] = set()
            passages = self._joined(self._splits_by_window(messages, trained, tools, found), found)
            # A template may look back any distance, so the pieces must add up to its rendering of the whole.
            context, answer = self._split(messages[: trained[-1] + 1], tools, found)
            is_long = passages[-1].text == context + self._closed(answer, messages[trained[-1]], found)
            notes.update(found if is_long else ())
        if not is_long:
            splits = ((messages[turn], *self._checked(messages[: turn + 1], tools, notes)) for turn in trained)
            passages = self._joined(splits, notes)
        if len(passages) > 1 and _EOS_ADDED not in notes:
            notes.add(_REWRITTEN)
        if markers := self.template.spelled_markers:
            notes.add(_SPELLED.format(json.dumps(markers)))
        ending = trailer if self.template.turn_end.closer else ""
        repeats = is_long and len(passages) > 2
        return [Passage(passage.text + ending, passage.spans, repeats=repeats) for passage in passages]

    def _joined(self, splits: Iterator[tuple[Message, str, str]], notes: set[str]) -> list[Passage]:
        """Joins answers into passages: one shares the passage before it if its context continues that passage."""
        passages: list[Passage] = []
        for turn, context, answer in splits:
            text = context + self._closed(answer, turn, notes)
            spans = passages.pop().spans if passages and context.startswith(passages[-1].text) else []
            spans.append((len(context), len(text)))
            passages.append(Passage(text, spans))
        return passages

    def _splits_by_window(
        self, messages: list[Message], trained: list[int], tools: Any, notes: set[str]
    ) -> Iterator[tuple[Message, str, str]]:
        """Yields each answer with its context and text, in linear time.

        Only the first turns and the latest are rendered. What changes in that rendering from one answer to the next
        is then changed at the end of the whole context.
        """
        roles = [turn["role"] for turn in messages]
        first: dict[tuple[str, str], int] = {}  # where the turns can be cut so that each role follows the same one
        for index in range(2, len(roles)):
            first.setdefault((roles[index - 1], roles[index]), index)
        head = start = previous = 0
        context = short = ""
        for turn in trained:
            try:
                if previous - start > _MAX_WINDOW:
                    start = previous - _MIN_WINDOW
                    head = first[roles[start - 1], roles[start]]
                    short = self._split(messages[:head] + messages[start : previous + 1], tools, set())[0]
                longer, answer = self._checked(messages[:head] + messages[start : turn + 1], tools, notes)
                kept = shared_length(short, longer)
                removed, short = short[kept:], longer
                fits = context.endswith(removed)
            except BadRow:  # the whole conversation decides, and has the right numbers for its turns
                fits, start, head = False, 0, 0
            if fits:
                context = context[: len(context) - len(removed)] + longer[kept:]
            else:
                context, answer = self._checked(messages[: turn + 1], tools, notes)
                short = short if start else context
            previous = turn
            yield messages[turn], context, answer

    def _checked(self, turns: list[Message], tools: Any, notes: set[str]) -> tuple[str, str]:
        context, answer = self._split(turns, tools, notes)
        self._omissions.check_turns(turns, tools, context, answer, notes)
        return context, answer

    def _adapt(self, messages: list[Message], notes: set[str]) -> tuple[list[Message], int]:
        """Returns the turns as the template can take them, and how far their indices have moved."""
        adapted = []
        for turn in messages:
            control = self._control_in_answers if turn["role"] == "assistant" else self._control
            mentioned = self.template.default_system_tokens
            if mentioned and turn["role"] == "assistant" and any(token in str(turn) for token in mentioned):
                notes.add(_MARKUP_KEPT)
            if len(turn) == 2:  # the usual case, in a fraction of the time
                turn = {"role": turn["role"], "content": self._escape(turn["content"], control, notes)}
            else:
                turn = self._escape(turn, control, notes)
            # Templates know reasoning under either name.
            adapted.append({"thinking": turn["reasoning_content"], **turn} if "reasoning_content" in turn else turn)
        roles = [turn["role"] for turn in adapted[:2]]
        if roles != ["system", "user"] or self.template.takes_system:
            return adapted, 0
        notes.add(_FOLDED_SYSTEM)
        system, user, *rest = adapted
        return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest], -1

    def _escape(self, value: Any, control: Any, notes: set[str]) -> Any:
        if isinstance(value, str):
            escaped = self.template.vocabulary.escape(value, control)
            if escaped is not value and (match := control.search(value)):
                notes.add(_LITERAL_TOKENS.format(match[0]))
            return escaped
        if isinstance(value, list):
            return [self._escape(item, control, notes) for item in value]
        if isinstance(value, dict):
            return dict(self._escape([key, item], control, notes) for key, item in value.items())
        return value

    def _split(self, turns: list[Message], tools: Any, notes: set[str]) -> tuple[str, str]:
        """Returns the context of the last turn, and that turn's text after its header."""
        render, earlier = self.template.render, turns[:-1]
        full = render(turns, tools)
        if earlier:
            prompt = render(earlier, tools, prompt=True)
            if full.startswith(prompt):
                return prompt, full[len(prompt) :]
        content_start = shared_length(full, render([*earlier, _marked_turn(turns[-1])], tools))
        if not earlier:
            return full[:content_start], full[content_start:]
        shared = shared_length(prompt, full)
        if shared >= shared_length(prompt, render(earlier, tools)):
            # They part inside the header, as when the prompt opens a reasoning block that this answer doesn't have.
            start = min(shared, content_start)
            if markup := _UNFINISHED_MARKUP.search(full, max(0, start - 41), start):  # <think> beside </think>
                start = markup.start()
            if prompt[start:].strip():
                notes.add(_PROMPT_DIFFERS.format(prompt[start:][-60:]))
            return full[:start], full[start:]
        # The context itself changes once it is answered, as when a system prompt goes with the last question only.
        # The answer is then what it would be after a lone question.
        answer, surplus = full[content_start:], ""
        if earlier != [QUESTION]:
            header, alone = self._split([QUESTION, turns[-1]], tools, notes)
            if full.endswith(alone):
                answer, surplus = alone, render([QUESTION], tools, prompt=True)[len(header) :]
        context = prompt.removesuffix(surplus)
        # The first release trained all that followed the prompt's last characters.
        found = full.rfind(prompt[-8:], 0, content_start)
        released = full[content_start if found < 0 else found + len(prompt[-8:]) :]
        if released.lstrip() == answer.lstrip() and context == prompt:
            return prompt, released
        notes.add(_CUT_ANEW)
        return context, answer

    def _closed(self, answer: str, turn: Message, notes: set[str]) -> str:
        """Returns the answer up to and including a token to stop at."""
        template, end = self.template, self.template.turn_end
        answer = answer.removesuffix(end.trailer)
        if end.closer:
            if answer.endswith(end.closer):
                return answer
            # Some templates end a tool call with a token of its own.
            return answer.rstrip() if template.final_token(answer.rstrip()) else answer + end.stop
        if end.stop == template.vocabulary.eos:
            notes.add(_EOS_ADDED)
        return answer + ((turn.get("tool_calls") and template.next_marker("tool")) or end.stop)


def _marked_turn(turn: Message) -> Message:
    """Returns the turn with its text changed from the first character on."""
    texts = {key: MARK + turn[key] for key in ("content", "reasoning_content", "thinking") if turn.get(key)}
    return {**turn, **texts} if texts else {"role": "assistant", "content": MARK}
