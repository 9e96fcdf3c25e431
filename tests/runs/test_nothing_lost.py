"""No command destroys an input, and no kill, hang-up or full disk leaves a misleading folder."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import tunecli
from tests import tiny
from tests.stopping import assert_same_run, checkpoints_of, record_of, resume, stop_at
from tunecli import TunecliError, UserError, files


def content(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", ["data/rows.jsonl", "data", "data/*.jsonl"])
def test_no_table_is_written_over_an_input(train, model, tmp_path, source):
    (tmp_path / "data").mkdir()
    (tmp_path / "asked").mkdir()
    rows, held_out, asked = (
        tiny.write_rows(tmp_path / name, tiny.answer_rows(4, seed))
        for seed, name in enumerate(["data/rows.jsonl", "held-out.jsonl", "asked/rows.jsonl"])
    )
    base = shutil.copytree(model, tmp_path / "base")
    run = Path(train(model=base, data__train=str(tmp_path / source), data__eval=str(held_out))["output"])
    (tmp_path / "link.jsonl").symlink_to(rows)
    before = content(tmp_path)
    inputs = [rows, held_out, asked, tmp_path / "link.jsonl", base / "config.json", base / "tokenizer.json"]
    for output in (*inputs, run / "run.json", run / "metrics.jsonl", run / "adapter_config.json"):
        for command in (tunecli.evaluate, tunecli.predict):
            with pytest.raises(UserError, match="also an input"):
                command(run, data=tmp_path / "asked", output=output, overwrite=True, quiet=True)
    with pytest.raises(UserError, match="is the data"):
        tunecli.init(tmp_path / source, model=str(model), output=rows, overwrite=True, quiet=True)
    assert content(tmp_path) == before
    for _ in range(2):  # the user's own file in the run folder is no input
        tunecli.evaluate(run, output=run / "losses.json", overwrite=True, quiet=True)


@pytest.mark.parametrize(
    ("kind", "key", "inside"),
    [("full", "model.name", ""), ("lora", "adapter.from", "checkpoints/step-1"), ("lora", "model.tokenizer", "")],
)
def test_overwrite_never_removes_what_the_new_run_reads(make_config, kind, key, inside):
    config = make_config(adapter__type=kind, train__save_every=1)
    run = Path(tunecli.train(config, quiet=True)["output"])
    before = content(run)
    with pytest.raises(UserError, match="is an input"):
        tunecli.train(config, overrides=[f"{key}={run / inside}"], overwrite=True, quiet=True)
    assert content(run) == before


def test_at_no_moment_of_an_overwrite_do_weights_lie_under_another_runs_record(make_config, monkeypatch):
    config = make_config(train__max_steps=1)
    run = Path(tunecli.train(config, quiet=True)["output"])
    old, seen = (run / "adapter_model.safetensors").read_bytes(), set()

    def watched(real):
        def look(*arguments):
            result, record, weights = real(*arguments), record_of(run), run / "adapter_model.safetensors"
            whose = weights.exists() and (1 if weights.read_bytes() == old else 2)
            assert whose in (False, record["total_steps"])
            assert whose or not (record["status"] == "finished" or (run / "adapter_config.json").exists())
            seen.add((record["total_steps"], whose))
            return result

        return look

    for name in ("remove", "sync"):
        monkeypatch.setattr(files, name, watched(getattr(files, name)))
    tunecli.train(config, overrides=["train.max_steps=2"], overwrite=True, quiet=True)
    assert seen == {(1, 1), (1, False), (2, False), (2, 2)}


def test_the_next_writer_clears_what_a_killed_one_staged_and_nothing_else(tmp_path):
    (tmp_path / ".partial-download").mkdir()
    code = "import sys, pathlib, tunecli.files as f\nwith f.staging(pathlib.Path(sys.argv[1])) as s: input(f'{s}\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as writer:
        stage = Path(writer.stdout.readline().strip())
        files.write_text(tmp_path / "a", "")
        assert stage.is_dir()
        writer.kill()
    files.write_text(tmp_path / "a", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-download", "a"]


@pytest.fixture
def on_hangup():
    earlier = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, earlier)


def test_a_hangup_saves_unless_it_is_ignored(make_config, on_hangup):
    on_hangup(lambda *_: None)
    config = make_config()
    assert stop_at(config, 1, number=signal.SIGHUP).exit_status == 129
    assert (record_of(config["output"])["status"], checkpoints_of(config["output"])) == ("stopped", [1])

    class Hangup:
        def on_step_end(self, event):
            signal.raise_signal(signal.SIGHUP)

    on_hangup(signal.SIG_IGN)
    assert resume(config, listeners=[Hangup()])["status"] == "finished"


def test_a_closed_terminal_and_a_closed_pipe_do_not_fail_the_run(make_config, tmp_path):
    config = make_config(train__epochs=5)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tunecli", "train", tmp_path / "run.yaml", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as process:
        process.stdout.close()
        os.close(theirs)
        os.read(ours, 1)
        os.close(ours)
    assert (process.returncode, record_of(config["output"])["status"]) == (0, "finished")


@pytest.mark.parametrize("keys", [{}, {"train__precision": "bf16"}])
def test_a_run_is_unharmed_when_its_base_is_rewritten(make_config, tmp_path, keys):
    base = tiny.make_model(tmp_path / "base", dtype="bfloat16" if keys else "float32")
    config = make_config(model=base, **keys)
    whole = tunecli.train(config, overrides=[f"output={tmp_path / 'whole'}"], quiet=True)["output"]

    class Rewrite:
        def on_step_end(self, event):
            with (base / "model.safetensors").open("r+b") as file:
                file.write(bytes((base / "model.safetensors").stat().st_size))

    assert_same_run(whole, tunecli.train(config, [Rewrite()], quiet=True)["output"])


def test_a_full_disk_is_reported_with_the_path(model, tmp_path, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    tunecli.predict(model, "a cat", max_new_tokens=1, quiet=True)  # which fills the caches
    monkeypatch.setattr(files, "sync", full)
    with pytest.raises(TunecliError, match=r"answers\.csv can't be written: No space left"):
        tunecli.predict(model, "a cat", max_new_tokens=1, output=tmp_path / "answers.csv", quiet=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_files_have_the_mode_that_the_umask_gives(train, kind):
    earlier = os.umask(0o027)
    try:
        run = train(adapter__type=kind, train__save_every=1)["output"]
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE(path.stat().st_mode) for path in content(run) if path.name != ".lock"} == {0o640}


def test_no_output_replaces_a_config_or_a_part_of_a_model(make_config, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    (config := tmp_path / "tune.json").write_text(json.dumps(make_config(model=base, data__eval=0.25)))
    run = tunecli.train(config, quiet=True)["output"]
    before = content(tmp_path)
    with pytest.raises(UserError, match="also an input"):
        tunecli.evaluate(config, output=config, overwrite=True, quiet=True)
    for output in (base / "config.json", Path(run, "config.yaml")):
        with pytest.raises(UserError, match="part of a model or a run"):
            tunecli.init(model=str(base), output=output, overwrite=True, quiet=True)
    assert content(tmp_path) == before


def test_overwriting_a_copy_spares_the_original(train, tmp_path):
    original = train()["output"]
    before, copy = content(original), shutil.copytree(original, tmp_path / "copy")
    tunecli.train(copy / "config.yaml", overrides=["train.max_steps=1"], overwrite=True, quiet=True)
    assert (content(original), record_of(copy)["steps"]) == (before, 1)
