"""Fills the templates, and defines the filters with which they format numbers and users' text."""

import base64
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import PurePath
from typing import Any

import jinja2
import yaml

from tunecli import terminal
from tunecli.data.rows import BadRow
from tunecli.data.tokenize.pictures import open_picture
from tunecli.report.content import RunContent, is_right, select_rows
from tunecli.report.curves import charts, sweep_charts

_LONGEST_TEXT = 2000
_THUMBNAIL = 256  # pixels a side
_NAMES = {"grad_norm": "gradient norm", "chrf": "chrF", "rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}
_CAPITALS = {"bleu", "f1", "json", "nll", "kl", "mrr", "ndcg"}


def render(
    runs: Sequence[RunContent],
    data: str | None = None,
    ranking: Mapping[str, Any] | None = None,
    why_no_ranking: str | None = None,
    sweep: Mapping[str, Any] | None = None,
) -> str:
    """Returns the page. `data` names the rows that were measured, if they are not the held-out ones."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tunecli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        as_yaml,
        clipped,
        count,
        is_right,
        metric_name,
        number,
        select_rows,
        sentence,
        short_name,
        short_path,
        span,
    )
    templates.filters |= {each.__name__: each for each in (*filters, thumbnail, terminal.duration, terminal.gibibytes)}
    measured = {frozenset(str(row["input"]) for row in run.rows) for run in runs if run.result}
    trained = [run for run in runs if run.record]
    page = templates.get_template("page.html").render(
        runs=runs,
        several=len(runs) > 1,
        data=data,
        ranking=ranking,
        why_no_ranking=why_no_ranking,
        sweep=sweep,
        sweep_charts=sweep_charts(sweep) if sweep else [],
        charts=charts(runs),
        trained=trained,
        differences=differences([run.config for run in trained]),
        methods_differ=len({run.config["method"]["name"] for run in trained}) > 1,
        rows_differ=len(measured) > 1,
        data_groups=_by_data(trained),
        today=date.today().isoformat(),
        version=version("tunecli"),
    )
    return terminal.printable(page)  # or a direction override in a row could reorder what stands beside it


def _by_data(runs: Sequence[RunContent]) -> list[list[RunContent]]:
    """Groups the runs by their data, so that each group shares one description of it."""
    groups: dict[str, list[RunContent]] = {}
    for run in runs:
        key = run.config["data"]["train"], run.statistics, run.why_no_statistics
        groups.setdefault(repr(key), []).append(run)
    return list(groups.values())


def differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    """Returns every run's value for each dotted key on which they disagree, with None where a run lacks the key."""
    flat = [dict(_flatten(config)) for config in configs]
    keys = dict.fromkeys(key for config in flat for key in config if key != "output")
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    table = {key: [config.get(key) for config in flat] for key in keys}
    differing = [key for key in keys if len(set(table[key])) > 1]
    return {key: table[key] for key in sorted(differing, key=lambda key: sections.index(key.partition(".")[0]))}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _format_value(value)


def _format_value(value: Any) -> str:
    if isinstance(value, list) and value:
        return ", ".join(map(_format_value, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def number(value: float | None, sign: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    size = abs(value)
    form = ".1e" if 0 < size < 5e-4 or size >= 1e6 else ".3f" if size < 10 else ".2f" if size < 1e3 else ",.0f"
    return f"{value:{sign if value else ''}{form}}".replace("-", "\N{MINUS SIGN}")


def count(value: int, noun: str = "") -> str:
    return terminal.plural(value, noun) if noun else f"{value:,}"


def metric_name(name: str) -> str:
    return _NAMES.get(name) or " ".join(word.upper() if word in _CAPITALS else word for word in name.split("_"))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] if text[:4].islower() or text[:4].isupper() else text


def clipped(value: object) -> str:
    """Cuts the middle out of a long text. Both ends are kept, since a conversation has its question last."""
    text, half = str(value).replace("\r\n", "\n"), _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT * 1.1:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def short_name(path: str) -> str:
    return PurePath(path).name


def short_path(name: str) -> str:
    """Shortens an absolute path to its name, since the folders mean nothing to a reader elsewhere."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def as_yaml(config: Mapping[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def span(metric: Mapping[str, Any], others: Sequence[Mapping[str, Any]] = ()) -> dict[str, float] | None:
    """Returns a change and its interval as percentages of a bar that has zero in the middle, and room for `others`."""

    def ends(each: Mapping[str, Any]) -> list[float]:
        return [each["change"] if "change" in each else each["tuned"] - each["base"], *(each.get("change_ci95") or ())]

    if len(values := ends(metric)) < 3 or not all(map(math.isfinite, values)):
        return None
    reach = max(abs(end) for each in (metric, *others) for end in ends(each) if math.isfinite(end)) or 1.0
    return {key: round(50 + 46 * (value / reach), 1) for key, value in zip(("at", "low", "high"), values, strict=True)}


def thumbnail(path: str) -> str | None:
    """Returns a small copy of a picture as a data URL, so that the page stands alone."""
    try:
        image = open_picture(path)
    except BadRow:
        return None
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
