"""Fills the templates."""

from collections.abc import Sequence
from datetime import date
from importlib.metadata import version

import jinja2

from tunecli import terminal
from tunecli.report import wording
from tunecli.report.content import RunContent, is_right, select
from tunecli.report.curves import charts
from tunecli.report.settings import differences

_FILTERS = ("as_yaml", "clipped", "count", "figure", "number", "sentence", "short_path", "span")


def render(runs: Sequence[RunContent], data: str | None = None) -> str:
    """`data` names the rows that were measured, if they are not the held-out ones."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tunecli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {name: getattr(wording, name) for name in _FILTERS}
    templates.filters |= {"duration": terminal.duration, "gibibytes": terminal.gibibytes}
    templates.filters |= {"select_rows": select, "is_right": is_right}
    trained = [run for run in runs if run.record]
    page = templates.get_template("page.html").render(
        runs=runs,
        several=len(runs) > 1,
        data=data,
        charts=charts(runs),
        trained=trained,
        differences=differences([run.config for run in trained]),
        methods_differ=len({run.config["method"]["name"] for run in trained}) > 1,
        rows_differ=_rows_differ(runs),
        data_groups=_by_data(trained),
        today=date.today().isoformat(),
        version=version("tunecli"),
    )
    return terminal.printable(page)  # or a direction override in a row could reorder what stands beside it


def _rows_differ(runs: Sequence[RunContent]) -> bool:
    measured = {frozenset(str(row["input"]) for row in run.rows) for run in runs if run.result}
    return len(measured) > 1


def _by_data(runs: Sequence[RunContent]) -> list[list[RunContent]]:
    """Runs on the same data share one description of it."""
    groups: dict[str, list[RunContent]] = {}
    for run in runs:
        key = run.config["data"]["train"], run.statistics, run.why_no_statistics
        groups.setdefault(repr(key), []).append(run)
    return list(groups.values())
