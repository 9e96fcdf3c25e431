import json
import re
import sys
from pathlib import Path

import pytest

import tunecli
from tests import tiny
from tunecli import Stop, UserError
from tunecli.callbacks.early_stopping import EarlyStopping
from tunecli.events import HOOKS, Evaluation


class Recorder:
    def __init__(self):
        self.events = []
        for hook in set(HOOKS) - {"on_notice", "on_progress"}:
            setattr(self, hook, self.events.append)

    @property
    def names(self):
        return " ".join(type(event).__name__ for event in self.events)


def test_the_order_of_events(train):
    recorder = Recorder()
    run = train(tiny.answer_rows(10), listeners=[recorder], train__epochs=2, data__eval=0.2)
    epoch = "EpochStart StepEnd StepEnd Evaluation"
    assert recorder.names == f"RunStart Evaluation {epoch} Save EpochEnd {epoch} EpochEnd Save RunEnd"
    assert recorder.events[-1].summary == run == json.loads(Path(run["output"], "run.json").read_text())


def test_a_stopped_run_is_evaluated_saved_and_finished(train):
    class Stopper(tunecli.Callback):
        def on_step_end(self, event):
            return Stop("that will do") if event.step == 3 else None

    recorder = Recorder()
    run = train(tiny.answer_rows(10), listeners=[Stopper(), recorder], train__epochs=5, data__eval=0.2)
    assert (run["status"], run["steps"], run["stop_reason"]) == ("finished", 3, "that will do")
    assert recorder.names.endswith("EpochStart StepEnd Evaluation EpochEnd Save RunEnd")
    assert Path(run["output"], "adapter_model.safetensors").is_file()


def test_a_line_of_metrics_is_on_disk_as_each_step_ends(make_config):
    config, seen = make_config(train__epochs=2), []

    class Reader:
        def on_step_end(self, event):
            seen.append((tiny.read_rows(Path(config["output"], "metrics.jsonl"))[-1], event))

    tunecli.train(config, [Reader()], quiet=True)
    assert [(line["step"], line["epoch"]) for line, _ in seen] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    for line, event in seen:
        own = {name: getattr(event, name) for name in ("step", "epoch", "loss", "learning_rate", "grad_norm")}
        assert line == own | {"token_accuracy": event.figures["token_accuracy"]}


@pytest.mark.parametrize(
    ("options", "values", "stops_at"),
    [
        ({"patience": 2}, [5, 4, 4.5, 3, 3, 3.5], 5),
        ({"patience": 1}, [5, 4, 3], None),
        ({"patience": 2, "min_delta": 0.5}, [5, 4.9, 4.8, 1], 2),
        ({"patience": 1, "metric": "token_accuracy"}, [0.1, 0.2, 0.15], 2),
    ],
)
def test_early_stopping(options, values, stops_at):
    callback = EarlyStopping(**options)
    stops = (step for step, x in enumerate(values) if callback.on_evaluation(Evaluation(step, {callback.metric: x})))
    assert next(stops, None) == stops_at


def test_early_stopping_needs_held_out_rows(train):
    with pytest.raises(UserError, match="needs held-out rows"):
        train(callbacks=["early-stopping"])


@pytest.mark.parametrize(
    ("method", "architecture"),
    [("sft", "llama"), ("dpo", "llama"), ("kto", "llama"), ("classify", "bert"), ("embed", "sentences")],
)
def test_the_watched_metric_is_checked_before_anything_is_written(make_config, model_of, method, architecture):
    def config(metric):
        watch = [{"name": "early-stopping", "metric": metric}]
        return make_config(None, method, model=model_of(architecture), data__eval=0.25, callbacks=watch)

    names = list(tunecli.train(config("loss"), quiet=True)["eval_after"])
    for command in (tunecli.check, tunecli.train):
        with pytest.raises(UserError, match=re.escape(f"Choose from: {', '.join(names)}.")):
            command(wrong := config("zzz"), quiet=True)
        assert not Path(wrong["output"]).exists()
    assert tunecli.train(config(names[-1]), quiet=True)["best_step"] is not None


OWN = """
from tunecli import Stop

class StopAt:
    def __init__(self, step, reason="none"):
        self.step, self.reason = step, reason

    def on_step_end(self, event):
        return Stop(self.reason) if event.step == self.step else None

class Misspelt:
    def on_step_ends(self, event): ...

class Deaf:
    pass

class Foreign:
    def on_save(self, args, state, control): ...
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_callbacks.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("own_callbacks", None)


@pytest.mark.parametrize("name", ["own_callbacks:StopAt", "own_callbacks.StopAt"])
def test_a_class_in_the_working_directory_gets_its_options(own_module, make_config, name):
    run = tunecli.train(make_config(), overrides=[f"callbacks=[{{name: '{name}', step: 1, reason: mine}}]"], quiet=True)
    assert (run["steps"], run["stop_reason"]) == (1, "mine")


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ({"name": "own_callbacks:StopAt", "stepp": 1}, "can't take these options.*stepp"),
        ("own_callbacks:Misspelt", "Did you mean 'on_step_end'"),
        ("own_callbacks:Deaf", "none of the hooks"),
        ("own_callbacks:Foreign", "on_save must take one argument"),
        ("own_callbacks:Absent", "can't be imported"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_at_once(own_module, train, entry, advice):
    with pytest.raises(UserError, match=advice):
        train(callbacks=[entry])


def test_a_class_in_place_of_an_instance_is_refused(train):
    with pytest.raises(UserError, match="pass an instance"):
        train(listeners=[tunecli.Callback])
