"""What the training rows say about the prompts that the tuned model is to be given."""

from collections import Counter
from typing import Any

import numpy as np

from tunecli.api.run_rows import training_rows
from tunecli.api.targets import Target
from tunecli.data.encoder import TRANSCRIBED, Encoder
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.store import ExampleSet
from tunecli.evaluation.questions import PromptEndings, closed_labels, find_question, shared_system
from tunecli.runs.prompts import PromptFormat

_ROWS_READ = 2000
# The first release recorded these facts only in the wording of its warnings.
_RELEASED_TRANSCRIPTS, _RELEASED_OTHER_PROMPT = "turns are written as", "generation prompt ends in"


def describe_prompts(train: ExampleSet, encoder: Encoder, tokenizer: Any) -> dict[str, Any]:
    """Those fields of a `ModelDescription`. It also gives the encoder's `tokenizer` the template to be saved."""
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


def apply_prompts(prompts: PromptFormat | None, encoder: RowEncoder) -> None:
    """Makes the encoder, and its tokenizer's template, write the prompt that was trained."""
    if prompts and prompts.reasoning is not None and isinstance(encoder, Encoder) and encoder.has_usable_template:
        encoder.set_prompt(reasoning=prompts.reasoning)


def restore_prompts(target: Target, encoder: RowEncoder) -> None:
    """`apply_prompts` for a target. A run of the first release has its rows read only if they decide the prompt."""
    prompts = target.description.prompts
    if not prompts and target.record and isinstance(encoder, Encoder) and encoder.wraps_prompts:
        depends = encoder.has_usable_template and PromptEndings(encoder).depend_on_reasoning
        prompts = inferred_prompts(target, encoder, training_rows(target, encoder) if depends else None)
    apply_prompts(prompts, encoder)


def inferred_prompts(target: Target, encoder: Encoder, rows: ExampleSet | None) -> PromptFormat:
    """For a model that has no record of them."""
    if rows is not None:
        return _prompt_format(rows, encoder)
    warnings = " ".join(target.record.warnings) if target.record else ""
    reasoning = None
    if target.record and encoder.has_usable_template:
        reasoning = _RELEASED_OTHER_PROMPT in warnings and PromptEndings(encoder).own_reasoning is False
    return PromptFormat(takes_turns=encoder.wraps_prompts or _RELEASED_TRANSCRIPTS in warnings, reasoning=reasoning)


def _prompt_format(train: ExampleSet, encoder: Encoder) -> PromptFormat:
    takes_turns = encoder.wraps_prompts or TRANSCRIBED in train.store.report.notes
    indices = np.unique(np.linspace(0, len(train) - 1, _ROWS_READ).astype(int)).tolist()
    questions = [question for index in indices if (question := find_question(train, index, is_pair=True))]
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
