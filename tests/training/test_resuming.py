import json
import math
import shutil
import signal
import zipfile
from datetime import date
from pathlib import Path

import pytest
import torch

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, checkpoints_of, record_of, resume, stop_at
from tunecli import UserError
from tunecli.config.optimizers import OPTIMIZERS


def twins(make_config, *arguments, **keys):
    """A config, and the folder of a run of it that never stopped."""
    config = make_config(*arguments, **keys)
    return config, tunecli.train(config, overrides=[f"output={config['output']}-whole"], quiet=True)["output"]


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("sft", {"adapter__dropout": 0.2}),
        ("sft", {"adapter__type": "full"}),
        ("sft", {"adapter__type": "qdora", "adapter__dropout": 0.2, "train__precision": "bf16"}),
        ("sft", {"train__precision": "fp16"}),
        ("dpo", {}),
        ("orpo", {"adapter__type": "dora", "adapter__dropout": 0.2}),
    ],
)
def test_stopping_inside_each_epoch_changes_no_bit(make_config, method, keys):
    config, whole = twins(make_config, None, method, train__epochs=3, train__batch_size=2, data__eval=0.25, **keys)
    for step in (1, 5, 6):
        assert stop_at(config, step).exit_status == 143
        assert (record_of(config["output"])["status"], checkpoints_of(config["output"])[-1]) == ("stopped", step)
    assert_same_run(whole, resume(config)["output"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_exactly(make_config, name):
    optimizer = {"name": name, "momentum": 0.9} if name in ("sgd", "rmsprop") else name
    config, whole = twins(make_config, train__max_steps=4, train__optimizer=optimizer, adapter__rank=64)
    stop_at(config, 2)
    assert_same_run(whole, resume(config)["output"])


def test_the_reference_stays_the_continued_adapter(make_config, model, tmp_path):
    start = oracle.make_adapter(model, tmp_path / "start")
    config, whole = twins(make_config, None, "dpo", adapter__from=start, adapter__dropout=0.3, train__batch_size=2)
    stop_at(config, 0, hook="on_run_start")
    assert checkpoints_of(config["output"]) == [0]
    stop_at(config, 2)
    run = resume(config)
    assert_same_run(whole, run["output"])
    assert tiny.step_lines(run)[0]["loss"] == pytest.approx(math.log(2))


def test_a_signal_during_the_reference_pass_keeps_what_was_scored(make_config):
    config, whole = twins(make_config, None, "dpo", train__batch_size=2)

    class During:
        def on_progress(self, event):
            if (event.task, event.done) == ("Reference scores", 1):
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(tunecli.TunecliError) as stop:
        resume(config, listeners=[During()])
    assert (stop.value.exit_status, checkpoints_of(config["output"])) == (130, [0])
    assert_same_run(whole, resume(config)["output"])


def test_a_template_sees_the_first_days_date_tomorrow(make_config, tmp_path, monkeypatch):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %B %Y') }}" + tiny.CHATML)
    config, whole = twins(make_config, model__chat_template=str(tmp_path / "dated.jinja"))
    stop_at(config, 1)
    monkeypatch.setattr("tunecli.training.run.date", type("Later", (date,), {"today": lambda: date(2099, 1, 1)}))
    assert_same_run(whole, resume(config)["output"])


def test_the_last_two_and_the_best_are_kept_and_none_is_a_pickle(train, tmp_path, model):
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", tiny.answer_rows(4, seed=5))
    # Long enough to overfit, so that the best step is an early one however a CPU rounds.
    run = train(train__max_steps=60, train__save_every=10, train__learning_rate=0.01, data__eval=held_out)
    losses = {
        line["step"]: line["eval"]["loss"]
        for line in tiny.read_rows(Path(run["output"], "metrics.jsonl"))
        if "eval" in line
    }
    best = min(losses, key=losses.get)
    assert checkpoints_of(run["output"]) == [best, 50, 60]
    for path in Path(run["output"]).rglob("*"):
        assert path.is_dir() or not (zipfile.is_zipfile(path) or path.suffix in (".pt", ".bin", ".pkl"))
    result = tunecli.evaluate(Path(run["output"], "checkpoints", f"step-{best}"), data=held_out, quiet=True)
    assert result["metrics"]["loss"]["tuned"] == pytest.approx(losses[best], rel=1e-5)


def test_checkpoints_come_by_the_clock(train, monkeypatch):
    assert checkpoints_of(train(train__max_steps=3)["output"]) == []
    monkeypatch.setattr("tunecli.training.checkpoints._SECONDS_BETWEEN", 0)
    assert checkpoints_of(train(train__max_steps=3)["output"]) == [2, 3]


def test_early_stopping_ends_with_the_best_weights_also_across_a_stop(make_config, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", tiny.answer_rows(4, seed=5))
    keys = {"train__epochs": 30, "train__learning_rate": 0.02, "data__eval": held_out, "callbacks": ["early-stopping"]}
    config, whole = twins(make_config, **keys)
    run = record_of(whole)
    assert 0 < run["best_step"] == run["steps"] - 6 < 54
    losses = [line["eval"]["loss"] for line in tiny.read_rows(Path(whole, "metrics.jsonl")) if "eval" in line]
    assert run["eval_after"]["loss"] == min(losses) < losses[-1]
    assert tunecli.evaluate(whole, quiet=True)["metrics"]["loss"]["tuned"] == pytest.approx(min(losses), rel=1e-5)
    stop_at(config, run["steps"] - 1)
    assert_same_run(whole, resume(config)["output"])


@pytest.mark.parametrize("name", ["state-00001.safetensors", "state.json", "checksums.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(make_config, name, harm):
    config, whole = twins(make_config, train__max_steps=4, train__save_every=1)
    stop_at(config, 3)
    path = Path(config["output"], "checkpoints", "step-3", name)
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.unlink() if harm == "remove" else path.write_bytes(content if harm == "flip" else content[:50])
    notices = tiny.Notices()
    assert_same_run(whole, resume(config, listeners=[notices])["output"])
    assert notices.mention("step-3 is damaged")


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("train.learning_rate=0.1", "train.learning_rate: was 0.0005, is now 0.1"),
        ("train.batch_size=2", "train.batch_size: was 4, is now 2"),
        ("train.epochs=2", "train.epochs: was 1, is now 2"),
        ("adapter.rank=2", "adapter.rank: was 16, is now 2"),
        ("train.optimizer.eps=0.1", "train.optimizer.eps: was None, is now 0.1"),
        ("data.system=a cat", "training data: its tokens have changed"),
    ],
)
def test_changed_learning_settings_are_refused_with_the_difference(make_config, override, shown):
    config = make_config()
    stop_at(config, 1)
    before = {path: path.read_bytes() for path in Path(config["output"]).rglob("*.*") if path.is_file()}
    with pytest.raises(UserError, match=shown):
        resume(config, override)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("changed", ["data", "template", "weights"])
def test_content_that_changed_under_the_same_path_is_refused(make_config, model, tmp_path, changed):
    config = make_config(model=shutil.copytree(model, tmp_path / "model"))
    stop_at(config, 1)
    if changed == "data":
        tiny.write_rows(config["data"]["train"], tiny.answer_rows(8, seed=1))
    elif changed == "template":
        (tmp_path / "model" / "chat_template.jinja").write_text("the cat\n" + tiny.CHATML)
    else:
        tiny.make_model(tmp_path / "model", initializer_range=0.2)
    with pytest.raises(UserError, match=r"its (tokens|weights) have changed"):
        resume(config)


def test_memory_settings_and_paths_may_change(make_config, model, tmp_path):
    config, whole = twins(make_config, train__max_steps=4, **tiny.PLAIN_SGD)
    stop_at(config, 2)
    moved = [
        f"model={shutil.copytree(model, tmp_path / 'm')}",
        f"data={shutil.copy(config['data']['train'], tmp_path / 'd')}",
    ]
    run = resume(
        config, "train.micro_batch_tokens=10", "train.activation_checkpointing=true", "train.fast=false", *moved
    )
    torch.testing.assert_close(oracle.saved_tensors(run["output"]), oracle.saved_tensors(whole), rtol=1e-4, atol=1e-6)


def test_what_auto_resolved_to_is_reused(make_config, monkeypatch):
    monkeypatch.setattr("tunecli.training.plan.fastest_precision", lambda device: "bf16")
    config, whole = twins(make_config, train__precision="auto")
    stop_at(config, 1)
    monkeypatch.setattr("tunecli.training.plan.fastest_precision", lambda device: "fp32")
    monkeypatch.setattr("tunecli.methods.sft.SFT.adapter_learning_rate", 0.1)
    assert_same_run(whole, resume(config)["output"])


def test_resuming_a_finished_run_changes_nothing(make_config):
    config = make_config()
    run = resume(config)
    written = Path(run["output"], "adapter_model.safetensors").stat().st_mtime_ns
    assert resume(config) == run
    assert Path(run["output"], "adapter_model.safetensors").stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-1/checksums.json"])
def test_a_newer_format_is_refused(make_config, name):
    config = make_config()
    stop_at(config, 1)
    path = Path(config["output"], name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format_version 99.*Upgrade"):
        resume(config)
