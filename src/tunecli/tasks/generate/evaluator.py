"""`eval --generate`: asks a model the rows' questions, and computes metrics of its answers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Tokens
from tunecli.data.tokenize.responses import Response
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.evaluation.intervals import MetricStats, mean_of
from tunecli.evaluation.labels import closed_set, confusions, invalid_labels, macro_f1
from tunecli.evaluation.text_metrics import text_stats
from tunecli.events import Events
from tunecli.inference.options import EvalOptions, OwnMetric
from tunecli.inference.request import Answer
from tunecli.inference.rollouts import with_answer
from tunecli.methods import create_method
from tunecli.methods.base import HIGHER, LOWER, lower_is_better
from tunecli.scoring.measurements import Measurement
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.base import Evaluator, Predictions
from tunecli.tasks.generate.answering import Responder
from tunecli.tasks.generate.prompts import TrainedPrompts
from tunecli.tasks.generate.questions import PromptEndings, PromptMarkup, expected_response, find_question

Responses = dict[int, tuple[Answer, Response]]  # by the row's index


class AnswerEvaluator(Evaluator):
    """Generates each row's answer as `predict` would, and compares it with the expected one."""

    def __init__(self, trained: TrainedPrompts, examples: ExampleSet, options: EvalOptions, events: Events) -> None:
        super().__init__(trained.model.base.task, examples)
        self._trained, self._options, self._events, encoder = trained, options, events, trained.encoder
        self._decode, self._markup = encoder.vocabulary.decode, PromptMarkup.of(examples, encoder)
        self._prompts: dict[int, Tokens] = {}
        self._responses: dict[int, Response] = {}  # the expected ones
        self._responder = Responder(trained, options.answers, self._read_rows(), examples.store.report.stop_ids)
        self._expected = [response.answer for response in self._responses.values()]
        self.max_new_tokens = self._responder.decoding.max_new_tokens
        if options.generate:
            self._check_questions(events)

    def _read_rows(self) -> int:
        """Finds the prompts and the expected answers. Returns how many tokens an answer gets by default."""
        trained, examples, encoder = self._trained, self.examples, self._trained.encoder
        first_only = examples.store.kind.has_sides
        found = {index: find_question(examples, index, first_only=first_only) for index in range(len(examples))}
        self.questions = {index: question for index, question in found.items() if question}
        self._responses = {index: question.response(encoder) for index, question in self.questions.items()}
        self._prompts = {index: question.prompt for index, question in self.questions.items()}
        if self.questions and encoder.wraps_prompts:
            endings = PromptEndings(encoder)
            self._prompts = {index: endings.as_asked(context) for index, context in self._prompts.items()}
        longest = max((len(question.answer) for question in self.questions.values()), default=0)
        if trained.format.reasoning and not any(response.reasoning for response in self._responses.values()):
            longest += trained.format.longest_answer
        return longest * 3 // 2 + 16  # room for any right answer and more, but not for a base model to ramble on

    def _check_questions(self, events: Events) -> None:
        reason = "are bare text or bad answers, or data.max_length cuts their answers short"
        if not self.questions:
            raise UserError(f"--generate needs prompts and whole answers, and these rows {reason}. Leave it out.")
        if missing := len(self.examples) - len(self.questions):
            events.warn(f"{missing:,} of {len(self.examples):,} rows {reason}, so they get no generated answer.")
        limit = self.max_new_tokens
        if longer := sum(len(question.answer) > limit for question in self.questions.values()):
            events.warn(f"In {longer:,} of the rows the expected answer is over --max-new-tokens ({limit}).")

    def deciding_metric(self, names: Sequence[str]) -> str:
        """Returns the user's first metric, or else exact match for labels, or else the loss."""
        return next(iter(self._options.metrics), "exact_match" if "invalid_labels" in names else "loss")

    def evaluate(self, scorer: TokenScorer, measurements: Sequence[Measurement], who: str) -> Predictions:
        if not self._options.generate:
            return Predictions()
        return self._predictions(self._ask(scorer, list(self._prompts), who))

    def _predictions(self, answers: Responses) -> Predictions:
        finals, labels = [answers[index][1].answer for index in self._responses], self.labels
        confused = confusions(self._expected, finals, labels) if labels else None
        return Predictions(_outputs(answers), self._stats(answers, finals, labels), confused)

    def answer_later(self, indices: Iterable[int], load: Callable[[], Any], who: str) -> Predictions | None:
        asked = [] if self._options.generate else sorted(self._prompts.keys() & set(indices))
        return Predictions(_outputs(self._ask(load(), asked, who))) if asked else None

    def _ask(self, scorer: TokenScorer, asked: list[int], who: str) -> Responses:
        prompts = [self._prompts[index] for index in asked]
        responses = self._responder.respond(scorer, prompts, self._events, f"Answers of {who}")
        return dict(zip(asked, responses, strict=True))

    def texts(self, index: int) -> dict[str, Any]:
        """Returns the row's input, without markup and system prompt, its expected answer, and any pictures."""
        if index in self._prompts:
            prompt, expected = self._prompts[index], self._responses[index].output if index in self._responses else None
        else:
            sequence = self.examples[index].sequences[0]
            start = int(sequence.trained.argmax())
            prompt, expected = sequence.ids[: start if start > 1 else None], None
        if not (self.examples.store.pictures and (catalog := self._trained.encoder.pictures)):
            return {"input": self._markup.split(self._decode(prompt))[1], "expected": expected}
        text = self._markup.split(self._trained.encoder.with_markers(prompt))[1]
        return {"input": text, "images": [each.path for each in catalog.find(prompt)], "expected": expected}

    @property
    def labels(self) -> list[str] | None:
        """Returns the training labels if these rows mostly have them, or else the rows' own, if a closed set."""
        trained = set(self._trained.labels or ())
        if 2 * sum(answer in trained for answer in self._expected) > len(self._expected):
            return sorted(trained.union(self._expected))
        return closed_set(self._expected)

    def _stats(self, answers: Responses, finals: list[str], labels: list[str] | None) -> list[MetricStats]:
        responses = [*self._responses.values(), *(response for _, response in answers.values())]
        stats = text_stats(self._expected, finals, {each.answer: each.calls for each in responses}) if finals else []
        if labels:
            stats[1:1] = [macro_f1(self._expected, finals, labels), invalid_labels(finals, labels)]
        stats.append(mean_of("stopped", [answer.stopped for answer, _ in answers.values()]))
        for name, metric in self._options.metrics.items():
            expected = {index: response.answer for index, response in self._responses.items()}
            rows = [(index, response.answer, expected.get(index, "")) for index, (_, response) in answers.items()]
            direction = LOWER if lower_is_better(name) or name.startswith("invalid_") else HIGHER
            stats.append(mean_of(name, [self._own_score(name, metric, *row) for row in rows], direction))
        return stats

    def _own_score(self, name: str, metric: OwnMetric, index: int, answer: str, expected: str) -> float:
        try:
            if not math.isfinite(score := metric(answer, expected)):
                raise ValueError(f"it gave {score}")
        except Exception as error:  # the user's code may raise anything
            store, row = self.examples.store, self.examples.store.rows[self.examples.rows[index]]
            raise TunecliError(
                f"{store.report.sources[row['source']]}, line {row['line']}: the metric {name} failed on the answer "
                f"{answer[:80]!r} ({type(error).__name__}: {first_line(error)}). It must give a number for any answer."
            ) from error
        return float(score)


