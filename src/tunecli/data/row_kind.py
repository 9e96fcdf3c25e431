"""Defines how a task reads rows: a row kind has the roles that a method needs, and an encoder makes their tokens."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tunecli.data.examples import Example, InputSequence, Tokens, TokenSequence
from tunecli.data.layouts.names import list_names
from tunecli.data.rows import Record, Row, UnclearColumns, UnusableRow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tunecli.config.schema import DataSettings
    from tunecli.data.dataset.splits import Splits
    from tunecli.data.dataset.store import ExampleSet
    from tunecli.data.layouts.layout import FileLayout, Layout
    from tunecli.data.rows import Label, Sample
    from tunecli.data.tokenize.catalog import PictureCatalog
    from tunecli.data.tokenize.vocabulary import Passage
    from tunecli.tasks.registry import Task


class RowKind:
    """Says what a method needs of a row. Each task's kinds set these attributes and override what they must."""

    name = ""
    task: Task
    layouts: tuple[Layout, ...]  # the first that fits a row reads it
    needed_roles: tuple[str, ...]  # those that a guess must find a column for
    description = ""  # of those roles, for a message
    role_aliases: ClassVar[Mapping[str, str]] = {}  # other names for roles in data.columns
    has_targets = True  # whether its sequences have tokens to predict, or are read whole
    has_sides = False  # whether a row is a chosen and a rejected answer
    has_pictures = False  # whether a row is a picture, which is never cut to a length
    takes_pictures = False  # whether its texts may have pictures in them
    label_is_number = False
    keeps_columns = False  # whether an example carries the row's unused columns
    kept_roles: tuple[str, ...] = ()  # whose columns it carries too
    sequence_names: tuple[str, ...] = ()  # for `check`; the last also stands for any further ones
    sample: tuple[str, str] | None = None  # for `init`: a file in samples/, and what its rows hold
    batch_size = 8, "examples per optimizer step; memory is planned apart from this"  # for `init`
    options: Mapping[str, Any] = {}  # those of the method that change how a row is read

    def with_options(self, **options: Any) -> Self:
        kind = copy.copy(self)
        kind.options = options
        return kind

    @property
    def has_open_options(self) -> bool:
        return False

    def settled_by(self, data: DataSettings) -> RowKind:
        """Returns the kind with its open options as the training rows decide them."""
        return self

    @property
    def roles(self) -> list[str]:
        """Returns the roles that data.columns may name."""
        roles = dict.fromkeys(role for layout in self.layouts for role in (*layout.needs, *layout.takes))
        return [*roles, *["images"] * self.takes_pictures]

    def check_layout(self, rows: Sequence[Row], layout: FileLayout, columns: Mapping[str, str]) -> None:
        """Refuses a file that fits a layout, but is probably meant for something else."""

    def unclear_columns(
        self, rows: Sequence[Row], layout: FileLayout, guess: dict[str, str], roles_fit: bool
    ) -> UnclearColumns:
        """Explains a file that fits no layout. `roles_fit` says that some layout has all the roles of data.columns."""
        message = f"{rows[0].source}: this method needs {self.description} in each row"
        message += f", and the file has {list_names(layout.found)}."
        if not (roles_fit and guess):
            return UnclearColumns(f"{message} Name them in data.columns.")
        return UnclearColumns.offering(message, guess)

    def render(self, encoder: Any, samples: Sequence[Sample], notes: set[str]) -> list[Passage]:
        """Returns a passage for each sequence of a row, from its task's encoder. Raises BadRow or UnusableRow."""
        raise NotImplementedError

    def details(self, record: Record, passages: Sequence[Passage]) -> dict[str, Any]:
        """Returns what is stored beside a row's tokens."""
        texts = (text for each in passages for text in (each.text[each.spans[0][0] :], each.second))
        return {} if self.has_targets else {"texts": [text for text in texts if text is not None]}

    def check_sequences(self, whole: list[TokenSequence], kept: list[TokenSequence], limit: int) -> None:
        """Raises UnusableRow if the `kept` part of a row, which may be the `whole`, has nothing to teach."""
        if not kept:
            raise UnusableRow(f"the prompt alone fills data.max_length ({limit})")

    def stored_sequence(self, ids: Tokens, trained: NDArray[Any], second: int, texts: Sequence[str]) -> TokenSequence:
        """Rebuilds a sequence from the token store."""
        return TokenSequence(ids, trained) if self.has_targets else InputSequence(ids, trained, second)

    def complete(self, example: Example, examples: ExampleSet) -> Example:
        """Adds to an example what it needs from the other rows of its set."""
        return example

    def has_expected_answer(self, label: Label) -> bool:
        return True

    def describe_label(self, label: Any) -> str:
        return f"label {label}"

    def label_counts(self, examples: ExampleSet) -> dict[str, int] | None:
        """Counts the rows of each label, the most frequent first."""
        return None

    def warnings(self, splits: Splits) -> Iterator[str]:
        return iter(())


class RowEncoder(ABC):
    """Turns a row's passages into a model's inputs."""

    pictures: PictureCatalog | None = None  # for a model that takes pictures in its prompts

    @property
    def end_of_turn_ids(self) -> list[int]:
        return []

    @property
    def saved_template(self) -> Any:
        return None

    @abstractmethod
    def fingerprint(self) -> str:
        """Covers everything that decides the tokens."""

    def with_system(self, system: str | None) -> Self:
        """Returns the encoder with another system prompt for rows that have none, if it has a use for one."""
        return self

    @abstractmethod
    def tokenize(self, passages: Sequence[Passage]) -> list[TokenSequence]:
        """Tokenises passages without truncating them. It may run in a thread of its own."""

    def shorten(self, passage: Passage, sequence: TokenSequence, limit: int) -> TokenSequence:
        return sequence.truncated(limit)

    @abstractmethod
    def decode(self, sequence: TokenSequence) -> str:
        """Returns what the model sees, for a person to read."""
