import json
import shutil
from pathlib import Path

import pytest

import tunecli
from tests import taught, tiny
from tests.report.contents import text_of
from tests.stopping import stop_at
from tunecli import UserError
from tunecli.commands.report import write_report

command, sounds = taught.command, taught.sounds


def read(path):
    return text_of(Path(path).read_text(encoding="utf-8"))


def test_the_page_has_the_verdict_of_eval_and_answers_side_by_side(command, sounds):
    status, output, _ = command("report", sounds, "--json")
    result = json.loads(output)
    assert (status, result["output"]) == (0, "run-report.html")
    measured = tunecli.evaluate(sounds, quiet=True)
    assert result["runs"][0]["evaluation"] == measured
    text, loss = read("run-report.html"), measured["metrics"]["loss"]
    assert f"Better than the base Loss went from {loss['base']:.3f} to {loss['tuned']:.3f} on 18 held-out rows." in text
    assert text.partition("Improved most")[2].partition("Worsened most")[0].count("Tuned ✓") == 5
    assert "Rows read 72 Rows to train on 54 Rows held out 18" in text
    assert "max_steps: 70" in text


def test_generate_data_and_limit_choose_what_is_measured(command, sounds):
    status, output, _ = command("report", sounds, "--generate", "--data", sounds.parent / "rows.jsonl", "--limit", 12)
    assert (status, "better, by exact_match" in output) == (0, True)
    assert "Exact match went from 0.000 to 1.000 on 12 rows of rows.jsonl. But" in read("run-report.html")


def test_several_runs_share_a_page_whatever_became_of_them(command, train, make_config):
    paired, unmeasured = train(method="dpo", data__eval=0.25), train(data__eval="none")
    stopped = make_config(train__epochs=2)
    stop_at(stopped, 1)
    status, output, _ = command("report", paired["output"], unmeasured["output"], stopped["output"])
    assert (status, output.count("no verdict")) == (0, 2)
    text = read("runs-report.html")
    assert "method.name dpo sft sft" in text
    assert "Reward accuracy" in text
    assert "Chosen answer is the longer" in text
    assert "has no held-out rows" in text
    assert "The run was stopped after step 1 of 4" in text


def test_without_its_data_a_run_shows_what_training_recorded(make_config, tmp_path):
    config = make_config(data__eval=0.25)
    run = tunecli.train(config, quiet=True)
    Path(config["data"]["train"]).unlink()
    write_report(run["output"], output=tmp_path / "page.html", quiet=True)
    text = read(tmp_path / "page.html")
    assert f"Step 0 Step 2 Loss {run['eval_before']['loss']:.3f} {run['eval_after']['loss']:.3f}" in text
    assert "The data can't be described." in text
    with pytest.raises(UserError, match="does not exist"):
        write_report(run["output"], output=tmp_path / "other.html", data=config["data"]["train"], quiet=True)


def test_another_tools_adapter_is_measured_on_given_rows(sounds, tmp_path):
    (tmp_path / "foreign").mkdir()
    for path in sounds.glob("adapter_*"):
        shutil.copy(path, tmp_path / "foreign")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.answer_rows(3))
    write_report(tmp_path / "foreign", output=tmp_path / "page.html", data=rows, quiet=True)
    text = read(tmp_path / "page.html")
    assert "on 3 rows of rows.jsonl" in text
    assert "Curves" not in text


def test_mistakes_are_refused_before_anything_is_written(command, sounds, model):
    Path("mine.html").write_text("mine")
    mistakes = {
        "already exists": [sounds, "--output", "mine.html"],
        "End its name in .html": [sounds, "--output", "page.pdf"],
        "named twice": [sounds, sounds],
        "is a plain model": [model],
        "does not exist": ["runs/absent"],
    }
    for advice, arguments in mistakes.items():
        status, _, errors = command("report", *arguments)
        assert (status, advice in errors) == (2, True), errors
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("mine.html", "mine")]
    assert command("report", sounds, "--output", "mine.html", "--overwrite", "--limit", 1)[0] == 0
    assert "on 1 held-out row." in read("mine.html")
