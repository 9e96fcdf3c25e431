"""`eval`: measures the base and the tuned model on the same rows, and compares them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tunecli.data.dataset.splits import subsample
from tunecli.data.dataset.store import ExampleSet
from tunecli.distributed.processes import Processes
from tunecli.errors import UserError, suggest
from tunecli.evaluation.intervals import MetricStats, compare
from tunecli.evaluation.measure import measure_examples, method_stats, row_loss
from tunecli.evaluation.rows import RowReader, row_places
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.inference.trained import TrainedModel
from tunecli.methods import Method, create_method, find_method
from tunecli.runs.targets import Target
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.frozen import FrozenModel, create_frozen_model
from tunecli.scoring.measurements import Measurement
from tunecli.scoring.scorer import Scorer
from tunecli.tasks.base import Predictions
from tunecli.tasks.registry import find_row_kind

_DEFAULT_MICRO_BATCH_TOKENS = 2048

Row = dict[str, Any]
Metrics = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Comparison:
    result: dict[str, Any]  # what --json prints
    # For each row: source, line, input, expected, base_loss and tuned_loss; base and tuned if there are answers.
    rows: list[Row]


def run_evaluation(
    target: Target, options: EvalOptions, events: Events, choose: Callable[[list[Row]], Iterable[int]] | None = None
) -> Comparison:
    """Compares the two models. Without `options.generate`, only the rows that `choose` picks are answered."""
    evaluation = _Evaluation(target, options, events)
    base = tuned = evaluation.measure_model(evaluation.load(tuned=False), "the base")
    decided_by = evaluation.deciding_metric(base)
    if target.folder:
        evaluation.frozen.finish(Processes())
        tuned = evaluation.measure_model(evaluation.load(tuned=True), "the tuned model")
    rows = evaluation.rows(base, tuned)
    chosen = list(choose(rows)) if choose else []
    if answers := evaluation.evaluator.answer_later(chosen, partial(evaluation.load, tuned=False), "the base"):
        base.predictions = answers
        if target.folder:
            later = evaluation.evaluator.answer_later(chosen, partial(evaluation.load, tuned=True), "the tuned model")
            tuned.predictions = later or tuned.predictions
        rows = evaluation.rows(base, tuned)
    return Comparison(evaluation.result(base, tuned, decided_by), rows)


@dataclass
class _ModelResults:
    measurements: list[Measurement]
    general: list[Measurement] = field(default_factory=list)
    predictions: Predictions = field(default_factory=Predictions)


class _Evaluation:
    def __init__(self, target: Target, options: EvalOptions, events: Events) -> None:
        self.target, self.options, self.events = target, options, events
        self.trained = trained = TrainedModel(target)
        trained.require(generation=options.generate or options.general or options.answers.needs_generation)
        config, seed = trained.config, trained.config.train.seed
        self.method, self.general_method = create_method(config), find_method("sft")()

        reader = RowReader(trained, find_row_kind(self.method.row_kind), events)
        self.examples = subsample(
            reader.given(options.data) if options.data else reader.held_out(), options.limit, seed
        )
        self.trained_rows = reader.count_trained(self.examples)
        if options.answers.system is not None:
            held_out = config.data.eval if isinstance(config.data.eval, list) else config.data.train
            sources = [options.data] if options.data else held_out
            self.examples = reader.under_system(self.examples, sources, options.answers.system)
        general = options.general and reader.general(options.general, find_row_kind(self.general_method.row_kind))
        self.general = subsample(general, options.limit, seed) if general else None
        self.frozen = create_frozen_model(self.method, len(self.examples))
        self.evaluator = trained.base.create_evaluator(trained, self.examples, options, events)
        self.examples = self.evaluator.examples

    def load(self, *, tuned: bool) -> Scorer:
        longest = max(int(rows.column("length").max()) for rows in (self.examples, self.general) if rows)
        longest = min(longest, self.trained.config.data.max_length) + self.evaluator.max_new_tokens
        return self.trained.load_scorer(longest, self.events, tuned=tuned)

    def measure_model(self, scorer: Scorer, who: str) -> _ModelResults:
        train = self.trained.config.train
        tokens = _DEFAULT_MICRO_BATCH_TOKENS if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
        batcher, events = MicroBatcher(scorer, tokens), self.events

        def measure(method: Method, examples: ExampleSet, frozen: FrozenModel, task: str) -> list[Measurement]:
            return measure_examples(method, batcher, examples, frozen, train.batch_size, events, task)

        results = _ModelResults(measure(self.method, self.examples, self.frozen, f"Scoring {who}"))
        if self.general:
            results.general = measure(
                self.general_method, self.general, FrozenModel(), f"Scoring {who} on general text"
            )
        results.predictions = self.evaluator.evaluate(scorer, results.measurements, who)
        return results

    def deciding_metric(self, base: _ModelResults) -> str:
        """Returns the metric that was asked for, or else the evaluator's."""
        stats = [*method_stats(self.method, base.measurements), *base.predictions.stats]
        names = [name for stat in stats for name in stat.names]
        if repeated := [name for name in self.options.metrics if names.count(name) > 1]:
            raise UserError(f"--metric: '{repeated[0]}' is the name of a built-in metric. Rename your function.")
        directed = [name for stat in stats for name in stat.names if stat.direction(name)]
        if (name := self.options.decide_by) and name not in directed:
            hint = "" if self.options.generate else " Those of generated answers need --generate."
            raise UserError(f"--decide-by: no metric '{name}' has a verdict here. {suggest(name, directed)}{hint}")
        return name or self.evaluator.deciding_metric(names)

    def rows(self, base: _ModelResults, tuned: _ModelResults) -> list[Row]:
        sources, rows = self.examples.store.report.sources, []
        for index, (source, line) in enumerate(row_places(self.examples)):
            row: Row = {"source": sources[source], "line": line, **self.evaluator.texts(index)}
            if base.predictions.answers:
                row |= {"base": base.predictions.answers.get(index), "tuned": tuned.predictions.answers.get(index)}
            losses = row_loss(base.measurements[index]), row_loss(tuned.measurements[index])
            rows.append(row | {"base_loss": losses[0], "tuned_loss": losses[1]})
        return rows

    def result(self, base: _ModelResults, tuned: _ModelResults, decided_by: str) -> dict[str, Any]:
        metrics = self._compare(*method_stats(self.method, base.measurements, tuned.measurements))
        for pair in zip(base.predictions.stats, tuned.predictions.stats, strict=True):
            metrics |= self._compare(*pair)
        result = {
            "examples": len(self.examples),
            "tuned": self.target.folder is not None,
            "verdict": metrics[decided_by]["verdict"],
            "decided_by": decided_by,
            "metrics": metrics,
            "trained_rows": self.trained_rows,
        }
        if self.options.generate:
            result["max_new_tokens"] = self.evaluator.max_new_tokens
        if tuned.predictions.confusions is not None:
            result["confusions"] = tuned.predictions.confusions
        if self.general:
            general = self._compare(*method_stats(self.general_method, base.general, tuned.general))
            result["general"] = {"examples": len(self.general), "metrics": general}
        return result | {"warnings": list(self.events.warnings)}

    def _compare(self, base: MetricStats, tuned: MetricStats) -> Metrics:
        metrics = compare(base, tuned, self.target.config.train.seed)
        if self.target.folder is None:  # a plain model has nothing to be compared with
            return {name: metric | {"change_ci95": None, "verdict": None} for name, metric in metrics.items()}
        return metrics
