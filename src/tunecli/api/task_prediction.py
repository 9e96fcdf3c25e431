"""`predict` for classifiers and embedding models."""

from collections.abc import ItemsView, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tunecli.api.inputs import Input
from tunecli.api.serving import TargetModels
from tunecli.data.examples import Example
from tunecli.data.findings import plural
from tunecli.data.records import Document, Prompt
from tunecli.data.rows import BadRow
from tunecli.data.steps import micro_batches
from tunecli.data.text_encoder import TextEncoder
from tunecli.data.vocabulary import Passage
from tunecli.errors import UserError, suggest
from tunecli.events import Events, Progress
from tunecli.methods import Task

_TOKENS_AT_ONCE = 2048


def run_task_prediction(
    models: TargetModels,
    inputs: Sequence[Input],
    prompt_name: str | None,
    top_labels: int | None,
    tuned: bool,
    events: Events,
) -> list[dict[str, Any]]:
    """Each input's output, which is None for a blank one; for a label, also the probabilities."""
    encoder, limit = models.row_encoder, models.target.config.data.max_length
    passages: dict[int, Passage] = {}
    for index, item in enumerate(inputs):
        try:
            passages |= {index: _passage(models, item.prompt, prompt_name)} if item.prompt else {}
        except BadRow as error:
            raise UserError(f"{item.place}: {error}.") from error
    sequences = dict(zip(passages, encoder.tokenize(list(passages.values())), strict=True))
    if isinstance(encoder, TextEncoder) and (long := [index for index in sequences if len(sequences[index]) > limit]):
        events.warn(
            f"{plural(len(long), 'text')} had to be cut to {limit:,} tokens. The first is {inputs[long[0]].place}."
        )
        sequences |= {index: encoder.shorten(passages[index], sequences[index], limit) for index in long}
    scorer, results = models.load_scorer(limit, events, tuned=tuned), dict[int, dict[str, Any]]()
    examples = [Example((sequence,), index) for index, sequence in sequences.items()]
    for group in micro_batches(examples, _TOKENS_AT_ONCE, shared=False):
        with torch.no_grad():
            scored = scorer([example.sequences[0] for example in group])
        for example, output in zip(group, scored, strict=True):
            results[example.index] = _result(models.task, output.cpu(), top_labels)
        events.emit(Progress("Predicting", len(results), len(examples)))
    blank = dict.fromkeys(next(iter(results.values())))
    return [results.get(index, blank) for index in range(len(inputs))]


def _passage(models: TargetModels, prompt: Prompt, prompt_name: str | None) -> Passage:
    encoder, text = models.row_encoder, str(prompt.input)
    if not isinstance(encoder, TextEncoder):
        return encoder.render([Document(str(Path(text).expanduser()))], "images", set())[0]
    if models.task.paired and prompt.second is None:
        raise BadRow("it is one text, and the model was trained on pairs; give --data a file with both columns")
    prompts = encoder.format.prompts
    if prompt_name and prompt_name not in prompts:
        raise UserError(f"--prompt-name: the model has no prompt '{prompt_name}'. {suggest(prompt_name, prompts)}")
    return encoder.passage(text, prompt.second, prompts[prompt_name] if prompt_name else None)


def _result(task: Task, output: Tensor, top_labels: int | None) -> dict[str, Any]:
    if not task.has_labels:
        return {"output": output.item() if task.regression else output.tolist()}
    chances = output.softmax(0)
    order = chances.argsort(descending=True, stable=True)[:top_labels]
    probabilities = _Probabilities(task.labels, order.int().numpy(), chances[order].numpy())
    return {"output": task.labels[order[0]], "confidence": chances[order[0]].item(), "probabilities": probabilities}


class _Probabilities(Mapping[str, float]):
    """Each label's probability, the likeliest first, in two small arrays."""

    def __init__(self, labels: Sequence[str], order: NDArray[Any], chances: NDArray[Any]) -> None:
        self._labels, self._order, self._chances = labels, order, chances

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[str]:
        return map(self._labels.__getitem__, self._order.tolist())

    def __getitem__(self, label: str) -> float:
        return dict(self.items())[label]

    def items(self) -> ItemsView[str, float]:
        return dict(zip(self, self._chances.tolist(), strict=True)).items()
