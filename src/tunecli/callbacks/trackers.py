"""Records metrics: in metrics.jsonl, and in the experiment trackers, which mirror that file."""

import importlib.util
import json
import logging
import math
import os
import textwrap
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar
from urllib.parse import urlsplit

import yaml
from pydantic import field_validator

from tunecli import terminal
from tunecli.config.schema import Section, Text
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.events import Callback, Evaluation, RunEnd, RunStart, StepEnd
from tunecli.runs.folder import RunFolder

_TENSORBOARD_SUFFIX = ".tunecli"
_MLFLOW_STATUSES = {"finished": "FINISHED", "stopped": "KILLED"}
_SECONDS_BETWEEN_WRITES = 5


class MetricsFile(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_step_end(self, event: StepEnd) -> None:
        line = {"step": event.step, **_step_metrics(event)}
        self._folder.append_metrics(line | {"skipped": True} if event.skipped else line)
        self._folder.append_samples({"step": event.step, **sample} for sample in event.samples)

    def on_evaluation(self, event: Evaluation) -> None:
        self._folder.append_metrics({"step": event.step, "eval": event.metrics})


def _step_metrics(event: StepEnd) -> dict[str, float]:
    return {name: getattr(event, name) for name in ("epoch", "loss", "learning_rate", "grad_norm")} | {**event.figures}


class Tracker(Section):
    library: ClassVar[str]  # also the name of the callback, and of the extra

    _is_open: bool = False
    _has_failed: bool = False

    @abstractmethod
    def open(self, event: RunStart) -> None:
        """Imports the library and starts a record. The steps before a resume follow, through `log`."""

    @abstractmethod
    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Records a step's training or held-out metrics. Steps never go backwards."""

    @abstractmethod
    def log_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """Records the sampled answers to one prompt."""

    @abstractmethod
    def close(self, summary: Mapping[str, Any]) -> None:
        """Ends the record with the run's status. `summary` is the content of run.json."""

    def check_installed(self, place: str) -> None:
        if importlib.util.find_spec(self.library) is None:
            raise UserError(
                f"{place}: {self.library} is not installed. In your clone of tunecli, run: "
                f'pip install ".[{self.library}]"'
            )

    def on_run_start(self, event: RunStart) -> None:
        try:
            self.open(event)
        except Exception as error:  # each library has its own, and so have their databases and servers
            raise TunecliError(f"The {self.library} callback can't start: {first_line(error)}") from error
        self._is_open = True
        # By now the file is cut back to the checkpoint, so it holds just the steps that count.
        for line in RunFolder(event.output).read_metrics():
            if "eval" in line:
                self._log(line["step"], "eval", line["eval"])
            else:
                self._log(line["step"], "train", {key: line[key] for key in line if key not in ("step", "skipped")})

    def on_step_end(self, event: StepEnd) -> None:
        self._log(event.step, "train", _step_metrics(event))
        if event.samples and not self._has_failed:
            with self._warning_on_failure():
                self.log_samples(event.step, event.samples)

    def on_evaluation(self, event: Evaluation) -> None:
        self._log(event.step, "eval", event.metrics)

    def on_run_end(self, event: RunEnd) -> None:
        if self._is_open:  # a run can fail before it has started
            self._is_open = False
            with self._warning_on_failure():
                self.close(event.summary)

    def _log(self, step: int, group: str, metrics: Mapping[str, float | None]) -> None:
        if not self._has_failed:
            finite = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
            with self._warning_on_failure():
                self.log(step, {f"{group}/{name}": float(value) for name, value in finite.items()})

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """Turns a tracker's error into one warning, so that a server that goes away doesn't end the training."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                message = f"Warning: {self.library} failed ({first_line(error)}). metrics.jsonl still has every step."
                terminal.console(stderr=True).print(terminal.printable(message), style="yellow")
            self._has_failed = True


def _as_yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _logged_config(event: RunStart) -> dict[str, Any]:
    """Returns the config without the callbacks, since the options of a user's own may hold a secret."""
    return {key: value for key, value in event.config.items() if key != "callbacks"}


class TensorBoard(Tracker):
    """Writes TensorBoard's event files to `tensorboard/` in the run folder. See [Trackers](trackers.md)."""

    library = "tensorboard"

    _writer: Any = None

    def open(self, event: RunStart) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = event.output / "tensorboard"
        # They hold a run that was replaced, or steps after the checkpoint. The steps that count are written again.
        for path in folder.glob(f"events.out.tfevents.*{_TENSORBOARD_SUFFIX}"):
            path.unlink()
        self._writer = EventFileWriter(str(folder.absolute()), flush_secs=5, filename_suffix=_TENSORBOARD_SUFFIX)
        self._write_text("config", 0, _as_yaml(_logged_config(event)))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._write(step, [{"tag": tag, "simple_value": value} for tag, value in metrics.items()])

    def log_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        self._write_text("samples", step, _as_yaml(samples))

    def close(self, summary: Mapping[str, Any]) -> None:
        try:
            self._write_text("status", summary["steps"], ": ".join(filter(None, [summary["status"], summary["error"]])))
        finally:
            self._writer.close()

    def _write_text(self, tag: str, step: int, text: str) -> None:
        block = textwrap.indent(text, "    ")  # TensorBoard reads text as Markdown
        tensor = {"dtype": "DT_STRING", "string_val": [block.encode(errors="backslashreplace")]}
        self._write(step, [{"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}])

    def _write(self, step: int, values: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))


class WeightsAndBiases(Tracker):
    """Records the run for Weights & Biases, in `wandb/` in the working directory. See [Trackers](trackers.md)."""

    library = "wandb"

    project: Text = "tunecli"
    """The project to add the run to."""
    entity: Text | None = None
    """The user or team that owns the project; by default, your account's."""
    online: bool = False
    """Also send the run to Weights & Biases as it trains."""

    _run: Any = None

    def open(self, event: RunStart) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or it reports to its makers, even offline
        import wandb

        self._run = wandb.init(
            project=self.project,
            entity=self.entity,
            name=event.output.resolve().name,
            config=_logged_config(event),
            mode="online" if self.online else "offline",
            reinit="create_new",  # a run that the caller has open is left alone
            # The screen shows users' rows in warnings, and capturing it would break the progress bar.
            settings=wandb.Settings(console="off", silent=not self.online, save_code=False),
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def log_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        import wandb

        self._run.log({"samples": wandb.Table(list(samples[0]), [list(each.values()) for each in samples])}, step=step)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._run.summary["status"] = summary["status"]
        self._run.finish(exit_code=int(summary["status"] != "finished"))


class MLflow(Tracker):
    """Records the run in MLflow. See [Trackers](trackers.md)."""

    library = "mlflow"

    uri: Text = "sqlite:///mlflow.db"
    """A database or a tracking server. The default is a file in the working directory."""
    experiment: Text = "tunecli"
    """The experiment to add the run to. It is made if it doesn't exist."""

    _client: Any = None
    _run_id: str = ""
    _pending: list[Any] = []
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
        client.log_batch(
            self._run_id, params=[Param(key, value) for key, value in _mlflow_params(_logged_config(event))]
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        self._pending += [Metric(name, value, int(time.time() * 1000), step) for name, value in metrics.items()]
        # A write can take as long as a small model's step.
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self._write()

    def log_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        self._client.log_text(self._run_id, _as_yaml(samples), f"samples/step-{step:06}.yaml")

    def close(self, summary: Mapping[str, Any]) -> None:
        try:
            self._write()
        finally:
            self._client.set_terminated(self._run_id, _MLFLOW_STATUSES.get(summary["status"], "FAILED"))

    def _write(self) -> None:
        pending, self._pending = self._pending, []
        self._client.log_batch(self._run_id, metrics=pending)
        self._written_at = time.monotonic()


def _mlflow_params(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each section's keys as an override spells them. Deeper ones stay in the value: MLflow limits names."""
    for key, value in values.items():
        if isinstance(value, Mapping) and not prefix:
            yield from _mlflow_params(value, f"{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
