"""`eval`: the base beside the tuned model, on the same rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tunecli.api.answering import Answers, Quiz
from tunecli.api.evaluation_rows import RowReader
from tunecli.api.lessons import Lessons
from tunecli.api.options import EvalOptions
from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.data.splits import draw
from tunecli.data.store import ExampleSet
from tunecli.errors import UserError, suggest
from tunecli.evaluation.intervals import Tally, compare
from tunecli.evaluation.method_metrics import method_tallies, row_loss
from tunecli.evaluation.scoring import measure_set
from tunecli.events import Events
from tunecli.methods import Method, create_method, find_method
from tunecli.models.objective import Measurement, Objective
from tunecli.models.references import References
from tunecli.models.scorer import Scorer

_DEFAULT_MICRO_BATCH_TOKENS = 2048

Row = dict[str, Any]
Metrics = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Comparison:
    result: dict[str, Any]  # what --json prints
    # For each row: source, line, input, expected, base_loss and tuned_loss; base and tuned if answers were generated.
    rows: list[Row]


def run_evaluation(
    target: Target, options: EvalOptions, events: Events, choose: Callable[[list[Row]], Iterable[int]] | None = None
) -> Comparison:
    """Without `options.generate`, `choose` may pick rows by their losses, and only those are answered."""
    job = _Job(target, options, events)
    base = tuned = job.examine(job.load(tuned=False), "the base")
    decided_by = job.deciding_metric(base)
    if target.folder:
        job.references.sealed = True
        tuned = job.examine(job.load(tuned=True), "the tuned model")
    rows = job.rows(base, tuned)
    if choose and not options.generate and (chosen := sorted(set(choose(rows)) & job.quiz.questions.keys())):
        base.answers = job.quiz.ask(job.load(tuned=False), chosen, events, "Answers of the base")
        if target.folder:
            tuned.answers = job.quiz.ask(job.load(tuned=True), chosen, events, "Answers of the tuned model")
        rows = job.rows(base, tuned)
    return Comparison(job.result(base, tuned, decided_by), rows)


@dataclass
class _Side:
    """What one model made of the rows."""

    measurements: list[Measurement]
    general: list[Measurement] = field(default_factory=list)
    answers: Answers = field(default_factory=dict)
    answer_tallies: list[Tally] = field(default_factory=list)


class _Job:
    def __init__(self, target: Target, options: EvalOptions, events: Events) -> None:
        self.target, self.options, self.events = target, options, events
        config, seed = target.config, target.config.train.seed
        self.method, self.general_method = create_method(config), find_method("sft")()
        self.models = TargetModels(target)
        lessons = Lessons(self.models)
        reader = RowReader(self.models, lessons, self.method.rows, events)
        self.examples = draw(reader.given(options.data) if options.data else reader.held_out(), options.limit, seed)
        self.trained_rows = reader.count_trained(self.examples)
        if options.answers.system is not None:
            held_out = config.data.eval if isinstance(config.data.eval, list) else config.data.train
            sources = [options.data] if options.data else held_out
            self.examples = reader.under_system(self.examples, sources, options.answers.system)
        self.general = draw(reader.general(options.general), options.limit, seed) if options.general else None
        self.references = References(len(self.examples))
        self.quiz = Quiz(self.models, lessons, self.examples, self.method.rows == "pairs", options.answers)
        if options.generate:
            self.quiz.check(events)

    def load(self, *, tuned: bool) -> Scorer:
        longest = max(int(rows.column("length").max()) for rows in (self.examples, self.general) if rows)
        longest = min(longest, self.target.config.data.max_length) + self.quiz.decoding.max_new_tokens
        return self.models.load_scorer(longest, self.events, tuned=tuned)

    def examine(self, scorer: Scorer, who: str) -> _Side:
        tokens = self.target.config.train.micro_batch_tokens

        def measure(method: Method, examples: ExampleSet, references: References, task: str) -> list[Measurement]:
            objective = Objective(method, scorer, _DEFAULT_MICRO_BATCH_TOKENS if tokens == "auto" else tokens)
            return measure_set(objective, examples, references, self.events, task)

        side = _Side(measure(self.method, self.examples, self.references, f"Scoring {who}"))
        if self.general:
            side.general = measure(self.general_method, self.general, References(0), f"Scoring {who} on general text")
        if self.options.generate:
            side.answers = self.quiz.ask(scorer, self.quiz.questions, self.events, f"Answers of {who}")
            side.answer_tallies = self.quiz.tallies(side.answers, self.options.metrics)
        return side

    def deciding_metric(self, base: _Side) -> str:
        """The one that was asked for; else the user's own, exact match for labels, or the loss."""
        tallies = [*method_tallies(self.method, base.measurements), *base.answer_tallies]
        names = [name for tally in tallies for name in tally.names]
        if repeated := [name for name in self.options.metrics if names.count(name) > 1]:
            raise UserError(f"--metric: '{repeated[0]}' is the name of a built-in metric. Rename your function.")
        directed = [name for tally in tallies for name in tally.names if tally.direction(name)]
        if (name := self.options.decide_by) and name not in directed:
            hint = "" if self.options.generate else " Those of generated answers need --generate."
            raise UserError(f"--decide-by: no metric '{name}' has a verdict here. {suggest(name, directed)}{hint}")
        return name or next(iter(self.options.metrics), "exact_match" if "invalid_labels" in names else "loss")

    def rows(self, base: _Side, tuned: _Side) -> list[Row]:
        sources, rows = self.examples.store.report.sources, []
        places = zip(self.examples.column("source").tolist(), self.examples.column("line").tolist(), strict=True)
        for index, (source, line) in enumerate(places):
            row: Row = {"source": sources[source], "line": line, **self.quiz.texts(index)}
            if base.answers:
                row |= {"base": self.quiz.text(base.answers.get(index))}
                row |= {"tuned": self.quiz.text(tuned.answers.get(index))}
            losses = row_loss(base.measurements[index]), row_loss(tuned.measurements[index])
            rows.append(row | {"base_loss": losses[0], "tuned_loss": losses[1]})
        return rows

    def result(self, base: _Side, tuned: _Side, decided_by: str) -> dict[str, Any]:
        metrics = self._compare(*method_tallies(self.method, base.measurements, tuned.measurements))
        for pair in zip(base.answer_tallies, tuned.answer_tallies, strict=True):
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
            result["max_new_tokens"] = self.quiz.decoding.max_new_tokens
        if "invalid_labels" in metrics:
            result["confusions"] = self.quiz.confusions(tuned.answers)
        if self.general:
            general = self._compare(*method_tallies(self.general_method, base.general, tuned.general))
            result["general"] = {"examples": len(self.general), "metrics": general}
        return result | {"warnings": list(self.events.warnings)}

    def _compare(self, base: Tally, tuned: Tally) -> Metrics:
        metrics = compare(base, tuned, self.target.config.train.seed)
        if self.target.folder is None:  # a plain model has nothing to be compared with
            return {name: metric | {"change_ci95": None, "verdict": None} for name, metric in metrics.items()}
        return metrics
