"""Compares two models on the same rows: each metric's change, its paired bootstrap interval, and a verdict."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tunecli.methods.base import HIGHER

Numbers = NDArray[np.float64]

BETTER, WORSE, UNDECIDED = "better", "worse", "too few rows to tell"
# Five rows that all fall the same way do so by chance one time in 16, so no fewer can settle anything at 95%.
FEWEST_CHANGED_ROWS = 6
EQUAL, UNCLEAR = "no difference", "no clear difference"
_PLENTY_IF_EQUAL, _PLENTY = 30, 100  # prompts

_RESAMPLES = 2000
_NUMBERS_AT_ONCE = 2**19
_Z = 1.959964


@dataclass(frozen=True)
class MetricStats:
    """Holds one model's metrics in a form that can be resampled: numbers for each row, and a function of their sums."""

    rows: Numbers | csr_array  # [rows, numbers]; sparse where there are numbers for each of many labels
    compute: Callable[[Numbers], Mapping[str, Numbers]]  # from [samples, numbers] to [samples] by name
    direction: Callable[[str], int] = lambda name: HIGHER  # or LOWER, or 0 for a metric with no better side
    examples: int | None = None  # how many rows it covers, once each of its own stands for a prompt

    @property
    def totals(self) -> Numbers:
        return self.rows.sum(0)[None]

    @property
    def names(self) -> list[str]:
        return list(self.compute(self.totals))

    def with_each_added(self, changes: Numbers | csr_array) -> Mapping[str, Numbers]:
        """Returns the metrics of the totals plus each row of `changes` in turn."""
        changes, totals, size = csr_array(changes), self.totals, max(1, _NUMBERS_AT_ONCE // changes.shape[1])
        starts = range(0, changes.shape[0], size)
        parts = [self.compute(totals + changes[start : start + size].toarray()) for start in starts]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class CorpusStats:
    """Holds a metric that is no function of sums, such as a rank correlation. Each resample computes it anew."""

    name: str
    items: Sequence[Sequence[Any]]  # for each row or prompt, what the function reads of it
    function: Callable[[list[Any]], float]
    sign: int = HIGHER
    resamples: int = 1000
    examples: int | None = None

    @property
    def names(self) -> list[str]:
        return [self.name]

    def direction(self, name: str) -> int:
        return self.sign

    def value(self, weights: Numbers) -> float:
        drawn = np.repeat(np.arange(len(weights)), weights.astype(int)).tolist()
        return self.function([item for place in drawn for item in self.items[place]])


Stats = MetricStats | CorpusStats


def by_prompt(stats: Stats, prompts: NDArray[np.int64]) -> Stats:
    """Joins the rows of each prompt, which are one piece of evidence. `prompts` numbers each row's."""
    if stats.examples is not None:
        return stats
    if isinstance(stats, CorpusStats):
        items: list[list[Any]] = [[] for _ in range(prompts.max() + 1)]
        for prompt, own in zip(prompts, stats.items, strict=True):
            items[prompt] += own
        return replace(stats, items=items, examples=len(prompts))
    members = csr_array((np.ones(len(prompts)), (prompts, np.arange(len(prompts)))))
    return replace(stats, rows=members @ stats.rows, examples=len(prompts))


def size_of(stats: Stats) -> int:
    return len(stats.items) if isinstance(stats, CorpusStats) else stats.rows.shape[0]


def mean_of(name: str, values: Sequence[float | None], direction: int = HIGHER) -> MetricStats:
    """Returns the mean of a score, over the rows that have it."""
    rows = np.array([(value or 0, value is not None) for value in values], np.float64)
    return MetricStats(rows, lambda sums: {name: ratio(sums[:, 0], sums[:, 1])}, lambda _: direction)


def ratio(amounts: Numbers, counts: Numbers) -> Numbers:
    """Divides, and gives 0 where nothing was counted."""
    return np.divide(amounts, counts, out=np.zeros_like(amounts), where=counts != 0)


@np.errstate(invalid="ignore", over="ignore")  # a run that diverged has metrics that aren't finite
def compare(base: Any, tuned: Any, seed: int) -> dict[str, dict[str, Any]]:
    """Compares the metrics that two `Stats` of one kind both have."""
    count, metrics = size_of(base), {}
    resample = _resample_corpus if isinstance(base, CorpusStats) else _resample_sums
    for name, old, new, olds, news, left_out, changed in resample(base, tuned, seed):
        direction, interval = base.direction(name), _interval(new - old, news - olds, left_out)
        if interval and direction > 0 and all(0 <= side.min() <= side.max() <= 1 for side in (olds, news)):
            interval = np.clip(interval, -1, 1).tolist()  # a share can move no further
        if not direction:
            verdict = None
        elif math.isfinite(old) and not math.isfinite(new):
            verdict = WORSE
        else:
            verdict = _verdict(interval, direction, changed)
        metrics[name] = {"base": old, "tuned": new, "change_ci95": interval, "verdict": verdict}
        metrics[name] |= {"examples": base.examples or count, "prompts": count}
        metrics[name] |= {"finding": _without_verdict(old, new, count) if verdict == UNDECIDED else verdict}
    return metrics


Resampled = tuple[str, float, float, Numbers, Numbers, Numbers, int]


def _resample_sums(base: MetricStats, tuned: MetricStats, seed: int) -> Iterator[Resampled]:
    """Yields each metric's name, two values and resamples, its change without each row, and the rows that differ."""
    count, before, after = size_of(base), base.compute(base.totals), tuned.compute(tuned.totals)
    if is_alike := base.rows.shape == tuned.rows.shape:
        swapped = base.with_each_added(tuned.rows - base.rows)  # with one row at a time taken from the tuned model
    else:
        alone = [replace(side, rows=side.rows * 0).with_each_added(side.rows) for side in (base, tuned)]
    left_out = [side.with_each_added(-side.rows) for side in (base, tuned)] if count > 1 else [before, after]
    samples = [
        (base.compute(weights @ base.rows), tuned.compute(weights @ tuned.rows))
        for weights in _resamples(count, seed, _RESAMPLES)
    ]
    for name in (name for name in before if name in after):
        old, new = float(before[name][0]), float(after[name][0])
        olds, news = (np.concatenate([sample[side][name] for sample in samples]) for side in (0, 1))
        changed = swapped[name] != old if is_alike else alone[0][name] != alone[1][name]
        yield name, old, new, olds, news, left_out[1][name] - left_out[0][name], int(changed.sum())


def _resample_corpus(base: CorpusStats, tuned: CorpusStats, seed: int) -> Iterator[Resampled]:
    count = size_of(base)
    drawn = [np.ones(count), *(weights for block in _resamples(count, seed, base.resamples) for weights in block)]
    olds, news = (np.array([side.value(weights) for weights in drawn]) for side in (base, tuned))
    changed = sum(ours != theirs for ours, theirs in zip(base.items, tuned.items, strict=True))
    yield base.name, float(olds[0]), float(news[0]), olds[1:], news[1:], np.zeros(count), changed


def _without_verdict(old: float, new: float, prompts: int) -> str:
    if prompts >= _PLENTY_IF_EQUAL and math.isclose(old, new, rel_tol=1e-6):
        return EQUAL
    return UNCLEAR if prompts >= _PLENTY else UNDECIDED


def _verdict(interval: list[float] | None, direction: int, changed_rows: Any) -> str:
    if interval is None or changed_rows < FEWEST_CHANGED_ROWS:
        return UNDECIDED
    worst, best = sorted(direction * end for end in interval)
    return BETTER if worst > 0 else WORSE if best < 0 else UNDECIDED


def _resamples(count: int, seed: int, resamples: int) -> Iterator[Numbers]:
    """Yields how often each row was drawn, in blocks of [resamples, rows]."""
    rng, at_once = np.random.default_rng(seed), max(1, _NUMBERS_AT_ONCE // count)
    for start in range(0, resamples, at_once):
        size = min(at_once, resamples - start)
        drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        yield np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count).astype(np.float64)


def _interval(change: float, resampled: Numbers, left_out: Numbers) -> list[float] | None:
    """Returns percentiles stretched to the jackknife's spread and Student's t: alone, they are too narrow on few rows.

    `left_out` is the change without each row in turn, which shows it when a few long rows carry a ratio.
    """
    if (count := len(left_out)) < 2:
        return None
    low, middle, high = np.quantile(resampled, [0.025, 0.5, 0.975]).tolist()
    jackknife, spread = math.sqrt(count - 1) * float(left_out.std()), float(resampled.std())
    stretch = _t_quantile(count - 1) / _Z * max(1.0, jackknife / spread if spread else 1.0)
    return [change + stretch * (low - middle), change + stretch * (high - middle)]


def _t_quantile(freedom: int) -> float:
    """Returns the 97.5% quantile by the Cornish-Fisher series, which is within 1% from 3 degrees of freedom on."""
    series = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    series += (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / (384 * freedom**3)
    return {1: 12.706, 2: 4.303}.get(freedom, series)
