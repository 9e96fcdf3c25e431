"""Records how training wrote its prompts, and restores that for answering."""

from collections import Counter
from functools import cached_property
from typing import Any, cast

import numpy as np

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.tokenize.encoder import TRANSCRIBED, ChatEncoder
from tunecli.inference.trained import TrainedModel
from tunecli.runs.record import PromptFormat
from tunecli.runs.rows import training_rows
from tunecli.runs.targets import Target
from tunecli.tasks.generate.constraints import grammar_tokenizer
from tunecli.tasks.generate.questions import PromptEndings, closed_labels, find_question, shared_system

_ROWS_READ = 2000
# The first release recorded these facts only in the wording of its warnings.
_RELEASED_TRANSCRIPTS, _RELEASED_OTHER_PROMPT = "turns are written as", "generation prompt ends in"


def describe_prompts(train: ExampleSet, encoder: ChatEncoder, tokenizer: Any) -> dict[str, Any]:
    """Returns the prompt fields of a `ModelDescription`, and gives `tokenizer` the template to be saved."""
    prompts = _prompt_format(train, encoder)
    apply_prompts(prompts, encoder)
    tokenizer.chat_template = encoder.saved_template
    system = encoder.system or shared_system(train, encoder)
    return {
        "labels": closed_labels(train, encoder),
        "system": system,
        "chat": encoder.wraps_prompts,
        "prompts": prompts,
    }


def apply_prompts(prompts: PromptFormat | None, encoder: ChatEncoder) -> None:
    """Makes the encoder, and its tokenizer's template, write the prompt that was trained."""
    if prompts and prompts.reasoning is not None and encoder.has_usable_template:
        encoder.set_prompt(reasoning=prompts.reasoning)


def restore_prompts(target: Target, encoder: ChatEncoder) -> None:
    """Applies a target's prompt format. A first-release run has its rows read only if they decide the prompt."""
    prompts = target.description.prompts
    if not prompts and target.record and encoder.wraps_prompts:
        depends = encoder.has_usable_template and PromptEndings(encoder).depend_on_reasoning
        prompts = inferred_prompts(target, encoder, training_rows(target, encoder) if depends else None)
    apply_prompts(prompts, encoder)


def inferred_prompts(target: Target, encoder: ChatEncoder, rows: ExampleSet | None) -> PromptFormat:
    """Infers the prompt format of a model that has no record of it."""
    if rows is not None:
        return _prompt_format(rows, encoder)
    warnings = " ".join(target.record.warnings) if target.record else ""
    reasoning = None
    if target.record and encoder.has_usable_template:
        reasoning = _RELEASED_OTHER_PROMPT in warnings and PromptEndings(encoder).own_reasoning is False
    return PromptFormat(takes_turns=encoder.wraps_prompts or _RELEASED_TRANSCRIPTS in warnings, reasoning=reasoning)


def _prompt_format(train: ExampleSet, encoder: ChatEncoder) -> PromptFormat:
    takes_turns = encoder.wraps_prompts or TRANSCRIBED in train.store.report.notes
    indices = np.unique(np.linspace(0, len(train) - 1, _ROWS_READ).astype(int)).tolist()
    questions = [question for index in indices if (question := find_question(train, index, first_only=True))]
    longest = max((len(question.answer) for question in questions), default=0)
    if not (questions and encoder.has_usable_template):
        return PromptFormat(takes_turns=takes_turns, longest_answer=longest)
    endings = PromptEndings(encoder)
    counts = Counter(endings.reasoning_after(question.prompt) for question in questions)
    reasoning: bool | None
    if not endings.depend_on_reasoning or not (counts[True] or counts[False]):
        reasoning = any(question.response(encoder).reasoning for question in questions)
    elif encoder.variables and endings.own_reasoning is not None and counts[endings.own_reasoning]:
        reasoning = endings.own_reasoning  # the user's choice, of two that were trained
    else:
        reasoning = counts[True] >= counts[False]
    is_templated = encoder.wraps_prompts or counts[True] or counts[False]
    return PromptFormat(takes_turns=takes_turns, reasoning=reasoning if is_templated else None, longest_answer=longest)


class TrainedPrompts:
    """Gives a trained model's prompt format and labels, from its record if possible, since its data may be gone."""

    def __init__(self, model: TrainedModel) -> None:
        self.model, self.encoder, self._target = model, cast(ChatEncoder, model.encoder), model.target

    @cached_property
    def format(self) -> PromptFormat:
        target = self._target
        return target.description.prompts or inferred_prompts(target, self.encoder, self.model.training_rows)

    @cached_property
    def grammar_tokenizer(self) -> Any:
        base = self.model.base
        return grammar_tokenizer(base.tokenizer, list(dict.fromkeys([*base.stop_ids, *self.encoder.end_of_turn_ids])))

    @cached_property
    def labels(self) -> list[str] | None:
        description, encoder = self._target.description, self.encoder
        if description.prompts:
            return description.labels
        # The first release left some templates' markup and reasoning in them.
        if self.model.training_rows is not None:
            return closed_labels(self.model.training_rows, encoder)
        return sorted({encoder.parser.parse(label).answer for label in description.labels or ()}) or None
