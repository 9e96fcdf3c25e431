"""Edits a chat template's source, so that any program renders the saved template as training did.

Its generation prompt must be a prefix of what was trained. The two can differ where a template opens or closes a
reasoning block in advance, and the answers do otherwise.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunecli.data.rows import BadRow, Message
from tunecli.data.tokenize.chat import ChatRenderer
from tunecli.data.tokenize.template import QUESTION, shared_length
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import UserError

Source = str | dict[str, str]  # one template, or several by name

_START, _END = "{# tunecli: the generation prompt as trained #}", "{# tunecli: end #}\n"
_ADDITION = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)
TRIAL_ANSWER = "The"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}
_EARLIER = {"role": "assistant", "content": "Yes", "reasoning_content": "Well", "thinking": "Well"}
_RESULT = {"role": "tool", "content": "Found", "name": "look", "tool_call_id": _CALL["id"]}
_AFTER_TOOL: list[Any] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT]
_SHORTEST_ENDING = 8  # characters, so that no other prompt ends so by chance


def with_variables(source: Source, variables: Mapping[str, Any]) -> Source:
    """Returns the template with defaults for these variables. A caller's own values still go first."""
    lines = _defaults(variables)
    return _each(source, lambda text: text if _ADDITION.sub("", text).startswith(lines) else lines + text)


def with_prompt_variables(source: Source, variables: Mapping[str, Any]) -> Source:
    """Adds defaults for variables that training left unset and that only change the generation prompt."""
    return _each(source, lambda text: f"{_START}\n{_defaults(variables)}{_END}{text}")


def with_prompt_endings(source: Source, endings: Mapping[str, str]) -> Source:
    """Returns the template, with each of these endings of its generation prompt replaced by another."""
    branches = "".join(
        f"{{%- {'elif' if index else 'if'} add_generation_prompt and rendered.endswith({_literal(old)}) %}}"
        f"{{{{- rendered[:-{len(old)}] + {_literal(endings[old])} }}}}\n"
        for index, old in enumerate(sorted(endings, key=len, reverse=True))
    )
    replacing = f"{{% endset %}}\n{branches}{{%- else %}}{{{{- rendered }}}}{{%- endif %}}"

    def wrapped(text: str) -> str:
        body = text.removesuffix("\n")  # Jinja drops a template's last newline
        opening, closing = "{%- set rendered %}", replacing
        if "endgeneration" in text:  # transformers can't locate {% generation %} blocks inside a variable
            opening = f"{{%- if add_generation_prompt %}}{opening}\n{body}{replacing}{{%- else %}}"
            closing = "{% endif %}"
        return f"{_START}{opening}{_END}{body}{_START}{closing}{_END}{text[len(body) :]}"

    return _each(source, wrapped)


def for_training(source: Source) -> Source:
    """Removes the changes to a template's generation prompt, so that a run's rows always get the same tokens."""
    return _each(source, lambda text: _ADDITION.sub("", text))


def _each(source: Source, change: Callable[[str], str]) -> Source:
    return change(source) if isinstance(source, str) else {name: change(text) for name, text in source.items()}


def _defaults(variables: Mapping[str, Any]) -> str:
    return "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in sorted(variables.items())
    )


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"model.chat_template_kwargs can't hold {value}. Put it in quotes.")
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def with_trained_prompt(chat: ChatRenderer, source: Source, *, reasoning: bool) -> Source:
    """Returns the source unchanged if that will do; else with a switch set; else with its prompt's end replaced."""
    template, wanted = chat.template, []
    for turns in ([QUESTION], [QUESTION, _EARLIER, QUESTION], _AFTER_TOOL):
        try:
            wanted.append((turns, _trained_prompt(chat, turns, reasoning)))
        except BadRow:
            continue
    endings: dict[str, str] = {}
    for turns, prompt in wanted:
        if (own := template.render(turns, prompt=True)) != prompt:
            start = max(0, min(shared_length(own, prompt), len(own) - _SHORTEST_ENDING))
            endings.setdefault(own[start:], prompt[start:])
    if not endings:
        return source
    for name, value in itertools.product(template.variables, (True, False)):
        switch: dict[str, Any] = {name: value}
        if all(
            template.try_render(turns, prompt=True, **switch) == prompt
            and template.try_render([*turns, _EARLIER], **switch) == template.try_render([*turns, _EARLIER])
            for turns, prompt in wanted
        ):
            return with_prompt_variables(source, switch)
    return with_prompt_endings(source, endings)


def trained_context(chat: ChatRenderer, turns: list[Message], reasoning: bool) -> str:
    """Returns the text of the tokens that come before the first trained one."""
    return _whole_tokens(chat, *chat.split([*turns, chat.answer(TRIAL_ANSWER, TRIAL_ANSWER if reasoning else "")]))


def _trained_prompt(chat: ChatRenderer, turns: list[Message], reasoning: bool) -> str:
    context = trained_context(chat, turns, reasoning)
    if reasoning or context in (chat.template.render(turns, prompt=True), trained_context(chat, turns, True)):
        return context
    # The empty reasoning block that every answer has goes into the prompt whole, or answers would start with its end.
    context, answer = chat.split([*turns, chat.answer(TRIAL_ANSWER)])
    start = max(0, answer.find(TRIAL_ANSWER))
    return _whole_tokens(chat, context + answer[:start], answer[start:])


def _whole_tokens(chat: ChatRenderer, context: str, answer: str) -> str:
    """Returns the context, less any white space that shares a token with the answer."""
    options = [context[:size] for size in range(len(context), len(context.rstrip()) - 1, -1)]
    whole, *starts = chat.template.vocabulary.tokenize([Passage(text, []) for text in (context + answer, *options)])
    fitting = (
        text for text, each in zip(options, starts, strict=True) if np.array_equal(each.ids, whole.ids[: len(each)])
    )
    return next(fitting, context)
