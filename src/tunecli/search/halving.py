"""Runs a sweep. Optuna chooses the settings, and successive halving (Jamieson and Talwalkar, 2016) which go on.

Optuna's own pruners let every trial finish that is the best so far, which puts no bound on the cost. Here the trials
wait for each other at a checkpoint. Everything follows from the seed and the trials' folders, so resuming is replaying.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from tunecli.config import ConfigSource
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.methods.base import HIGHER, metric_direction
from tunecli.runs.folder import RunFolder
from tunecli.search.space import TRIALS_FOR_RANGES, Space
from tunecli.search.trial import QUARTERS, Trial, TrialPlan, plan_trial

_RATE_FACTORS = (1, 2, 0.5, 4, 0.25)
_HELD_OUT = 0.2  # of data that is too small for `auto` to hold any out


@dataclass
class Search:
    config: ConfigSource
    space: Space
    folder: Path
    train: Callable[..., Any]
    events: Events
    trials: list[Trial] = field(default_factory=list)
    metric: str = ""  # of training's evaluations

    def prepare(self, count: int | None, seed: int, asked: str | None, *, may_hold_out: bool) -> None:
        """Draws and checks the first trials. It writes nothing but tokens."""
        space, self._fewest = self.space, 2  # finish, so that the best can be compared with the next
        if not space.keys:
            rate = plan_trial(self.config, space.overrides, self.events).learning_rate
            if count and count > len(_RATE_FACTORS):
                space.ranges["train.learning_rate"] = rate * min(_RATE_FACTORS), rate * max(_RATE_FACTORS)
            else:
                space.lists["train.learning_rate"] = [f"{rate * factor:.6g}" for factor in _RATE_FACTORS[:count]]
                self._fewest = 1
        listed, self._count = space.listed_trials(count)
        self._at_once = self._count if len(listed) == self._count else max(TRIALS_FOR_RANGES, len(listed))
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=self._at_once))
        for values in listed:
            self._study.enqueue_trial(values)
        self._waiting = self._draw()
        plans = [trial.plan for trial in self.trials if trial.plan]
        if not all(plan.metrics for plan in plans):
            if not may_hold_out:
                raise UserError("A sweep needs held-out rows to choose by. Set data.eval to a file or a fraction.")
            self.events.say(
                f"The data is small, so {_HELD_OUT:.0%} of it is held out to choose by; data.eval sets that."
            )
            space.overrides.append(f"data.eval={_HELD_OUT}")
            plans = [plan for trial in self.trials if (plan := self._plan(trial))]
        if not plans:
            raise UserError(str(self.trials[0].error))
        self._choose_metric(plans, asked)

    def _choose_metric(self, plans: list[TrialPlan], asked: str | None) -> None:
        """Finds a metric of training's that means the same in every trial. Without one, none can be stopped early."""
        first, shared = plans[0], [name for name in plans[0].metrics if all(name in plan.metrics for plan in plans)]
        if len({plan.held_out_lines for plan in plans}) > 1:
            differ = "The trials hold out different rows, so their figures don't compare. Set data.eval to a file."
            if asked and asked not in shared:
                raise UserError(differ)
            self.events.warn(differ)
        elif len({plan.held_out_tokens for plan in plans}) > 1 and len({plan.model for plan in plans}) > 1:
            shared = [name for name in shared if name == "preference_accuracy"]
        if len({repr(plan.method.reward_settings) for plan in plans}) > 1:
            shared = [name for name in shared if name != "reward"]
        elif len({repr(plan.method) for plan in plans}) > 1:  # each setting of a method has its own loss
            shared = [name for name in shared if name.endswith(("accuracy", "f1", "mrr", "error")) or name == "reward"]
        usual = (asked, first.deciding_metric, "preference_accuracy", "token_accuracy")
        self.metric = next((name for name in usual if name in shared), "")
        if not (self.metric or (asked and asked not in first.metrics)):
            raise UserError(
                f"{asked or first.deciding_metric} means something else in each of these trials. Choose by their "
                "answers, as with --metric exact_match or --metric chrf."
            )
        self._prunes, self.metric = bool(self.metric), self.metric or first.deciding_metric
        self.direction = metric_direction(first.method, self.metric) or HIGHER

    def _draw(self) -> list[tuple[Any, Trial]]:
        drawn: list[tuple[Any, Trial]] = []
        while len(self.trials) < self._count and len(drawn) < self._at_once:
            for _ in range(100):  # a small space runs out of new settings
                settings = self.space.suggest(asked := self._study.ask())
                if all(settings != trial.settings for trial in self.trials):
                    break
                self._study.tell(asked, state=TrialState.FAIL)
            else:
                self._count = len(self.trials)
                break
            self.trials.append(
                trial := Trial(settings, RunFolder(self.folder / f"trial-{len(self.trials) + 1}"), self.space.overrides)
            )
            self._plan(trial)
            drawn.append((asked, trial))
        return drawn

    def _plan(self, trial: Trial) -> Any:
        try:
            trial.plan, trial.error = plan_trial(self.config, trial.overrides, self.events), None
        except UserError as error:
            trial.plan, trial.error = None, str(error)
        return trial.plan

    def run(self) -> None:
        while self._waiting:
            self._halve([trial for _, trial in self._waiting])
            for asked, trial in self._waiting:
                cost = self._cost(trial)[0]
                if trial.is_finished and not trial.error:
                    self._study.tell(asked, cost)
                else:
                    asked.report(cost, trial.steps)
                    self._study.tell(asked, state=TrialState.PRUNED)
            self._waiting = self._draw()
        if not self.finished:
            raise TunecliError(f"Every trial failed. The first: {self.trials[0].error}")

    @property
    def finished(self) -> list[Trial]:
        """Returns the finished trials, the best first."""
        return sorted((trial for trial in self.trials if trial.is_finished and not trial.error), key=self._cost)

    def _cost(self, trial: Trial) -> tuple[float, float]:
        return trial.cost(self.metric, self.direction)

    def _halve(self, trials: list[Trial]) -> None:
        """Trains all for a quarter of their steps, the better half to the middle, and the better half of those on."""
        for trial in (trial for trial in trials if trial.error):
            self.events.warn(f"{trial.name} can't be trained: {trial.error}")
        going, stopped = [trial for trial in trials if not trial.error], list[Trial]()
        fewest = min(self._fewest, max(1, len(going) - 1))
        for quarters in (1, 2) if self._prunes else ():
            ranked = sorted((trial for trial in going if self._advance(trial, quarters)), key=self._cost)
            kept = max(fewest, len(going) // 2)
            going, stopped = ranked[:kept], ranked[kept:] + stopped
        finished = [trial for trial in going if self._advance(trial, QUARTERS)]
        while stopped and not finished:  # those that led have failed since
            finished = [trial for trial in [stopped.pop(0)] if self._advance(trial, QUARTERS)]

    def _advance(self, trial: Trial, quarters: int) -> bool:
        if not trial.is_finished:
            trial.advance(quarters, self.train, self.events)
            if trial.error:
                self.events.warn(f"{trial.name} failed: {trial.error}")
            else:
                value = trial.evaluation.get(self.metric)
                self.events.say(f"{trial.name}: held-out {self.metric} {value or 0:.4g} at step {trial.steps:,}.")
        return not trial.error
