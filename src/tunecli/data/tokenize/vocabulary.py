"""Tokenises text, and marks the tokens of its trained spans."""

import bisect
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Encoding, Tokenizer, normalizers, pre_tokenizers

from tunecli.data.examples import TokenSequence

# Unicode noncharacters, set aside for a program's own use, bracket the id of a control token.
_OPEN, _CLOSE = "\ufdd0\ufdee\ufdd7\ufde3", "\ufdd1"
_PLACEHOLDER = re.compile(f"{_OPEN}([0-9]{{1,9}}){_CLOSE}")
_CACHE_FROM = 64  # passages at once
_MANY_SPANS = 16
Span = tuple[int, int]
_CUT = re.compile(r" (?=[A-Za-z])(?<=[!-~] )")  # a lone space, before a letter
_MAX_WORDS, _LONGEST_WORD = 200_000, 32
_TRIAL = "It's one of the  best, in 2024 or (so) I'd say.\n\n 1. And don't: 'x' s\t- a/b é or 中 in_the END of it "


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    spans: list[tuple[int, int]]  # the characters to train
    templated: bool = True  # a template writes its own BOS; other text gets the tokenizer's
    second: str | None = None  # of a pair of texts that a classifier reads together
    repeats: bool = False  # it is one of many passages of a row, each of which starts much as the one before
    pictures: tuple[int, ...] = ()  # the ids of those whose placeholders it has
    is_prompt: bool = False  # its span is a stand-in for the answer, and only what precedes that is wanted


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for any of the tokens, the longest first. Without tokens it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


