"""`eval --generate`: asks a model the rows' questions, and judges its answers."""

import math
from collections.abc import Iterable, Mapping

from tunecli.api.options import AnswerOptions, OwnMetric
from tunecli.api.responding import Responder
from tunecli.api.serving import TargetModels
from tunecli.api.training_data import TrainingData
from tunecli.data.responses import Response
from tunecli.data.store import ExampleSet
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.evaluation.generation import Answer
from tunecli.evaluation.intervals import Tally, mean_of
from tunecli.evaluation.labels import closed_set, confusions, invalid_labels, macro_f1
from tunecli.evaluation.outputs import Marks
from tunecli.evaluation.questions import PromptEndings, PromptMarkup, find_question
from tunecli.evaluation.text_metrics import text_tallies
from tunecli.events import Events
from tunecli.models.scorer import Scorer

Answers = dict[int, tuple[Answer, Response]]  # by the row's index


class AnswerJudge:
    """For a model that generates text. It is asked as `predict` would ask it."""

    def __init__(
        self, models: TargetModels, trained: TrainingData, examples: ExampleSet, is_pair: bool, options: AnswerOptions
    ) -> None:
        self._examples, self._trained, encoder = examples, trained, models.encoder
        self._decode, self._markup = encoder.vocabulary.decode, PromptMarkup.of(examples, encoder)
        found = {index: find_question(examples, index, is_pair=is_pair) for index in range(len(examples))}
        self.questions = {index: question for index, question in found.items() if question}
        self._responses = {index: question.response(encoder) for index, question in self.questions.items()}
        self._expected = [response.answer for response in self._responses.values()]
        self._prompts = {index: question.prompt for index, question in self.questions.items()}
        if self.questions and encoder.wraps_prompts:
            endings = PromptEndings(encoder)
            self._prompts = {index: endings.as_asked(context) for index, context in self._prompts.items()}
        longest = max((len(question.answer) for question in self.questions.values()), default=0)
        if trained.prompts.reasoning and not any(response.reasoning for response in self._responses.values()):
            longest += trained.prompts.longest_answer
        # Room for any right answer and more, but not for a base model to ramble on for long.
        self._responder = Responder(models, trained, options, longest * 3 // 2 + 16, examples.store.report.stop_ids)
        self.decoding = self._responder.decoding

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
        answers = self._responder.respond(scorer, [self._prompts[index] for index in asked], events, task)
        return dict(zip(asked, answers, strict=True))

    def texts(self, index: int) -> dict[str, str | None]:
        """The row's input, without the markup and system prompt around it, and its expected answer."""
        if index in self.questions:
            prompt, expected = self._prompts[index], self._responses[index].output
        else:
            sequence = self._examples[index].sequences[0]
            start = int(sequence.trained.argmax())
            prompt, expected = sequence.ids[: start if start > 1 else None], None
        return {"input": self._markup.split(self._decode(prompt))[1], "expected": expected}

    def _shown(self, answers: Answers) -> dict[int, str]:
        return {index: response.output for index, (_, response) in answers.items()}

    @property
    def labels(self) -> list[str] | None:
        """The training labels if these rows mostly have them, or else the rows' own if those are a closed set."""
        trained = set(self._trained.labels or ())
        if 2 * sum(answer in trained for answer in self._expected) > len(self._expected):
            return sorted(trained.union(self._expected))
        return closed_set(self._expected)

    def _tallies(self, answers: Answers, own_metrics: Mapping[str, OwnMetric]) -> list[Tally]:
        finals = self._finals(answers)
        responses = [*self._responses.values(), *(response for _, response in answers.values())]
        tallies = text_tallies(self._expected, finals, {each.answer: each.calls for each in responses})
        if labels := self.labels:
            tallies[1:1] = [macro_f1(self._expected, finals, labels), invalid_labels(finals, labels)]
        tallies.append(mean_of("stopped", [answer.stopped for answer, _ in answers.values()]))
        for name, metric in own_metrics.items():
            rows = zip(answers, finals, self._expected, strict=True)
            tallies.append(mean_of(name, [self._own_score(name, metric, *row) for row in rows]))
        return tallies

    def _finals(self, answers: Answers) -> list[str]:
        return [response.answer for _, response in answers.values()]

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
