"""`eval --generate`: asks a model the rows' questions, and judges its answers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tunecli.api.lessons import Lessons
from tunecli.api.options import AnswerOptions, OwnMetric
from tunecli.api.serving import TargetModels
from tunecli.data.store import ExampleSet
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.evaluation.generation import Answer, generate
from tunecli.evaluation.intervals import Tally, mean_of
from tunecli.evaluation.labels import closed_set, confusions, invalid_labels, macro_f1
from tunecli.evaluation.outputs import Marks
from tunecli.evaluation.questions import Frame, final_answer, find_question, shown
from tunecli.evaluation.text_metrics import text_tallies
from tunecli.events import Events
from tunecli.models.scorer import Scorer

Answers = dict[int, Answer]  # by the row's index


class Quiz:
    def __init__(
        self, models: TargetModels, lessons: Lessons, examples: ExampleSet, is_pair: bool, options: AnswerOptions
    ) -> None:
        self._examples, self._lessons = examples, lessons
        self._decode, self._frame = models.encoder.vocabulary.decode, Frame.of(examples, models.encoder)
        found = {index: find_question(examples, index, is_pair=is_pair) for index in range(len(examples))}
        self.questions = {index: question for index, question in found.items() if question}
        self._expected = [final_answer(self._decode(question.answer)) for question in self.questions.values()]
        # Room for any right answer and more, but not for a base model to ramble on for long.
        enough = max((len(question.answer) for question in self.questions.values()), default=0) * 3 // 2 + 16
        labels = lessons.required_labels() if options.only_labels else None
        decoding = models.decoding(options.max_new_tokens or enough, options.temperature, labels)
        self.decoding = replace(decoding, stop_ids={*decoding.stop_ids, *examples.store.report.stop_ids})

    def check(self, events: Events) -> None:
        reason = "are bare text or bad answers, or data.max_length cuts their answers short"
        if not self.questions:
            raise UserError(f"--generate needs prompts and whole answers, and these rows {reason}. Leave it out.")
        if missing := len(self._examples) - len(self.questions):
            events.warn(f"{missing:,} of {len(self._examples):,} rows {reason}, so they get no generated answer.")
        limit = self.decoding.max_new_tokens
        if longer := sum(len(question.answer) > limit for question in self.questions.values()):
            events.warn(f"In {longer:,} of the rows the expected answer is over --max-new-tokens ({limit}).")

    def answer(self, scorer: Scorer, indices: Iterable[int], events: Events, task: str) -> Marks:
        """Without judging."""
        return Marks(self._shown(self._ask(scorer, indices, events, task)))

    def mark(self, scorer: Scorer, own_metrics: Mapping[str, OwnMetric], events: Events, task: str) -> Marks:
        answers, labels = self._ask(scorer, self.questions, events, task), self.labels
        confused = confusions(self._expected, self._finals(answers), labels) if labels else None
        return Marks(self._shown(answers), self._tallies(answers, own_metrics), confused)

    def _ask(self, scorer: Scorer, indices: Iterable[int], events: Events, task: str) -> Answers:
        asked = [index for index in indices if index in self.questions]
        answers = generate(scorer, [self.questions[index].prompt for index in asked], self.decoding, events, task)
        return dict(zip(asked, answers, strict=True))

    def texts(self, index: int) -> dict[str, str | None]:
        """The row's input, without the markup and system prompt around it, and its expected answer."""
        if question := self.questions.get(index):
            prompt, expected = question.prompt, shown(self._decode(question.answer))
        else:
            sequence = self._examples[index].sequences[0]
            start = int(sequence.trained.argmax())
            prompt, expected = sequence.ids[: start if start > 1 else None], None
        return {"input": self._frame.split(self._decode(prompt))[1], "expected": expected}

    def _shown(self, answers: Answers) -> dict[int, str]:
        return {index: shown(self._decode(answer.ids)) for index, answer in answers.items()}

    @property
    def labels(self) -> list[str] | None:
        """The training labels if these rows mostly have them, or else the rows' own if those are a closed set."""
        trained = set(self._lessons.labels or ())
        if 2 * sum(answer in trained for answer in self._expected) > len(self._expected):
            return sorted(trained.union(self._expected))
        return closed_set(self._expected)

    def _tallies(self, answers: Answers, own_metrics: Mapping[str, OwnMetric]) -> list[Tally]:
        finals = self._finals(answers)
        tallies = text_tallies(self._expected, finals)
        if labels := self.labels:
            tallies[1:1] = [macro_f1(self._expected, finals, labels), invalid_labels(finals, labels)]
        tallies.append(mean_of("stopped", [answer.stopped for answer in answers.values()]))
        for name, metric in own_metrics.items():
            rows = zip(answers, finals, self._expected, strict=True)
            tallies.append(mean_of(name, [self._own_score(name, metric, *row) for row in rows]))
        return tallies

    def _finals(self, answers: Answers) -> list[str]:
        return [final_answer(self._decode(answer.ids)) for answer in answers.values()]

    def _own_score(self, name: str, metric: OwnMetric, index: int, answer: str, expected: str) -> float:
        try:
            if not math.isfinite(score := metric(answer, expected)):
                raise ValueError(f"it gave {score}")
        except Exception as error:  # the user's code may raise anything
            store, row = self._examples.store, self._examples.store.rows[self._examples.rows[index]]
            raise TunecliError(
                f"{store.report.sources[row['source']]}, line {row['line']}: the metric {name} failed on the answer "
                f"{answer[:80]!r} ({type(error).__name__}: {first_line(error)}). It must give a number for any answer."
            ) from error
        return float(score)
