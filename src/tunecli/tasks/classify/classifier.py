"""The base class of text and image classifiers, with their labels, head and metrics."""

import copy
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tunecli.config.schema import Config, DataSettings, MethodSettings
from tunecli.data.dataset.splits import Splits
from tunecli.data.dataset.store import ExampleSet, label_key
from tunecli.data.examples import TokenSequence
from tunecli.data.layouts.cells import as_list
from tunecli.data.layouts.names import list_names
from tunecli.errors import UserError
from tunecli.evaluation.labels import confusions, macro_f1
from tunecli.events import Events
from tunecli.inference.options import EvalOptions, InferenceOptions
from tunecli.inference.trained import TrainedModel
from tunecli.methods.base import Method
from tunecli.models.base import BaseModel
from tunecli.models.pooling import Pooling
from tunecli.models.structure import is_in_head
from tunecli.runs.record import RunRecord
from tunecli.scoring.measurements import Measurement
from tunecli.tasks.base import Evaluator, Predictions, Usage
from tunecli.tasks.classify.labels import (
    for_evaluation,
    respelled,
    training_labels,
    unknown_labels,
)
from tunecli.tasks.classify.multi_label import MultiLabelEvaluator, count_held_out, label_priors
from tunecli.tasks.classify.rows import lists_several_labels
from tunecli.tasks.classify.thresholds import DEFAULT_THRESHOLD, reaches_threshold
from tunecli.tasks.registry import Task, find_row_kind
from tunecli.tasks.sequence_model import SequenceModel
from tunecli.terminal import plural

# Not "classifier", or transformers would silently put it on another pooling than it was trained on.
POOLED_HEAD = "pooled_head"
_START_SEED, _START_SPREAD = 0, 0.02
_ROWS_SEEN, _MOST_EPOCHS = 5_000, 20  # in a multi-label run, whose head learns slowly
_MULTI_LABEL_ADVICE = (
    "It is multi-label: a label applies where the sigmoid of its logit reaches its entry of `thresholds` in task.json."
)


