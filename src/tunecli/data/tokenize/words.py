"""Tokenises word by word from a memo, since a tokenizer spends most of its time on words that it has seen before.

A byte-level tokenizer cuts before " word" whatever surrounds it, so the tokens of a text are those of its words.
"""

import bisect
import itertools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers

Span = tuple[int, int]
_CUT = re.compile(r" (?=[A-Za-z])(?<=[!-~] )")  # a lone space, before a letter
_MOST_WORDS, _LONGEST_WORD = 200_000, 32
_TRIAL = "It's one of the  best, in 2024 or (so) I'd say.\n\n 1. And don't: 'x' s\t- a/b é or 中 in_the END of it "


class WordMemo:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, bytes] = {}  # of each word after a space

    def suits(self) -> bool:
        tokenizer = self._tokenizer
        steps = tokenizer.pre_tokenizer
        steps = list(steps) if isinstance(steps, pre_tokenizers.Sequence) else [steps]  # type: ignore[call-overload]
        added = tokenizer.get_added_tokens_decoder().values()
        return (
            any(isinstance(step, pre_tokenizers.ByteLevel) and not step.add_prefix_space for step in steps)
            and any(isinstance(step, pre_tokenizers.Split) or getattr(step, "use_regex", False) for step in steps)
            and isinstance(tokenizer.normalizer, normalizers.NFC | None)
            and not any(each.lstrip or each.rstrip or each.single_word or _has_cut(each.content) for each in added)
            and self.tokenize([_TRIAL], [[]])[0][0].tolist() == tokenizer.encode(_TRIAL, add_special_tokens=False).ids
        )

    def tokenize(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[NDArray[np.int32], list[Span]]]:
        """Each text's ids, and the tokens that overlap each of its spans of characters."""
        if len(self._ids) > _MOST_WORDS:
            self._ids.clear()
        memo, rows = self._ids, list(map(_CUT.split, texts))
        edges = list(map(_edges, rows, spans))
        new = set().union(*(words[1:] for words in rows)).difference(memo)
        # Words in which a span begins or ends need their offsets too.
        pieces = {f" {word}" for word in new} | {words[0] for words in rows}
        pieces.update(piece for row in edges for _, piece, _ in row)
        encodings = dict(zip(pieces, self._tokenizer.encode_batch(list(pieces), add_special_tokens=False), strict=True))
        memo.update((word, _packed(encodings[f" {word}"])) for word in new)
        results = []
        for words, row in zip(rows, edges, strict=True):
            ids = [_packed(encodings[words[0]]), *map(memo.__getitem__, words[1:])]
            before = [0, *itertools.accumulate(map(len, ids))]
            places = [
                before[word] // 4 + _tokens_before(encodings[piece], offset, is_stop=number % 2 == 1)
                for number, (word, piece, offset) in enumerate(row)
            ]
            ranges = list(zip(places[::2], places[1::2], strict=True))
            results.append((np.frombuffer(bytearray().join(ids), np.int32), ranges))
        for word in new:
            if len(word) > _LONGEST_WORD:
                del memo[word]
        return results


def _has_cut(token: str) -> bool:
    return " " in token and not token.isspace()


def _packed(encoding: Encoding) -> bytes:
    return np.array(encoding.ids, np.int32).tobytes()


def _edges(words: list[str], spans: Sequence[Span]) -> list[tuple[int, str, int]]:
    """For each span's first and last character: the number of its word, that word with its space, and its place."""
    letters, edges = list(itertools.accumulate(map(len, words))), []
    for place in (place for start, stop in spans for place in (start, stop - 1)):
        word = bisect.bisect_right(range(len(words) - 1), place, key=lambda index: letters[index] + index)
        start = letters[word - 1] + word - 1 if word else 0
        edges.append((word, f" {words[word]}" if word else words[0], place - start))
    return edges


def _tokens_before(encoding: Encoding, character: int, *, is_stop: bool) -> int:
    """The tokens wholly before this character; for a span's last one, those that have a part of it too."""
    if is_stop:
        return sum(left <= character for left, _ in encoding.offsets)
    return sum(right <= character for _, right in encoding.offsets)
