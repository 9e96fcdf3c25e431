import errno
import itertools
import math
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

import tunecli
from tests import oracle, tiny
from tests.processes import Python
from tests.stopping import assert_same_run, checkpoints_of, record_of, resume, stop_at
from tunecli import TunecliError, UserError, files
from tunecli.methods.sft import SFT
from tunecli.runs.checkpoint_files import Checkpoints
from tunecli.training import checkpoints
from tunecli.training.optimizers import LossScale

pytestmark = pytest.mark.slow


def assert_checkpoints_are_whole(folder):
    checkpoints = Checkpoints(Path(folder, "checkpoints"))
    assert not any(checkpoints.at(step).damage() for step in checkpoints.steps())


class Saboteur:
    """From the end of step 2 on, fails the nth write, sync or rename. An audit hook sees those that Python makes."""

    armed = None

    def __init__(self, nth):
        self.left, self.failed = nth, None

    def on_step_end(self, event):
        Saboteur.armed = self if event.step == 2 else None

    @classmethod
    def pass_by(cls, what):
        if self := cls.armed:
            self.left -= 1
            if self.left < 0:
                cls.armed, self.failed = None, what
                raise OSError(errno.ENOSPC, "No space left on device")

    @classmethod
    def audit(cls, event, arguments):
        if cls.armed and (event == "os.rename" or (event == "open" and arguments[2] & os.O_WRONLY)):
            cls.pass_by(event)


def test_every_write_sync_and_rename_of_a_save_may_fail(make_config, monkeypatch):
    """Of a checkpoint, and then of the result."""
    sys.addaudithook(Saboteur.audit)
    for module, name in ((files, "sync"), (checkpoints, "save_file")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real, name=name: Saboteur.pass_by(name) or real(*given))
    config = make_config(train__max_steps=2, train__save_every=1, adapter__dropout=0.1, adapter__targets=["q_proj"])
    whole, failed, statuses = tunecli.train(config, quiet=True)["output"], set(), []
    for nth in itertools.count():
        config["output"], saboteur = f"{whole}-{nth}", Saboteur(nth)
        try:
            resume(config, listeners=[saboteur])
        except (TunecliError, OSError):
            assert saboteur.failed
        Saboteur.armed = None
        if not saboteur.failed:
            break
        failed.add(saboteur.failed)
        assert 1 in checkpoints_of(config["output"])
        assert_checkpoints_are_whole(config["output"])
        statuses.append(record_of(config["output"])["status"])
        assert_same_run(whole, resume(config)["output"])
    assert failed == {"open", "os.rename", "sync", "save_file"}
    assert set(statuses[:-4]) == {"failed"}  # the last four are the writing of the status itself


