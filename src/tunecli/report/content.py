"""Gathers what the page shows of a run: its evaluation and its data. What can't be had is replaced by the reason."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from tunecli.data.dataset.statistics import describe
from tunecli.errors import UserError
from tunecli.evaluation.comparison import Comparison, RunResult, run_evaluation
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.inference.trained import TrainedModel
from tunecli.runs.record import RunRecord
from tunecli.runs.rows import own_splits
from tunecli.runs.targets import Target

Row = Mapping[str, Any]

_SHOWN = 5


@dataclass
class RunContent:
    name: str
    config: Mapping[str, Any]
    record: RunRecord | None  # None for an adapter that another tool wrote
    lines: list[dict[str, Any]]  # of metrics.jsonl
    result: dict[str, Any] | None = None  # of `eval`
    rows: list[dict[str, Any]] = field(default_factory=list)
    why_no_result: str | None = None
    statistics: dict[str, Any] | None = None
    why_no_statistics: str | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)  # answers that were sampled in training
    path: str = ""

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if isinstance(line.get("eval"), dict)]

    @property
    def steps(self) -> int:
        """Returns the last logged step. The record of a live or killed run is only as new as its last checkpoint."""
        return max((line["step"] for line in self.lines), default=self.record.steps if self.record else 0)

    @property
    def warnings(self) -> list[str]:
        """Returns the warnings of the evaluation, then those of the training."""
        measured = self.result.get("warnings", []) if self.result else []
        return list(dict.fromkeys([*measured, *(self.record.warnings if self.record else [])]))


def select_rows(rows: Sequence[Row]) -> dict[str, list[int]]:
    """Returns the rows' indices under `improved`, `worsened` and `hardest`. None is listed twice."""
    costs = [_cost(row, "tuned") for row in rows]
    changes = [cost - _cost(row, "base") for cost, row in zip(costs, rows, strict=True)]
    indices = range(len(rows))
    improved = sorted((index for index in indices if changes[index] < 0), key=lambda index: changes[index])[:_SHOWN]
    worsened = sorted((index for index in indices if changes[index] > 0), key=lambda index: -changes[index])[:_SHOWN]
    # After a good run hardly a row is worse than the base, and the mistakes that remain would go unseen.
    least = min(costs) if rows and "tuned_reward" in rows[0] else 0
    rest = (index for index in indices if costs[index] > least and index not in improved and index not in worsened)
    hardest = sorted(rest, key=lambda index: -costs[index])[: _SHOWN - len(worsened)]
    return {"improved": improved, "worsened": worsened, "hardest": hardest}


def is_right(row: Row, side: str) -> bool:
    answer, expected = row.get(side), row.get("expected")
    return answer is not None and expected is not None and str(answer).strip() == str(expected).strip()


def _cost(row: Row, side: str) -> float:
    """Returns minus the row's reward, its loss, or else how far a number is off or whether an answer is wrong."""
    if f"{side}_reward" in row:
        return -(row[f"{side}_reward"] or 0)
    cost, answer, expected = row.get(f"{side}_loss"), row.get(side), row.get("expected")
    if cost is None:
        is_number = isinstance(answer, float) and isinstance(expected, int | float)
        cost = abs(row[side] - row["expected"]) if is_number else float(not is_right(row, side))
    return math.inf if math.isnan(cost) else cost


def gather(targets: Mapping[str, Target], options: EvalOptions, events: Events) -> tuple[list[RunContent], Comparison]:
    """Measures the runs that have weights. `targets` has each under the name that the page gives it."""
    contents = {name: read_run(name, target) for name, target in targets.items()}
    measured = [target for name, target in targets.items() if not contents[name].why_no_result]
    is_owed = options != EvalOptions(limit=options.limit)  # a measurement that was asked for by name
    comparison = run_evaluation(measured, options, events, _shown_rows, is_owed=is_owed, needs_ranking=False)
    for name, target in targets.items():
        content, found = contents[name], comparison.runs.get(target.name)
        if isinstance(found, RunResult):
            content.result, content.rows = found.result, found.rows
        elif found:
            content.why_no_result = str(found)
        if target.record:
            try:
                # Without weights the folder has no tokenizer either, so the base's is used.
                encoder = TrainedModel(target if found else replace(target, folder=None)).encoder
                content.statistics = describe(own_splits(target, encoder, Events()))
            except UserError as error:
                content.why_no_statistics = f"The data can't be described. {error}"
    return list(contents.values()), comparison


def _shown_rows(rows: Sequence[Row]) -> list[int]:
    return [*chain(*select_rows(rows).values())]


def read_run(name: str, target: Target) -> RunContent:
    """Reads what training recorded."""
    folder, record = target.folder, target.record
    content = RunContent(name, target.config.to_dict(), record, [], path=target.name)
    if folder and record:
        # The target's config has the run's own tokenizer in place of the one that it was trained from.
        content.config, content.lines = folder.read_config().to_dict(), folder.read_metrics()
        content.samples = folder.read_samples()
        for lines in (content.lines, content.samples) if folder.is_checkpoint else ():
            lines[:] = [line for line in lines if line["step"] <= record.steps]
        if not (folder.has_adapter or folder.has_model):
            content.why_no_result = _why_no_weights(record, content.steps)
    return content


def _why_no_weights(record: RunRecord, steps: int) -> str:
    place = f"step {steps:,} of {record.total_steps:,}"
    match record.status:
        case "failed":
            return f"The run failed after {place}, so it has no result to measure. {record.error or ''}".strip()
        case "stopped":
            return f"The run was stopped after {place}, so it has no result to measure. --resume continues it."
        case "running":
            return f"The run is at {place}: it is still training, or was killed. It has no result to measure yet."
        case "finished":
            return "The run finished, but its weights are no longer in its folder."
