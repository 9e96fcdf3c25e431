import io
import json
import shutil
from pathlib import Path

import pytest
import yaml
from rich.console import Console

import tunecli
from tests import tiny
from tests.cli.test_commands import command, contents  # noqa: F401
from tunecli.cli.screens import show_check
from tunecli.commands.check import check

# ruff: noqa: F811 (the fixture `command` is imported)

CHAT = [
    {"role": "user", "content": "why"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes é"},
    {"role": "assistant", "content": "日本 yes"},
]


@pytest.fixture
def write(tmp_path, monkeypatch, make_config):
    """Writes tune.yaml from `make_config`'s arguments."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **keys: Path("tune.yaml").write_text(yaml.safe_dump(make_config(*arguments, **keys)))


def screen(result, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    show_check(Console(file=file, soft_wrap=True, markup=False, **options), result)
    file.seek(0)
    return file.read()


def test_the_json_accounts_for_every_row_with_no_weights_and_nothing_written(write, command, model, tmp_path):
    weightless = shutil.copytree(model, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [row | {"id": 7} for row in tiny.answer_rows(6)]
    rows[1]["completion"], rows[3]["prompt"] = None, "cat " * 100
    write(rows, model=weightless, data__bad_rows="skip")
    before = contents()
    status, out, _ = command("check", "tune.yaml", "data.max_length=64", "--show", 3, "--json")
    result = json.loads(out)
    assert (status, contents()) == (0, before)
    assert (result["format"], result["rows"], result["kept"]) == ("prompt-completion", 6, 4)
    assert [row["line"] for row in result["dropped"]] == [2, 4]
    assert "completion" in result["dropped"][0]["reason"]
    assert "max_length" in result["dropped"][1]["reason"]
    assert any("not used: id" in warning for warning in result["warnings"])
    for example, row in zip(result["examples"], (rows[0], rows[2], rows[4]), strict=True):
        (sequence,) = example["sequences"]
        text = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n{row['completion']}<|im_end|>"
        assert sequence["text"].rstrip("\n") == text
        assert sequence["trained"] == [f"{row['completion']}<|im_end|>"]


def test_examples_come_in_file_order_whatever_the_split_and_the_limit(make_config):
    result = check(make_config(tiny.answer_rows(20), data__eval=0.5, data__limit=3), show=99, quiet=True)
    assert [example["line"] for example in result["examples"]] == list(range(1, 21))
    assert (result["kept"], result["train"]["rows"], result["held_out"]["rows"]) == (20, 3, 10)


def test_a_pair_has_two_sequences_chosen_first(make_config):
    rows = tiny.pair_rows(3)
    result = check(make_config(rows, "dpo"), show=1, quiet=True)
    expected = [[rows[0][side] + "<|im_end|>"] for side in ("chosen", "rejected")]
    assert [sequence["trained"] for sequence in result["examples"][0]["sequences"]] == expected
    assert screen(result).index("line 1, chosen") < screen(result).index("line 1, rejected")


def test_it_foretells_the_steps_tokens_and_warnings_of_the_run(make_config):
    rows = tiny.answer_rows(9)
    config = make_config([*rows, rows[0]], train__epochs=2)
    result, run = check(config, quiet=True), tunecli.train(config, quiet=True)
    assert (result["steps"], 2 * result["train"]["tokens"]) == (run["steps"], run["tokens"])
    assert result["warnings"] == run["warnings"] != []
    assert check(config, quiet=True)["steps"] == 6  # a finished run is not in the way


def test_a_held_out_file_is_accounted_for_apart(make_config, tmp_path):
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", [*tiny.answer_rows(2), {"prompt": "why", "completion": None}])
    result = check(make_config(data__eval=str(held_out), data__bad_rows="skip"), quiet=True)
    assert (result["rows"], result["dropped"], result["overlap"]["rows"]) == (8, [], 2)
    assert [row["line"] for row in result["eval_source"]["dropped"]] == [3]
    assert "eval.jsonl, line 3" in screen(result)


def test_a_pipe_shows_the_trained_spans_and_each_warning_once(write, command):
    write([{"messages": CHAT}] * 2)
    status, out, err = command("check", "tune.yaml", "--show", 1)
    assert (status, err, out.count("Warning: Found 1 duplicate row")) == (0, "", 1)
    assert "\x1b" not in out
    assert (
        "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧\n"
        "<|im_start|>user\nyes é<|im_end|>\n<|im_start|>assistant\n⟦日本 yes<|im_end|>⟧"
    ) in out


def test_a_terminal_shows_them_in_colour_and_an_ascii_one_copes(make_config):
    result = check(make_config([{"messages": CHAT}]), quiet=True)
    assert "\x1b[32m⟦yes<|im_end|>⟧\x1b[0m" in screen(
        result, force_terminal=True, color_system="standard", no_color=False
    )
    assert r"[[\u65e5\u672c yes<|im_end|>]]" in screen(result, "ascii")


def test_control_characters_are_spelled_out_on_the_screen_and_kept_in_the_json(write, command):
    text = "\x1b[2J[bold]\x07\r\x9b"
    write([{"prompt": f"a{text}b", "completion": f"c{text}d", f"e{text}f": 1}])
    _, out, err = command("check", "tune.yaml")
    assert not set("\x1b\x07\r\x9b") & set(out + err)
    assert r"⟦c\x1b[2J[bold]\x07" in out
    _, out, _ = command("check", "tune.yaml", "--json")
    assert json.loads(out)["examples"][0]["sequences"][0]["trained"][0].startswith("c\x1b[2J[bold]\x07")


@pytest.mark.parametrize(
    ("argument", "sentence"),
    [
        ("train.epochs=1", "line 2"),
        ("--show=-1", "show can't be -1"),
        ("data=absent.jsonl", "absent.jsonl"),
        ("callbacks=early-stoping", "early-stopping"),
    ],
)
def test_it_refuses_what_train_would(write, command, argument, sentence):
    write([*tiny.answer_rows(1), {"prompt": "why", "completion": None}])
    status, out, err = command("check", "tune.yaml", argument, "--json")
    assert (status, out) == (2, "")
    assert sentence in err
