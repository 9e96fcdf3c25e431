"""Writes Ollama's Modelfile. Ollama takes a Go template, so one is rebuilt from what the Jinja one renders."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunecli.data.rows import BadRow, Message
from tunecli.export.outputs import is_marked

MARK = "# Written by tunecli"
_TEXTS = {"system": "Zq7System", "user": "Zq7User", "assistant": "Zq7Answer"}


@dataclass(frozen=True)
class Layout:
    """The text that a prompt format puts around what is said. The defaults are those of plain prompts."""

    opening: str = ""  # before the first user's text, when there is no system prompt
    before_system: str = ""
    after_system: str = "\n\n"  # up to the first user's text
    before_answer: str = ""  # before an earlier answer
    after_answer: str = "\n\n"  # up to the next user's text
    closing: str = ""  # after the last user's text


def find_layout(render: Callable[[list[Message]], str]) -> tuple[Layout, bool] | None:
    """Infers the layout from trial prompts, and tells whether it also holds for longer conversations."""

    def gaps(*roles: str) -> list[str] | None:
        try:
            text = render([{"role": role, "content": _TEXTS[role]} for role in roles])
        except BadRow:
            return None
        parts = re.split(f"({'|'.join(_TEXTS.values())})", text)
        return parts[::2] if parts[1::2] == [_TEXTS[role] for role in roles] else None

    alone, with_system = gaps("user"), gaps("system", "user")
    if not alone or not with_system or alone[-1] != with_system[-1]:
        return None
    between = (gaps("user", "assistant", "user") or ["", alone[1], "\n\n"])[1:3]
    longer = gaps("system", "user", "assistant", "user", "assistant", "user")
    is_exact = longer == [*with_system[:2], *between, *between, alone[1]]
    return Layout(alone[0], with_system[0], with_system[1], between[0], between[1], alone[1]), is_exact


def modelfile_path(model: Path) -> Path:
    """Returns the path `Modelfile`, or one with the model's name if that belongs to another model in the folder."""
    usual, own = model.with_name("Modelfile"), model.with_name(f"{model.name.removesuffix('.gguf')}.Modelfile")
    is_free = not usual.exists() and not own.exists()
    return usual if is_free or is_marked(usual, _head(model.name).encode()) else own


def _head(model: str) -> str:
    return f"{MARK}\nFROM ./{model}\n"


def _go(pattern: str, *texts: str) -> str:
    """Fills in texts so that neither Go nor the Modelfile's parser reads anything into them."""
    escapes = {'"""': r'{{ "\x22\x22\x22" }}', "{": '{{ "{" }}'}
    return pattern % tuple(re.sub(r'"""|\{(?=\{|\Z)', lambda match: escapes[match[0]], text) for text in texts)


def modelfile_text(model: str, layout: Layout | None, system: str | None, stops: Sequence[str], added_bos: str) -> str:
    """Returns the Modelfile. `added_bos` is what llama.cpp puts first by itself, so the template mustn't."""
    lines = []
    if layout and system and '"""' in system:  # a Modelfile has no escape for these, and a template has
        layout, system = replace(layout, opening=layout.before_system + system + layout.after_system), None
    if layout:
        lines.append(f'TEMPLATE """{_template(layout, added_bos)}"""')
    if system:
        lines.append('SYSTEM """' + system.replace('"""', "'''") + '"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.strip()]
    return _head(model) + "".join(f"{line}\n" for line in lines)


def _template(layout: Layout, added_bos: str) -> str:
    opening, before_system = (text.removeprefix(added_bos) for text in (layout.opening, layout.before_system))
    return (
        _go("{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}", before_system, layout.after_system, opening)
        + '{{ $answered := false }}{{ range .Messages }}{{ if eq .Role "user" }}'
        + _go("{{ if $answered }}%s{{ end }}{{ .Content }}{{ $answered = false }}", layout.after_answer)
        + _go('{{ else if eq .Role "assistant" }}%s{{ .Content }}{{ $answered = true }}', layout.before_answer)
        + _go("{{ end }}{{ end }}{{ if not $answered }}%s{{ end }}", layout.closing)
    )
