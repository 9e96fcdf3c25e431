"""What turns a row's samples into a model's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tunecli.data.examples import TokenSequence
from tunecli.data.records import Sample
from tunecli.data.vocabulary import Passage


class RowEncoder(ABC):
    @abstractmethod
    def fingerprint(self) -> str:
        """Covers everything that decides the tokens."""

    @abstractmethod
    def render(self, samples: Sequence[Sample], kind: str, notes: set[str]) -> list[Passage]:
        """A passage for each sequence of the row. Raises BadRow or UnusableRow."""

    @abstractmethod
    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        """At any length. It may run in a thread of its own."""

    def shorten(self, passage: Passage, sequence: TokenSequence, limit: int) -> TokenSequence:
        return sequence.truncated(limit)

    @abstractmethod
    def decode(self, sequence: TokenSequence) -> str:
        """What the model sees, for a person to read."""
