"""Compares base and tuned on the same rows: each metric's change, its paired bootstrap interval, and a verdict."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tunecli.methods.base import HIGHER

Numbers = NDArray[np.float64]

BETTER, WORSE, UNDECIDED = "better", "worse", "too few rows to tell"
# Five rows that all fall the same way do so by chance one time in 16, so no fewer can settle anything at 95%.
FEWEST_CHANGED_ROWS = 6

_RESAMPLES = 2000
_NUMBERS_AT_ONCE = 2**19
_Z = 1.959964


@dataclass(frozen=True)
class MetricStats:
    """Holds one model's metrics in a form that can be resampled: numbers for each row, and a function of their sums."""

    rows: Numbers | csr_array  # [rows, numbers]; sparse where there are numbers for each of many labels
    compute: Callable[[Numbers], Mapping[str, Numbers]]  # from [samples, numbers] to [samples] by name
    direction: Callable[[str], int] = lambda name: HIGHER  # or LOWER, or 0 for a metric with no better side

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


def mean_of(name: str, values: Sequence[float | None], direction: int = HIGHER) -> MetricStats:
    """Returns the mean of a score, over the rows that have it."""
    rows = np.array([(value or 0, value is not None) for value in values], np.float64)
    return MetricStats(rows, lambda sums: {name: ratio(sums[:, 0], sums[:, 1])}, lambda _: direction)


def ratio(amounts: Numbers, counts: Numbers) -> Numbers:
    """Divides, and gives 0 where nothing was counted."""
    return np.divide(amounts, counts, out=np.zeros_like(amounts), where=counts != 0)


@np.errstate(invalid="ignore", over="ignore")  # a run that diverged has metrics that aren't finite
def compare(base: MetricStats, tuned: MetricStats, seed: int) -> dict[str, dict[str, Any]]:
    count, before, after = base.rows.shape[0], base.compute(base.totals), tuned.compute(tuned.totals)
    swapped = base.with_each_added(tuned.rows - base.rows)  # with one row at a time taken from the tuned model
    left_out = [side.with_each_added(-side.rows) if count > 1 else before for side in (base, tuned)]
    samples = [
        (base.compute(weights @ base.rows), tuned.compute(weights @ tuned.rows)) for weights in _resamples(count, seed)
    ]
    metrics = {}
    for name in before:
        old, new = float(before[name][0]), float(after[name][0])
        olds, news = (np.concatenate([sample[side][name] for sample in samples]) for side in (0, 1))
        direction = base.direction(name)
        interval = _interval(new - old, news - olds, left_out[1][name] - left_out[0][name])
        if interval and direction > 0 and all(0 <= side.min() <= side.max() <= 1 for side in (olds, news)):
            interval = np.clip(interval, -1, 1).tolist()  # a share can move no further
        if not direction:
            verdict = None
        elif math.isfinite(old) and not math.isfinite(new):
            verdict = WORSE
        else:
            verdict = _verdict(interval, direction, np.count_nonzero(swapped[name] != old))
        metrics[name] = {"base": old, "tuned": new, "change_ci95": interval, "verdict": verdict, "examples": count}
    return metrics


def _verdict(interval: list[float] | None, direction: int, changed_rows: Any) -> str:
    if interval is None or changed_rows < FEWEST_CHANGED_ROWS:
        return UNDECIDED
    worst, best = sorted(direction * end for end in interval)
    return BETTER if worst > 0 else WORSE if best < 0 else UNDECIDED


def _resamples(count: int, seed: int) -> Iterator[Numbers]:
    """Yields how often each row was drawn, in blocks of [resamples, rows]."""
    rng, at_once = np.random.default_rng(seed), max(1, _NUMBERS_AT_ONCE // count)
    for start in range(0, _RESAMPLES, at_once):
        size = min(at_once, _RESAMPLES - start)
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
