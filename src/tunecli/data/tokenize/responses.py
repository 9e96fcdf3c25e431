"""Splits a generated answer into reasoning, text and tool calls, by the markup that its chat template writes.

transformers' `parse_response` needs a description written for each model, which few tokenizers have and a replaced
template would outdate. Here the markup is read from trial answers.
"""

import re
from dataclasses import dataclass
from typing import Any

from tunecli.data.records import Message
from tunecli.data.rows import BadRow
from tunecli.data.tokenize.chat import ChatRenderer
from tunecli.data.tokenize.template import QUESTION
from tunecli.data.tokenize.tool_calls import CallParser, ToolCall, trial_calls

_TEXT, _REASONING = "Zq7Text", "Zq7Reason"
_THINK = ("<think>", "</think>")  # how data sets write reasoning into an answer's text, whatever the template
_LAST_MARKUP = re.compile(r"[<\[][^<\[]*\Z")


@dataclass(frozen=True)
class Response:
    reasoning: str
    answer: str  # all that follows the reasoning, with any calls as the template writes them
    calls: list[ToolCall]
    output: str  # the reasoning, between <think> and </think>, and the answer
    message: Message  # as a turn of the conversation


class ResponseParser:
    def __init__(self, chat: ChatRenderer | None) -> None:
        """Without a template, only reasoning between <think> and </think> is known."""
        self._chat = chat
        self._block: tuple[str, str] | None = None  # the template's markup around reasoning
        self._openings: list[str] = []  # before an answer's text
        self._closing = ""  # between that text and the stop token
        self._calls: CallParser | None = None
        if chat:
            self._learn(chat)

    def parse(self, text: str, prompt: str = "", *, finished: bool = True) -> Response:
        """`text` is without its stop token, and `prompt` may have opened its reasoning; the prompt's end will do.

        Of an answer that isn't `finished`, what may be the start of some markup is held back.
        """
        text = text if finished else self._settled(text)
        reasoning, rest, output, is_inline = self._split_reasoning(text, prompt, finished)
        answer = self._without_opening(rest).removesuffix(self._closing).strip()
        content, calls = self._calls.parse(self._without_opening(rest)) if self._calls else ("", [])
        content = content.removesuffix(self._closing).strip() if calls else answer
        output = (output + answer).rstrip()
        message: Message = {
            "role": "assistant",
            "content": output.removesuffix(answer) + content if is_inline else content,
        }
        if reasoning and not is_inline:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call.as_dict(number) for number, call in enumerate(calls)]
        return Response(reasoning, answer, calls, output, message)

    def _split_reasoning(self, text: str, prompt: str, finished: bool) -> tuple[str, str, str, bool]:
        """The reasoning, the rest, the reasoning as it is shown, and whether the template has no place for it."""
        for opener, closer in filter(None, (self._block, _THINK)):
            if prompt.rstrip().endswith(opener):
                text = prompt[prompt.rindex(opener) :] + text
            is_think = (opener, closer) == _THINK
            if not (text.lstrip().startswith(opener) or (is_think and closer in text)):
                continue
            inside = text.lstrip().removeprefix(opener)
            inside, closed, rest = (inside.rpartition if is_think and closer in inside else inside.partition)(closer)
            if not (reasoning := inside.strip()):
                text, prompt = rest, ""
                continue
            if is_think:  # as it was written
                shown, end = (
                    ("" if opener in inside else opener) + inside,
                    closer + rest[: len(rest) - len(rest.lstrip())],
                )
            else:
                shown, end = f"<think>\n{reasoning}", "\n</think>\n\n"
            return reasoning, rest, shown + (end if closed or finished else ""), (opener, closer) != self._block
        return "", text, "", False

    def _without_opening(self, text: str) -> str:
        text = text.strip()
        return next((text.removeprefix(each).lstrip() for each in self._openings if text.startswith(each)), text)

    def _settled(self, text: str) -> str:
        markers = [*_THINK, *(self._block or ()), *self._openings, self._closing]
        if self._block:
            markers += [self._block[1] + space + each for each in self._openings for space in ("", " ", "\n")]
        starts = {each[:size] for each in markers for size in range(1, len(each))}
        held = max((len(each) for each in starts if text.endswith(each)), default=0)
        return text[: len(text) - held]

    def _learn(self, chat: ChatRenderer) -> None:
        def trial(content: str, **more: Any) -> tuple[str, str]:
            try:
                context, answer = chat.split([QUESTION, {"role": "assistant", "content": content, **more}])
            except BadRow:
                return "", ""
            return context, answer.removesuffix(chat.template.final_token(answer) or chat.template.turn_end.stop)

        # Some templates show reasoning only before a call.
        for content, more in ((_TEXT, {}), ("", {"tool_calls": trial_calls("text")[:1]})):
            context, answer = trial(content, reasoning_content=_REASONING, **more)
            before, found, after = answer.partition(_REASONING)
            if found and not self._block:
                opened = _LAST_MARKUP.search(context)
                opener = before.strip() or (opened[0].strip() if opened else "")
                closer = after.removesuffix(trial(content, **more)[1].lstrip()).strip() or after
                closer = closer.partition(_TEXT)[0].strip()
                self._block = (opener, closer) if opener and closer else None

        def rest(content: str, **more: Any) -> str:
            context, answer = trial(content, **more)
            return self._split_reasoning(answer, context, True)[1]

        plain, beside_call = rest(_TEXT), rest(_TEXT, tool_calls=trial_calls("text")[:1])
        self._closing = plain.partition(_TEXT)[2].strip()
        # Where the text follows the calls, what precedes it is no opening.
        befores = [text.partition(_TEXT)[0].strip() for text in (plain, beside_call) if _TEXT in text]
        self._openings = [text for text in befores if text and "Zq7" not in text]
        self._calls = CallParser.learn(lambda calls, content: self._without_opening(rest(content, tool_calls=calls)))
