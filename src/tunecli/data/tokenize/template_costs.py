"""Predicts the size of what a template's filter or method will build, so that it can be refused beforehand.

Those that aren't named here build at most a few times their input, in linear time, and are measured afterwards. For one
that takes more than linear time, the figure stands for its work.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ITEM = 64  # what an item of a list counts for, in characters
FREE_FILTERS = frozenset({"length", "count", "default", "d", "first", "last", "attr"})

_PADDING = {"center", "|center", "ljust", "rjust", "zfill", "to_bytes"}
_BY_ITEM = {
    *("|list", "|sort", "|groupby", "|min", "|max", "|unique", "|map", "|title", "|wordcount", "|urlencode"),
    *("|select", "|reject", "|selectattr", "|rejectattr", "|batch", "|slice", "|join", "|sum"),
}
_SEARCHING = {"|trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"}
_QUADRATIC = {"|wordwrap", "|urlize", "|striptags", "|pprint", "striptags", "unescape", "encode", "decode"}
_OTHERS = {
    *("expandtabs", "|indent", "replace", "|replace", "join", "translate", "split", "splitlines", "%", "|format"),
    *("|tojson", "|round", "strftime", "generate_lorem_ipsum", "fromkeys"),
}
_NAMED = _PADDING | _BY_ITEM | _SEARCHING | _QUADRATIC | _OTHERS
_PERCENT_FIELD = re.compile(r"[%)][-+ #0]*([\d*]*\.?[\d*]*)")


def predicted_size(
    name: str, value: Any, arguments: Sequence[Any], options: Mapping[str, Any], size: Callable[[Any], int]
) -> int:
    """A filter's name starts with a bar. `value` is what is filtered, or whose method is called."""
    if name not in _NAMED or not (arguments or options or name not in _SEARCHING):
        return 0
    given = [*arguments, *options.values()]
    numbers = [abs(each) for each in given if isinstance(each, int)]
    number, others = max(numbers, default=0), sum(map(size, given))
    length = len(value) if isinstance(value, str | bytes | list | tuple | range | dict) else 0
    text = value.decode("latin-1") if isinstance(value, bytes) else value if isinstance(value, str) else ""
    if name in _PADDING:
        return number
    if name in _QUADRATIC:
        return (size(value) + others) ** 2 // 16
    match name:
        case "|batch" | "|slice":
            return ITEM * length + (ITEM + others) * number
        case "|join":
            return size(value) + length * (ITEM + others)
        case "join":
            return others + (length + ITEM) * sum(len(each) for each in given if hasattr(each, "__len__"))
        case "|sum":
            return length * (size(value) // ITEM if any(isinstance(each, list | tuple) for each in given) else ITEM)
        case "|replace" | "replace":
            old, new = [*arguments, *(options[key] for key in ("old", "new") if key in options), "", ""][:2]
            text = text if isinstance(value, str | bytes) else str(value)
            return len(text) + (text.count(old) if isinstance(old, str) else len(text) + 1) * size(new)
        case "split" | "rsplit" | "splitlines":
            separator = next((each for each in given if isinstance(each, str)), None)
            pieces = text.count(separator) if separator else length // 2
            return max(ITEM * pieces, length * others // ITEM)
        case "expandtabs":
            return length + text.count("\t") * (number or 8)
        case "|indent":
            return ITEM * length // 2 if ITEM * length > 2**28 else (len(text.splitlines()) + 1) * (number + others)
        case "translate":
            table = given[0].values() if given and isinstance(given[0], dict) else given[0] if given else ()
            return length * max(map(size, table), default=1)
        case "%" | "|format":
            return _percent_size(str(value) if name == "|format" else text, given, others)
        case "|tojson":
            return _json_size(value, arguments, options, number) if others or number > 1 else 0
        case "|round":
            return number * 2**11  # it raises 10 to that power
        case "strftime":
            return others * 2**10
        case "fromkeys":
            return (ITEM + others) * max((len(each) for each in given[:1] if hasattr(each, "__len__")), default=0)
        case "generate_lorem_ipsum":
            return ITEM * 100 * math.prod(filter(None, numbers))
    return length * others // ITEM if name in _SEARCHING else length * (ITEM + others)


def format_widths(specification: str) -> int:
    """The sum of the widths and precisions in a format's fields."""
    return sum(int(digits.lstrip("0")[:18] or 0) for digits in re.findall(r"\d+", specification))


def _percent_size(template: str, given: list[Any], size: int) -> int:
    if (count := template.count("%") + template.count(")")) > 2**20:
        return count * 2**10
    fields = " ".join(_PERCENT_FIELD.findall(template))
    values = [value for each in given for value in (each if isinstance(each, tuple) else [each])]
    widths = sum(abs(value) for value in values if isinstance(value, int)) if "*" in fields else 0
    return format_widths(fields) + widths + size * max(1, template.count("%("))


def _json_size(value: Any, arguments: Sequence[Any], options: Mapping[str, Any], indent: int) -> int:
    """Indents and separators are repeated for every item, so the text is measured as it is written."""
    settings = dict(zip(("ensure_ascii", "indent", "separators", "sort_keys"), arguments, strict=False)) | dict(options)
    total = indent
    if total < 2**27:
        for piece in json.JSONEncoder(**settings).iterencode(value):
            if (total := total + len(piece) + 8) > 2**27:
                break
    return total
