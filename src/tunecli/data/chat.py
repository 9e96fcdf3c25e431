"""Finds a conversation's answers in what its template renders, for any template and without markers.

An answer is the difference between two renderings: the prompt that the model would get at inference, and the same
conversation with the answer added. So each answer is trained once, in the context that it will really have.
"""

import json
import re
from collections.abc import Collection
from os.path import commonprefix
from typing import Any

from tunecli.data.records import Conversation, Message
from tunecli.data.rows import BadRow
from tunecli.data.template import MARK, ChatTemplate
from tunecli.data.vocabulary import Passage, any_of

_FOLDED_SYSTEM = "the chat template has no system role, so the system prompt opens the first user turn"
_LITERAL_TOKENS = "control tokens typed in the text, such as {}, are trained as plain text"
_REWRITTEN = "the chat template rewrites earlier turns, so each answer is trained in a sequence of its own"
_EARLIER_REASONING = "the chat template drops the reasoning of earlier turns from later answers' context"
_OWN_REASONING = "the chat template drops the answer's reasoning, so it is not trained"
_EOS_ADDED = "the chat template ends an answer with no control token, so EOS is trained after each"
_SPELLED = "the tokenizer spells the chat template's markers in pieces; `model.add_tokens: {}` makes them tokens"
_PROMPT_DIFFERS = (
    "the chat template's generation prompt ends in {!r} and the answer starts otherwise, so it is trained without "
    "that; leave it out when you prompt the tuned model"
)
_UNFINISHED_MARKUP = re.compile(r"[<\[][^\s<>\[\]]{0,40}\Z")


