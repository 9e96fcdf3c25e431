"""Stops a run whose held-out figure no longer improves."""

from pydantic import Field

from tunecli.config import Section
from tunecli.errors import TunecliError, suggest
from tunecli.events import Evaluation, Stop
from tunecli.methods import lower_is_better


class EarlyStopping(Section):
    """Stops when the held-out figure has not improved for some evaluations in a row."""

    patience: int = Field(3, gt=0)
    """How many evaluations without an improvement end the run."""
    min_delta: float = Field(0.0, ge=0)
    """A smaller gain than this is no improvement."""
    metric: str = "loss"
    """The held-out figure to watch."""

    _best: float | None = None
    _waited: int = 0

    def on_evaluation(self, event: Evaluation) -> Stop | None:
        if self.metric not in event.metrics:
            raise TunecliError(f"early-stopping: there is no '{self.metric}'. {suggest(self.metric, event.metrics)}")
        cost = event.metrics[self.metric] * (1 if lower_is_better(self.metric) else -1)
        if self._best is None or cost < self._best - self.min_delta:
            self._best, self._waited = cost, 0
            return None
        self._waited += 1
        if self._waited < self.patience:
            return None
        return Stop(f"the held-out {self.metric} did not improve in {self.patience} evaluation(s)")
