"""`sweep`: what it tries, what it costs, and that it resumes."""

import json
import signal
from pathlib import Path

import pytest
import yaml

import tunecli
from tests import tiny
from tests.stopping import record_of
from tests.taught import command  # noqa: F401
from tunecli.data.dataset.builder import StoreBuilder
from tunecli.search.space import Space

STEPS = []


class Counting:
    stop_at = None

    def on_step_end(self, event):
        STEPS.append(event.step)
        if len(STEPS) == self.stop_at:
            signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def config(make_config, tmp_path):
    STEPS.clear()
    rows = [
        {"prompt": f"{tmp_path.name} {row['prompt']}", "completion": "the cat sees"} for row in tiny.answer_rows(40)
    ]
    return make_config(rows, callbacks=[f"{__name__}:Counting"])


def test_the_default_sweep_costs_under_three_runs_and_its_best_is_a_plain_run(config, tmp_path, monkeypatch, command):  # noqa: F811
    built, write = [], StoreBuilder.write
    monkeypatch.setattr(StoreBuilder, "write", lambda *arguments: built.append(write(*arguments)))
    (file := tmp_path / "tune.yaml").write_text(yaml.safe_dump(config))
    status, out, err = command("sweep", str(file), "data.eval=0.2", "train.eval_every=100", "--json")
    assert status == 0, err
    result = json.loads(out)
    rates = [trial["settings"]["train.learning_rate"] for trial in result["trials"]]
    assert sorted(rates) == [1.25e-4, 2.5e-4, 5e-4, 1e-3, 2e-3]
    assert (len(built), len(STEPS)) == (1, 5 * 2 + 2 * 2 + 4)
    assert [trial["status"] for trial in result["trials"]].count("pruned") == 4
    best = result["best"]
    assert (best["settings"], best["metric"]) == (
        {"train.learning_rate": 2e-3},
        record_of(best["output"])["eval_after"]["loss"],
    )
    again = tunecli.train(result["config"], overrides=[f"output={tmp_path / 'again'}"], quiet=True)["output"]
    assert len({Path(run, "adapter_model.safetensors").read_bytes() for run in (again, best["output"])}) == 1
    assert Path(result["report"]).read_text().count('<circle class="trial') == 5
    assert "train.learning_rate=0.002" in " ".join(
        command("sweep", str(file), "data.eval=0.2", "train.eval_every=100", "--resume")[1].split()
    )


def test_every_listed_value_is_tried_and_a_failed_trial_does_not_end_the_sweep(config):
    settings = [
        "adapter.targets=[q_proj, v_proj],nothing",
        "train.learning_rate=0.01,1e12,1e-6",
        "train.optimizer=sgd",
        "train.max_grad_norm=0",
    ]
    result = tunecli.sweep(config, settings, metric="chrf", quiet=True)
    assert [trial["status"] for trial in result["trials"]] == [
        "finished",
        "failed",
        "finished",
        "failed",
        "failed",
        "failed",
    ]
    assert result["trials"][0]["settings"] == {"adapter.targets": ["q_proj", "v_proj"], "train.learning_rate": 0.01}
    assert "no module 'nothing'" in result["trials"][3]["error"]
    assert (
        result["best"]["metric"]
        == tunecli.evaluate(result["best"]["output"], generate=True, quiet=True)["metrics"]["chrf"]["tuned"]
    )


def test_a_stopped_sweep_resumes_without_repeating_a_step(config, monkeypatch):
    settings, options = (
        ["train.learning_rate=1e-4..1e-1", "adapter.rank=2,4", "train.max_steps=4"],
        {"trials": 10, "quiet": True},
    )
    whole = tunecli.sweep(config | {"output": f"{config['output']}-whole"}, settings, **options)
    steps = len(STEPS)
    monkeypatch.setattr(Counting, "stop_at", 2 * steps - 3)
    with pytest.raises(tunecli.Interrupted, match="Stopped in trial-"):
        tunecli.sweep(config, settings, **options)
    for others, resume, message in ((settings, False, "pass --resume"), (settings[1:], True, "other settings")):
        with pytest.raises(tunecli.UserError, match=message):
            tunecli.sweep(config, others, resume=resume, **options)
    resumed = tunecli.sweep(config, settings, resume=True, **options)
    assert [trial | {"output": ""} for trial in resumed["trials"]] == [
        trial | {"output": ""} for trial in whole["trials"]
    ]
    assert len(STEPS) == 2 * steps


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (["train.learning_rat=1,2"], {}, "Did you mean 'learning_rate'"),
        (["adapter.rank=1,2,4"], {"trials": 2}, "every listed value is tried"),
        (["data.eval=none"], {}, "needs held-out rows"),
        ([], {"metric": "pearson"}, "there is no metric"),
        (["train.seed=1,2"], {"metric": "bleu"}, "hold out different rows"),
        (["method=grpo", "method.rewards=length,token_f1"], {}, "means something else in each"),
        ([], {"metric": "blue"}, "Did you mean 'bleu'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(config, settings, options, message):
    with pytest.raises(tunecli.UserError, match=message):
        tunecli.sweep(config, settings, quiet=True, **options)
    assert not Path(f"{config['output']}-sweep").exists()


def test_commas_within_brackets_or_quotation_marks_do_not_split():
    space = Space.of(
        ['data.system="Be brief, please",It\'s you', "data.columns={prompt: a, completion: b}", "train.warmup=0..0.1"]
    )
    assert space.lists == {"data.system": ['"Be brief, please"', "It's you"]}
    assert (space.overrides, space.ranges) == (["data.columns={prompt: a, completion: b}"], {"train.warmup": (0, 0.1)})


@pytest.mark.parametrize(
    ("arguments", "pointer"),
    [
        (["merge", "run"], "tunecli merge-adapter RUN --output DIR"),
        (["train", "tune.yaml", "--learning_rate", "1e-4"], "Write train.learning_rate=1e-4."),
        (["sweep", "tune.yaml", "--resume", "--adapter.rank=4,8"], "Write adapter.rank=4,8."),
    ],
)
def test_a_habit_from_other_tools_gets_a_pointer(command, arguments, pointer):  # noqa: F811
    status, _, error = command(*arguments)
    assert (status, pointer in " ".join(error.split())) == (2, True)
