"""What the page is told about a run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunecli.runs import RunRecord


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

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if isinstance(line.get("eval"), dict)]

    @property
    def steps(self) -> int:
        """The record of a run that is going on, or was killed, is only as new as its last checkpoint."""
        return max((line["step"] for line in self.lines), default=self.record.steps if self.record else 0)

    @property
    def warnings(self) -> list[str]:
        """Those of the measurement, then those of the training."""
        measured = self.result.get("warnings", []) if self.result else []
        return list(dict.fromkeys([*measured, *(self.record.warnings if self.record else [])]))


Row = Mapping[str, Any]

_SHOWN = 5


def select(rows: Sequence[Row]) -> dict[str, list[int]]:
    """The rows' indices under `improved`, `worsened` and `hardest`. None is listed twice."""
    costs = [_cost(row, "tuned") for row in rows]
    changes = [cost - _cost(row, "base") for cost, row in zip(costs, rows, strict=True)]
    indices = range(len(rows))
    improved = sorted((index for index in indices if changes[index] < 0), key=lambda index: changes[index])[:_SHOWN]
    worsened = sorted((index for index in indices if changes[index] > 0), key=lambda index: -changes[index])[:_SHOWN]
    # After a good run hardly a row is worse than the base, and the mistakes that remain would go unseen.
    rest = (index for index in indices if costs[index] > 0 and index not in improved and index not in worsened)
    hardest = sorted(rest, key=lambda index: -costs[index])[: _SHOWN - len(worsened)]
    return {"improved": improved, "worsened": worsened, "hardest": hardest}


def worth_answering(rows: Sequence[Row]) -> list[int]:
    return [index for group in select(rows).values() for index in group]


def is_right(row: Row, side: str) -> bool:
    answer, expected = row.get(side), row.get("expected")
    return answer is not None and expected is not None and str(answer).strip() == str(expected).strip()


def _cost(row: Row, side: str) -> float:
    """The row's loss. Without one, how far a number is off, or whether any other answer is wrong."""
    cost, answer, expected = row.get(f"{side}_loss"), row.get(side), row.get("expected")
    if cost is None:
        is_number = isinstance(answer, float) and isinstance(expected, int | float)
        cost = abs(row[side] - row["expected"]) if is_number else float(not is_right(row, side))
    return math.inf if math.isnan(cost) else cost
