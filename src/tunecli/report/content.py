"""What the page is told about a run."""

from collections.abc import Mapping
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
