"""YAML text to plain values, remembering where each key was written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tunecli.errors import UserError

KeyPath = tuple[str | int, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # after aliases are expanded
MAX_DEPTH = 32


class Bare(str):
    """An unquoted scalar. The schema gives it its type, so `1e-4` is a rate and `007` stays a revision."""


@dataclass
class Origins:
    """Where each key came from, for messages."""

    source: str = "config"
    places: dict[KeyPath, str] = field(default_factory=dict)

    def of(self, path: KeyPath) -> str:
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.source)


def read_document(path: Path) -> tuple[Any, Origins]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"The config {path} does not exist; `tunecli init` writes one.") from None
    except OSError as error:
        raise UserError(f"The config {path} can't be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Is it the data file?")
    origins = Origins(str(path))
    return _Reader(origins, (), f"{path}, line {{line}}").read(content), origins


def read_override(text: str, path: KeyPath, origins: Origins, place: str) -> Any:
    """The value in KEY=VALUE: YAML if it opens like a list, a mapping or a quotation, else the text itself."""
    if text.lstrip()[:1] in ("[", "{", '"', "'"):
        return _Reader(origins, path, place.replace("{", "{{").replace("}", "}}")).read(text)
    return None if text in ("", "null", "~") else Bare(text)


def guess_types(value: Any) -> Any:
    """Give unquoted scalars their evident type, for options that have no schema of ours."""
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
            try:
                return number(value)
            except ValueError:
                continue
    return str(value)


class _Reader:
    def __init__(self, origins: Origins, root: KeyPath, place: str) -> None:
        self.origins = origins
        self.root = root
        self.place = place
        self.values = 0

    def read(self, content: bytes | str) -> Any:
        try:
            node = yaml.compose(content, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UserError(
                f"{self.place.format(line=line)}: this is not valid YAML ({error.problem}). "
                "Indent with spaces, and put quotes around a value that holds ': ' or starts with a symbol."
            ) from None
        except yaml.YAMLError:
            raise UserError(f"{self.origins.source} is not a text file in UTF-8.") from None
        except RecursionError:
            raise UserError(f"{self.origins.source} nests deeper than {MAX_DEPTH} levels.") from None
        return None if node is None else self._value(node, self.root)

    def _where(self, node: yaml.Node) -> str:
        return self.place.format(line=node.start_mark.line + 1)

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise UserError(
                f"{self._where(node)}: the config expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels. "
                "Look for aliases that repeat or contain themselves."
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.origins.places[(*path, index)] = self._where(item)
            return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None
        return node.value if getattr(node, "style", None) else Bare(node.value)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise UserError(f"{self._where(key_node)}: a key must be a plain name.")
            key = key_node.value
            if key == "<<" and isinstance(value_node, yaml.MappingNode):
                inherited |= self._value(value_node, path)
                continue
            if key in own:
                first = self.origins.of((*path, key))
                raise UserError(f"{self._where(key_node)}: '{key}' is repeated (first at {first}). Keep one of them.")
            self.origins.places[(*path, key)] = self._where(key_node)
            own[key] = self._value(value_node, (*path, key))
        return inherited | own
