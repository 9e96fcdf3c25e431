"""Splits the data into the training and held-out sets."""

from dataclasses import dataclass

import numpy as np

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.cache import load_tokens
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.layouts.names import spell_columns
from tunecli.data.row_kind import RowEncoder, RowKind
from tunecli.errors import UserError
from tunecli.events import Events

_AUTO_SHARE, _AUTO_MAX, _AUTO_FROM = 0.05, 500, 100
_AUTO_LARGEST_SHARE = 0.2  # when even the rarest prompt has more rows than _AUTO_SHARE
_SPLIT, _LIMIT = 1, 2  # separate random streams


@dataclass(frozen=True)
class Splits:
    train: ExampleSet
    held_out: ExampleSet | None

    @property
    def kind(self) -> RowKind:
        return self.train.store.kind

    @property
    def sets(self) -> list[ExampleSet]:
        return [self.train] if self.held_out is None else [self.train, self.held_out]

    def fingerprints(self) -> dict[str, str | None]:
        return {"train": self.train.fingerprint(), "eval": self.held_out.fingerprint() if self.held_out else None}


def load_splits(settings: DataSettings, encoder: RowEncoder, kind: RowKind, seed: int, events: Events) -> Splits:
    train = ExampleSet.whole(load_tokens(settings.train, encoder, settings, kind, events))
    if settings.columns_guessed:
        events.warn(
            f"data.columns is a guess by `init`: {spell_columns(settings.columns)}. Check it, and then delete the line "
            "`columns_guessed: true` from the config."
        )
    held_out = None
    if isinstance(settings.eval, list):
        held_out = ExampleSet.whole(load_tokens(settings.eval, encoder, settings, kind, events))
    elif isinstance(settings.eval, float):
        train, held_out = split(train, max(1, round(settings.eval * len(train))), seed)
        if held_out is None:
            raise UserError(
                "data.eval can't split rows that all have the same prompt, or the parts of one text. "
                "Set it to a file, or to none."
            )
    elif settings.eval == "auto" and len(train) >= _AUTO_FROM:
        rest, drawn = split(train, min(round(_AUTO_SHARE * len(train)), _AUTO_MAX), seed)
        if drawn is not None and len(drawn) <= min(_AUTO_LARGEST_SHARE * len(train), _AUTO_MAX):
            train, held_out = rest, drawn
        else:
            events.warn(
                "No rows are held out: there are too few different prompts to keep each on one side. "
                "Set data.eval to a file, or to none."
            )
    return Splits(subsample(train, settings.limit, seed), held_out)


def split(examples: ExampleSet, count: int, seed: int) -> tuple[ExampleSet, ExampleSet | None]:
    """Holds out about `count` rows at random. Rows with the same prompt stay together, or the test would leak."""
    _, groups, sizes = np.unique(examples.column("prompt"), return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return examples, None
    chosen, room = [], min(count, len(examples) - 1)
    for group in np.random.default_rng([seed, _SPLIT]).permutation(len(sizes)):
        if sizes[group] <= room:
            chosen.append(group)
            room -= sizes[group]
        if not room:
            break
    is_held_out = np.isin(groups, chosen or [sizes.argmin()])
    return examples.subset(np.flatnonzero(~is_held_out)), examples.subset(np.flatnonzero(is_held_out))


def subsample(examples: ExampleSet, limit: int | None, seed: int) -> ExampleSet:
    if limit is None or limit >= len(examples):
        return examples
    return examples.subset(np.random.default_rng([seed, _LIMIT]).choice(len(examples), limit, replace=False))
