"""Text with trained spans to tokens."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Encoding, Tokenizer

from tunecli.data.examples import TokenSequence
from tunecli.data.tokenize.words import WordMemo

# Unicode noncharacters, set aside for a program's own use, bracket the id of a control token.
_OPEN, _CLOSE = "\ufdd0\ufdee\ufdd7\ufde3", "\ufdd1"
_STAND_IN = re.compile(f"{_OPEN}([0-9]{{1,9}}){_CLOSE}")
_MEMO_FROM = 64  # passages at once
_MANY_SPANS = 16


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    spans: list[tuple[int, int]]  # the characters to train
    templated: bool = True  # a template writes its own BOS; other text gets the tokenizer's
    second: str | None = None  # of a pair of texts that a classifier reads together
    repeats: bool = False  # it is one of many passages of a row, each of which starts much as the one before


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the tokens, the longest first. Without tokens it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


class Vocabulary:
    """A tokenizer that finds spans, and that can tell a template's control tokens from the same text in a row."""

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
        self._disarmed = set(self.special)

    def disarm(self, text: str, tokens: re.Pattern[str]) -> str:
        """Hide these control tokens in a row's text from the template; `tokenize` spells them out as text."""
        while _OPEN in text:
            text = text.replace(_OPEN, "")
        return tokens.sub(self._stand_in, text)

    def protect(self, tokens: Iterable[str]) -> None:
        """Declare the tokens, beside the special ones, that `disarm` may be asked to hide."""
        self._disarmed = self._disarmed.union(tokens)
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
        if len(passages) >= _MEMO_FROM and self._memo:
            found = self._memo.tokenize([each.text for each in passages], [each.spans for each in passages])
            sequences = [
                self._tokenize_disarmed(passage) if _OPEN in passage.text else self._marked(passage, *tokens)
                for passage, tokens in zip(passages, found, strict=True)
            ]
            # A tokenizer may split text by any pattern, so each batch is checked on a sample.
            if np.array_equal(sequences[0].ids, self.tokenize_plainly(passages[:1])[0].ids):
                return sequences
            self._memo = None
        return self.tokenize_plainly(passages)

    def tokenize_plainly(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        encodings = self._tokenizer.encode_batch([passage.text for passage in passages], add_special_tokens=False)
        return [
            self._tokenize_disarmed(passage)
            if _OPEN in passage.text
            else self._sequence(passage, encoding, encoding.ids)
            for passage, encoding in zip(passages, encodings, strict=True)
        ]

    def tokenize_context(self, passage: Passage) -> TokenSequence:
        """The tokens before the last span. White space that would join the answer's first token is left to it."""
        context = passage.text[: passage.spans[-1][0]]
        if not (context.strip() and context[-1].isspace()):
            return self.tokenize([Passage(context, [], passage.templated)])[0]
        span = (len(context.removesuffix(" ")), len(passage.text))
        (sequence,) = self.tokenize([Passage(passage.text, [span], passage.templated)])
        return sequence.truncated(int(sequence.trained.argmax()))

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(number) for number in ids], skip_special_tokens=False)

    def _stand_in(self, match: re.Match[str]) -> str:
        return f"{_OPEN}{self.added[match[0]]}{_CLOSE}"

    def _sequence(self, passage: Passage, encoding: Encoding, ids: list[int]) -> TokenSequence:
        if len(passage.spans) > _MANY_SPANS:  # the tokenizer's own look-up reads from the start each time
            (starts, stops), (lefts, rights) = np.array(passage.spans).T, np.array(encoding.offsets).T
            ranges = list(zip(rights.searchsorted(starts, "right"), lefts.searchsorted(stops), strict=True))
        else:
            ranges = [_token_range(encoding, start, stop) for start, stop in passage.spans]
        return self._marked(passage, np.array(ids, np.int32), ranges)

    def _marked(self, passage: Passage, ids: NDArray[np.int32], ranges: list[tuple[int, int]]) -> TokenSequence:
        shift = 0
        if not passage.templated and ids[: len(self._opening)].tolist() != self._opening:
            ids, shift = np.concatenate([self._opening, ids], dtype=np.int32), len(self._opening)
        trained = np.zeros(len(ids), np.bool_)
        for first, last in ranges:
            trained[max(1, shift + first) : shift + last] = True
        return TokenSequence(ids, trained)

    @cached_property
    def _memo(self) -> WordMemo | None:
        memo = WordMemo(self._tokenizer)
        return memo if memo.suits() else None

    def _tokenize_disarmed(self, passage: Passage) -> TokenSequence:
        """Swap the two kinds, and use a tokenizer to which only the stand-ins are control tokens."""
        tokenizer, real_ids, genuine = self._swapped
        edges = [0, *(edge for span in passage.spans for edge in span), len(passage.text)]
        text, new_edges = "", []
        for start, stop in itertools.pairwise(edges):
            pieces = _STAND_IN.split(passage.text[start:stop])
            pieces[::2] = [genuine.sub(self._stand_in, piece) for piece in pieces[::2]]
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
            content = f"{_OPEN}{number}{_CLOSE}" if token.content in self._disarmed else token.content
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            tokenizer.add_tokens([AddedToken(content, **flags)])
            real_ids[tokenizer.token_to_id(content)] = number
        return tokenizer, real_ids, any_of(self._disarmed)


def _bare(definition: str) -> Tokenizer:
    """A copy that adds, cuts and trims nothing, so that its offsets cover the text."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    return tokenizer


def _token_range(encoding: Encoding, start: int, stop: int) -> tuple[int, int]:
    """The tokens that overlap these characters. One across the border counts, or a character would be lost."""
    first, last = encoding.char_to_token(start), encoding.char_to_token(stop - 1)
    if first is not None and last is not None:
        while (chars := encoding.token_to_chars(last + 1)) and chars[0] < stop:  # the rest of its bytes
            last += 1
        return first, last + 1
    overlapping = [index for index, (left, right) in enumerate(encoding.offsets) if left < stop and right > start]
    return (overlapping[0], overlapping[-1] + 1) if overlapping else (0, 0)
