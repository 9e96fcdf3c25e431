"""How figures and users' text are spelled on the page. These are the templates' filters."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import yaml

_LONGEST_TEXT = 2000
_NAMES = {"grad_norm": "gradient norm", "chrf": "chrF"}
_CAPITALS = {"f1", "json", "nll", "kl", "mrr", "ndcg"}


def number(value: float | None, sign: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    size = abs(value)
    form = ".1e" if 0 < size < 5e-4 or size >= 1e6 else ".3f" if size < 10 else ".2f" if size < 1e3 else ",.0f"
    return f"{value:{sign if value else ''}{form}}".replace("-", "\N{MINUS SIGN}")


def count(value: int, noun: str = "") -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}" if noun else f"{value:,}"


def figure(name: str) -> str:
    return _NAMES.get(name) or " ".join(word.upper() if word in _CAPITALS else word for word in name.split("_"))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] if text[:4].islower() or text[:4].isupper() else text


def clipped(value: object) -> str:
    """Both ends are kept: a long conversation has its question last."""
    text, half = str(value).replace("\r\n", "\n"), _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT * 1.1:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def short_path(name: str) -> str:
    """The folders above a file mean nothing to a reader elsewhere."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def as_yaml(config: Mapping[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def span(metric: Mapping[str, Any]) -> dict[str, float] | None:
    """A change and its interval as percentages of a bar that has zero in the middle."""
    values = [metric["tuned"] - metric["base"], *(metric.get("change_ci95") or ())]
    if len(values) < 3 or not all(map(math.isfinite, values)):
        return None
    reach = max(map(abs, values)) or 1.0
    return {key: round(50 + 46 * (value / reach), 1) for key, value in zip(("at", "low", "high"), values, strict=True)}
