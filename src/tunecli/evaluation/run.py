"""Measures one run's base and tuned model on the same rows. Every input is checked before a model is loaded."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tunecli.config.schema import MethodSettings
from tunecli.data.dataset.splits import subsample
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.rows import RowsRefused
from tunecli.distributed.processes import Processes
from tunecli.errors import UserError, suggest
from tunecli.evaluation.asked_metrics import FIELD_METRICS, Answered, asked_stats
from tunecli.evaluation.intervals import Stats, by_prompt, compare, size_of
from tunecli.evaluation.measure import first_rows, measure_examples, method_stats, row_loss, trial_measurements
from tunecli.evaluation.rows import RowReader, row_places
from tunecli.events import Events
from tunecli.inference.options import EvalOptions, pass_at
from tunecli.inference.rollouts import Rollouts
from tunecli.inference.teacher import TeacherModel
from tunecli.inference.trained import TrainedModel
from tunecli.methods import Method, create_method, find_method
from tunecli.runs.record import weights_fingerprints
from tunecli.runs.targets import Target
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.frozen_models import FrozenModel, create_frozen_model
from tunecli.scoring.measurements import Measurement
from tunecli.scoring.scorer import Scorer
from tunecli.tasks.base import Predictions
from tunecli.tasks.registry import find_row_kind

_DEFAULT_MICRO_BATCH_TOKENS = 2048

Row = dict[str, Any]  # its source, line, input and expected answer, and each side's loss or reward and any answer
Metrics = dict[str, dict[str, Any]]


@dataclass
class ModelResults:
    measurements: list[Measurement]
    general: list[Measurement] = field(default_factory=list)
    predictions: Predictions = field(default_factory=Predictions)
    stats: list[Stats] = field(default_factory=list)  # by prompt


def compare_all(first: Sequence[Stats], second: Sequence[Stats], seed: int) -> Metrics:
    """Compares the metrics that both models have for the same prompts."""
    metrics: Metrics = {}
    for ours, theirs in ((ours, theirs) for ours in first for theirs in second):
        if set(ours.names) & set(theirs.names) and size_of(ours) == size_of(theirs):
            metrics |= compare(ours, theirs, seed)
    return metrics


class RunEvaluation:
    def __init__(self, target: Target, options: EvalOptions, events: Events) -> None:
        self.target, self.events, self.trained = target, events, TrainedModel(target)
        self.options = options
        self.trained.require(generation=options.generate or options.general or options.answers.needs_generation)
        self._general_method = find_method("sft")()

    def read(self, methods: Sequence[MethodSettings | None], columns: Sequence[Mapping[str, str]]) -> ExampleSet:
        """Reads the rows for the first of the `methods` that they fit, where None is the run's own."""
        config, data, errors = self.trained.config, self.options.data, []
        for other in methods if data and self.trained.generates else [None]:
            self.trained.config = config.with_values({"method": other or config.method})
            self.settings, self.method = self.trained.config.method, create_method(self.trained.config)
            for named in [self.options.columns] if self.options.columns or not data else [{}, *columns]:
                self._reader = RowReader(self.trained, find_row_kind(self.method.row_kind), self.events)
                try:
                    return self._reader.given(data, named) if data else self._reader.held_out()
                except UserError as error:
                    errors.append((other is not None, not isinstance(error, RowsRefused), error))
                    if other is None and isinstance(error, RowsRefused):  # they are its kind of rows, but faulty
                        raise
        raise min(errors, key=lambda each: each[:2])[2]

    def prepare(self, examples: ExampleSet, *, generate: bool) -> None:
        trained, config, reader = self.trained, self.trained.config, self._reader
        options = self.options = replace(self.options, generate=generate and trained.generates)
        if trained.generates and any(options.metrics.values()) and not generate:
            raise UserError("--metric is for generated answers. Add --generate.")
        if self.target.record and self.settings.name != self.target.config.method.name:
            self.events.say(f"{self.target.name} is measured on these rows as {self.settings.name} would be.")
        self._trained_rows = reader.count_trained(examples)
        if options.answers.system is not None:
            held_out = config.data.eval if isinstance(config.data.eval, list) else config.data.train
            examples = reader.under_system(
                examples, [options.data] if options.data else held_out, options.answers.system
            )
        general = options.general and reader.general(options.general, find_row_kind(self._general_method.row_kind))
        self._general = subsample(general, options.limit, config.train.seed) if general else None
        distillation, student = self.method.distillation, trained.base.for_inputs(trained.encoder)
        try:
            self._teacher = TeacherModel.open(distillation, student, config) if distillation else None
        except UserError as error:
            if not examples.store.kind.has_targets:
                raise
            self.events.warn(f"{error} So the run is measured as sft would be.")
            self.settings, self.method, self._teacher = MethodSettings(), self._general_method, None
        self._frozen = create_frozen_model(self.method, len(examples))
        self.evaluator = trained.base.create_evaluator(trained, examples, options, self.events)
        self.examples = self.evaluator.examples
        numbers: dict[Hashable, int] = {}
        self.prompts = np.array([numbers.setdefault(key, len(numbers)) for key in self.evaluator.prompt_keys()])
        self._find_metrics()

    def _find_metrics(self) -> None:
        """Lists the metrics by a trial on made-up outputs, and finds the one that decides."""
        options, base = self.options, self.trained.base
        rows = first_rows(self.examples) if self.trained.generates else self.examples
        trial = ModelResults(trial_measurements(self.method, base, rows))
        trial.predictions = self.evaluator.trial_predictions(trial.measurements)
        self.method_metrics = [name for stat in method_stats(self.method, trial.measurements) for name in stat.names]
        stats = list(self._stats(trial, is_trial=True))
        names = [name for stat in stats for name in stat.names]
        if repeated := [name for name in options.metrics if names.count(name) > 1]:
            raise UserError(f"--metric: '{repeated[0]}' is the name of a built-in metric. Rename your function.")
        self.directions = {name: stat.direction(name) for stat in stats for name in stat.names if stat.direction(name)}
        self.directions |= {"win_rate": 1} if options.judge else {}
        asked = [
            *(("--decide-by", name) for name in filter(None, [options.decide_by])),
            *(("--metric", name) for name in options.metrics),
        ]
        for option, name in asked:
            if name not in self.directions:
                hint = (
                    " Those of generated answers need --generate."
                    if self.trained.generates and not options.generate
                    else ""
                )
                advice = suggest(name, [*self.directions, *(FIELD_METRICS if option == "--metric" else ())])
                raise UserError(f"{option}: no metric '{name}' has a verdict here. {advice}{hint}")
        self.is_asked = bool(asked or options.judge)
        self.decided_by = (
            asked[0][1] if asked else "win_rate" if options.judge else self.evaluator.deciding_metric(names)
        )

    def _stats(self, results: ModelResults, *, is_trial: bool = False) -> Iterator[Stats]:
        predictions = results.predictions
        yield from (*method_stats(self.method, results.measurements), *predictions.stats)
        if not (answered := predictions.generated) and predictions.answers and self.options.metrics:
            if any(map(pass_at, self.options.metrics)):
                raise UserError(f"--metric: pass@K is for generated answers, and {self.target.name} generates none.")
            places = ["{}, line {}".format(*place) for place in row_places(self.examples)]
            expected = [[self.evaluator.texts(index)["expected"]] for index in range(len(places))]
            answered = Answered([predictions.answers[index] for index in range(len(places))], expected, places)
        yield from asked_stats(self.options, answered, is_trial=is_trial) if answered else ()

    @property
    def start_key(self) -> str:
        """Tells apart the bases whose results may differ, so that runs from one base measure it once."""
        trained, start = self.trained, self.target.start
        config, described = trained.config, self.target.description.model_dump(exclude={"date"})
        adapter = start and weights_fingerprints(str(start))["checksum"]
        parts = [
            config.model,
            adapter,
            trained.base.task,
            trained.base.stop_ids,
            trained.dtype,
            config.train.batch_size,
        ]
        rows = [self.examples.fingerprint(), self._general and self._general.fingerprint(), config.train.seed]
        return json.dumps([*parts, described, self.method, rows, self.evaluator.max_new_tokens], default=repr)

    def measure(self, bases: dict[str, tuple[ModelResults, FrozenModel]]) -> None:
        if (key := self.start_key) not in bases:
            bases[key] = self._measure_model(self._load(tuned=False), "the base"), self._frozen
        self.base, self._frozen = bases[key]
        self._frozen.stop_recording(Processes())
        self.tuned = self._measure_model(self._load(tuned=True), "the tuned model") if self.target.folder else self.base

    @property
    def _longest(self) -> int:
        longest = max(int(rows.column("length").max()) for rows in (self.examples, self._general) if rows)
        return min(longest, self.trained.config.data.max_length) + self.evaluator.max_new_tokens

    def _load(self, *, tuned: bool) -> Scorer:
        return self.trained.load_scorer(self._longest, self.events, tuned=tuned)

    def _measure_model(self, scorer: Scorer, who: str) -> ModelResults:
        trained, train = self.trained, self.trained.config.train
        tokens = _DEFAULT_MICRO_BATCH_TOKENS if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
        batcher, events = MicroBatcher(scorer, tokens), self.events

        def measure(method: Method, examples: ExampleSet, frozen: FrozenModel, task: str) -> list[Measurement]:
            context = Rollouts(trained.config, trained.base, trained.encoder, batcher, events)
            return measure_examples(method, batcher, examples, frozen, train.batch_size, events, task, context)

        results = ModelResults([])
        if self._teacher:
            scorer.teacher = self._teacher.load(trained.device, trained.dtype, self._longest, events)
        if not self.method.reward_settings:
            results.measurements = measure(self.method, self.examples, self._frozen, f"Scoring {who}")
        scorer.teacher = None
        if self._general:
            results.general = measure(
                self._general_method, self._general, FrozenModel(), f"Scoring {who} on general text"
            )
        results.predictions = self.evaluator.evaluate(scorer, results.measurements, who)
        results.stats = [by_prompt(stats, self.prompts) for stats in self._stats(results)]
        return results

    def rows(self, choose: Callable[[list[Row]], Iterable[int]] | None = None) -> list[Row]:
        """Returns each row's results. If no answers were generated, those that `choose` picks are answered now."""
        sides, rows = {"base": self.base, "tuned": self.tuned}, []
        for index, (source, line) in enumerate(row_places(self.examples)):
            row: Row = {"source": source, "line": line, **self.evaluator.texts(index)}
            row |= {
                side: each.predictions.answers.get(index) for side, each in sides.items() if each.predictions.answers
            }
            for side, results in sides.items():
                if results.measurements:
                    row[f"{side}_loss"] = row_loss(results.measurements[index])
                else:
                    row[f"{side}_reward"] = results.predictions.rewards[index]
            rows.append(row)
        chosen = list(choose(rows)) if choose else []
        for side, who in (("base", "the base"), ("tuned", "the tuned model")):
            if later := self.evaluator.answer_later(chosen, partial(self._load, tuned=side == "tuned"), who):
                rows = [row | {side: later.answers.get(index)} for index, row in enumerate(rows)]
        return rows

    def result(self, judged: Metrics) -> dict[str, Any]:
        metrics = judged | self._compare(self.base.stats, self.tuned.stats)
        result = {
            "examples": len(self.examples),
            "prompts": int(self.prompts.max()) + 1,
            "tuned": self.target.folder is not None,
            "verdict": metrics[self.decided_by]["verdict"],
            "finding": metrics[self.decided_by]["finding"],
            "decided_by": self.decided_by,
            "metrics": metrics,
            "trained_rows": self._trained_rows,
        }
        if self.options.generate:
            result["max_new_tokens"] = self.evaluator.max_new_tokens
        if self.tuned.predictions.confusions is not None:
            result["confusions"] = self.tuned.predictions.confusions
        if self._general:
            base, tuned = method_stats(self._general_method, self.base.general, self.tuned.general)
            result["general"] = {"examples": len(self._general), "metrics": self._compare([base], [tuned])}
        return result | {"warnings": list(self.events.warnings)}

    def _compare(self, base: Sequence[Stats], tuned: Sequence[Stats]) -> Metrics:
        metrics = compare_all(base, tuned, self.target.config.train.seed)
        if self.target.folder is None:  # a plain model has nothing to be compared with
            return {name: each | dict.fromkeys(("change_ci95", "verdict", "finding")) for name, each in metrics.items()}
        return metrics
