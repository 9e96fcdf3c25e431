"""Lists what people call their columns. In each list, an earlier name wins over a later one."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping

NONE = "none"  # in data.columns: no column plays this role, whatever it is called


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


MESSAGES = _words("messages conversations conversation chat dialog dialogue turns contents")
PROMPT = _words("prompt instruction question query problem input inputs request user human user_message input_text")
COMPLETION = _words(
    "completion response output solution answer reply assistant target targets outputs bot gpt assistant_message "
    "assistant_response output_text target_text expected_output"
)
CHOSEN = _words("chosen chosen_response response_chosen chosen_answer preferred preferred_output accepted")
REJECTED = _words("rejected rejected_response response_rejected rejected_answer dispreferred non_preferred_output")
_SIDE_NOUNS = _words("messages conversations conversation chat response responses answer completion output reply text")


def _side(*words: str) -> tuple[str, ...]:
    return tuple(name for word in words for noun in _SIDE_NOUNS for name in (f"{word}_{noun}", f"{noun}_{word}"))


ANY_CHOSEN = (*CHOSEN, *_side("chosen", "preferred", "accepted"))
ANY_REJECTED = (*REJECTED, *_side("rejected", "dispreferred"))
TEXT = _words("text content")
SYSTEM = _words("system system_prompt system_message system_instruction systeminstruction")
HISTORY = _words("history chat_history")
TOOLS = _words("tools functions")
VERDICT = _words("label kto_tag desirable thumbs_up")
LABEL = _words("label labels category class intent sentiment target tag tags topic rating")
CLASS = (*_words("label_text label_name"), *LABEL, *_words("class_name emotion score similarity stars y"))
CLASSES = _words("label_names categories classes intents topics emotions genres")
NUMBER = _words("label score similarity rating target value stars y")
PASSAGE = (*TEXT, *_words("sentence review message utterance tweet comment body document description"), *PROMPT)
IMAGE = _words("image image_path path file_name filename file filepath file_path img picture photo")
IMAGES = _words("images image image_paths image_path image_files image_file image_url img pictures picture photo")
ANCHOR = _words("anchor query question prompt sentence1 text1")
POSITIVE = _words("positive pos positives passage document answer context completion response sentence2 text2")
NEGATIVE = _words("negative neg negatives hard_negative hard_negatives")
TEXT_PAIRS = tuple(
    _words(pair)
    for pair in (
        "premise hypothesis",
        "sentence1 sentence2",
        "sentence_1 sentence_2",
        "sentence_a sentence_b",
        "text1 text2",
        "text_1 text_2",
        "text_a text_b",
        "question1 question2",
        "question sentence",
        "question passage",
        "question answer",
        "query passage",
        "query document",
    )
)

# By the prompt's column, those that hold the rest of the prompt. A column called "prompt" is taken to be whole.
INPUT_BESIDE = {
    "instruction": _words("input context question query"),
    "input": _words("context"),
    **dict.fromkeys(_words("question query problem"), _words("input context")),
}

# Names that say nothing alone: a "source" is as often a URL as a sentence to translate.
PROMPT_COMPLETION_PAIRS = (
    (_words("source src source_text"), _words("target tgt target_text translation")),
    (_words("context"), _words("response")),
    (_words("q"), _words("a")),
    (_words("article document text"), _words("summary highlights")),
)

USUAL = {
    "messages": MESSAGES,
    "prompt": PROMPT,
    "completion": COMPLETION,
    "chosen": CHOSEN,
    "rejected": REJECTED,
    "text": TEXT,
    "system": SYSTEM,
    "history": HISTORY,
    "tools": TOOLS,
    "input": _words("context"),
    "reasoning": _words("reasoning_content thinking"),
}
ALL = frozenset(
    itertools.chain(
        *(ANY_CHOSEN, ANY_REJECTED, VERDICT, CLASS, NUMBER, PASSAGE, IMAGE, IMAGES, ANCHOR, POSITIVE, NEGATIVE, ["id"]),
        *USUAL.values(),
        *TEXT_PAIRS,
        *itertools.chain(*PROMPT_COMPLETION_PAIRS),
    )
)

_METADATA = re.compile(
    r"|unnamed.*|(.*_)?(id|uid|uuid|idx|index|url|uri|link|path|file|filename|name|hash|date|time|timestamp|at|year"
    r"|count|length|size|tokens|words|source|title|author|license|meta|metadata|lang|language|language_score|split"
    r"|dump|domain|page|chapter|section|version)"
)


def normal(name: str) -> str:
    """Normalises a header, key or role: its case, dashes and spaces mean nothing."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").casefold().split())


def by_position(index: int) -> str:
    """Returns the name of a column that has none."""
    return f"column {index + 1}"


def is_rejected(column: str) -> bool:
    """Returns whether the name says that the column holds the worse side of a pair."""
    words = normal(column).split("_")
    return len(words) > 1 and not {"rejected", "dispreferred"}.isdisjoint(words)


def is_metadata(column: str) -> bool:
    """Returns whether the name says that the column describes a row, rather than being a part of it."""
    return bool(_METADATA.fullmatch(normal(column).strip("_")))


_SHOWN, _UNUSED_SHOWN = 20, 50
_BARE = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z_]\w*")


def list_names(columns: Iterable[str], separator: str = ", ") -> str:
    quoted = [f"'{str(column)[:60]}'" for column in columns]
    return separator.join(quoted[:_SHOWN]) + (f" and {len(quoted) - _SHOWN} more" if len(quoted) > _SHOWN else "")


def spell_columns(columns: Mapping[str, str]) -> str:
    """Writes a value of data.columns as YAML that reads back as the same strings."""
    items = (
        f"{role}: {column if _BARE.fullmatch(column) else json.dumps(column, ensure_ascii=False)}"
        for role, column in columns.items()
    )
    return "{" + ", ".join(items) + "}"


def some_columns(columns: list[str]) -> str:
    more = len(columns) - _UNUSED_SHOWN
    return ", ".join(columns[:_UNUSED_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
