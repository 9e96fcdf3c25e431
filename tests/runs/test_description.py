"""Commands use a run, and each of its checkpoints, as it was trained."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, record_of, resume, stop_at
from tunecli import UserError
from tunecli.export import merge

COMMANDS = {
    "eval": lambda run, place, **flag: tunecli.evaluate(run, quiet=True, **flag),
    "predict": lambda run, place, **flag: tunecli.predict(run, "a cat", max_new_tokens=2, quiet=True, **flag),
    "report": lambda run, place, **flag: tunecli.write_report(run, output=place / "r.html", quiet=True, **flag),
    "merge": lambda run, place, **flag: tunecli.merge_adapter(run, place / "merged", quiet=True, **flag),
    "export": lambda run, place, **flag: tunecli.export_model(run, place / "m.gguf", quiet=True, **flag),
}


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][3] += 1
    save_file(tensors, folder / "new.safetensors", metadata={"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_changed_base_is_refused_with_a_flag_to_go_on(train, tmp_path, command):
    base = tiny.make_model(tmp_path / "base", intermediate_size=2048)  # too large for samples to cover
    run = train(model=base, data__eval=0.25, train__save_every=1)["output"]
    change_one_weight(base)
    for folder in (run, Path(run, "checkpoints/step-1")):
        with pytest.raises(UserError, match=r"have changed since.*--allow-changed-base"):
            COMMANDS[command](folder, tmp_path)
    assert COMMANDS[command](run, tmp_path, allow_changed_base=True)


def test_an_adapter_is_not_continued_on_a_changed_base(train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    run = train(model=base)["output"]
    change_one_weight(base)
    (tmp_path / "link").symlink_to(base)
    for name in (base, tmp_path / "link"):
        with pytest.raises(UserError, match="have changed since"):
            train(model=name, adapter__from=run)


def test_a_base_that_changes_during_a_merge_is_refused(train, model, tmp_path, monkeypatch):
    base = shutil.copytree(model, tmp_path / "base")
    run, opening = train(model=base)["output"], merge.open_merged
    monkeypatch.setattr(merge, "open_merged", lambda *given: change_one_weight(base) or opening(*given))
    with pytest.raises(UserError, match="have changed since"):
        tunecli.merge_adapter(run, tmp_path / "merged", check=False, quiet=True)
    assert not (tmp_path / "merged").exists()


def test_a_released_full_run_merges_without_its_base(train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    run = train(model=base, adapter__type="full")
    Path(run["output"], "run.json").write_text(json.dumps(run | {"tokenization": 1, "prompts": None}))
    shutil.rmtree(base)
    assert tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)["gap"]["same_top_token"] == 1


def test_a_full_run_needs_its_base_only_to_be_compared_with_it(train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    run = train(model=base, adapter__type="full", data__eval=0.25)["output"]
    answers = COMMANDS["predict"](run, tmp_path)
    change_one_weight(base)
    assert COMMANDS["predict"](run, tmp_path) == answers
    for command, flag in (("eval", {}), ("predict", {"base": True})):
        with pytest.raises(UserError, match="have changed since"):
            COMMANDS[command](run, tmp_path, **flag)


@pytest.mark.parametrize("kind", ["qlora", "full", "continued"])
def test_the_last_checkpoint_acts_as_its_run(train, model, tmp_path, kind):
    keys = {"adapter__type": kind}
    if kind == "continued":
        keys = {"adapter__from": oracle.make_adapter(model, tmp_path / "start"), "data__chat": False}
    run = train(data__system="the big red house", data__eval=0.25, train__save_every=2, **keys)["output"]
    checkpoint = Path(run, "checkpoints/step-2")
    for command in ("eval", "predict"):
        assert COMMANDS[command](checkpoint, tmp_path) == COMMANDS[command](run, tmp_path)
    moved = shutil.copytree(checkpoint, tmp_path / "elsewhere" / "best")
    assert COMMANDS["eval"](moved, tmp_path) == COMMANDS["eval"](run, tmp_path)
    for name, folder in (("a", run), ("b", checkpoint)):
        tunecli.merge_adapter(folder, tmp_path / name, check=False, quiet=True)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    assert COMMANDS["export"](checkpoint, tmp_path)["system"] == "the big red house"
    assert COMMANDS["report"](checkpoint, tmp_path)["runs"][0]["evaluation"] == COMMANDS["eval"](run, tmp_path)


def test_continuing_a_checkpoint_inherits_its_quantisation(train):
    run = train(adapter__type="qlora", train__save_every=1)["output"]
    assert train(adapter__from=f"{run}/checkpoints/step-1")["quantized_bits"] == 4


@pytest.mark.parametrize("chat", [True, False])
def test_a_merged_model_is_prompted_as_its_run_was(train, tmp_path, chat):
    run = train(data__system="the big red house", data__chat=chat)["output"]
    tunecli.merge_adapter(run, tmp_path / "merged", check=False, quiet=True)
    (ours,), (theirs,) = (COMMANDS["predict"](folder, tmp_path) for folder in (tmp_path / "merged", run))
    assert (ours["output"], ours["confidence"]) == (theirs["output"], pytest.approx(theirs["confidence"], rel=1e-3))


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_run_resumes_where_it_lies(make_config, tmp_path, move):
    config = make_config(data__eval=0.25)
    whole = tunecli.train(config, overrides=[f"output={tmp_path / 'whole'}"], quiet=True)["output"]
    stop_at(config, 1)
    moved = Path(move(config["output"], tmp_path / "moved"))
    assert resume(moved / "config.yaml")["output"] == str(moved)
    assert_same_run(whole, moved)
    assert not Path(config["output"]).exists() or record_of(config["output"])["status"] == "stopped"
    again = Path(move(moved, tmp_path / "again"))
    assert tunecli.evaluate(again / "config.yaml", quiet=True) == tunecli.evaluate(whole, quiet=True)


def test_an_output_that_was_edited_in_a_runs_config_is_honoured(train, tmp_path):
    path = Path(train()["output"], "config.yaml")
    path.write_text(json.dumps(yaml.safe_load(path.read_text()) | {"output": str(tmp_path / "next")}))
    assert resume(path)["output"] == str(tmp_path / "next")
