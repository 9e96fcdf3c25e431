"""Splits a generated answer into reasoning, text and tool calls, by the markup that its chat template writes.

transformers' `parse_response` needs a description written for each model, which few tokenizers have and a replaced
template would outdate. Here the markup is read from trial answers.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunecli.data.rows import BadRow, Message
from tunecli.data.tokenize.chat import ChatRenderer
from tunecli.data.tokenize.template import QUESTION

_TEXT, _NAME, _OTHER_NAME, _ID = "Zq7Text", "Zq7Name", "Zq7Next", "Zq7Id000"
_KEYS = ("Zq7KeyA", "Zq7KeyB")
_VALUES: dict[str, tuple[Any, Any]] = {
    "text": ("Zq7ValueA", "Zq7ValueB"),
    "other": (7190001, 7190002),
    "lines": ("Zq7\nA<&Zq7End", "Zq7ValueB"),
}
_NAME_PATTERN, _KEY_PATTERN = r"[\w.:/-]+?", r"[\w$@][\w$@. -]*?"
_NEVER = "(?!)"

Render = Callable[[list[dict[str, Any]], str], str]  # calls and a text, to an answer without its reasoning
_REASONING = "Zq7Reason"
_THINK = ("<think>", "</think>")  # how data sets write reasoning into an answer's text, whatever the template
_LAST_MARKUP = re.compile(r"[<\[][^<\[]*\Z")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any

    def as_dict(self, number: int) -> dict[str, Any]:
        """Returns the call as a message has it. Some templates want an id of nine characters."""
        return {"id": f"call{number:05}", "type": "function", "function": dict(vars(self))}


def trial_calls(kind: str | None) -> list[dict[str, Any]]:
    """Returns two calls whose values are of this kind, or which have no arguments."""
    arguments = dict(zip(_KEYS, _VALUES[kind], strict=True)) if kind else {}
    return [
        {"id": f"{_ID}{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, name in enumerate((_NAME, _OTHER_NAME))
    ]


@dataclass(frozen=True)
class _Markup:
    """Patterns for what surrounds one kind of value."""

    before: str  # after its key
    next_key: str
    next_call: str  # up to that call's name
    end: str  # of the last call


class CallParser:
    """Parses tool calls in a template's own markup: arguments are one JSON object, or marked-up keys and values."""

    def __init__(self, render: Render) -> None:
        one, beside_text = (render(trial_calls("text")[:1], text) for text in ("", _TEXT))
        starts = {text.partition(_NAME)[0].rpartition(_TEXT)[2] for text in (one, beside_text) if _NAME in text}
        self._start = re.compile("|".join(_loose(text) if text.strip() else r"\A" for text in sorted(starts, key=len)))
        after_name = one.partition(_NAME)[2]
        arguments = re.search(rf'\{{\s*"{_KEYS[0]}"\s*:.*?\}}', after_name, re.DOTALL)
        self._is_json = arguments is not None
        head = after_name[: arguments.start()] if arguments else after_name.partition(_KEYS[0])[0]
        self._head = re.compile(rf"\s*({_NAME_PATTERN}){_loose(head)}")
        quoted, bare = (
            render(trial_calls(kind)[:1], "").partition(_KEYS[0])[2].partition(str(_VALUES[kind][0]))[0]
            for kind in ("text", "other")
        )
        self._quote = quoted.removeprefix(bare) if quoted.startswith(bare) else ""
        lines = render(trial_calls("lines")[:1], "")
        self._escapes = "Zq7\\nA" in lines
        # Some templates wrap a value that has line breaks or markup in it, as XML does in a CDATA section.
        before, _, after = one.partition(_VALUES["text"][0])
        wrapped = re.fullmatch(f"{re.escape(before)}(.+){_VALUES['lines'][0]}(.+){re.escape(after)}", lines)
        self._wrapper = (wrapped[1], wrapped[2]) if wrapped else None
        self._markup: dict[str | None, _Markup] = {}
        for kind in ("text", "other", None):
            one, two = (render(trial_calls(kind)[:count], "") for count in (1, 2))
            first, last = map(str, _VALUES[kind]) if kind else (_NAME, _NAME)
            end, between = one.partition(last)[2], two.partition(last)[2].partition(_OTHER_NAME)[0]
            if self._is_json:
                end, between = (text.partition("}")[2] for text in (end, between))
            self._markup[kind] = _Markup(
                _loose(one.partition(_KEYS[0])[2].partition(first)[0]),
                _loose(one.partition(first)[2].partition(_KEYS[1])[0]),
                _loose(between) if _OTHER_NAME in two else _NEVER,
                _loose(end) if end.strip() else r"\s*\Z",
            )

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        """Returns the text around the calls, and the calls. Where their markup is broken, there are none."""
        for start in self._start.finditer(text):
            with suppress(ValueError, RecursionError):
                calls, end = self._calls(text, start.end())
                return text[: start.start()] + text[end:], calls
            if self._head.match(text, start.end()):
                break
        return text, []

    def _calls(self, text: str, place: int) -> tuple[list[ToolCall], int]:
        calls, markup = [], self._markup["text"]
        while True:
            head, arguments = self._head.match(text, place), dict[str, Any]()
            bare = re.compile(rf"\s*({_NAME_PATTERN})(?={self._after(None)})").match(text, place)
            if head and self._is_json:
                arguments, place = json.JSONDecoder().raw_decode(text, head.end())
            elif head and not (bare and bare[1] == head[1]):
                markup, place = self._arguments(text, head.end(), arguments)
            elif head := bare:
                markup, place = self._markup[None], head.end()
            else:
                raise ValueError("no name")
            calls.append(ToolCall(head[1], arguments))
            following = re.compile(rf"{markup.next_call}(?=[\w.:/-])").match(text, place)
            end = re.compile(markup.end).match(text, place)
            if following and not (end and end.end() > following.end()):
                place = following.end()
            elif end:
                return calls, end.end()
            else:
                raise ValueError("no end")

    def _after(self, kind: str | None) -> str:
        markup = self._markup[kind]
        return rf"{markup.next_call}[\w.:/-]|{markup.end}"

    def _arguments(self, text: str, place: int, arguments: dict[str, Any]) -> tuple[_Markup, int]:
        """Fills `arguments`, and returns the markup of the last value and the place after it."""
        quoted, bare = self._markup["text"], self._markup["other"]
        key = re.compile(f"({_KEY_PATTERN})(?:({quoted.before})|{bare.before})")
        while match := key.match(text, place):
            kind = "other" if match[2] is None else "text"
            markup, start = self._markup[kind], match.end()
            ends = re.compile(f"(?P<more>{markup.next_key})(?={key.pattern})|(?={self._after(kind)})")
            found = (each for each in ends.finditer(text, start) if self._is_whole(text[start : each.start()], kind))
            if not (end := next(found, None)):
                break
            value = text[start : end.start()]
            if self._wrapper and value.startswith(self._wrapper[0]):
                arguments[match[1]] = value.removeprefix(self._wrapper[0]).removesuffix(self._wrapper[1])
            elif kind == "other" or quoted.before == bare.before:
                arguments[match[1]] = _value(self._as_json(value), value)
            else:
                arguments[match[1]] = _value(self._quote + value + self._quote, value) if self._escapes else value
            if end["more"] is None:
                return markup, end.start()
            place = end.end()
        raise ValueError("no argument")

    def _is_whole(self, value: str, kind: str) -> bool:
        """Returns whether a value may end here: not at an escaped quote, nor inside its wrapper or brackets."""
        if self._wrapper and value.startswith(self._wrapper[0]):
            return value.endswith(self._wrapper[1])
        if kind == "text":
            return not self._escapes or (len(value) - len(value.rstrip("\\"))) % 2 == 0
        value = re.sub(r'"(?:[^"\\]|\\.)*"', "", self._as_json(value))
        return sum(map(value.count, "[{")) <= sum(map(value.count, "]}"))

    def _as_json(self, value: str) -> str:
        """Rewrites as JSON a list or an object that a template quotes with its own token, leaving the keys bare."""
        if len(self._quote) < 2:
            return value
        pieces = value.split(self._quote)
        pieces[::2] = [re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        return "".join(pieces)


def _loose(markup: str) -> str:
    """Returns a pattern for the markup with any white space, and any name and id in place of the trial's."""
    words = re.findall(r"\w+|\S", markup)
    patterns = [re.sub(rf"{_NAME}|{_OTHER_NAME}|{_ID}\d", lambda _: r"[\w.:/-]+", re.escape(word)) for word in words]
    if not words:
        return r"\s+" if markup else ""
    # White space next to a quote belongs to the value.
    start, end = (r"\s*" if edge not in "\"'" else "" for edge in (markup[0], markup[-1]))
    return start + r"\s*".join(patterns) + end


def _value(text: str, otherwise: str) -> Any:
    """Parses a value written in JSON, or as Python prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=int)  # int refuses NaN and Infinity
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(value := ast.literal_eval(text), str | list | dict | bool | None):
            return json.loads(json.dumps(value))
    return otherwise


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
        text = text if finished else self._without_partial_markup(text)
        reasoning, rest, output, is_inline = self._split_reasoning(text, prompt, finished)
        answer = self._without_opening(rest).removesuffix(self._closing).strip()
        content, calls = self._calls.parse(self._without_opening(rest)) if self._calls else ("", [])
        content = content.removesuffix(self._closing).strip() if calls else answer
        output = (output + answer).rstrip()
        content = output.removesuffix(answer) + content if is_inline else content
        message: Message = {"role": "assistant", "content": content}
        if reasoning and not is_inline:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call.as_dict(number) for number, call in enumerate(calls)]
        return Response(reasoning, answer, calls, output, message)

    def _split_reasoning(self, text: str, prompt: str, finished: bool) -> tuple[str, str, str, bool]:
        """Returns the reasoning, the rest, the reasoning as shown, and whether the template has no place for it."""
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
                shown = ("" if opener in inside else opener) + inside
                end = closer + rest[: len(rest) - len(rest.lstrip())]
            else:
                shown, end = f"<think>\n{reasoning}", "\n</think>\n\n"
            return reasoning, rest, shown + (end if closed or finished else ""), (opener, closer) != self._block
        return "", text, "", False

    def _without_opening(self, text: str) -> str:
        text = text.strip()
        return next((text.removeprefix(each).lstrip() for each in self._openings if text.startswith(each)), text)

    def _without_partial_markup(self, text: str) -> str:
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
        one_call = self._without_opening(rest("", tool_calls=trial_calls("text")[:1]))
        if _VALUES["text"][1] in one_call.partition(_NAME)[2]:  # else the template writes no calls
            self._calls = CallParser(lambda calls, content: self._without_opening(rest(content, tool_calls=calls)))