class ChatRenderer:
    """Methods take a `notes` set, and add to it what the user should hear about the row."""

    def __init__(self, template: ChatTemplate, usable: Collection[str] = ()) -> None:
        """Rows may use the `usable` tokens, control tokens or not, unless they open or close turns."""
        self.template = template
        vocabulary = template.vocabulary
        structural = template.structural_tokens & vocabulary.added.keys()
        control = (vocabulary.special | template.written_tokens).difference(usable) | structural
        vocabulary.protect(control)
        self._control = any_of(control)
        # An answer may use the template's own inner markup, such as <think> or <tool_call>.
        self._control_in_answers = any_of(control - (template.written_tokens - structural))

    def prompt(self, messages: list[Message], tools: Any = None) -> Passage:
        """The template's own generation prompt, as other tools will render it."""
        messages, _ = self._adapt(messages, set())
        return Passage(self.template.render(messages, self._disarm(tools, self._control, set()), prompt=True), [])

    def passages(self, conversation: Conversation, notes: set[str]) -> list[Passage]:
        messages, shift = self._adapt(conversation.messages, notes)
        tools = conversation.tools and self._disarm(conversation.tools, self._control, notes)
        if tools and not self.template.shows([{"role": "user", "content": "Hello"}], _marked(tools), prompt=True):
            raise BadRow("it has tools, which the chat template ignores; set model.chat_template to one that has them")
        trailer = self.template.turn_end.trailer
        passages: list[Passage] = []
        for turn in conversation.trained:
            turns = messages[: turn + shift + 1]
            context, answer = self._split(turns, tools, notes)
            self._check_nothing_vanished(turns, tools, context, answer, notes)
            answer = self._closed(answer, turns[-1], notes)
            spans = [(len(context), len(context) + len(answer))]
            text = context + answer
            if passages and text.startswith(passages[-1].text) and len(context) >= len(passages[-1].text):
                spans = passages.pop().spans + spans
            passages.append(Passage(text, spans))
        if len(passages) > 1 and _EOS_ADDED not in notes:
            notes.add(_REWRITTEN)
        if markers := self.template.spelled_markers:
            notes.add(_SPELLED.format(json.dumps(markers)))
        if self.template.turn_end.closer:
            return [Passage(passage.text + trailer, passage.spans) for passage in passages]
        return passages

    def _adapt(self, messages: list[Message], notes: set[str]) -> tuple[list[Message], int]:
        """The turns as the template can take them, and how far their indices have moved."""
        adapted = []
        for turn in messages:
            control = self._control_in_answers if turn["role"] == "assistant" else self._control
            if len(turn) == 2:  # the usual case, in a fraction of the time
                turn = {"role": turn["role"], "content": self._disarm(turn["content"], control, notes)}
            else:
                turn = self._disarm(turn, control, notes)
            # Templates know reasoning under either name.
            adapted.append({"thinking": turn["reasoning_content"], **turn} if "reasoning_content" in turn else turn)
        roles = [turn["role"] for turn in adapted[:2]]
        if roles != ["system", "user"] or self.template.takes_system:
            return adapted, 0
        notes.add(_FOLDED_SYSTEM)
        system, user, *rest = adapted
        return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest], -1

    def _disarm(self, value: Any, control: Any, notes: set[str]) -> Any:
        if isinstance(value, str):
            disarmed = self.template.vocabulary.disarm(value, control)
            if disarmed is not value and (match := control.search(value)):
                notes.add(_LITERAL_TOKENS.format(match[0]))
            return disarmed
        if isinstance(value, list):
            return [self._disarm(item, control, notes) for item in value]
        if isinstance(value, dict):
            return dict(self._disarm([key, item], control, notes) for key, item in value.items())
        return value

    def _split(self, turns: list[Message], tools: Any, notes: set[str]) -> tuple[str, str]:
        """The context of the last turn, and that turn's text after its header."""
        render, earlier = self.template.render, turns[:-1]
        full = render(turns, tools)
        if earlier:
            prompt = render(earlier, tools, prompt=True)
            if full.startswith(prompt):
                return prompt, full[len(prompt) :]
        content_start = len(commonprefix([full, render([*earlier, _marked_turn(turns[-1])], tools)]))
        if not earlier:
            return full[:content_start], full[content_start:]
        shared = len(commonprefix([prompt, full]))
        if shared >= len(commonprefix([prompt, render(earlier, tools)])):
            # They part inside the header, as when the prompt opens a reasoning block that this answer doesn't have.
            start = min(shared, content_start)
            if markup := _UNFINISHED_MARKUP.search(full, max(0, start - 41), start):  # <think> beside </think>
                start = markup.start()
            if prompt[start:].strip():
                notes.add(_PROMPT_DIFFERS.format(prompt[start:][-60:]))
            return full[:start], full[start:]
        # The context itself changes once it is answered, as when a system prompt goes with the last question only.
        anchor = prompt[-8:]
        found = full.rfind(anchor, 0, content_start)
        return prompt, full[content_start if found < 0 else found + len(anchor) :]

    def _closed(self, answer: str, turn: Message, notes: set[str]) -> str:
        """The answer up to and including a token to stop at."""
        template, end = self.template, self.template.turn_end
        answer = answer.removesuffix(end.trailer)
        if end.closer:
            if answer.endswith(end.closer):
                return answer
            # Some templates end a tool call with a token of its own.
            return answer.rstrip() if template.ends_in_control_token(answer.rstrip()) else answer + end.stop
        if end.stop == template.vocabulary.eos:
            notes.add(_EOS_ADDED)
        return answer + ((turn.get("tool_calls") and template.next_marker("tool")) or end.stop)

    def _check_nothing_vanished(
        self, turns: list[Message], tools: Any, context: str, answer: str, notes: set[str]
    ) -> None:
        for index, turn in enumerate(turns):
            is_answer = index == len(turns) - 1
            text = answer if is_answer else context
            content = turn["content"]
            reasoning, closed, _ = content.rpartition("</think>") if turn["role"] == "assistant" else ("", "", "")
            content = content[len(reasoning + closed) :]
            reasoning = turn.get("reasoning_content") or reasoning.replace("<think>", "")
            if reasoning.strip() not in text:
                notes.add(_OWN_REASONING if is_answer else _EARLIER_REASONING)
            # Text that isn't there verbatim may only have been escaped, so a mark decides.
            if content.strip() not in text:
                marked = [*turns[:index], {**turn, "content": turn["content"] + MARK}, *turns[index + 1 :]]
                shown = self.template.shows(marked, tools) or self.template.shows(marked[:-1], tools, prompt=True)
                if not shown and (is_answer or turn["role"] != "assistant"):
                    raise BadRow(f"the chat template leaves out the text of turn {index + 1} ({turn['role']})")
            if any(call["function"]["name"] not in text for call in turn.get("tool_calls", ())):
                raise BadRow(
                    "the chat template leaves out its tool calls; set model.chat_template to one that has them"
                )


def _marked_turn(turn: Message) -> Message:
    """The turn with its text changed from the first character on."""
    texts = {key: MARK + turn[key] for key in ("content", "reasoning_content", "thinking") if turn.get(key)}
    return {**turn, **texts} if texts else {"role": "assistant", "content": MARK}


def _marked(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    first = tools[0]
    return [{**first, "function": {**first["function"], "name": MARK}} if "function" in first else {"name": MARK}]
