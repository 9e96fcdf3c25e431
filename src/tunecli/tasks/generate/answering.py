"""Generates answers in the trained prompt format and parses them, for `eval`, `predict` and `chat` alike."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from tunecli.data.examples import Tokens
from tunecli.data.rows import BadRow, Prompt
from tunecli.data.tokenize.catalog import PictureCatalog
from tunecli.data.tokenize.responses import Response
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.engine import generate
from tunecli.inference.inputs import Input, checked
from tunecli.inference.options import InferenceOptions
from tunecli.inference.request import Answer, Condition, Decoding, build_trie
from tunecli.kernels.forest import common_prefix
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.generate.constraints import before_stop, containing, schema_matcher
from tunecli.tasks.generate.prompts import TrainedPrompts
from tunecli.tasks.generate.questions import answer_tokens, parse_answer
from tunecli.terminal import plural

_TRIAL_REASONING, _TRIAL_ANSWER = "The", "{0}"
_PREDICT_TOKENS = 256


class Responder:
    def __init__(
        self, trained: TrainedPrompts, options: InferenceOptions, default_tokens: int, stop_ids: Iterable[int] = ()
    ) -> None:
        self._trained, encoder = trained, trained.encoder
        self._encoder, self._without_system = encoder, encoder.with_system(None)
        self._system = trained.model.target.description.system if options.system is None else options.system
        # Without markup, what all training prompts opened with can't be told from a system prompt.
        self._may_have_system = options.system is None and not trained.model.config.data.system
        if options.only_labels and trained.labels is None:
            raise UserError(
                "--only-labels needs a run whose training answers are a closed set of labels, and none is known for "
                f"{trained.model.target.name}. Leave it out."
            )
        self._labels = (trained.labels or []) if options.only_labels else []
        base = cast(Any, trained.model.base)
        self.decoding = self._unconstrained = Decoding(
            {*base.stop_ids, *encoder.end_of_turn_ids, *stop_ids},
            options.max_new_tokens or default_tokens,
            base.max_length,
            options.temperature,
            base.generation.top_k if options.top_k is None else options.top_k,
            options.top_p or base.generation.top_p,
            trained.model.config.train.seed if options.seed is None else options.seed,
            has_stop_string=containing(options.stop, encoder.vocabulary.decode) if options.stop else None,
        )
        self._stops = options.stop
        if options.json_schema is not None:
            grammar = schema_matcher(options.json_schema, trained.grammar_tokenizer)
            self.decoding = replace(self.decoding, grammar=grammar, ends_reasoning=self._end_of_reasoning())
        self._reasons_first = bool(self._labels and encoder.wraps_prompts and trained.format.reasoning)
        if self._labels and not self._reasons_first:
            spaces = [""] if encoder.wraps_prompts else ["", " "]  # without a template, a label may follow a space
            spellings = [space + label for label in self._labels for space in spaces]
            self.decoding = self._constrained_to([answer_tokens(encoder, text) for text in spellings])

    def tokens(self, prompt: Prompt) -> Tokens:
        given, system = prompt.input, prompt.system or self._system
        first = given if isinstance(given, str) else given[0]["content"]
        if self._may_have_system and not prompt.system and first.startswith(f"{system}\n\n"):
            system = None
        if isinstance(given, str) and self._trained.format.takes_turns:
            given = [{"role": "user", "content": given}]
        return self._without_system.prompt(given, system=system, tools=prompt.tools).ids

    def too_long(self, tokens: Tokens) -> str:
        return f"it has {len(tokens):,} tokens, which leaves no room in the model's {self.decoding.max_length:,}"

    def respond(
        self, scorer: TokenScorer, prompts: Sequence[Tokens], events: Events, task: str = "Answering"
    ) -> list[tuple[Answer, Response]]:
        answers = generate(scorer, prompts, self.decoding, events, task)
        if self._reasons_first:
            self._end_in_labels(scorer, prompts, answers, events)
        return [(answer, self.parse(prompt, answer)) for prompt, answer in zip(prompts, answers, strict=True)]

    def parse(self, prompt: Tokens, answer: Answer, *, finished: bool = True) -> Response:
        if self.decoding.grammar and not self.decoding.ends_reasoning:  # all is JSON, whatever markup its strings spell
            text = before_stop(self._encoder.vocabulary.decode(answer.ids), self._stops, finished=finished).strip()
            return Response("", text, [], text, {"role": "assistant", "content": text})
        return parse_answer(self._encoder, prompt, answer.ids, finished=finished, stops=self._stops)

    def _end_of_reasoning(self) -> Condition | None:
        """Returns the condition that a model which reasons has come to its answer."""
        encoder = self._encoder
        if not (encoder.wraps_prompts and self._trained.format.reasoning):
            return None
        written = encoder.vocabulary.decode(answer_tokens(encoder, _TRIAL_ANSWER, _TRIAL_REASONING))
        closer = written.rpartition(_TRIAL_ANSWER)[0].rpartition(_TRIAL_REASONING)[2].strip()
        return containing([closer], encoder.vocabulary.decode) if closer else None

    def _end_in_labels(
        self, scorer: TokenScorer, prompts: Sequence[Tokens], answers: list[Answer], events: Events
    ) -> None:
        """Replaces each answer that is no label: it keeps the reasoning, and then decodes among the labels."""
        encoder = self._encoder
        spelled = [answer_tokens(encoder, label, _TRIAL_REASONING) for label in self._labels]
        shared = min(common_prefix(np.array(spelled[0][:-1]), np.array(each)) for each in spelled)
        decoding = self._constrained_to([each[shared:] for each in spelled])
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
        longer = [np.array([*prompts[index], *start], prompts[index].dtype) for index, start in starts.items()]
        labels = generate(scorer, longer, decoding, events, "Choosing labels") if longer else []
        for (index, start), label in zip(starts.items(), labels, strict=True):
            answers[index] = replace(label, ids=start + label.ids)

    def _constrained_to(self, allowed: list[list[int]]) -> Decoding:
        """Returns a decoding that gives only the `allowed` answers, each of which ends in a stop token."""
        longest = max(map(len, allowed))
        return replace(
            self._unconstrained,
            stop_ids={*self._unconstrained.stop_ids, *(each[-1] for each in allowed)},
            max_new_tokens=longest if self._reasons_first else max(longest, self._unconstrained.max_new_tokens),
            allowed=build_trie(allowed),
        )


def answer_inputs(
    trained: TrainedPrompts, inputs: Sequence[Input], options: InferenceOptions, events: Events
) -> dict[int, dict[str, Any]]:
    responder, prompts = Responder(trained, options, _PREDICT_TOKENS), {}
    decoding = responder.decoding
    if catalog := trained.encoder.pictures:
        inputs = _without_broken_pictures(inputs, catalog, events)
    for index, item in enumerate(inputs):
        if item.prompt:
            try:
                prompts[index] = responder.tokens(item.prompt)
            except UserError as error:
                raise UserError(f"{item.place}: {error}") from error
            if decoding.room(prompts[index]) < 1:
                raise UserError(f"{item.place}: {responder.too_long(prompts[index])}. Shorten it.")
    longest = max(map(len, prompts.values())) + decoding.max_new_tokens
    scorer = cast(TokenScorer, trained.model.load_scorer(longest, events, tuned=options.tuned))
    start = time.perf_counter()
    answers, responses = zip(*responder.respond(scorer, [*prompts.values()], events), strict=True)
    tokens, seconds = sum(answer.tokens for answer in answers), time.perf_counter() - start
    how = " in int8, as the run was trained," if scorer.uses_int8 else ""
    events.say(f"Generated {plural(tokens, 'token')}{how} in {seconds:.1f} s: {tokens / seconds:,.1f} tokens a second.")
    if cut := [answer for answer in answers if not answer.stopped]:
        is_full = max(len(answer.ids) for answer in cut) < decoding.max_new_tokens
        limit = "the model's own limit" if is_full else f"--max-new-tokens ({decoding.max_new_tokens})"
        events.warn(f"{len(cut):,} of {plural(len(answers), 'answer')} ended at {limit}, unfinished.")
    reasons = trained.format.reasoning or any(response.reasoning for response in responses)
    has_calls = any(response.calls for response in responses)
    results: dict[int, dict[str, Any]] = {}
    for index, answer, response in zip(prompts, answers, responses, strict=True):
        result: dict[str, Any] = {"output": response.answer if options.only_labels else response.output}
        result |= {"reasoning": response.reasoning, "answer": response.answer} if reasons else {}
        result |= {"tool_calls": [asdict(call) for call in response.calls]} if has_calls else {}
        results[index] = result | {"confidence": math.exp(answer.logprob), "stopped": answer.stopped}
    return results


def _without_broken_pictures(inputs: Sequence[Input], catalog: PictureCatalog, events: Events) -> list[Input]:
    """Takes the prompt from each row with a picture that can't be read, so that the others are still answered."""

    def opened(item: Input) -> Input:
        try:
            for source in item.pictures:
                catalog.add(source)
        except BadRow as error:
            return replace(item, prompt=None, problem=str(error))
        return item

    kept = list(map(opened, inputs))
    checked([new for new, old in zip(kept, inputs, strict=True) if old.prompt], events)
    return kept
