"""A method's measurements, ready to be resampled."""

import math
from collections.abc import Sequence

import numpy as np

from tunecli.evaluation.intervals import Numbers, Tally, ratio
from tunecli.methods import Method
from tunecli.models.objective import Measurement


def method_tallies(method: Method, *sides: Sequence[Measurement]) -> list[Tally]:
    """The figures of `scoring.summarise`, for each model that was measured."""
    amounts = list(dict.fromkeys(key for side in sides for each in side for key in each.amounts))
    counts = list(dict.fromkeys(count for _, count in amounts))

    def figures(sums: Numbers) -> dict[str, Numbers]:
        means: dict[str, Numbers] = {}
        for column, (name, count) in enumerate(amounts):
            means[name] = means.get(name, 0.0) + ratio(sums[:, column], sums[:, len(amounts) + counts.index(count)])
        if type(method).derive is Method.derive:
            return {"loss": means["loss"]} | means
        samples = np.stack(list(means.values()), axis=1).tolist()
        derived = [method.derive(dict(zip(means, sample, strict=True))) for sample in samples]
        return {
            "loss": means["loss"],
            **{name: np.array([each[name] for each in derived]) for name in derived[0]},
        } | means

    def numbers(each: Measurement) -> list[float]:
        return [*(each.amounts.get(key, 0) for key in amounts), *(each.counts.get(count, 0) for count in counts)]

    return [Tally(np.array(list(map(numbers, side)), np.float64), figures) for side in sides]


def row_loss(measurement: Measurement) -> float:
    """The loss of a step that held this example alone; NaN if it has none, as with a label that was never seen."""
    parts = [
        (amount, measurement.counts[count]) for (name, count), amount in measurement.amounts.items() if name == "loss"
    ]
    return sum(amount / count for amount, count in parts if count) if any(count for _, count in parts) else math.nan
