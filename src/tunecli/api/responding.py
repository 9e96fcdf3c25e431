"""Generates answers to prompts and parses them, for `eval`, `predict` and `chat` alike."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tunecli.api.options import AnswerOptions
from tunecli.api.serving import TargetModels
from tunecli.api.training_data import TrainingData
from tunecli.data.responses import Response
from tunecli.evaluation.decoders import Tokens
from tunecli.evaluation.generation import Answer, Decoding, build_trie, generate
from tunecli.evaluation.questions import answer_tokens, parse_answer
from tunecli.events import Events
from tunecli.fast.forest import common_prefix
from tunecli.models.scorer import Scorer

_TRIAL_REASONING = "The"


class Responder:
    def __init__(
        self,
        models: TargetModels,
        trained: TrainingData,
        options: AnswerOptions,
        default_tokens: int,
        stop_ids: Iterable[int] = (),
    ) -> None:
        self._encoder = encoder = models.encoder
        self._labels = trained.required_labels() if options.only_labels else []
        decoding = models.decoding(options.max_new_tokens or default_tokens, options.temperature)
        self.decoding = self._free = replace(decoding, stop_ids={*decoding.stop_ids, *stop_ids})
        self._reasons_first = bool(self._labels and encoder.wraps_prompts and trained.prompts.reasoning)
        if self._labels and not self._reasons_first:
            spaces = [""] if encoder.wraps_prompts else ["", " "]  # without a template, a label may follow a space
            spellings = [space + label for label in self._labels for space in spaces]
            self.decoding = self._among([answer_tokens(encoder, text) for text in spellings])

    def respond(
        self, scorer: Scorer, prompts: Sequence[Tokens], events: Events, task: str = "Answering"
    ) -> list[tuple[Answer, Response]]:
        answers = generate(scorer, prompts, self.decoding, events, task)
        if self._reasons_first:
            self._end_in_labels(scorer, prompts, answers, events)
        return [
            (answer, parse_answer(self._encoder, prompt, answer.ids))
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def _end_in_labels(self, scorer: Scorer, prompts: Sequence[Tokens], answers: list[Answer], events: Events) -> None:
        """The reasoning is free. An answer that is no label is generated again after it, among the labels."""
        encoder = self._encoder
        spelled = [answer_tokens(encoder, label, _TRIAL_REASONING) for label in self._labels]
        shared = min(common_prefix(np.array(spelled[0][:-1]), np.array(each)) for each in spelled)
        decoding = self._among([each[shared:] for each in spelled])
        starts: dict[int, list[int]] = {}
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            response = parse_answer(encoder, prompt, answer.ids)
            if not answer.stopped or response.answer not in self._labels:
                reasoning = response.reasoning or response.answer or _TRIAL_REASONING
                while True:
                    starts[index] = answer_tokens(encoder, self._labels[0], reasoning)[: shared - len(spelled[0])]
                    room = (decoding.max_length or np.inf) - len(prompt) - len(starts[index])
                    if room >= decoding.max_new_tokens or len(reasoning) < 2:
                        break
                    reasoning = reasoning[: len(reasoning) * 3 // 4]
        longer = [np.array([*prompts[index], *start], np.int32) for index, start in starts.items()]
        labels = generate(scorer, longer, decoding, events, "Choosing labels") if longer else []
        for (index, start), label in zip(starts.items(), labels, strict=True):
            answers[index] = replace(label, ids=start + label.ids)

    def _among(self, allowed: list[list[int]]) -> Decoding:
        """Each of `allowed` ends in a stop token."""
        longest = max(map(len, allowed))
        return replace(
            self._free,
            stop_ids={*self._free.stop_ids, *(each[-1] for each in allowed)},
            max_new_tokens=longest if self._reasons_first else max(longest, self._free.max_new_tokens),
            allowed=build_trie(allowed),
        )
