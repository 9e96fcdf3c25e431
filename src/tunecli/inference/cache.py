"""Decides which slots of the pool hold which rows' tokens, and finds the starts that are there already."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from tunecli.data.examples import Tokens
from tunecli.kernels.cached_attention import Pool
from tunecli.kernels.forest import Indices, common_prefix

SPARE_SLOT = 0  # takes what padding writes
_MOST_FINISHED = 16


@dataclass(eq=False)
class CachedRow:
    ids: Tokens  # of as many of its slots as others may share
    slots: Indices
    offset: int = 0  # of its rotary positions: under M-RoPE, a picture takes up fewer than it has tokens


class PrefixCache:
    def __init__(self, kept_tokens: int) -> None:
        """Finished rows stay, for later prompts that start alike: the last one, and others up to `kept_tokens`."""
        self.pool, self._kept_tokens = Pool(), kept_tokens
        self._users = np.ones(SPARE_SLOT + 1, np.int32)  # of each slot
        self._running_users = self._users * 0
        self._running: list[CachedRow] = []
        self._finished: deque[CachedRow] = deque()

    @property
    def used(self) -> int:
        """Counts the slots of the rows that run."""
        return int(np.count_nonzero(self._running_users))

    def find(self, prompt: Tokens) -> CachedRow:
        """Returns the longest start of the prompt that is there, and that has all of its row's pictures."""
        best = CachedRow(prompt[:0], np.empty(0, np.int64))
        for row in (*self._running, *self._finished):
            if (shared := common_prefix(row.ids, prompt)) > len(best.ids) and row.ids[shared:].min(initial=0) >= 0:
                best = CachedRow(prompt[:shared], row.slots[:shared], row.offset)
        return best

    def in_use(self, prompt: Tokens) -> int:
        """Counts the prompt's first tokens that running rows hold already."""
        return int(np.count_nonzero(self._running_users[self.find(prompt).slots]))

    def free_slots(self, count: int) -> Indices:
        """Returns slots that stay free until a row takes them."""
        if (missing := count - len(self._users) + np.count_nonzero(self._users)) > 0:
            more = 0, max(int(missing), len(self._users) // 2)
            self._users, self._running_users = np.pad(self._users, more), np.pad(self._running_users, more)
            self.pool.size = len(self._users)
        return np.flatnonzero(self._users == 0)[:count]

    def add(self, row: CachedRow) -> None:
        self._users[row.slots] += 1
        self._running_users[row.slots] += 1
        self._running.append(row)

    def extend(self, rows: list[CachedRow]) -> None:
        """Gives each row a slot for one more token."""
        slots = self.free_slots(len(rows))
        self._users[slots] = self._running_users[slots] = 1
        for row, slot in zip(rows, slots, strict=True):
            row.slots = np.append(row.slots, slot)

    def finish(self, row: CachedRow, ids: Tokens) -> None:
        row.ids = ids[: len(row.slots)]
        self._running_users[row.slots] -= 1
        self._running.remove(row)
        self._finished.append(row)
        while len(kept := self._finished) > 1 and (
            len(kept) > _MOST_FINISHED or sum(len(each.slots) for each in kept) > self._kept_tokens
        ):
            self._users[kept.popleft().slots] -= 1