class Vocabulary:
    """Wraps a tokenizer, to find spans and to tell a template's control tokens from the same text in a row."""

    def __init__(self, tokenizer: Any) -> None:
        self.definition: str = tokenizer.backend_tokenizer.to_str()
        self._tokenizer = _bare(self.definition)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items() if token.content.strip()}
        self.special = {token.content for token in added.values() if token.special and token.content.strip()}
        self.eos: str | None = tokenizer.eos_token
        self.named_tokens: dict[str, Any] = dict(tokenizer.special_tokens_map)
        wrapped, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self._opening: list[int] = wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []
        self._escaped = set(self.special)

    def lacks_opening(self, text: str) -> bool:
        """Returns whether the tokenizer would add a BOS that the text doesn't start with."""
        return bool(self._opening) and not text.startswith(self.decode(self._opening))

    def escape(self, text: str, tokens: re.Pattern[str]) -> str:
        """Hides these control tokens in a row's text from the template; `tokenize` spells them out as text."""
        while _OPEN in text:
            text = text.replace(_OPEN, "")
        return tokens.sub(self._placeholder, text)

    def protect(self, tokens: Iterable[str]) -> None:
        """Declares the tokens, beside the special ones, that `escape` may be asked to hide."""
        self._escaped = self._escaped.union(tokens)
        vars(self).pop("_swapped", None)

    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        repeating = iter(self._tokenize_repeating([passage for passage in passages if passage.repeats]))
        others = iter(self._tokenize_by_words([passage for passage in passages if not passage.repeats]))
        return [next(repeating if passage.repeats else others) for passage in passages]

    def _tokenize_repeating(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        """Tokenises a shared start once: no token reaches across a control token, so a text can be cut before one."""
        sequences: list[TokenSequence] = []
        text, ids, cuts = "", np.zeros(0, np.int32), [(0, 0)]  # of the passage before; characters and tokens
        for passage in passages:
            while cuts[-1][0] and not (
                cuts[-1][0] < passage.spans[0][0]
                and passage.text.startswith(text[: cuts[-1][0]])
                and self._borders.match(passage.text, cuts[-1][0])
            ):
                cuts.pop()
            text, (start, count) = passage.text, cuts[-1]
            cut = max(
                (each.start() for each in self._borders.finditer(text, start, passage.spans[0][0])), default=start
            )
            spans = [(left - cut, right - cut) for left, right in passage.spans]
            middle, end = self.tokenize_plainly([Passage(text[start:cut], []), Passage(text[cut:], spans)])
            ids = np.concatenate([ids[:count], middle.ids, end.ids])
            cuts.append((cut, count + len(middle)))
            sequences.append(TokenSequence(ids, np.concatenate([np.zeros(cuts[-1][1], np.bool_), end.trained])))
        is_sound = not passages or np.array_equal(ids, self.tokenize_plainly(passages[-1:])[0].ids)
        return sequences if is_sound else self.tokenize_plainly(passages)

    @cached_property
    def _borders(self) -> re.Pattern[str]:
        added = self._tokenizer.get_added_tokens_decoder().values()
        return any_of(each.content for each in added if each.content.strip() and not (each.lstrip or each.single_word))

    def _tokenize_by_words(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        if len(passages) >= _CACHE_FROM and self._word_cache:
            sequences = [
                self._tokenize_escaped(passage) if _OPEN in passage.text else self._with_loss_mask(passage, *tokens)
                for passage, tokens in zip(passages, self._word_cache.tokenize(passages), strict=True)
            ]
            # A tokenizer may split text by any pattern, so each batch is checked on a sample.
            if np.array_equal(sequences[0].ids, self.tokenize_plainly(passages[:1])[0].ids):
                return sequences
            self._word_cache = None
        return self.tokenize_plainly(passages)

    def tokenize_plainly(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        encodings = self._tokenizer.encode_batch([passage.text for passage in passages], add_special_tokens=False)
        return [
            self._tokenize_escaped(passage) if _OPEN in passage.text else self._sequence(passage, each, each.ids)
            for passage, each in zip(passages, encodings, strict=True)
        ]

    def tokenize_context(self, passage: Passage) -> TokenSequence:
        """Returns the tokens before the last span, less white space that would join the answer's first token."""
        context = passage.text[: passage.spans[-1][0]]
        if not (context.strip() and context[-1].isspace()):
            return self.tokenize([Passage(context, [], passage.templated)])[0]
        span = (len(context.removesuffix(" ")), len(passage.text))
        (sequence,) = self.tokenize([Passage(passage.text, [span], passage.templated)])
        return sequence.truncated(int(sequence.trained.argmax()))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of the tokens, without those of pictures."""
        return self._tokenizer.decode([int(number) for number in ids if number >= 0], skip_special_tokens=False)

    def _placeholder(self, match: re.Match[str]) -> str:
        return f"{_OPEN}{self.added[match[0]]}{_CLOSE}"

    def _sequence(self, passage: Passage, encoding: Encoding, ids: list[int]) -> TokenSequence:
        if len(passage.spans) > _MANY_SPANS:  # the tokenizer's own look-up reads from the start each time
            (starts, stops), (lefts, rights) = np.array(passage.spans).T, np.array(encoding.offsets).T
            ranges = list(zip(rights.searchsorted(starts, "right"), lefts.searchsorted(stops), strict=True))
        else:
            ranges = [_token_range(encoding, start, stop) for start, stop in passage.spans]
        return self._with_loss_mask(passage, np.array(ids, np.int32), ranges)

    def _with_loss_mask(self, passage: Passage, ids: NDArray[np.int32], ranges: list[tuple[int, int]]) -> TokenSequence:
        shift = 0
        if not passage.templated and ids[: len(self._opening)].tolist() != self._opening:
            ids, shift = np.concatenate([self._opening, ids], dtype=np.int32), len(self._opening)
        trained = np.zeros(len(ids), np.bool_)
        for first, last in ranges:
            trained[max(1, shift + first) : shift + last] = True
        return TokenSequence(ids, trained)

    @cached_property
    def _word_cache(self) -> "WordCache | None":
        cache = WordCache(self._tokenizer)
        return cache if cache.suits() else None

    def _tokenize_escaped(self, passage: Passage) -> TokenSequence:
        """Swaps control tokens and placeholders, and uses a tokenizer to which only the latter are control tokens."""
        tokenizer, real_ids, genuine = self._swapped
        edges = [0, *(edge for span in passage.spans for edge in span), len(passage.text)]
        text, new_edges = "", []
        for start, stop in itertools.pairwise(edges):
            pieces = _PLACEHOLDER.split(passage.text[start:stop])
            pieces[::2] = [genuine.sub(self._placeholder, piece) for piece in pieces[::2]]
            pieces[1::2] = [self._tokenizer.id_to_token(int(number)) or "" for number in pieces[1::2]]
            text += "".join(pieces)
            new_edges.append(len(text))
        encoding = tokenizer.encode(text, add_special_tokens=False)
        spans = list(zip(new_edges[:-1:2], new_edges[1::2], strict=True))
        ids = [real_ids.get(number, number) for number in encoding.ids]
        return self._sequence(Passage(text, spans, passage.templated), encoding, ids)

    @cached_property
    def _swapped(self) -> tuple[Tokenizer, dict[int, int], re.Pattern[str]]:
        tokenizer = _bare(json.dumps(json.loads(self.definition) | {"added_tokens": []}))
        real_ids: dict[Any, int] = {}
        for number, token in self._tokenizer.get_added_tokens_decoder().items():
            content = f"{_OPEN}{number}{_CLOSE}" if token.content in self._escaped else token.content
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            tokenizer.add_tokens([AddedToken(content, **flags)])
            real_ids[tokenizer.token_to_id(content)] = number
        return tokenizer, real_ids, any_of(self._escaped)


def _bare(definition: str) -> Tokenizer:
    """Returns a copy that adds, cuts and trims nothing, so that its offsets cover the text."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    return tokenizer


def _token_range(encoding: Encoding, start: int, stop: int) -> tuple[int, int]:
    """Returns the tokens that overlap these characters. One across the border counts, or a character would be lost."""
    first, last = encoding.char_to_token(start), encoding.char_to_token(stop - 1)
    if first is not None and last is not None:
        while (chars := encoding.token_to_chars(last + 1)) and chars[0] < stop:  # the rest of its bytes
            last += 1
        return first, last + 1
    overlapping = [index for index, (left, right) in enumerate(encoding.offsets) if left < stop and right > start]
    return (overlapping[0], overlapping[-1] + 1) if overlapping else (0, 0)


class WordCache:
    """Tokenises word by word from a cache, since a tokenizer spends most of its time on words that it has seen before.

    A byte-level tokenizer cuts before " word" whatever surrounds it, so the tokens of a text are those of its words.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, bytes] = {}  # of each word after a space

    def suits(self) -> bool:
        tokenizer = self._tokenizer
        steps = tokenizer.pre_tokenizer
        steps = list(steps) if isinstance(steps, pre_tokenizers.Sequence) else [steps]  # type: ignore[call-overload]
        added = tokenizer.get_added_tokens_decoder().values()
        expected = tokenizer.encode(_TRIAL, add_special_tokens=False).ids
        return (
            any(isinstance(step, pre_tokenizers.ByteLevel) and not step.add_prefix_space for step in steps)
            and any(isinstance(step, pre_tokenizers.Split) or getattr(step, "use_regex", False) for step in steps)
            and isinstance(tokenizer.normalizer, normalizers.NFC | None)
            and not any(each.lstrip or each.rstrip or each.single_word for each in added)
            and not any(" " in each.content and not each.content.isspace() for each in added)
            and self.tokenize([Passage(_TRIAL, [])])[0][0].tolist() == expected
        )

    def tokenize(self, passages: Sequence[Passage]) -> list[tuple[NDArray[np.int32], list[Span]]]:
        """Returns each text's ids, and the tokens that overlap each of its spans of characters."""
        if len(self._ids) > _MAX_WORDS:
            self._ids.clear()
        cache, rows = self._ids, [_CUT.split(passage.text) for passage in passages]
        edges = [_edges(words, passage.spans) for words, passage in zip(rows, passages, strict=True)]
        new = set().union(*(words[1:] for words in rows)).difference(cache)
        # Words in which a span begins or ends need their offsets too.
        pieces = {f" {word}" for word in new} | {words[0] for words in rows}
        pieces.update(piece for row in edges for _, piece, _ in row)
        encodings = dict(zip(pieces, self._tokenizer.encode_batch(list(pieces), add_special_tokens=False), strict=True))
        cache.update((word, _packed(encodings[f" {word}"])) for word in new)
        results = []
        for words, row in zip(rows, edges, strict=True):
            ids = [_packed(encodings[words[0]]), *map(cache.__getitem__, words[1:])]
            before = [0, *itertools.accumulate(map(len, ids))]
            # A token that has only a part of a span's first or last character is inside the span.
            starts = [
                before[word] // 4 + sum(right <= at for _, right in encodings[piece].offsets)
                for word, piece, at in row[::2]
            ]
            stops = [
                before[word] // 4 + sum(left <= at for left, _ in encodings[piece].offsets)
                for word, piece, at in row[1::2]
            ]
            ranges = list(zip(starts, stops, strict=True))
            results.append((np.frombuffer(bytearray().join(ids), np.int32), ranges))
        for word in new:
            if len(word) > _LONGEST_WORD:
                del cache[word]
        return results


def _packed(encoding: Encoding) -> bytes:
    return np.array(encoding.ids, np.int32).tobytes()


def _edges(words: list[str], spans: Sequence[Span]) -> list[tuple[int, str, int]]:
    """Locates each span's first and last character: its word's number, that word with its space, and its offset."""
    letters, edges = list(itertools.accumulate(map(len, words))), []
    for place in (place for start, stop in spans for place in (start, stop - 1)):
        word = bisect.bisect_right(range(len(words) - 1), place, key=lambda index: letters[index] + index)
        start = letters[word - 1] + word - 1 if word else 0
        edges.append((word, f" {words[word]}" if word else words[0], place - start))
    return edges
