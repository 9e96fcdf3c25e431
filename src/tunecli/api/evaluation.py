"""`eval`: the base beside the tuned model, on the same rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tunecli.api.answering import AnswerJudge
from tunecli.api.evaluation_rows import RowReader
from tunecli.api.options import EvalOptions
from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.api.training_data import TrainingData
from tunecli.data.classes import for_evaluation
from tunecli.data.splits import draw
from tunecli.data.store import ExampleSet
from tunecli.errors import UserError, suggest
from tunecli.evaluation.intervals import Tally, compare
from tunecli.evaluation.method_metrics import method_tallies, row_loss
from tunecli.evaluation.outputs import Marks, OutputJudge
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
    # For each row: source, line, input, expected, base_loss and tuned_loss; base and tuned if there are answers.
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
    judge = job.judge if isinstance(job.judge, AnswerJudge) and not options.generate else None
    if choose and judge and (chosen := sorted(set(choose(rows)) & judge.questions.keys())):
        base.marks = judge.answer(job.load(tuned=False), chosen, events, "Answers of the base")
        if target.folder:
            tuned.marks = judge.answer(job.load(tuned=True), chosen, events, "Answers of the tuned model")
        rows = job.rows(base, tuned)
    return Comparison(job.result(base, tuned, decided_by), rows)


@dataclass
class _Side:
    """What one model made of the rows."""

    measurements: list[Measurement]
    general: list[Measurement] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)


class _Job:
    def __init__(self, target: Target, options: EvalOptions, events: Events) -> None:
        self.target, self.options, self.events = target, options, events
        config, seed = target.config, target.config.train.seed
        self.models = TargetModels(target)
        self.method, self.general_method = create_method(config), find_method("sft")()
        trained = TrainingData(self.models)
        reader = RowReader(self.models, trained, self.method.row_kind, events)
        self.examples = draw(reader.given(options.data) if options.data else reader.held_out(), options.limit, seed)
        self.trained_rows = reader.count_trained(self.examples)
        if options.answers.system is not None:
            held_out = config.data.eval if isinstance(config.data.eval, list) else config.data.train
            sources = [options.data] if options.data else held_out
            self.examples = reader.under_system(self.examples, sources, options.answers.system)
        self.general = draw(reader.general(options.general), options.limit, seed) if options.general else None
        self.references = References(len(self.examples))
        self.judge: AnswerJudge | OutputJudge
        if (task := self.models.task).generates or options.generate:
            self.judge = AnswerJudge(
                self.models, trained, self.examples, self.method.row_kind == "pairs", options.answers
            )
            if options.generate:
                self.judge.check(events)
        else:
            if task.paired not in (None, self.examples.store.report.has_text_pairs):
                known, given = ("pairs of texts", "single texts")[:: 1 if task.paired else -1]
                events.warn(f"The model was trained on {known}, and these rows are read as {given}.")
            self.examples = for_evaluation(self.examples, task.labels, events) if task.has_labels else self.examples
            self.judge = OutputJudge(task, self.examples)

    def load(self, *, tuned: bool) -> Scorer:
        longest = max(int(rows.column("length").max()) for rows in (self.examples, self.general) if rows)
        longest = min(longest, self.target.config.data.max_length)
        longest += self.judge.decoding.max_new_tokens if isinstance(self.judge, AnswerJudge) else 0
        return self.models.load_scorer(longest, self.events, tuned=tuned)

    def examine(self, scorer: Scorer, who: str) -> _Side:
        train = self.target.config.train
        tokens = _DEFAULT_MICRO_BATCH_TOKENS if train.micro_batch_tokens == "auto" else train.micro_batch_tokens

        def measure(method: Method, examples: ExampleSet, references: References, task: str) -> list[Measurement]:
            objective = Objective(method, scorer, tokens, step_size=train.batch_size)
            return measure_set(objective, examples, references, self.events, task)

        side = _Side(measure(self.method, self.examples, self.references, f"Scoring {who}"))
        if self.general:
            side.general = measure(self.general_method, self.general, References(0), f"Scoring {who} on general text")
        if isinstance(self.judge, OutputJudge):
            side.marks = self.judge.mark(side.measurements)
        elif self.options.generate:
            side.marks = self.judge.mark(scorer, self.options.metrics, self.events, f"Answers of {who}")
        return side

    def deciding_metric(self, base: _Side) -> str:
        """The one that was asked for; else the task's or the user's own, exact match for labels, or the loss."""
        tallies = [*method_tallies(self.method, base.measurements), *base.marks.tallies]
        names = [name for tally in tallies for name in tally.names]
        if repeated := [name for name in self.options.metrics if names.count(name) > 1]:
            raise UserError(f"--metric: '{repeated[0]}' is the name of a built-in metric. Rename your function.")
        directed = [name for tally in tallies for name in tally.names if tally.direction(name)]
        if (name := self.options.decide_by) and name not in directed:
            hint = "" if self.options.generate else " Those of generated answers need --generate."
            raise UserError(f"--decide-by: no metric '{name}' has a verdict here. {suggest(name, directed)}{hint}")
        if isinstance(self.judge, OutputJudge):
            return name or self.judge.deciding_metric
        return name or next(iter(self.options.metrics), "exact_match" if "invalid_labels" in names else "loss")

    def rows(self, base: _Side, tuned: _Side) -> list[Row]:
        sources, rows = self.examples.store.report.sources, []
        places = zip(self.examples.column("source").tolist(), self.examples.column("line").tolist(), strict=True)
        for index, (source, line) in enumerate(places):
            row: Row = {"source": sources[source], "line": line, **self.judge.texts(index)}
            if base.marks.answers:
                row |= {"base": base.marks.answers.get(index), "tuned": tuned.marks.answers.get(index)}
            losses = row_loss(base.measurements[index]), row_loss(tuned.measurements[index])
            rows.append(row | {"base_loss": losses[0], "tuned_loss": losses[1]})
        return rows

    def result(self, base: _Side, tuned: _Side, decided_by: str) -> dict[str, Any]:
        metrics = self._compare(*method_tallies(self.method, base.measurements, tuned.measurements))
        for pair in zip(base.marks.tallies, tuned.marks.tallies, strict=True):
            metrics |= self._compare(*pair)
        result = {
            "examples": len(self.examples),
            "tuned": self.target.folder is not None,
            "verdict": metrics[decided_by]["verdict"],
            "decided_by": decided_by,
            "metrics": metrics,
            "trained_rows": self.trained_rows,
        }
        if self.options.generate and isinstance(self.judge, AnswerJudge):
            result["max_new_tokens"] = self.judge.decoding.max_new_tokens
        if tuned.marks.confusions is not None:
            result["confusions"] = tuned.marks.confusions
        if self.general:
            general = self._compare(*method_tallies(self.general_method, base.general, tuned.general))
            result["general"] = {"examples": len(self.general), "metrics": general}
        return result | {"warnings": list(self.events.warnings)}

    def _compare(self, base: Tally, tuned: Tally) -> Metrics:
        metrics = compare(base, tuned, self.target.config.train.seed)
        if self.target.folder is None:  # a plain model has nothing to be compared with
            return {name: metric | {"change_ci95": None, "verdict": None} for name, metric in metrics.items()}
        return metrics
