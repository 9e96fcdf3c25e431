"""`eval` and `report`: measures some runs on the same rows, each against its base and against each other."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from tunecli.config.schema import MethodSettings
from tunecli.data.dataset.store import ExampleSet
from tunecli.errors import UserError
from tunecli.evaluation.intervals import BETTER, WORSE
from tunecli.evaluation.judge import Judge, open_judge
from tunecli.evaluation.rows import at_places, limited, row_places
from tunecli.evaluation.run import Metrics, Row, RunEvaluation, compare_all
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.runs.targets import Target

_FOR_ANY_METHOD = ("preference_accuracy", "accuracy", "mean_squared_error")  # which mean the same wherever they are
_MAY_DECIDE = ("loss", *_FOR_ANY_METHOD, "exact_match", "token_accuracy")


@dataclass(frozen=True)
class RunResult:
    result: dict[str, Any]  # what --json prints for one run
    rows: list[Row]


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, RunResult | UserError]  # by the target's name
    ranking: dict[str, Any] | None = None  # of several runs
    why_no_ranking: str | None = None


def run_evaluation(
    targets: Sequence[Target],
    options: EvalOptions,
    events: Events,
    choose: Callable[[list[Row]], Iterable[int]] | None = None,
    *,
    is_owed: bool = True,
    needs_ranking: bool = True,
) -> Comparison:
    """Unless a result `is_owed`, a run that can't be measured gets the reason in its place."""
    results: dict[str, Any] = {}
    found = _read_rows(targets, options, events, results, is_owed, needs_ranking)
    runs, why_no_ranking, decided_by = list(found), None, ""
    generate = (
        options.generate
        or options.needs_answers
        or any(run.target.method and run.target.method.reward_settings for run in runs)
    )
    places = [set(row_places(rows)) for rows in found.values()]
    if len(runs) > 1 and not options.data and any(own != places[0] for own in places):
        why_no_ranking = (
            "These runs hold out different rows, so they can't be compared. Give them the same with --data."
        )
    elif runs:
        if not (shared := set.intersection(*places)):
            raise UserError(f"No row of {options.data} fits all of these runs.")
        if lost := len(set.union(*places) - shared):
            runs[0].events.warn(f"{lost:,} of the rows don't fit every run, and are left out for all.")
        drawn = limited(at_places(found[runs[0]], shared), options.limit, runs[0].trained)
        found = {
            run: at_places(rows, set(row_places(drawn))) if len(runs) > 1 else drawn for run, rows in found.items()
        }
    for run, rows in found.items():
        run.prepare(limited(rows, options.limit, run.trained) if why_no_ranking else rows, generate=generate)
    if len(runs) > 1 and not why_no_ranking and not (decided_by := _deciding_metric(runs)):
        way = "Add --generate, or give them" if runs[0].trained.generates and not generate else "Give them"
        why_no_ranking = f"These runs have no metric in common. {way} rows of one kind with --data."
    if why_no_ranking and needs_ranking:
        raise UserError(why_no_ranking)
    judge = open_judge(options, runs, events) if options.judge and runs else None

    bases: dict[str, Any] = {}
    for run in runs:
        if len(targets) > 1:
            events.say(f"Measuring {run.target.name}.")
        run.measure(bases)
    for run in runs:
        judged = judge.win_rate(run, run.base, run.tuned) if judge and run.target.folder else {}
        run.decided_by = run.decided_by if judged or run.decided_by != "win_rate" else "loss"
        results[run.target.name] = RunResult(run.result(judged), run.rows(choose))
    ranking = _rank(runs, decided_by, judge) if decided_by else None
    return Comparison({target.name: results[target.name] for target in targets}, ranking, why_no_ranking)


def _read_rows(
    targets: Sequence[Target],
    options: EvalOptions,
    events: Events,
    refusals: dict[str, Any],
    is_owed: bool,
    needs_ranking: bool,
) -> dict[RunEvaluation, ExampleSet]:
    own = [target.config.method for target in targets]
    methods = [None, MethodSettings(name="sft")]
    if len({method.name for method in own}) > 1:
        # So that they compare, all are measured by one's rewards, or else by a method that needs no reference.
        rewarded = [target.config.method for target in targets if target.method and target.method.reward_settings]
        neutral = [MethodSettings(name="orpo"), MethodSettings(name="sft")] if needs_ranking else []
        methods = [*(rewarded[:1] or neutral), *methods]
    columns = [target.config.data.columns for target in targets if target.config.data.columns and len(targets) > 1]
    found = {}
    for target in targets:
        try:
            run = RunEvaluation(target, options, Events(events.callbacks))  # each has its own warnings
            found[run] = run.read(methods, columns)
        except UserError as error:
            if is_owed:
                raise UserError(f"{target.name}: {error}") if len(targets) > 1 else error from None
            refusals[target.name] = error
    return found


