"""`eval`: measures the base and the tuned model on the same rows, and compares them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.cache import load_tokens
from tunecli.data.dataset.splits import load_splits, subsample
from tunecli.data.dataset.statistics import store_warnings
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.layouts.names import NONE
from tunecli.data.row_kind import RowEncoder, RowKind
from tunecli.data.rows import RowsRefused
from tunecli.distributed.processes import Processes
from tunecli.errors import UserError, suggest
from tunecli.evaluation.intervals import MetricStats, compare
from tunecli.evaluation.measure import measure_examples, method_stats, row_loss
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.inference.rollouts import Rollouts
from tunecli.inference.teacher import TeacherModel
from tunecli.inference.trained import TrainedModel
from tunecli.methods import Method, create_method, find_method
from tunecli.runs.rows import correction_notice, is_same_data, legacy_data_settings
from tunecli.runs.targets import Target
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.frozen_models import FrozenModel, create_frozen_model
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
    # For each row: source, line, input, expected, each side's loss or reward, and any answers: base and tuned.
    rows: list[Row]


def run_evaluation(
    target: Target, options: EvalOptions, events: Events, choose: Callable[[list[Row]], Iterable[int]] | None = None
) -> Comparison:
    """Compares the two models. Without `options.generate`, only the rows that `choose` picks are answered."""
    evaluation = _Evaluation(target, options, events)
    base = tuned = evaluation.measure_model(evaluation.load(tuned=False), "the base")
    decided_by = evaluation.deciding_metric(base)
    if target.folder:
        evaluation.frozen.stop_recording(Processes())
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
        self.trained = trained = TrainedModel(target)
        options = replace(options, generate=options.generate or target.is_rewarded)
        self.target, self.options, self.events = target, options, events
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
        distillation = self.method.distillation
        self.teacher = (
            TeacherModel.open(distillation, trained.base.for_inputs(trained.encoder), config) if distillation else None
        )
        self.frozen = create_frozen_model(self.method, len(self.examples))
        self.evaluator = trained.base.create_evaluator(trained, self.examples, options, events)
        self.examples = self.evaluator.examples

    @property
    def _longest(self) -> int:
        longest = max(int(rows.column("length").max()) for rows in (self.examples, self.general) if rows)
        return min(longest, self.trained.config.data.max_length) + self.evaluator.max_new_tokens

    def load(self, *, tuned: bool) -> Scorer:
        return self.trained.load_scorer(self._longest, self.events, tuned=tuned)

    def measure_model(self, scorer: Scorer, who: str) -> _ModelResults:
        trained, train = self.trained, self.trained.config.train
        tokens = _DEFAULT_MICRO_BATCH_TOKENS if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
        batcher, events = MicroBatcher(scorer, tokens), self.events

        def measure(method: Method, examples: ExampleSet, frozen: FrozenModel, task: str) -> list[Measurement]:
            context = Rollouts(trained.config, trained.base, trained.encoder, batcher, events)
            return measure_examples(method, batcher, examples, frozen, train.batch_size, events, task, context)

        results = _ModelResults([])
        scorer.teacher = self.teacher and self.teacher.load(trained.device, trained.dtype, self._longest, events)
        if not self.method.reward_settings:
            results.measurements = measure(self.method, self.examples, self.frozen, f"Scoring {who}")
        scorer.teacher = None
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
            for side, results in (("base", base), ("tuned", tuned)):
                if results.measurements:
                    row[f"{side}_loss"] = row_loss(results.measurements[index])
                else:
                    row[f"{side}_reward"] = results.predictions.rewards[index]
            rows.append(row)
        return rows

    def result(self, base: _ModelResults, tuned: _ModelResults, decided_by: str) -> dict[str, Any]:
        stats = method_stats(self.method, base.measurements, tuned.measurements)
        metrics = self._compare(*stats) if stats else {}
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


class RowReader:
    def __init__(self, trained: TrainedModel, kind: RowKind, events: Events) -> None:
        self._trained, self._target, self._encoder = trained, trained.target, trained.encoder
        self._settings, self._kind, self._events = trained.config.data, kind, events

    def held_out(self) -> ExampleSet:
        target = self._target
        settings = self._settings = legacy_data_settings(self._settings, target.record)
        if target.record is None or not target.record.data_fingerprints["eval"]:
            raise UserError(f"{target.name} has no held-out rows. Give some with --data FILE.")
        try:
            if isinstance(settings.eval, list):
                rows: ExampleSet | None = self._read(settings.eval, self._encoder, settings, self._kind)
            else:
                rows = load_splits(settings, self._encoder, self._kind, target.config.train.seed, self._events).held_out
        except UserError as error:
            raise UserError(f"{error} So {target.name} has no held-out rows: give some with --data FILE.") from error
        if rows is None or not is_same_data(target.record, "eval", rows):
            raise UserError(
                f"The data of {target.name} has changed since it was trained, so its held-out rows can't be found "
                "again. Give some with --data FILE."
            )
        if notice := correction_notice(target.record, settings, eval=rows):
            self._events.warn(notice)
        return rows

    def given(self, source: str) -> ExampleSet:
        """Reads the rows of --data. Those without a system prompt get the one that was trained."""
        if self._kind.takes_pictures:
            columns = legacy_data_settings(self._settings, self._target.record).columns
            self._settings = self._settings.model_copy(update={"columns": columns})
        try:
            rows = self._read([source], self._encoder, self._settings, self._kind)
        except UserError as error:
            pictures = self._settings.columns.get("images") or self._settings.columns.get("image")
            # Without its column, a row with a broken picture would be read as one that has none.
            if not self._settings.columns or (isinstance(error, RowsRefused) and pictures not in (None, NONE)):
                raise
            kept = {"images": NONE} if pictures == NONE else {}  # the others were for another file
            self._settings = self._settings.model_copy(update={"columns": kept})
            try:
                rows = self._read([source], self._encoder, self._settings, self._kind)
            except UserError:
                raise error from None
        system = self._target.description.system
        if system and system.strip() not in self._encoder.decode(rows[0].sequences[0]):
            rows = self._read([source], self._encoder.with_system(system), self._settings, self._kind)
        return self._with_warnings(rows)

    def general(self, source: str, kind: RowKind) -> ExampleSet:
        """Reads text from outside the task, so without the task's columns and system prompt."""
        settings = self._settings.model_copy(update={"columns": {}, "overlong": "truncate"})
        return self._with_warnings(self._read([source], self._encoder.with_system(None), settings, kind))

    def under_system(self, rows: ExampleSet, sources: list[str], system: str) -> ExampleSet:
        """Returns the same rows, with another system prompt for those that have none of their own."""
        again = self._read(sources, self._encoder.with_system(system), self._settings, self._kind)
        places = set(row_places(rows))
        again = again.subset(np.flatnonzero([place in places for place in row_places(again)]))
        if not again:
            raise UserError("With this --system, no row fits in data.max_length. Shorten it.")
        if len(again) < len(rows):
            self._events.warn(f"With this --system, only {len(again):,} of {len(rows):,} rows fit in data.max_length.")
        if again.fingerprint() == rows.fingerprint() and system != self._target.description.system:
            self._events.warn("--system changes nothing here: it is for rows with a prompt and no system prompt.")
        return again

    def count_trained(self, rows: ExampleSet) -> int | None:
        """Counts the training rows among these, if that can be told."""
        trained, warn = self._trained.training_rows, self._events.warn
        if trained is None:
            if self._target.record:
                warn("The training data is gone or has changed, so it is unknown whether these rows were trained on.")
            return None
        is_same = np.isin(rows.column("content"), trained.column("content"))
        if same := int(is_same.sum()):
            warn(f"{same:,} of these {len(rows):,} rows were trained on, so the figures flatter the tuned model.")
        if alike := int((np.isin(rows.column("prompt"), trained.column("prompt")) & ~is_same).sum()):
            warn(f"In {alike:,} of these {len(rows):,} rows the prompt was trained on, with another answer.")
        return same

    def _read(self, sources: list[str], encoder: RowEncoder, settings: DataSettings, kind: RowKind) -> ExampleSet:
        return ExampleSet.whole(load_tokens(sources, encoder, settings, kind, self._events))

    def _with_warnings(self, rows: ExampleSet) -> ExampleSet:
        for warning in store_warnings(rows.store):
            self._events.warn(warning)
        return rows


def row_places(rows: ExampleSet) -> list[tuple[int, int]]:
    return list(zip(rows.column("source").tolist(), rows.column("line").tolist(), strict=True))
