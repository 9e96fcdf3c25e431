"""What sets runs apart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    """For each dotted key on which they disagree, every run's value, or None where it has no such key."""
    flat = [dict(_flat(config)) for config in configs]
    keys = dict.fromkeys(key for config in flat for key in config if key != "output")
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    table = {key: [config.get(key) for config in flat] for key in keys}
    differing = [key for key in keys if len(set(table[key])) > 1]
    return {key: table[key] for key in sorted(differing, key=lambda key: sections.index(key.partition(".")[0]))}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _spelled(value)


def _spelled(value: Any) -> str:
    if isinstance(value, list) and value:
        return ", ".join(map(_spelled, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
