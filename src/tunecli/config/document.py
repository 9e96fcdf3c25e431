"""Reads YAML as plain values, and remembers where each key was written."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tunecli.charsets import DAMAGED, MARK_DAMAGE, Charset, detect
from tunecli.errors import UserError

KeyPath = tuple[str | int, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # after aliases are expanded
MAX_CHARACTERS = 10_000_000  # likewise
MAX_DEPTH = 32

_TAGS = re.compile(r"tag:yaml\.org,2002:(map|seq|str|int|float|bool|null|timestamp|merge|value)")
_LAYOUT = re.compile(r"^[ \xa0]*+(?:-[ \xa0]++)?(?:[\w.-]++[ \xa0]*+:[ \xa0]*+)?")
_PROMPT = re.compile(r" *system: ")  # free text, which may begin with any space


class Bare(str):
    """An unquoted scalar. The schema gives it its type, so `1e-4` is a rate and `007` stays a revision."""


@dataclass
class Origins:
    """Records where each key came from, for messages."""

    source: str = "config"
    places: dict[KeyPath, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)  # an error for each repeated key, which other tools allow

    def of(self, path: KeyPath) -> str:
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.source)


def read_document(path: Path, encoding: str | None = None) -> tuple[Any, Origins]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"The config {path} does not exist; `tunecli init` writes one.") from None
    except OSError as error:
        raise UserError(f"The config {path} can't be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Is it the data file?")
    origins, guess = Origins(str(path)), detect([content])
    charset = Charset(encoding, guess.sample) if encoding else guess
    text = content.decode(charset.name, MARK_DAMAGE)
    if guess.is_guess and (not encoding or text != content.decode(guess.name, MARK_DAMAGE)):
        origins.warnings.append(
            f"{path} is not UTF-8, and was read as {charset.name}: {charset.example()}. If that is wrong, save it as "
            "UTF-8, or name its encoding in data.encoding, which holds for the data too."
        )
    return _Reader(origins, f"{path}, line {{line}}").read(_as_typed(text)), origins


def read_override(text: str, path: KeyPath, origins: Origins, place: str) -> Any:
    """Returns the value in KEY=VALUE: YAML if it opens like a list, a mapping or a quotation, else the text itself."""
    if text.lstrip()[:1] in ("[", "{", '"', "'"):
        return _Reader(origins, place.replace("{", "{{").replace("}", "}}")).read(text, path)
    return None if text in ("", "null", "~") else Bare(text)


def guess_types(value: Any) -> Any:
    """Gives unquoted scalars their evident type, for options that have no schema of ours."""
    if isinstance(value, dict):
        return {key: guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guess_types(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if any(character.isdigit() for character in value):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
    return str(value)


def _as_typed(text: str) -> str:
    """Takes out what copying from a chat or a web page adds. Lines keep their numbers."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if fenced := re.fullmatch(r"(\s*+)```\w*+(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1] + fenced[2]
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs, which YAML forbids
        text = re.sub(r"^\t+", " ", text, flags=re.MULTILINE)
    return _with_plain_spaces(text) if "\xa0" in text else text


def _with_plain_spaces(text: str) -> str:
    """Replaces no-break spaces in the indentation and after a dash or a key, and leaves those inside values."""
    lines = text.split("\n")
    mended = [_LAYOUT.sub(_plain_spaces, line, count=1) for line in lines]
    try:
        values = [token for token in yaml.scan("\n".join(mended)) if isinstance(token, yaml.ScalarToken)]
    except (yaml.YAMLError, ValueError, OverflowError):
        return text
    # The later lines of a value. A block ends at the start of the line after it.
    inside = {
        n for each in values for n in range(each.start_mark.line + 1, each.end_mark.line + (each.end_mark.column > 0))
    }
    is_pasted = any(lines[n] != mended[n] and not _PROMPT.match(lines[n]) for n in range(len(lines)) if n not in inside)
    for number in inside:
        mended[number] = re.sub(r"^[ \xa0]*", _plain_spaces, lines[number])
    return "\n".join(mended) if is_pasted else text


def _plain_spaces(match: re.Match[str]) -> str:
    return match[0].replace("\xa0", " ")


@dataclass
class _Reader:
    origins: Origins
    place: str  # with a {line} to fill in
    values: int = 0
    characters: int = 0

    def read(self, text: str, root: KeyPath = ()) -> Any:
        try:
            nodes = [node for node in yaml.compose_all(text, Loader=yaml.SafeLoader) if node.value != ""]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            advice = "Indent with spaces, and put quotes around a value that holds ': ' or starts with a symbol."
            if "escape" in str(error.problem) or "hexadecimal" in str(error.problem):
                advice = "Write a path with forward slashes, or in single quotes."
            place = self.place.format(line=line)
            raise UserError(f"{place}: this is not valid YAML ({error.problem}). {advice}") from None
        except yaml.reader.ReaderError as error:
            place = self.place.format(line=text.count("\n", 0, error.position) + 1)
            found = "bytes that are not text" if text[error.position] == DAMAGED else repr(text[error.position])
            raise UserError(f"{place}: a config can't hold {found}. Save it as plain text in UTF-8.") from None
        except RecursionError:
            raise UserError(f"{self.origins.source} nests deeper than {MAX_DEPTH} levels.") from None
        except (ValueError, OverflowError):
            raise UserError(f"{self.origins.source}: an escape such as \\U names no character.") from None
        if len(nodes) > 1:
            raise UserError(f"{self._where(nodes[1])}: a second config starts here. Remove the '---' above it.")
        return self._value(nodes[0], root, len(root)) if nodes else None

    def _where(self, node: yaml.Node) -> str:
        return self.place.format(line=node.start_mark.line + 1)

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise UserError(
                f"{self._where(node)}: the config expands to more than {MAX_VALUES:,} values, {MAX_CHARACTERS:,} "
                f"characters or {MAX_DEPTH} levels. Look for aliases that repeat or contain themselves."
            )

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._count(node, depth)
        if not _TAGS.fullmatch(node.tag):
            tag = node.tag.replace("tag:yaml.org,2002:", "!!")
            raise UserError(f"{self._where(node)}: the YAML tag {tag} is not supported. Write the value itself.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.origins.places[(*path, index)] = self._where(item)
            return [self._value(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None
        if not getattr(node, "style", None):
            return Bare(node.value)
        # JSON escapes an emoji as two halves, which YAML leaves apart.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise UserError(f"{self._where(key_node)}: a key must be a plain name.")
            self._count(key_node, depth)
            key = key_node.value
            merged = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
            if key == "<<" and all(isinstance(other, yaml.MappingNode) for other in merged):
                for other in merged:
                    inherited = self._value(other, path, depth) | inherited
                continue
            if key in own:
                first = self.origins.of((*path, key))
                self.origins.repeats.append(
                    f"{self._where(key_node)}: '{key}' is repeated (first at {first}). Keep one of them."
                )
            self.origins.places[(*path, key)] = self._where(key_node)
            own[key] = self._value(value_node, (*path, key), depth)
        return inherited | own
