"""The `mlflow` callback."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import field_validator

from tunecli.callbacks.trackers import Tracker, settings_of
from tunecli.config.schema import Text
from tunecli.events import RunStart

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED"}
_SECONDS_BETWEEN_WRITES = 5


class MLflow(Tracker):
    """Records the run in MLflow. See [Trackers](trackers.md)."""

    library = "mlflow"

    uri: Text = "sqlite:///mlflow.db"
    """A database or a tracking server. The default is a file in the working directory."""
    experiment: Text = "tunecli"
    """The experiment to add the run to. It is made if it doesn't exist."""

    _client: Any = None
    _run_id: str = ""
    _waiting: list[Any] = []
    _written_at: float = 0.0

    @field_validator("uri")
    @classmethod
    def _refuse_password(cls, uri: str) -> str:
        if urlsplit(uri).password:
            raise ValueError(
                "the config is saved with the model, so it can't hold a password; set MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD, or your database's own variables"
            )
        return uri

    def open(self, event: RunStart) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read on import
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own number holds up a step for minutes
        from mlflow import MlflowClient
        from mlflow.entities import Param

        if not logging.getLogger("tunecli").isEnabledFor(logging.DEBUG):
            logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._client = client = MlflowClient(self.uri)
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        self._run_id = client.create_run(experiment, run_name=event.output.resolve().name).info.run_id
        client.log_batch(self._run_id, params=[Param(key, value) for key, value in _dotted(settings_of(event))])

    def log(self, step: int, figures: dict[str, float]) -> None:
        from mlflow.entities import Metric

        self._waiting += [Metric(name, value, int(time.time() * 1000), step) for name, value in figures.items()]
        # A write can take as long as a small model's step.
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self._write()

    def close(self, summary: Mapping[str, Any]) -> None:
        try:
            self._write()
        finally:
            self._client.set_terminated(self._run_id, _STATUSES.get(summary["status"], "FAILED"))

    def _write(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._client.log_batch(self._run_id, metrics=waiting)
        self._written_at = time.monotonic()


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each section's keys as an override spells them. Deeper ones stay in the value: MLflow is strict about names."""
    for key, value in values.items():
        if isinstance(value, Mapping) and not prefix:
            yield from _dotted(value, f"{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
