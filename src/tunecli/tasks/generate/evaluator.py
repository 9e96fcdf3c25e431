"""`eval --generate`: asks a model the rows' questions, and computes metrics of its answers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tunecli.data.dataset.statistics import place
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Tokens
from tunecli.data.tokenize.responses import Response
from tunecli.errors import UserError
from tunecli.evaluation.asked_metrics import Answered, checked_score, is_corpus_level
from tunecli.evaluation.intervals import MetricStats, by_prompt, mean_of
from tunecli.evaluation.labels import closed_set, confusions, invalid_labels, macro_f1
from tunecli.evaluation.text_metrics import is_right, text_stats
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.inference.request import Answer
from tunecli.inference.rollouts import with_answer
from tunecli.methods import create_method
from tunecli.scoring.measurements import Measurement
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.base import Evaluator, Predictions
from tunecli.tasks.generate.answering import Responder
from tunecli.tasks.generate.prompts import TrainedPrompts
from tunecli.tasks.generate.questions import PromptEndings, PromptMarkup, expected_response, find_question

Responses = dict[int, tuple[Answer, Response]]  # by the row's index
_DRAWN_AT = 0.8  # the temperature of pass@k's answers, unless one is given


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
        self._rows_of: dict[bytes, list[int]] = {}  # by prompt, whose references they are
        for index, prompt in self._prompts.items():
            self._rows_of.setdefault(prompt.tobytes(), []).append(index)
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
        return "exact_match" if "invalid_labels" in names else "loss"

    def prompt_keys(self) -> Sequence[Hashable]:
        """Goes by all that precedes the last answer, since many chats may open alike."""
        return [
            self._prompts[index].tobytes() if index in self._prompts else key
            for index, key in enumerate(super().prompt_keys())
        ]

    def evaluate(self, scorer: TokenScorer, measurements: Sequence[Measurement], who: str) -> Predictions:
        if not self._options.generate:
            return Predictions()
        predictions = self._predictions(self._ask(scorer, list(self._prompts), who))
        if not (predictions.generated and self._options.draws):
            return predictions
        passed = self._count_passes(scorer, predictions.generated, who)
        return replace(predictions, generated=replace(predictions.generated, passed=passed))

    def trial_predictions(self, measurements: Sequence[Measurement]) -> Predictions:
        blank = Answer(), self._trained.encoder.parser.parse("")
        return (
            AnswerEvaluator._predictions(self, dict.fromkeys(self._prompts, blank))
            if self._options.generate
            else Predictions()
        )

    def _predictions(self, answers: Responses) -> Predictions:
        groups, labels = list(self._rows_of.values()), self.labels
        references = [[self._responses[index].answer for index in rows if index in self._responses] for rows in groups]
        finals, places = [answers[rows[0]][1].answer for rows in groups], [self._place(rows[0]) for rows in groups]
        responses = [*self._responses.values(), *(response for _, response in answers.values())]
        known = [number for number, own in enumerate(references) if own]
        calls = {each.answer: each.calls for each in responses}
        stats = (
            text_stats([references[n] for n in known], [finals[n] for n in known], calls, by_row=bool(labels))
            if known
            else []
        )
        given = [answers[index][1].answer for index in self._responses]
        if labels:
            numbers = {key: number for number, key in enumerate(self._rows_of)}
            prompts = np.unique(
                [numbers[self._prompts[index].tobytes()] for index in self._responses], return_inverse=True
            )[1]
            by_row = macro_f1(self._expected, given, labels), invalid_labels(given, labels)
            stats[1:1] = [cast(MetricStats, by_prompt(each, prompts)) for each in by_row]
        stats.append(
            replace(mean_of("stopped", [answers[rows[0]][0].stopped for rows in groups]), examples=len(answers))
        )
        generated = Answered(
            finals, references, places, is_text=True, passed=[0] * len(groups), are_labels=bool(labels)
        )
        confused = confusions(self._expected, given, labels) if labels else None
        return Predictions(_outputs(answers), stats, confused, generated=generated)

    def _count_passes(self, scorer: TokenScorer, answered: Answered, who: str) -> list[int]:
        """Draws answers to each prompt, and counts the right ones: by the user's first metric, if there is one."""
        options, draws = self._options, self._options.draws
        settings = replace(options.answers, temperature=options.answers.temperature or _DRAWN_AT)
        responder = Responder(self._trained, settings, self.max_new_tokens, self.examples.store.report.stop_ids)
        prompts = [self._prompts[rows[0]] for rows in self._rows_of.values() for _ in range(draws)]
        drawn = [response for _, response in responder.respond(scorer, prompts, self._events, f"Samples of {who}")]
        own = [(name, each) for name, each in options.metrics.items() if each and not is_corpus_level(each)]
        matches = is_right(
            answered.references, {each.answer: each.calls for each in (*self._responses.values(), *drawn)}
        )

        def passes(prompt: int, answer: str) -> bool:
            if not own:
                return bool(answered.references[prompt]) and matches(prompt, answer)
            return any(
                checked_score(*own[0], answered.places[prompt], answer, each) >= 1
                for each in answered.references[prompt] or [""]
            )

        return (
            np.reshape([passes(number // draws, each.answer) for number, each in enumerate(drawn)], (-1, draws))
            .sum(1)
            .tolist()
        )

    def _place(self, index: int) -> str:
        return "{source}, line {line}".format(**place(self.examples.store, self.examples.rows[index]))

    def answer_later(self, indices: Iterable[int], load: Callable[[], Any], who: str) -> Predictions | None:
        asked = [] if self._options.generate else sorted(self._prompts.keys() & set(indices))
        return Predictions(_outputs(self._ask(load(), asked, who))) if asked else None

    def _ask(self, scorer: TokenScorer, asked: list[int], who: str) -> Responses:
        prompts = {self._prompts[index].tobytes(): self._prompts[index] for index in asked}
        responses = self._responder.respond(scorer, list(prompts.values()), self._events, f"Answers of {who}")
        found = dict(zip(prompts, responses, strict=True))
        return {index: found[self._prompts[index].tobytes()] for index in asked}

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
        return "reward" if self._rewards else super().deciding_metric(names)

    def trial_predictions(self, measurements: Sequence[Measurement]) -> Predictions:
        predictions, names = (
            super().trial_predictions(measurements),
            ["reward", *self._rewards.names] if self._rewards else [],
        )
        return replace(predictions, stats=[*(mean_of(name, [0]) for name in names), *predictions.stats])

    def _predictions(self, answers: Responses) -> Predictions:
        predictions = super()._predictions(answers)
        if not self._rewards:
            return predictions
        record = self._trained.model.target.record
        sampled = [with_answer(self._prompts[index], answer) for index, (answer, _) in answers.items()]
        steps = record.steps if record else 1
        state = {"global_step": steps, "max_steps": steps, "epoch": self._trained.model.config.train.epochs}
        rewarded = self._rewards.score([self.examples[index] for index in answers], sampled, state)
        stats = [mean_of(name, each) for name, each in ({"reward": rewarded.totals} | rewarded.each).items()]
        lengths = mean_of("answer_tokens", [answer.tokens for answer, _ in answers.values()], direction=0)
        return replace(predictions, stats=[*stats, *predictions.stats, lengths], rewards=rewarded.totals)


def _outputs(answers: Responses) -> dict[int, str]:
    return {index: response.output for index, (_, response) in answers.items()}
