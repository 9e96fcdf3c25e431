"""What a command does before, and without, the slow imports. These need processes that have imported nothing."""

import json
import subprocess
import sys

import pytest

import tunecli
from tests import tiny
from tunecli.config import load_config
from tunecli.data.dataset import early_faults
from tunecli.scoring import token_scorer
from tunecli.tasks.generate.rows import ANSWERS


def fresh(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tunecli", *map(str, arguments)], capture_output=True, text=True
    )
    lines = done.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    return done, "\n".join(line for line in lines if not line.startswith("import time")), imported


GOOD = '{"prompt": "a", "completion": "b"}\n'
LABELS = '{"text": "a", "labels": ["x", "y"]}\n{"text": "b", "labels": []}\n'


@pytest.mark.parametrize(
    ("command", "method", "content", "words"),
    [
        ("check", "sft", GOOD + '{"prompt": "a"\n' + GOOD, "line 2: this is not valid JSON"),
        ("train", "sft", GOOD * 3 + '{"prompt": "a", "completion": null}\n', "line 4"),
        ("train", "dpo", GOOD, "a chosen and a rejected answer"),
        ("check", "classify", LABELS + '{"text"\n', "line 3"),
        ("check", "sft", None, "does not exist"),
    ],
)
def test_a_fault_in_the_data_comes_before_torch_in_the_same_words(
    make_config, tmp_path, monkeypatch, command, method, content, words
):
    config = make_config(None, method, data__train=str(rows := tmp_path / "faulty.jsonl"))
    (path := tmp_path / "tune.yaml").write_text(json.dumps(config))
    if content:
        rows.write_text(content)
    done, said, imported = fresh(command, path)
    assert done.returncode == 2 and words in said and not imported & {"torch", "transformers"}
    monkeypatch.setattr("tunecli.commands.check.check_run_data", lambda *_: None)
    with pytest.raises(tunecli.UserError) as late:
        tunecli.check(config, quiet=True)
    assert said == f"Error: {late.value}"


@pytest.mark.parametrize("command", ["eval", "predict", "report"])
def test_so_does_one_in_a_file_beside_a_run(train, tmp_path, command):
    (rows := tmp_path / "faulty.jsonl").write_text(GOOD + '{"prompt": "a"\n')
    done, said, imported = fresh(command, train()["output"], "--data", rows)
    assert done.returncode == 2 and "faulty.jsonl, line 2" in said and "torch" not in imported


def test_a_fault_beyond_the_first_look_is_still_found(make_config, monkeypatch):
    monkeypatch.setattr(early_faults, "_SECONDS", -1)
    config = make_config([*tiny.answer_rows(5), {"prompt": "a", "completion": None}])
    early_faults.check_run_data(load_config(config).data, ANSWERS)
    with pytest.raises(tunecli.UserError, match="line 6"):
        tunecli.check(config, quiet=True)


def test_predict_gives_its_whole_answer_without_bitsandbytes(train):
    run = train()["output"]
    done, said, imported = fresh("predict", run, "the cat", "--max-new-tokens", 3, "--json")
    assert done.returncode == 0 and "bitsandbytes" not in imported and "nanobind" not in said
    assert json.loads(done.stdout) == tunecli.predict(run, "the cat", max_new_tokens=3, quiet=True)


def test_a_program_trains_qlora_after_lora(make_config):
    configs = [make_config(adapter__type=kind) for kind in ("lora", "qlora")]
    code = f"import tunecli; print([tunecli.train(each, quiet=True)['fast_paths'] for each in {configs}])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("fused layers") == 2 and "nanobind" not in done.stderr


@pytest.mark.needs("the native kernels", tiny.HAS_KERNELS)
def test_a_run_is_probed_again_only_with_other_libraries(train, monkeypatch):
    run, probes, compare = train()["output"], [], token_scorer._compare
    monkeypatch.setattr(token_scorer, "_compare", lambda *given: probes.append(compare(*given)))
    trusted = tunecli.predict(run, "the cat", max_new_tokens=5, quiet=True)
    assert not probes
    monkeypatch.setattr("tunecli.inference.trained.versions", lambda: {"torch": "9"})
    assert tunecli.predict(run, "the cat", max_new_tokens=5, quiet=True) == trusted and probes


def test_a_large_file_is_not_read_to_its_end_for_more_faults(make_config, monkeypatch):
    monkeypatch.setattr(early_faults, "_SECONDS", -1)
    with pytest.raises(tunecli.UserError, match=r"line 1: .*\nOnly the first 1 row"):
        tunecli.check(make_config([{"prompt": "a", "completion": None}, *tiny.answer_rows(5)]), quiet=True)


def test_the_first_look_finds_a_header_by_the_columns_that_are_named(train, tmp_path):
    (table := tmp_path / "export.csv").write_text(
        "Export of tickets,March\nfrage,antwort,notiz\ncat,dog,x\nbig,cat,y\n"
    )
    result = tunecli.evaluate(
        train()["output"], data=table, columns={"prompt": "frage", "completion": "antwort"}, quiet=True
    )
    assert result["metrics"]["loss"]["examples"] == 2