class PromptEvaluator(AnswerEvaluator):
    """Evaluates a method that trains on prompts, whose rows may have no answer, and by its rewards if it has any."""

    def _read_rows(self) -> int:
        model, examples, encoder = self._trained.model, self.examples, self._trained.encoder
        method, indices = create_method(model.config), range(len(examples))
        self._prompts = {index: examples[index].sequences[0].ids for index in indices}
        found = {index: expected_response(examples, index, encoder, first_only=True) for index in indices}
        self._responses = {index: response for index, response in found.items() if response}
        self._rewards = (
            model.base.open_rewards(model.config, method, encoder, [examples]) if method.reward_settings else None
        )
        return method.sampled_size[1]

    def _check_questions(self, events: Events) -> None:
        pass

    def deciding_metric(self, names: Sequence[str]) -> str:
        return next(iter(self._options.metrics), "reward" if self._rewards else super().deciding_metric(names))

    def _predictions(self, answers: Responses) -> Predictions:
        predictions = super()._predictions(answers)
        if not self._rewards:
            return predictions
        record = self._trained.model.target.record
        sampled = [with_answer(self._prompts[index], answer) for index, (answer, _) in answers.items()]
        state = {"global_step": record.steps, "max_steps": record.total_steps} if record else {}
        rewarded = self._rewards.score([self.examples[index] for index in answers], sampled, state)
        stats = [mean_of(name, each) for name, each in ({"reward": rewarded.totals} | rewarded.each).items()]
        lengths = mean_of("answer_tokens", [answer.tokens for answer, _ in answers.values()], direction=0)
        return replace(predictions, stats=[*stats, *predictions.stats, lengths], rewards=rewarded.totals)


def _outputs(answers: Responses) -> dict[int, str]:
    return {index: response.output for index, (_, response) in answers.items()}
