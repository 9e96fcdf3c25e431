"""Ends an answer at a stop string, and holds it to a JSON schema."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from tunecli.errors import UserError, first_line
from tunecli.inference.request import Condition

# Any of the usual layouts, but not the endless whitespace in which a small model can lose itself.
_WHITESPACE = r"(?: |\n[ \t]{0,20})"
_MOST_CHARACTERS, _MOST_OBJECTS = 100_000, 500  # a long chain of references would overflow llguidance's stack


def containing(texts: Collection[str], decode: Callable[[Iterable[int]], str]) -> Condition:
    """Returns the condition that an answer's latest tokens spell one of these texts."""
    tokens = max(len(text.encode()) for text in texts) + 1  # each has a byte at least; the first may lose a space

    def is_met(ids: list[int]) -> bool:
        tail = decode(ids[-tokens:])
        return any(text in tail for text in texts)

    return is_met


def before_stop(text: str, stops: Sequence[str], *, finished: bool) -> str:
    """Cuts at the first stop string. Of an unfinished text, what may become one is held back too."""
    text = text if finished else text.rstrip("\ufffd")  # a character may take several tokens
    text = text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
    starts = () if finished else (stop[:size] for stop in stops for size in range(1, len(stop)))
    return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))


def grammar_tokenizer(tokenizer: Any, stop_ids: Sequence[int]) -> Any:
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, eos_token=list(stop_ids))
    except ValueError as error:
        raise UserError(f"Answers can't be held to a schema with this tokenizer: {first_line(error)}.") from None


def schema_matcher(schema: Mapping[str, Any], tokenizer: Any) -> Any:
    from llguidance import LLMatcher

    try:
        if len(text := json.dumps(dict(schema))) > _MOST_CHARACTERS or text.count("{") > _MOST_OBJECTS:
            raise ValueError(f"it may have {_MOST_CHARACTERS:,} characters and {_MOST_OBJECTS} objects at most")
        grammar = LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": _WHITESPACE, "coerce_one_of": True})
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The JSON schema can't be used: {first_line(error)}.") from None
    if (matcher := LLMatcher(tokenizer, grammar, log_level=0)).is_error():
        raise UserError(f"The JSON schema can't be used: {matcher.get_error().splitlines()[0][:300]}.")
    return matcher
