import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tunecli import files
from tunecli.callbacks.console import reporting
from tunecli.commands.evaluate import check_metric, evaluate
from tunecli.commands.report import find_run
from tunecli.commands.train import train
from tunecli.config import ConfigSource, load_config
from tunecli.distributed import launch
from tunecli.errors import TunecliError, UserError
from tunecli.runs.folder import RunFolder
from tunecli.search.space import Space

_RECORD, _REPORT = "sweep.json", "report.html"


def sweep(
    config: ConfigSource,
    settings: Sequence[str] = (),
    *,
    overrides: Sequence[str] = (),
    trials: int | None = None,
    metric: str | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train with each of some settings, such as "adapter.rank=8,32" or "train.learning_rate=1e-4..1e-2"."""
    if launch.size() > 1:
        raise UserError("A sweep runs in one process. Start it without torchrun.")
    space = Space.of([*overrides, *settings])
    first = [f"{key}={values[0]}" for key, values in (space.lists | space.ranges).items() if key in ("model", "data")]
    common = load_config(config, [*space.overrides, *first])
    folder = Path(f"{common.output.rstrip('/')}-sweep")
    asked = json.loads(
        json.dumps(
            {
                "config": common.to_dict(),
                "lists": space.lists,
                "ranges": space.ranges,
                "metric": metric,
                "count": trials,
            }
        )
    )
    _check_folder(folder, asked, resume)
    with reporting(quiet) as events:
        from tunecli.report.content import read_run
        from tunecli.report.page import render
        from tunecli.search.halving import Search

        search = Search(config, space, folder, partial(train, config), events)
        search.prepare(trials, common.train.seed, metric, may_hold_out=common.data.eval == "auto")
        if metric and metric != search.metric:
            plan = next(trial.plan for trial in search.trials if trial.plan)
            check_metric(metric, plan.metrics, plan.method.task, plan.generates)
        folder.mkdir(parents=True, exist_ok=True)
        files.write_text(folder / _RECORD, json.dumps({"asked": asked}, indent=2) + "\n")
        search.run()
        ranked, name = search.finished, search.metric
        try:
            if metric and metric != search.metric:
                ranked, name = _ranked_by(metric, ranked, quiet)
        except TunecliError as error:
            events.warn(f"{error} So {name} chooses the best trial.")
        result = {
            "trials": [trial.result(name, search.metric) for trial in search.trials],
            "best": ranked[0].result(name, search.metric),
            "metric": name,
            "pruned_by": search.metric,
            "config": str(ranked[0].folder.path / "config.yaml"),
            "report": str(folder / _REPORT),
        }
        trained = [trial.folder.path for trial in search.trials if trial.folder.is_run]
        files.write_text(
            folder / _REPORT, render([read_run(path.name, find_run(path, True)) for path in trained], sweep=result)
        )
    files.write_text(folder / _RECORD, json.dumps(files.json_safe({"asked": asked} | result), indent=2) + "\n")
    return result


def _ranked_by(metric: str, trials: list[Any], quiet: bool) -> tuple[list[Any], str]:
    """Has `eval` compute a metric that training doesn't. Returns the trials, the best first, and its name."""
    by_path = {str(trial.folder.path): trial for trial in trials}
    found = evaluate(by_path, metrics=[metric], generate=trials[0].plan.generates, quiet=quiet)
    name = found["decided_by"]
    places = found.get("ranking") or [{"run": next(iter(by_path)), "value": found["metrics"][name]["tuned"]}]
    for place in places:
        by_path[place["run"]].score = place["value"]
    return [by_path[place["run"]] for place in places], name


def _check_folder(folder: Path, asked: dict[str, Any], resume: bool) -> None:
    if not (folder / _RECORD).is_file():
        RunFolder(folder).check_free(may_hold_run=False)
    elif not resume:
        raise UserError(f"{folder} already holds a sweep. Set another `output`, or pass --resume to continue it.")
    else:
        try:
            before = json.loads((folder / _RECORD).read_bytes())["asked"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{folder / _RECORD} is damaged. Set another `output`.") from None
        if before != asked:
            raise UserError(
                f"The sweep in {folder} was started with another config or other settings, which {_RECORD} there "
                "lists. Give it the same again, or set another `output`."
            )