@dataclass(frozen=True)
class Classifier(SequenceModel):
    @property
    def own_labels(self) -> tuple[str, ...] | None:
        """Returns the labels of the pretrained head, or None if that is of another kind. Regression has no labels."""
        own, task = self.own_task, self.task
        is_same_kind = (own.name, own.regression, own.pooled) == (task.name, task.regression, task.pooled)
        return own.labels if is_same_kind else None

    @property
    def keeps_head(self) -> bool:
        own = self.own_labels
        return own is not None and list(map(label_key, own)) == list(map(label_key, self.task.labels))

    @property
    def has_one_label(self) -> bool:
        return self.task.has_labels and not self.task.multi_label

    def with_labels(self, labels: Sequence[str]) -> Self:
        config, task = copy.deepcopy(self.config), replace(self.task, labels=tuple(labels))
        if task.multi_label and not task.thresholds:
            task = replace(task, thresholds=(DEFAULT_THRESHOLD,) * len(labels))
        config.update(_head_settings(task))
        return replace(self, config=config, task=task)

    @property
    def load_options(self) -> dict[str, Any]:
        return super().load_options | _head_settings(self.task) | {"ignore_mismatched_sizes": True}

    def init_head(self, model: Any, missing: Collection[str] = ()) -> None:
        init_head(model, self, self.pooling, self.keeps_head, missing)

    def resolve_method(self, method: Method, data: DataSettings, resumed: Mapping[str, Any] | None = None) -> Method:
        if not self.task.has_labels or getattr(method, "multi_label", None) != "auto":
            return method
        if resumed is not None:
            return method.model_copy(update={"multi_label": resumed.get("multi_label", "auto")})
        is_known = self.task.multi_label or bool(getattr(method, "separator", None))  # the first, from adapter.from
        is_multi = is_known or lists_several_labels(data, find_row_kind(method.row_kind))
        return method.model_copy(update={"multi_label": is_multi})

    def suggest_epochs(self, train: ExampleSet) -> int:
        usual = super().suggest_epochs(train)
        return max(usual, min(_MOST_EPOCHS, round(_ROWS_SEEN / len(train)))) if train.store.report.label_sets else usual

    def check_examples(self, examples: ExampleSet, events: Events) -> None:
        if self.task.has_labels:
            training_labels(examples, events)

    def fit_data(
        self, config: Config, method: Method, splits: Splits, resumed: RunRecord | None, events: Events
    ) -> tuple[Self, Splits]:
        base = self
        if self.task.has_labels:
            labels = self._choose_labels(splits.train, getattr(method, "exact_labels", True), resumed, events)
            held_out = splits.held_out and for_evaluation(splits.held_out, labels, events)
            splits, options = Splits(splits.train.with_classes(labels), held_out), splits.kind.options
            is_multi, separator = options.get("multi_label", False), options.get("separator")
            priors = label_priors(splits.train, len(labels)) if is_multi else ()
            task = replace(self.task, multi_label=is_multi, separator=separator, priors=priors, thresholds=())
            base = replace(self, task=task).with_labels(labels)
            if separator and max(map(len, splits.train.store.report.label_sets)) < 2:
                events.warn(f"No training row has two labels with '{separator}' between them. Check method.separator.")
        if base.own_task.has_head and not (base.keeps_head or config.adapter.start):
            own, new = (list_names(task.labels) if task.labels else "a number" for task in (base.own_task, base.task))
            events.warn(
                f"The head of {config.model.name} predicts {own}. It is replaced by a new, untrained one for {new}."
            )
        return base, splits

    def _choose_labels(
        self, train: ExampleSet, exact: bool, resumed: RunRecord | None, events: Events
    ) -> Sequence[str]:
        """Keeps the labels of a resumed run, a continued adapter, or a head that covers the data, if any."""
        labels = self.task.labels
        if labels and (new := unknown_labels(train.with_classes(labels))):
            raise UserError(
                f"The adapter in adapter.from has no class for the labels {list_names(new)}. Merge it with "
                "`tunecli merge-adapter`, and train on the result, which then gets a new head."
            )
        if resumed and resumed.labels and not unknown_labels(train.with_classes(resumed.labels)):
            return resumed.labels
        known = labels or respelled(self.own_labels or (), train, exact=exact)
        return known or training_labels(train, events, exact=exact)

    def learning_rates(self, config: Config, method: Method) -> dict[str, Any]:
        rates, train, is_pooled = super().learning_rates(config, method), config.train, self.task.pooled
        if config.adapter.type == "head":
            return {"train.learning_rate": 1e-2 if is_pooled else 2e-3} if train.learning_rate == "auto" else rates
        if train.head_learning_rate == "auto":  # pooled vectors are the smaller
            rates["train.head_learning_rate"] = rates["train.learning_rate"] * (10 if is_pooled else 2)
        return rates

    def calibrate(self, held_out: ExampleSet, measure: Callable[[], Sequence[Measurement]], events: Events) -> Self:
        if not self.task.multi_label:
            return self
        thresholds = MultiLabelEvaluator(self.task, held_out).choose_thresholds(measure())
        low, high = min(thresholds), max(thresholds)
        span = f"{low:g}" if low == high else f"{low:g} to {high:g}, by label"
        events.say(f"A label is given from a probability of {span}, chosen on {plural(len(held_out), 'held-out row')}.")
        return replace(self, task=replace(self.task, thresholds=thresholds))

    @property
    def features(self) -> set[str]:
        return {"top_labels"} if self.task.has_labels else set()

    @property
    def default_method(self) -> MethodSettings:
        task = self.task
        options: dict[str, Any] = {"multi_label": task.multi_label, "separator": task.separator}
        if any(as_list(label) for label in task.labels):  # an earlier release took such lists for names
            options = {}
        return MethodSettings(name=task.name, **({"regression": True} if task.regression else options))

    @property
    def gives_logits(self) -> bool:
        return self.has_one_label  # a softmax would hide a shift of all logits, which changes several labels' answers

    def with_advice(self, usage: Usage) -> Usage:
        advice = " ".join(filter(None, [usage.advice, _MULTI_LABEL_ADVICE]))
        return replace(usage, advice=advice) if self.task.multi_label else usage

    def dummy_output(self, sequence: TokenSequence) -> Tensor:
        return torch.ones(len(self.task.labels) or 1)

    def output_evaluator(self, examples: ExampleSet) -> Evaluator:
        if self.task.multi_label:  # as the result would be used: at 0.5, F1 stays 0 for long enough to stop a run early
            return MultiLabelEvaluator(self.task, examples, chooses_thresholds=True)
        return ClassifierEvaluator(self.task, examples)

    def create_evaluator(
        self, trained: TrainedModel, examples: ExampleSet, options: EvalOptions, events: Events
    ) -> Evaluator:
        task = self.task
        if task.paired not in (None, examples.store.report.has_text_pairs):
            known, given = ("pairs of texts", "single texts")[:: 1 if task.paired else -1]
            events.warn(f"The model was trained on {known}, and these rows are read as {given}.")
        examples = for_evaluation(examples, task.labels, events) if task.has_labels else examples
        if not task.multi_label:
            return self.output_evaluator(examples)
        if rows := count_held_out(trained, examples):
            which = f"these {plural(rows, 'row')}" if rows == len(examples) else f"{rows:,} of these rows"
            events.warn(
                f"The thresholds were chosen on {which}, so the figures flatter the tuned model a little. "
                "For a test, give other rows with --data FILE."
            )
        return MultiLabelEvaluator(task, examples)

    def format_output(self, output: Tensor, options: InferenceOptions) -> dict[str, Any]:
        if self.task.regression:
            return {"output": output.item()}
        probabilities, labels = output.sigmoid() if self.task.multi_label else output.softmax(0), self.task.labels
        order = probabilities.argsort(descending=True, stable=True)[: options.top_labels]
        ranked = _Probabilities(labels, order.int().numpy(), probabilities[order].numpy())
        if self.task.multi_label:
            given = reaches_threshold(output, self.task.thresholds)
            confidence = probabilities.where(given, 1 - probabilities).prod().item()  # in exactly these labels
            return {"output": list(compress(labels, given.tolist())), "confidence": confidence, "probabilities": ranked}
        return {"output": labels[order[0]], "confidence": probabilities[order[0]].item(), "probabilities": ranked}


