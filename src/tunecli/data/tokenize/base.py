"""What turns a row's samples into a model's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from tunecli.data.examples import TokenSequence
from tunecli.data.tokenize.vocabulary import Passage


class RowEncoder(ABC):
    @abstractmethod
    def fingerprint(self) -> str:
        """Covers everything that decides the tokens."""

    def with_system(self, system: str | None) -> Self:
        """Returns the encoder with another system prompt for rows that have none, if it has a use for one."""
        return self

    @abstractmethod
    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        """At any length. It may run in a thread of its own."""

    def shorten(self, passage: Passage, sequence: TokenSequence, limit: int) -> TokenSequence:
        return sequence.truncated(limit)

    @abstractmethod
    def decode(self, sequence: TokenSequence) -> str:
        """What the model sees, for a person to read."""
