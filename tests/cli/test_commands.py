import json
import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tunecli import UserError
from tunecli.cli import main


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch, make_config):
    monkeypatch.chdir(tmp_path)
    config = make_config(tiny.answer_rows(10), data__eval=0.2, output="runs/tune")
    Path("tune.yaml").write_text(yaml.safe_dump(config))
    return config


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command line in this process, and returns the exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tunecli", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    yield run
    logging.getLogger("tunecli").setLevel(logging.NOTSET)


def python(*arguments, **environment):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("train absent.yaml", "The config absent.yaml does not exist"),
        ("train tune.yaml data=absent.jsonl", "absent.jsonl"),
        ("train tune.yaml model=nobody/nothing", "nobody/nothing was not found"),
        ("train tune.yaml model=./absent/model", "neither a folder nor a Hub id"),
        ("train tune.yaml model=.", "no config.json"),
        ("train tune.yaml model.chat_template=absent.jinja", "absent.jinja can't be read"),
        ("train tune.yaml output=.", "files that tunecli didn't write"),
        ("eval runs/absent", "runs/absent does not exist"),
        ("eval absent.yaml", "The config absent.yaml does not exist"),
        ("eval tune.yaml", "Run `tunecli train tune.yaml` first"),
        ("merge-adapter runs/absent --output merged", "runs/absent does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(command, arguments, sentence):
    before = contents()
    status, out, err = command(*arguments.split(), "--json")
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    assert sentence in err
    assert contents() == before


def test_an_existing_run_is_replaced_only_when_asked(command):
    command("train", "tune.yaml")
    before = contents()
    status, _, err = command("train", "tune.yaml", "train.max_steps=1")
    assert (status, contents()) == (2, before)
    assert "--overwrite" in err
    status, out, _ = command("train", "tune.yaml", "train.max_steps=1", "--overwrite", "--json")
    assert (status, json.loads(out)["steps"]) == (0, 1)


class Chatty:
    def on_step_end(self, event):
        print("chatter")


class Failing:
    def on_step_end(self, event):
        raise RuntimeError("it broke")


def test_json_output_is_the_run_record_whatever_else_prints(command):
    status, out, err = command("train", "tune.yaml", f"callbacks={__name__}:Chatty", "--json")
    assert (status, json.loads(out)) == (0, json.loads(Path("runs/tune/run.json").read_text()))
    assert "chatter" in err


def test_a_failed_run_exits_with_1(command):
    status, _, err = command("train", "tune.yaml", f"callbacks={__name__}:Failing")
    assert (status, json.loads(Path("runs/tune/run.json").read_text())["status"]) == (1, "failed")
    assert err.endswith("Error: RuntimeError: it broke\n--debug shows where.\n")


@pytest.mark.parametrize("arguments", ["--debug train absent.yaml", "train absent.yaml --debug"])
def test_debug_lets_the_traceback_through(command, arguments):
    with pytest.raises(UserError):
        command(*arguments.split())


def test_eval_of_a_run_or_its_config_repeats_the_figures_of_training(command):
    run = json.loads(command("train", "tune.yaml", "--json")[1])
    result = json.loads(command("eval", "runs/tune", "--json")[1])
    base, tuned = run["eval_before"]["loss"], run["eval_after"]["loss"]
    assert result["examples"] == 2
    assert [result["metrics"]["loss"][side] for side in ("base", "tuned")] == pytest.approx([base, tuned], rel=1e-5)
    status, table, _ = command("eval", "tune.yaml")
    assert (status, table.split()[:5]) == (0, ["2", "examples", "base", "tuned", "change"])
    (row,) = (line.split()[1:4] for line in table.splitlines() if line.startswith("loss"))
    assert list(map(float, row)) == pytest.approx([base, tuned, tuned - base], abs=1e-4)


def test_eval_of_a_foreign_adapter_equals_eval_of_plain_models(command, model, config, monkeypatch):
    monkeypatch.setattr("tunecli.inference.trained.fastest_precision", lambda device: "fp32")  # bf16 rounds them apart
    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    adapted.save_pretrained("foreign")
    adapted.merge_and_unload().save_pretrained("merged")
    tiny.make_tokenizer().save_pretrained("merged")
    foreign, base, merged = (
        json.loads(command("eval", run, "--data", config["data"]["train"], "--json")[1])["metrics"]["loss"]
        for run in ("foreign", model, "merged")
    )
    assert base["base"] != pytest.approx(merged["base"], rel=1e-4)
    assert [foreign["base"], foreign["tuned"]] == pytest.approx([base["base"], merged["base"]], rel=1e-5)
    status, table, _ = command("eval", model, "--data", config["data"]["train"], "--limit", 3)
    assert (status, table.split()[:3]) == (0, ["3", "examples", "model"])
    status, _, err = command("eval", "foreign")
    assert status == 2
    assert "--data" in err


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("train tune.yaml train.epoch=2", 2), ("train tune.yaml method=dpo method.betta=1", 2)],
)
def test_help_and_typos_do_not_import_torch(arguments, status):
    result = python("-X", "importtime", "-m", "tunecli", *arguments.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "tunecli.cli" in imported
    assert not imported & {"torch", "transformers"}
    assert "Traceback" not in result.stderr


def test_a_log_has_plain_lines_and_none_from_libraries():
    result = python("-m", "tunecli", "train", "tune.yaml")
    assert (result.returncode, result.stdout) == (0, "")
    assert "\x1b" not in result.stderr
    starts = ["Read 10 rows", "8 rows to train on, 2 held out.", "Training ", "Held-out before"]
    starts += ["Step 1/2  loss", "Step 2/2  loss"]
    starts += ["Held-out at step 2", "Epoch 1: ", "Finished 2 steps", "Shared prefixes", "Held-out loss: "]
    starts += ["The adapter is in runs/tune", "  tunecli eval runs/tune", "  tunecli merge-adapter runs/tune"]
    lines = list(filter(None, result.stderr.splitlines()))
    assert len(lines) == len(starts), result.stderr
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        is_gated = "/gated" in self.path
        self.send_response(403 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


# The Hub's address is read on import, so this needs a process of its own; one serves for both models.
TRAIN_EACH = """
import sys
from tunecli.cli import main
for model in sys.argv[1:]:
    sys.argv[1:] = ["train", "tune.yaml", f"model={model}"]
    try:
        main()
    except SystemExit as stop:
        print(stop.code)
"""


def test_gated_and_unknown_models_are_told_apart(tmp_path):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        result = python("-c", TRAIN_EACH, "maker/gated", "maker/unknown", **environment)
        hub.shutdown()
    assert result.stdout.split() == ["2", "2"], result.stderr
    gated, unknown = result.stderr.splitlines()
    assert "maker/gated is gated: accept its terms" in gated
    assert "maker/unknown was not found as a folder or on the Hub" in unknown
    assert not Path("runs").exists()