def _shared_metrics(runs: Sequence[RunEvaluation]) -> list[str]:
    """Lists the metrics that mean the same for all. A loss does only for one method, reference and set of tokens."""
    tokens = {run.examples.column("trained").tobytes() for run in runs if run.trained.generates}
    methods = {
        (run.settings.name, run.method.model_dump_json(), run.method.needs_reference and run.start_key) for run in runs
    }
    own = {name for run in runs for name in run.method_metrics if name not in _FOR_ANY_METHOD}
    own = own if len(tokens) > 1 else own - {"token_accuracy"} if len(methods) > 1 else set()
    own |= {"reward"} if len({repr(run.method.reward_settings) for run in runs}) > 1 else set()
    return [name for name in runs[0].directions if name not in own and all(name in run.directions for run in runs)]


def _deciding_metric(runs: Sequence[RunEvaluation]) -> str:
    shared = _shared_metrics(runs)
    if runs[0].is_asked and runs[0].decided_by not in shared:
        raise UserError(f"These runs can't be compared by {runs[0].decided_by}. Choose from: {', '.join(shared)}.")
    return next((name for name in (*(run.decided_by for run in runs), *_MAY_DECIDE) if name in shared), "")


def _rank(runs: Sequence[RunEvaluation], decided_by: str, judge: Judge | None) -> dict[str, Any]:
    """Compares each pair. A run wins only if it is better than every other, each by its own interval."""
    shared, direction, pairs = _shared_metrics(runs), runs[0].directions[decided_by], []
    values: dict[str, list[float]] = {run.target.name: [] for run in runs}
    wins = dict.fromkeys(values, 0)
    for first, second in combinations(runs, 2):
        metrics: Metrics = judge.win_rate(first, first.tuned, second.tuned) if judge else {}
        metrics |= compare_all(first.tuned.stats, second.tuned.stats, first.target.config.train.seed)
        if decided_by not in metrics:
            raise UserError(f"{first.target.name} and {second.target.name} have {decided_by} for different prompts.")
        names = {"first": first.target.name, "second": second.target.name}
        renamed = {"base": "first", "tuned": "second"}
        metrics = {
            name: {renamed.get(key, key): value for key, value in metrics[name].items()}
            for name in shared
            if name in metrics
        }
        for side, verdict in (("first", WORSE), ("second", BETTER)):
            values[names[side]].append(metrics[decided_by][side])
            wins[names[side]] += metrics[decided_by]["verdict"] == verdict
        pairs.append(names | {"metrics": metrics})
    scores = {name: sum(own) / len(own) for name, own in values.items()}  # only a win rate differs by opponent
    order = sorted(scores, key=lambda name: (math.isnan(scores[name]), -direction * scores[name]))
    return {
        "decided_by": decided_by,
        "winner": order[0] if wins[order[0]] == len(runs) - 1 else None,
        "ranking": [
            {"run": name, "value": scores[name], **_against(pairs, decided_by, name, order[0])} for name in order
        ],
        "comparisons": pairs,
    }


def _against(pairs: Sequence[dict[str, Any]], metric: str, name: str, best: str) -> dict[str, Any]:
    """Returns a run's change from the best one, whichever of the two its pair has first."""
    if name == best:
        return {"change": 0.0, "change_ci95": None, "finding": None}
    pair = next(pair for pair in pairs if {pair["first"], pair["second"]} == {name, best})
    found, sign = pair["metrics"][metric], 1 if pair["second"] == name else -1
    finding = found["finding"] if sign > 0 else {BETTER: WORSE, WORSE: BETTER}.get(found["finding"], found["finding"])
    interval = found["change_ci95"] and sorted(sign * end for end in found["change_ci95"])
    return {"change": sign * (found["second"] - found["first"]), "change_ci95": interval, "finding": finding}
