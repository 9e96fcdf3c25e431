"""Holds another tool's config, our settings for it, and what became of each of its keys."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from tunecli.config.document import KeyPath, Origins, guess_types
from tunecli.errors import UserError
from tunecli.starter.writing import path_for_config

TRANSLATED, NOT_NEEDED, UNSUPPORTED = "Translated", "Not needed here", "Unsupported"
_KINDS: dict[type, tuple[TypeAdapter[Any], str]] = {
    int: (TypeAdapter(int), "a whole number"),
    float: (TypeAdapter(FiniteFloat), "a number"),
    bool: (TypeAdapter(bool), "true or false"),
    str: (TypeAdapter(str), "text"),
    list: (TypeAdapter(list[str]), "a list"),
    dict: (TypeAdapter(dict[str, Any]), "a mapping"),
}


@dataclass(frozen=True)
class Tool:
    """Describes another tool. Shared code asks for a key by TRL's name, which is often transformers' too."""

    name: str
    method: Callable[[Translation], tuple[str, str] | None]  # our name for the file's method, and the key that says so
    translate: Callable[[Translation], None]
    spellings: Mapping[str, str]  # TRL's name: this tool's names for it, of which the first given wins
    defaults: Mapping[str, Any]  # by TRL's name
    not_needed: Mapping[str, str]  # a reason: patterns of keys
    fixed: Mapping[str, Any]  # keys that we have no setting for, each with the value that describes what we do


class Translation:
    def __init__(self, tool: Tool, values: dict[str, Any], origins: Origins, output: Path) -> None:
        self.tool, self.source, self.output = tool, Path(origins.source), output
        self.values = dict(values)  # by dotted key, once a section is opened
        self.defaults = dict(tool.defaults)
        self.method = "sft"
        self.settings: dict[str, Any] = {}  # by our dotted key
        self.remarks: list[str] = []  # differences that no key of the file stands for
        self._places = {".".join(map(str, path)): place for path, place in origins.places.items()}
        self._causes: dict[str, list[str]] = {}  # our key: theirs
        self._verdicts: dict[str, tuple[str, str]] = {}  # their key: a heading, and a note

    def open(self, key: str, values: Any = None, place: str = "") -> list[str]:
        """Replaces a section or a list by its entries, so that each is listed, and returns their keys."""
        value = self.values.get(key) if values is None else values
        if not value or not isinstance(value, dict | list):
            return []
        self.values.pop(key, None)
        entries = {f"{key}.{k}": v for k, v in (value.items() if isinstance(value, dict) else enumerate(value))}
        self.values |= entries
        self._places |= dict.fromkeys(entries, place) if place else {}
        return list(entries)

    def keys(self, names: str) -> list[str]:
        """Returns those of these keys that have a value, as the file spells them."""
        spelt = [key for name in names.split() for key in self.tool.spellings.get(name, name).split()]
        return [key for key in spelt if self.values.get(key) not in (None, "", [], {})]

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        """Returns the key's value, or else the tool's default. A list may be written with commas."""
        if not (keys := self.keys(name)):
            return self.defaults.get(name, default)
        return any(self._typed(key, bool) for key in keys) if kind is bool else self._typed(keys[0], kind)

    def _typed(self, key: str, kind: type) -> Any:
        value, (adapter, wanted) = self.values[key], _KINDS[kind]
        if kind is list and isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        try:
            value = adapter.validate_python(guess_types(value) if kind in (int, dict) else value)
        except ValidationError:
            raise self.error(key, f"{key} can't be {value!r:.80}; write {wanted}.") from None
        return list(map(str, value)) if kind is list else kind(value)

    def path(self, name: str) -> str:
        """Returns a file that the config names, as the new config must name it. A Hub id stays as it is."""
        beside = self.source.parent / name
        is_beside = not os.path.exists(name) and os.path.exists(beside)  # noqa: PTH110 (never raises)
        try:
            return path_for_config(self.output, str(beside) if is_beside else name)
        except OSError:  # a path of another machine, which this one won't look at
            return name

    def error(self, name: str, message: str) -> UserError:
        return UserError(f"{self._places.get(next(iter(self.keys(name)), name), self.source)}: {message}")

    def set(self, ours: str, value: Any, names: str = "", note: str = "") -> None:
        """Sets our key, as the translation of these keys, or as the tool's default if the file has none of them."""
        earlier = self._causes.get(ours, [])
        if self.settings.get(ours) != value:
            self._verdicts |= dict.fromkeys(earlier, (UNSUPPORTED, f"{ours} has one value, and another key gives it"))
            earlier = []
        self.settings[ours] = int(value) if isinstance(value, float) and value.is_integer() else value
        self._causes[ours] = earlier + self.keys(names)
        for key in self._causes[ours]:
            if self._verdicts.get(key, ("",))[0] != UNSUPPORTED:
                self._verdicts[key] = TRANSLATED, note

    def copy(self, name: str, ours: str, kind: type = float, note: str = "") -> None:
        if (value := self.get(name, kind)) is not None:
            self.set(ours, value, name, note)

    def replace(self, ours: str, value: Any) -> None:
        """Sets our key to what the command line says."""
        self.settings[ours] = value
        self._verdicts |= dict.fromkeys(self._causes.pop(ours, []), (NOT_NEEDED, "the command line replaces it"))

    def skip(self, names: str, reason: str) -> None:
        for key in self.keys(names):
            self._verdicts.setdefault(key, (NOT_NEEDED, reason))

    def refuse(self, names: str, reason: str = "") -> None:
        for key in self.keys(names):
            self._verdicts[key] = UNSUPPORTED, reason

    def is_settled(self, name: str) -> bool:
        return any(key in self._verdicts for key in self.keys(name))

    def origins(self) -> Origins:
        """Returns the line in their file behind each of our keys, for errors."""
        places: dict[KeyPath, str] = {
            tuple(ours.split(".")): f"{self._places.get(keys[0], self.source)} ({keys[0]})"
            for ours, keys in self._causes.items()
            if keys
        }
        return Origins(str(self.source), places)

    def listing(self) -> Iterator[str]:
        """Yields lines that name every key of the file. Its own values aren't shown, since some are secrets."""
        defaults = f"{self.tool.name}'s defaults"
        groups: dict[str, dict[str, list[str]]] = {TRANSLATED: {}, defaults: {}, NOT_NEEDED: {}, UNSUPPORTED: {}}
        for key in self.values:
            heading, note = self._verdicts.get(key) or self._judge(key)
            if heading == TRANSLATED:
                made = ", ".join(self._shown(ours) for ours, keys in self._causes.items() if key in keys)
                note = f" -> {made}" + (f" ({note})" if note else "")
            else:
                note = f": {note or 'tunecli has no such setting'}"
            groups[heading].setdefault(note, []).append(key)
        groups[defaults] = {self._shown(ours): [] for ours, keys in self._causes.items() if not keys}
        groups["Also differs"] = {remark: [] for remark in self.remarks}
        for heading, lines in groups.items():
            if lines:
                yield f"{heading}:"
                yield from (f"  {', '.join(keys)}{note}" for note, keys in lines.items())

    def _shown(self, ours: str) -> str:
        value = self.settings[ours]
        return f"{ours}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False):.200}"

    def _judge(self, key: str) -> tuple[str, str]:
        """Returns the verdict on a key that no rule has read. One that we don't know is never called harmless."""
        value, name = guess_types(self.values[key]), key.rpartition(".")[2]
        with suppress(ValidationError):
            value = _KINDS[bool][0].validate_python(value)  # YAML's yes and no
        if value in (None, "", [], {}):
            return NOT_NEEDED, "empty or off"
        if name in self.tool.fixed:
            usual = self.tool.fixed[name]
            if value in (usual if isinstance(usual, tuple) else (usual,)):
                return NOT_NEEDED, "tunecli always does so"
            return UNSUPPORTED, f"tunecli acts as with {json.dumps(usual[0] if isinstance(usual, tuple) else usual)}"
        for reason, patterns in self.tool.not_needed.items():
            if any(fnmatchcase(each, pattern) for pattern in patterns.split() for each in (key, name)):
                return NOT_NEEDED, reason
        return (NOT_NEEDED, "empty or off") if value is False else (UNSUPPORTED, "")
