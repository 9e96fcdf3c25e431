"""What the experiment trackers have in common: each mirrors metrics.jsonl, and ends with the run's status."""

import importlib.util
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from tunecli import terminal
from tunecli.config import Section
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.events import Evaluation, RunEnd, RunStart, StepEnd
from tunecli.runs import RunFolder


class Tracker(Section):
    library: ClassVar[str]  # also the name of the callback, and of the extra

    _is_open: bool = False
    _has_failed: bool = False

    @abstractmethod
    def open(self, event: RunStart) -> None:
        """Import the library and start a record. The steps before a resume follow, through `log`."""

    @abstractmethod
    def log(self, step: int, figures: dict[str, float]) -> None:
        """A step's training figures or its held-out ones. Steps never go backwards."""

    @abstractmethod
    def close(self, summary: Mapping[str, Any]) -> None:
        """`summary` is the content of run.json."""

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
        figures = {name: getattr(event, name) for name in ("epoch", "loss", "learning_rate", "grad_norm")}
        self._log(event.step, "train", {**figures, **event.figures})

    def on_evaluation(self, event: Evaluation) -> None:
        self._log(event.step, "eval", event.metrics)

    def on_run_end(self, event: RunEnd) -> None:
        if self._is_open:  # a run can fail before it has started
            self._is_open = False
            with self._surviving():
                self.close(event.summary)

    def _log(self, step: int, group: str, figures: Mapping[str, float | None]) -> None:
        if not self._has_failed:
            finite = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
            with self._surviving():
                self.log(step, {f"{group}/{name}": float(value) for name, value in finite.items()})

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A tracker's server that goes away is no reason to lose hours of training."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                message = f"Warning: {self.library} failed ({first_line(error)}). metrics.jsonl still has every step."
                terminal.console(stderr=True).print(terminal.printable(message), style="yellow")
            self._has_failed = True


def settings_of(event: RunStart) -> dict[str, Any]:
    """Without the callbacks, since the options of a user's own may hold a secret."""
    return {key: value for key, value in event.config.items() if key != "callbacks"}
