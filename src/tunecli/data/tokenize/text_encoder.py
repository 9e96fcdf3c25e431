"""Encodes the texts that a classifier or an embedding model reads whole."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tunecli.data.examples import InputSequence, TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.data.tokenize.vocabulary import Passage


@dataclass(frozen=True)
class TextFormat:
    """Describes what a sentence-embedding model does to a text before its tokenizer."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # by its name
    pools_prompt: bool = True
    lower_case: bool = False

    def prompt(self, *names: str) -> str:
        """Returns the first of these that it has, or else its default."""
        return next((self.prompts[name] for name in (*names, self.default_prompt or "") if self.prompts.get(name)), "")


class TextEncoder(RowEncoder):
    def __init__(self, tokenizer: Any, text_format: TextFormat) -> None:
        self._tokenizer, self.format = tokenizer, text_format
        # Copies, since a tokenizer's limit is state, and `tokenize` runs beside `shorten`.
        self._whole, self._cutting = (Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) for _ in range(2))
        for each in (self._whole, self._cutting):
            each.no_padding()
            each.no_truncation()
        self._has_segments = "token_type_ids" in tokenizer.model_input_names

    def fingerprint(self) -> str:
        settings = json.dumps([vars(self.format), self._has_segments, self._tokenizer.truncation_side])
        return hashlib.sha256((self._whole.to_str() + settings).encode()).hexdigest()

    @property
    def separates_pairs(self) -> bool:
        return bool(self._whole.num_special_tokens_to_add(True))

    def passage(self, text: str, second: str | None = None, prompt: str | None = None) -> Passage:
        prompt = self.format.prompt() if prompt is None else prompt
        return Passage(prompt + text, [(len(prompt), len(prompt + text))], second=second)

    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        encodings = self._whole.encode_batch(list(map(self._spelled, passages)))
        return list(map(self._sequence, passages, encodings))

    def shorten(self, passage: Passage, sequence: TokenSequence, limit: int) -> TokenSequence:
        """Truncates a text but keeps its closing tokens. Of a pair, the longer text is cut first."""
        room = max(limit, self._whole.num_special_tokens_to_add(passage.second is not None) + 1)
        self._cutting.enable_truncation(room, direction=self._tokenizer.truncation_side)
        return self._sequence(passage, self._cutting.encode_batch([self._spelled(passage)])[0])

    def decode(self, sequence: TokenSequence) -> str:
        return self._whole.decode(sequence.ids.tolist(), skip_special_tokens=False)

    def _spelled(self, passage: Passage) -> str | tuple[str, str]:
        spell = str.lower if self.format.lower_case else str
        return spell(passage.text) if passage.second is None else (spell(passage.text), spell(passage.second))

    def _sequence(self, passage: Passage, encoding: Any) -> TokenSequence:
        pooled = np.ones(len(encoding), np.bool_)
        if not self.format.pools_prompt and (prompt := passage.text[: passage.spans[0][0]]):
            alone = self._whole.encode(prompt)
            pooled[: min(len(alone) - alone.special_tokens_mask[-1], len(pooled) - 1)] = False
        second = encoding.type_ids.index(1) if self._has_segments and 1 in encoding.type_ids else 0
        return InputSequence(np.array(encoding.ids, np.int32), pooled, second)