ANNOUNCING = """
import sys, tunecli
class Announce:
    def on_step_end(self, event):
        print(flush=True)
tunecli.train(sys.argv[1], [Announce()], resume=True, quiet=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_run_killed_at_random_moments_resumes_to_the_same_bits(make_config, tmp_path):
    config = make_config(train__max_steps=60, train__save_every=1, adapter__dropout=0.1, data__eval=0.25)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    tunecli.train(config, overrides=[f"output={tmp_path / 'whole'}"], quiet=True)
    rng = random.Random(0)
    for _ in range(8):
        with Python("-c", ANNOUNCING, tmp_path / "run.yaml") as process:  # which kills it on leaving
            assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.08))
    assert record_of(config["output"])["status"] == "running"
    assert_checkpoints_are_whole(config["output"])
    assert_same_run(tmp_path / "whole", resume(config)["output"])
    assert not list(Path(config["output"]).rglob(".partial*"))


def start(config, folder):
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return Python("-m", "tunecli", "train", "run.yaml", "--overwrite", cwd=folder)


def wait_for_a_step(process):
    assert any(line.startswith("Step") for line in process.stderr)


def test_ctrl_c_saves_and_prints_the_way_on_and_no_other_run_gets_in(make_config, tmp_path):
    config = make_config(train__max_steps=10**6)
    with start(config, tmp_path) as process:
        try:
            wait_for_a_step(process)
            for flag in ("resume", "overwrite"):
                with pytest.raises(UserError, match="Another run is using"):
                    tunecli.train(config, **{flag: True})
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("  tunecli train run.yaml --resume\n")
        process.wait()
    run = record_of(config["output"])
    assert (process.returncode, run["status"], checkpoints_of(config["output"])) == (130, "stopped", [run["steps"]])


def test_a_second_ctrl_c_leaves_at_once(make_config, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nclass Slow:\n    def on_step_end(self, event): time.sleep(600)")
    with start(make_config(callbacks=["slow:Slow"]), tmp_path) as process:
        wait_for_a_step(process)
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130


def test_a_closed_pipe_does_not_end_the_run(make_config, tmp_path):
    config = make_config(train__epochs=10)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "tunecli", "train", tmp_path / "run.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert (process.returncode, record_of(config["output"])["status"]) == (0, "finished")


def test_a_failing_callback_leaves_a_true_status_and_the_last_checkpoint(make_config):
    class Failing:
        def on_step_end(self, event):
            assert event.step < 3, "out of order"

    config = make_config(train__max_steps=4, train__save_every=2)
    whole = tunecli.train(config, overrides=[f"output={config['output']}-whole"], quiet=True)["output"]
    with pytest.raises(AssertionError, match="out of order"):
        resume(config, listeners=[Failing()])
    run = record_of(config["output"])
    assert (run["status"], run["steps"], run["error"]) == ("failed", 3, "out of order")
    assert_same_run(whole, resume(config)["output"])


def test_too_little_disk_is_noticed_before_anything_is_written(make_config, monkeypatch):
    monkeypatch.setattr(files, "free_space", lambda path: 10**6)
    config = make_config()
    with pytest.raises(UserError, match="Make room"):
        tunecli.train(config, quiet=True)
    assert not Path(config["output"]).exists()


def test_overwrite_waits_for_the_checks_and_removes_only_our_files(make_config):
    config = make_config(train__save_every=1)
    folder = Path(tunecli.train(config, quiet=True)["output"])
    for name in ("notes.txt", "checkpoints/mine.txt"):
        (folder / name).write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        tunecli.train(config)
    with pytest.raises(UserError, match="no module"):
        tunecli.train(config, overrides=["adapter.targets=nothing"], overwrite=True, quiet=True)
    assert (record_of(folder)["status"], checkpoints_of(folder)) == ("finished", [1, 2])
    tunecli.train(config, overrides=["adapter=full", "train.save_every=5"], overwrite=True, quiet=True)
    assert not list(folder.glob("adapter_*")) + checkpoints_of(folder)
    assert (folder / "notes.txt").read_text() == (folder / "checkpoints/mine.txt").read_text() == "mine"


@pytest.fixture
def scale_loss(monkeypatch):
    """Multiplies the loss of each example by `factors[its index]`."""
    factors, real = {}, SFT.measure

    def measure(self, example, scores):
        figures = real(self, example, scores)
        factor = factors.get(example.index, 1)
        return figures | {"loss": tunecli.methods.per_token(figures["loss"].parts["tokens"] * factor)}

    monkeypatch.setattr(SFT, "measure", measure)
    return factors


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(train, scale_loss):
    rows, keys = tiny.answer_rows(3), tiny.PLAIN_SGD | {"train__batch_size": 1, "train__optimizer": "adamw"}
    without = train([rows[0], rows[2]], **keys)
    scale_loss[1] = math.nan
    run = train(rows, **keys)
    assert (run["status"], run["steps"], run["skipped_steps"]) == ("finished", 3, 1)
    assert [line.get("skipped", False) for line in tiny.step_lines(run)] == [False, True, False]
    torch.testing.assert_close(
        oracle.saved_tensors(run["output"]), oracle.saved_tensors(without["output"]), rtol=0, atol=0
    )


@pytest.mark.parametrize("steps", [3, 8])
def test_several_in_a_row_end_the_run(make_config, scale_loss, steps):
    scale_loss.update(dict.fromkeys(range(1, 8), math.inf))
    config = make_config(train__batch_size=1, train__max_steps=steps, train__save_every=1, **tiny.PLAIN_SGD)
    with pytest.raises(TunecliError, match=r"diverged.*learning_rate") as error:
        tunecli.train(config, quiet=True)
    assert (error.value.exit_status, record_of(config["output"])["status"]) == (1, "failed")
    assert checkpoints_of(config["output"]) == [1]
    assert not Path(config["output"], "adapter_model.safetensors").exists()


@pytest.mark.parametrize(("factor", "warning"), [(5, "The loss climbed"), (0, "The gradient stays zero")])
def test_a_sick_run_is_warned_about_then_and_in_the_summary(make_config, scale_loss, capsys, factor, warning):
    scale_loss.update(dict.fromkeys(range(1, 8), factor))
    tunecli.train(make_config(train__batch_size=1, train__shuffle=False))
    assert capsys.readouterr().err.count(warning) == 2


@pytest.mark.parametrize("scale", ["dynamic", "off", 128])
def test_fp16_follows_fp32_at_any_loss_scale(train, scale):
    exact, half = train(**tiny.PLAIN_SGD), train(train__precision="fp16", train__loss_scale=scale, **tiny.PLAIN_SGD)
    assert {tensor.dtype for tensor in oracle.saved_tensors(half["output"]).values()} == {torch.float32}
    for ours, theirs in zip(tiny.step_lines(half), tiny.step_lines(exact), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=0.01)


def test_an_overflow_halves_the_scale_and_the_scale_is_saved(make_config, scale_loss):
    scale_loss.update(dict.fromkeys(range(8), 200))
    config = make_config(train__precision="fp16", train__max_steps=16)
    stop_at(config, 3)
    lines = tiny.step_lines(resume(config))
    assert sum("skipped" in line for line in lines) > 5
    assert lines[0]["loss_scale"] == 65536
    for line, following in itertools.pairwise(lines):
        assert following["loss_scale"] == line["loss_scale"] / (2 if "skipped" in line else 1)


def test_the_scale_moves_as_torchs_does():
    ours, theirs, weight = LossScale(65536, is_dynamic=True), torch.amp.GradScaler("cpu"), torch.zeros(1)
    optimizer = torch.optim.SGD([weight], lr=0)
    theirs.scale(weight)
    for step in range(4200):
        weight.grad = torch.full((1,), math.inf if step in (5, 100) else 0.0)
        theirs.unscale_(optimizer)
        theirs.update()
        ours.update(overflowed=step in (5, 100))
        assert ours.value == theirs.get_scale()
