"""What the training rows say about the prompts that the tuned model is to be given."""

from typing import Any

from tunecli.data.encoder import Encoder
from tunecli.data.store import ExampleSet
from tunecli.evaluation.questions import are_transcripts, closed_labels, shared_system
from tunecli.runs.prompts import PromptFormat


def describe_prompts(train: ExampleSet, encoder: Encoder, tokenizer: Any) -> dict[str, Any]:
    """Those fields of a `ModelDescription`. It is called before `tokenizer` is saved with the run."""
    return {
        "labels": closed_labels(train, encoder.vocabulary.decode),
        "system": encoder.system or shared_system(train, encoder),
        "prompts": PromptFormat(takes_turns=encoder.wraps_prompts or are_transcripts(train.store.report.notes)),
    }
