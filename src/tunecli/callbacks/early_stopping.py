"""Stops a run whose held-out metric no longer improves."""

from pydantic import Field

from tunecli.config import Section
from tunecli.events import Evaluation, RunStart, Stop
from tunecli.methods import lower_is_better


class EarlyStopping(Section):
    """Stops when the held-out figure has not improved for some evaluations in a row, and keeps the best weights."""

    patience: int = Field(3, gt=0)
    """How many evaluations without an improvement end the run."""
    min_delta: float = Field(0.0, ge=0)
    """A smaller gain than this is no improvement."""
    metric: str = "loss"
    """The held-out figure to watch. For a method with rewards, the default is `reward`."""

    _best: float | None = None
    _waited: int = 0

    def on_run_start(self, event: RunStart) -> Stop | None:
        """Replays a resumed run's evaluations, so that the count goes on where it was."""
        if "metric" not in self.model_fields_set:
            self.metric = event.main_metric
        return [None, *map(self.on_evaluation, event.evaluations)][-1]

    def on_evaluation(self, event: Evaluation) -> Stop | None:
        is_cost = (
            lower_is_better(self.metric) if event.lower_is_better is None else self.metric in event.lower_is_better
        )
        cost = event.metrics[self.metric] * (1 if is_cost else -1)
        if self._best is None or cost < self._best - self.min_delta:
            self._best, self._waited = cost, 0
            return None
        self._waited += 1
        if self._waited < self.patience:
            return None
        return Stop(f"the held-out {self.metric} did not improve in {self.patience} evaluation(s)")