class ClassifierEvaluator(Evaluator):
    def texts(self, index: int) -> dict[str, Any]:
        label = self.examples[index].label
        is_known = self.task.has_labels and label is not None
        return super().texts(index) | ({"expected": self.task.labels[int(label or 0)]} if is_known else {})

    def deciding_metric(self, names: Sequence[str]) -> str:
        return "mean_squared_error" if self.task.regression else "accuracy"

    def evaluate_outputs(self, measurements: Sequence[Measurement]) -> Predictions:
        if self.task.regression:
            return Predictions({each.index: each.outputs[0].item() for each in measurements})
        answers = [self.task.labels[int(each.outputs[0][0])] for each in measurements]
        expected = [self.texts(each.index)["expected"] for each in measurements]
        labels = sorted({*self.task.labels, *expected})
        f1 = macro_f1(expected, answers, labels)
        return Predictions(dict(enumerate(answers)), [f1], confusions(expected, answers, labels))


class _Probabilities(Mapping[str, float]):
    """Maps each label to its probability, the likeliest first. Two small arrays take less memory than a dict."""

    def __init__(self, labels: Sequence[str], order: NDArray[Any], probabilities: NDArray[Any]) -> None:
        self._labels, self._order, self._probabilities = labels, order, probabilities

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[str]:
        return map(self._labels.__getitem__, self._order.tolist())

    def __getitem__(self, label: str) -> float:
        return dict(self.items())[label]

    def items(self) -> ItemsView[str, float]:
        return dict(zip(self, self._probabilities.tolist(), strict=True)).items()


def _head_settings(task: Task) -> dict[str, Any]:
    if not (names := ("value",) if task.regression else task.labels):
        return {}
    kind = "multi_label_classification" if task.multi_label else "single_label_classification"
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": "regression" if task.regression else kind,
    }


def init_head(model: Any, base: BaseModel, pooling: Pooling | None, is_kept: bool, missing: Collection[str]) -> None:
    """Initialises the head, which is one new layer if there is a `pooling`. `is_kept` keeps the base's weights."""
    if pooling:
        width = base.text_config.hidden_size * len(pooling.modes)
        model.add_module(POOLED_HEAD, nn.Linear(width, base.config.num_labels, device=model.device))
        model.head_names = [POOLED_HEAD]
    else:
        children = model.named_children()
        model.head_names = [name for name, child in children if child is not model.base_model and _has_weights(child)]
        pooler = getattr(model.base_model, "pooler", None)
        if pooler is not None and _has_weights(pooler):  # it serves only the head, and many files lack it
            model.head_names.append("pooler")
    generator = torch.Generator().manual_seed(_START_SEED)  # so that `eval` finds the same start again
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in model.head_names:
            module.float().register_forward_pre_hook(_in_own_type)
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    layers = [(name, module) for name, module in layers if is_in_head(model, name) and not module.weight.is_meta]
    for name, layer in layers:
        is_last = layer is layers[-1][1]
        if is_kept and pooling:
            _set(layer, pooling.dense[-1].weight, pooling.dense[-1].bias)
        elif f"{name}.weight" in missing or (is_last and not is_kept):
            bias = torch.tensor(base.task.priors).logit() if is_last and base.task.priors else None
            _set(layer, _START_SPREAD * torch.randn(layer.weight.shape, generator=generator), bias)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


@torch.no_grad()
def _set(layer: nn.Linear, weight: Tensor, bias: Tensor | None) -> None:
    layer.weight.copy_(weight)
    if layer.bias is not None:
        layer.bias.copy_(torch.zeros(()) if bias is None else bias)


def _in_own_type(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Casts the head's input, since the head is in fp32 on a base of any dtype."""
    return (inputs[0].to(next(head.parameters()).dtype), *inputs[1:])
