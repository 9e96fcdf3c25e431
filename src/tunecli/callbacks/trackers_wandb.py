"""The `wandb` callback."""

import os
from collections.abc import Mapping
from typing import Any

from tunecli.callbacks.trackers import Tracker, settings_of
from tunecli.config.schema import Text
from tunecli.events import RunStart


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
            config=settings_of(event),
            mode="online" if self.online else "offline",
            reinit="create_new",  # a run that the caller has open is left alone
            # The screen shows users' rows in warnings, and capturing it would break the progress bar.
            settings=wandb.Settings(console="off", silent=not self.online, save_code=False),
        )

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log(figures, step=step)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._run.summary["status"] = summary["status"]
        self._run.finish(exit_code=int(summary["status"] != "finished"))
