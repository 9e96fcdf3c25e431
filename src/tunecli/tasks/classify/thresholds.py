"""Chooses and applies the probabilities from which a multi-label classifier gives its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit
from torch import Tensor

from tunecli.evaluation.intervals import Numbers, ratio

DEFAULT_THRESHOLD = 0.5

_STEP = 0.05
_CANDIDATES = _STEP * np.arange(-200, 101)  # logits
_SMOOTHING = 0.5  # in logits
_SHRINKAGE = 30  # rows with a label, at which its own best threshold counts as much as the shared one


def reaches_threshold(logits: Tensor, thresholds: Sequence[float]) -> Tensor:
    return logits.sigmoid().double() >= torch.tensor(thresholds, dtype=torch.float64)


def choose_thresholds(logits: NDArray[Any], applies: NDArray[np.bool_]) -> tuple[float, ...]:
    """Returns each label's threshold, from [rows, labels] of logits and of whether the label applies.

    A label's own best threshold overfits few rows, so it is shrunk towards the one that is best for micro F1.
    """
    positives = applies.sum(0)
    hits, given = _reached(np.where(applies, logits, -np.inf)), _reached(logits)
    shared = _best(hits.sum(0), given.sum(0), positives.sum())
    own = np.array([_best(*each) for each in zip(hits, given, positives, strict=True)])
    chosen = shared + (own - shared) * positives / (positives + _SHRINKAGE)
    return tuple(float(f"{each:.3g}") for each in expit(chosen))


def _reached(logits: NDArray[Any]) -> Numbers:
    """Returns [labels, candidates]: how many rows reach each. Smoothing keeps a single row from deciding."""
    counts = [len(column) - np.searchsorted(column, _CANDIDATES) for column in np.sort(logits, axis=0).T]
    return gaussian_filter1d(np.array(counts, np.float64), _SMOOTHING / _STEP, mode="nearest")


def _best(hits: Numbers, given: Numbers, positives: int) -> float:
    """Returns the candidate with the best F1, and of equally good ones the nearest to a probability of 0.5."""
    f1 = ratio(2 * hits, given + positives)
    return float(min(_CANDIDATES[f1 >= f1.max() - 1e-9], key=abs))
