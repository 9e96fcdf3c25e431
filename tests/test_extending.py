"""A task and a method that samples are added here, without editing the package."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, resume, stop_at
from tunecli import methods
from tunecli.config.loading import load_config
from tunecli.data.layouts.layout import Layout
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Document
from tunecli.evaluation.intervals import mean_of
from tunecli.methods.base import LOWER, Method, per_example, per_token
from tunecli.models.pooling import Pooling
from tunecli.scoring.sequence_scorer import TextScorer
from tunecli.tasks import registry
from tunecli.tasks.base import Evaluator, Predictions, Usage
from tunecli.tasks.generate.rows import Answers
from tunecli.tasks.registry import Task, TaskSpec
from tunecli.tasks.sequence_model import TextModel

PACKAGE = Path(tunecli.__file__).parent


class Temperatures(RowKind):
    name = "temperatures"
    task = Task("thermometer")
    layouts = (
        Layout(
            "weather",
            lambda cells: (Document(cells.need("text")),),
            {"text": ("weather",), "label": ("degrees",)},
            read_label=lambda cells: float(cells.need("label")),
        ),
    )
    needed_roles = ("text", "label")
    has_targets = False

    def render(self, encoder, samples, notes):
        return [encoder.passage(samples[0].text)]


class FirstUnit(TextScorer):
    def pool(self, hidden, pooled):
        return super().pool(hidden, pooled)[:, :1]


class Misses(Evaluator):
    def deciding_metric(self, names):
        return "miss"

    def evaluate_outputs(self, measurements):
        answers = {each.index: each.outputs[0].item() for each in measurements}
        misses = [abs(answer - self.examples[index].label) for index, answer in answers.items()]
        return Predictions(answers, [mean_of("miss", misses, LOWER)])


@dataclass(frozen=True)
class Thermometer(TextModel):
    """Reads a number off the first unit of the mean hidden state."""

    usage = Usage("text-classification", '"sunny"', "`AutoModel`")

    def create_scorer(self, model, dtype):
        return FirstUnit(model, dtype, self, Pooling(("mean",)))

    def dummy_output(self, sequence):
        return torch.ones(1)

    def output_evaluator(self, examples):
        return Misses(self.task, examples)


SPEC = TaskSpec(f"{__name__}:Thermometer", (Temperatures(),), "any")


class Degrees(Method):
    rows = "temperatures"

    def measure(self, example, scores):
        return {"loss": per_example((scores[0][0] - example.label).square())}


class WithWishes(Answers):
    keeps_columns = True


class Reinforce(Method):
    """Samples answers, and raises those that hold more of the row's wished-for letter than their group."""

    rows = WithWishes()
    steps: ClassVar[list] = []

    def collect(self, examples, context):
        collected = []
        for example in examples:
            group = context.sample([example.sequences[0].context] * 4, max_new_tokens=5)
            answers = [context.decode(replace(each, ids=each.ids[each.trained])) for each in group]
            rewards = np.array([answer.count(example.columns["wish"]) for answer in answers], float)
            advantages = rewards - rewards.mean()
            collected += [replace(example, sequences=(s,), label=a) for s, a in zip(group, advantages, strict=True)]
        self.steps.append(collected)
        return collected

    def measure(self, example, scores):
        return {"loss": per_token(-(example.label or 0.0) * scores[0].total)}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.TASKS, "thermometer", f"{__name__}:SPEC")
    monkeypatch.setitem(methods.BUILT_IN, "degrees", f"{__name__}:Degrees")
    monkeypatch.setitem(methods.BUILT_IN, "reinforce", f"{__name__}:Reinforce")
    Reinforce.steps.clear()


def test_a_new_task_trains_evaluates_predicts_and_merges(train, model_of, tmp_path):
    rows = [{"weather": row["text"], "degrees": 2 * (row["label"] == "red") - 1} for row in tiny.label_rows(48)]
    keys = {"data__eval": 0.25, "train__epochs": 6, "train__learning_rate": 0.01}
    run = train(rows, "degrees", model=model_of("bert"), **keys)["output"]
    result = tunecli.evaluate(run, quiet=True)
    assert (result["decided_by"], result["verdict"]) == ("miss", "better")

    (answer,) = tunecli.predict(run, "red cat", quiet=True)
    merged = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)["output"]
    hidden = AutoModel.from_pretrained(merged)(**AutoTokenizer.from_pretrained(merged)("red cat", return_tensors="pt"))
    assert answer["output"] == pytest.approx([hidden.last_hidden_state[0, :, 0].mean().item()], abs=1e-4)
    assert tunecli.predict(merged, "red cat", quiet=True)[0]["output"] == pytest.approx(answer["output"], abs=1e-4)


def wishes():
    return [row | {"wish": "e"} for row in tiny.answer_rows(8)]


def test_a_method_trains_on_what_it_samples(train, model, tmp_path):
    start = oracle.make_adapter(model, tmp_path / "start")
    run = train(wishes(), "reinforce", adapter__from=start, train__max_steps=1, **tiny.PLAIN_SGD)
    (examples,) = Reinforce.steps
    assert (run["examples"], run["warnings"]) == (16, [])
    assert len({example.sequences[0].ids.tobytes() for example in examples}) > 12

    plain, loss = oracle.load_tuned(model, start), 0
    weights = {name: each.requires_grad_() for name, each in plain.named_parameters() if "lora_" in name}
    for example in examples:
        ids, trained = (
            torch.tensor(each.tolist()) for each in (example.sequences[0].ids, example.sequences[0].trained)
        )
        logprobs = plain(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        loss -= example.label * logprobs[trained[1:]].sum()
    (loss / sum(example.sequences[0].trained_count for example in examples)).backward()
    saved = load_file(Path(run["output"], "adapter_model.safetensors"))
    for name, weight in weights.items():
        assert weight.grad.any()
        torch.testing.assert_close(
            (weight - saved[name.replace(".default", "")]) / 0.05, weight.grad, atol=1e-5, rtol=1e-3
        )


def test_a_run_that_samples_resumes_to_the_same_bits(make_config):
    whole, stopped = (make_config(wishes(), "reinforce", train__max_steps=3) for _ in range(2))
    tunecli.train(whole, quiet=True)
    stop_at(stopped, 1)
    resume(stopped)
    assert_same_run(whole["output"], stopped["output"])


def test_nothing_outside_the_tasks_asks_which_task_it_has():
    asking = re.compile(r"""["'](classify|classify-image|embed)["']|task\.(name (==|!=|in)|generates|has_|pooled)""")
    files = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "tasks")]
    assert [path.relative_to(PACKAGE).as_posix() for path in files if asking.search(path.read_text())] == [
        "methods/__init__.py"  # the registry of methods
    ]


@pytest.mark.parametrize("section", ["model", "method", "adapter", "data", "train"])
def test_a_config_cannot_be_changed_in_place(section):
    config = load_config({"model": "any", "data": "any"})
    for holder in (config, getattr(config, section)):
        with pytest.raises(ValidationError, match="frozen"):
            setattr(holder, next(iter(type(holder).model_fields)), None)
