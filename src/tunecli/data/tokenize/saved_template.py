"""What tunecli adds to a chat template's source, so that any program renders the saved one as training did."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from tunecli.errors import UserError

Source = str | dict[str, str]  # one template, or several by name

_START, _END = "{# tunecli: the generation prompt as trained #}", "{# tunecli: end #}\n"
_ADDITION = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)


def with_variables(source: Source, variables: Mapping[str, Any]) -> Source:
    """The template with defaults for these variables. A caller's own values still go first."""
    lines = _defaults(variables)
    return _each(source, lambda text: text if _ADDITION.sub("", text).startswith(lines) else lines + text)


def with_prompt_variables(source: Source, variables: Mapping[str, Any]) -> Source:
    """Likewise, for variables that training left unset and that only change the generation prompt."""
    return _each(source, lambda text: f"{_START}\n{_defaults(variables)}{_END}{text}")


def with_prompt_endings(source: Source, endings: Mapping[str, str]) -> Source:
    """The template, with each of these endings of its generation prompt replaced by another."""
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
    """The template without changes to its generation prompt, so that a run's rows always get the same tokens."""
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
