"""A method's figures over a whole set."""

from collections.abc import Sequence

from tunecli.data.store import ExampleSet
from tunecli.events import Events, Progress
from tunecli.methods import Method
from tunecli.models.objective import Measurement, Objective, References, means

_EXAMPLES_AT_ONCE = 64


def measure_set(
    objective: Objective, examples: ExampleSet, references: References, events: Events, task: str = "Evaluating"
) -> list[Measurement]:
    """One measurement for each example, in the set's order."""
    measurements: list[Measurement] = []
    at_once = _EXAMPLES_AT_ONCE * objective.processes.size
    for start in range(0, len(examples), at_once):
        events.emit(Progress(task, start, len(examples)))
        indices = range(start, min(start + at_once, len(examples)))
        measurements += objective.evaluate([examples[index] for index in indices], references)
    events.emit(Progress(task, len(examples), len(examples)))
    return sorted(measurements, key=lambda measurement: measurement.index)


def summarise(method: Method, measurements: Sequence[Measurement]) -> dict[str, float]:
    figures = means(measurements)
    return {"loss": figures["loss"], **method.derive(figures), **figures}
