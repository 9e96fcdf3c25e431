import csv
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import taught, tiny
from tests.taught import SOUNDS, SYSTEM, sound_rows
from tunecli.commands.predict import predict

command, sounds = taught.command, taught.sounds


def test_texts_and_standard_input(command, sounds):
    status, out, err = command("predict", sounds, "the 15 cat")
    assert (status, out) == (0, "red tree\n")
    assert re.fullmatch(r"Generated \d tokens in [\d.]+ s: [\d,.]+ tokens a second\.\n", err)
    assert (
        command("predict", sounds, stdin="a 12 dog\r\n\nthe 15 cat\n")[1]
        == "a 12 dog\n  green\nthe 15 cat\n  red tree\n"
    )
    (row,) = json.loads(command("predict", sounds, "-", "--json", stdin="a\n12 dog\n")[1])
    assert row["input"] == "a\n12 dog"


def test_the_confidence_is_the_answers_probability_under_the_trained_prompt(sounds):
    (row,) = predict(sounds, "the 15 cat", quiet=True)
    tokenizer = AutoTokenizer.from_pretrained(sounds)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(sounds.parent / "model"), sounds)
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "the 15 cat"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode("red tree<|im_end|>")
    loss = model(input_ids=torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    assert row["confidence"] == pytest.approx(math.exp(-loss.item() * len(answer)), rel=1e-4)
    assert predict(sounds, "the 15 cat", system="Be brief.", quiet=True)[0]["confidence"] != row["confidence"]


def test_a_table_keeps_its_columns_and_rows(command, sounds):
    Path("in.csv").write_text('id,ticket,output\n007,the 15 cat,x\n008,,y\n009,a 17 bird,"z,z"\n')
    status, out, err = command("predict", sounds, "--data", "in.csv", "--column", "ticket", "--output", "out.csv")
    assert (status, out) == (0, "")
    assert "in.csv, line 3" in err
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "ticket", "output", "predicted_output", "confidence"]
    assert [row[:4] for row in rows] == [
        ["007", "the 15 cat", "x", "red tree"],
        ["008", "", "y", ""],
        ["009", "a 17 bird", "z,z", "'=1+1"],
    ]
    assert 0 < float(rows[0][4]) < 1


def test_the_answers_in_a_file_are_not_shown_to_the_model(sounds, tmp_path):
    chat = {"messages": [{"role": "user", "content": "the 15 cat"}, {"role": "assistant", "content": "green"}]}
    (alone,) = predict(sounds, "the 15 cat", quiet=True)
    for row in (chat, {"prompt": "the 15 cat", "completion": "green"}):
        (result,) = predict(sounds, data=tiny.write_rows(tmp_path / "rows.jsonl", [row]), quiet=True)
        assert (result["output"], result["confidence"]) == (alone["output"], alone["confidence"])


def test_the_base_rambles_unless_it_is_held_to_the_labels(command, sounds):
    _, out, err = command("predict", sounds, "a cat", "a dog", "--base", "--max-new-tokens", 5, "--json")
    assert [(row["output"] in SOUNDS.values(), row["stopped"]) for row in json.loads(out)] == [(False, False)] * 2
    assert "2 of 2 answers ended at --max-new-tokens (5)" in err
    held = predict(sounds, ["a cat"] * 20, base=True, only_labels=True, temperature=3, quiet=True)
    assert {row["output"] for row in held} == set(SOUNDS.values())


def test_a_models_sampling_defaults_do_not_reach_greedy_answers(model, tmp_path):
    eager = shutil.copytree(model, tmp_path / "eager")
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "eos_token_id": 2}
    (eager / "generation_config.json").write_text(json.dumps(settings))
    first, second = (predict(folder, "the cat", max_new_tokens=30, quiet=True) for folder in (model, eager))
    assert first == second


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_a_system_prompt_and_format_that_all_rows_share_are_used(train, tmp_path, template):
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template))
    roles = ("system", "user", "assistant")
    rows = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(roles, (SYSTEM, *row.values()), strict=True)
            ]
        }
        for row in sound_rows(9, 1)
    ]
    run, data = train(rows, model=model)["output"], tiny.write_rows(tmp_path / "one.jsonl", rows[:1])
    (bare,) = predict(run, rows[0]["messages"][1]["content"], only_labels=True, quiet=True)
    (whole,) = predict(run, data=data, system="", only_labels=True, quiet=True)
    assert (bare["output"], bare["confidence"]) == (whole["output"], whole["confidence"])
    assert bare["output"] in SOUNDS.values()


def test_a_run_predicts_without_its_data(make_config, command):
    config = make_config(sound_rows(6, 1))
    Path("tune.yaml").write_text(json.dumps(config))
    command("train", "tune.yaml")
    before = command("predict", config["output"], "a cat", "--max-new-tokens", 3)
    Path(config["data"]["train"]).unlink()
    assert command("predict", config["output"], "a cat", "--max-new-tokens", 3)[:2] == before[:2]
    assert before[0] == 0


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("RUN", "nothing to answer"),
        ("RUN hi --data in.csv", "not both"),
        ("RUN hi --output in.csv", "--overwrite"),
        ("RUN --data in.csv", "--column: left, right"),
        ("RUN --data in.csv --column rihgt", "Did you mean 'right'"),
        ("RUN --data bad.jsonl", "bad.jsonl, line 2"),
        ("RUN " + "1" * 1100, "Text 1: it has 1,1"),
        ("MODEL hi --base", "plain model"),
        ("MODEL hi --only-labels", "closed set"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes(command, sounds, model, arguments, sentence):
    Path("in.csv").write_text("left,right\nthe cat,the dog\n")
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "b"}\n')
    status, out, err = command("predict", *({"RUN": sounds, "MODEL": model}.get(w, w) for w in arguments.split()))
    assert (status, out) == (2, "")
    assert sentence in err
