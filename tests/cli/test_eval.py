import csv
import json
import math
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunecli
from tests import taught, tiny
from tests.taught import SOUNDS, SYSTEM, sound_rows
from tunecli.evaluation.comparison import run_evaluation
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.runs.targets import find_target

command, sounds = taught.command, taught.sounds


def is_short(answer, expected):
    return len(answer) <= len(expected)


def broken(answer, expected):
    return None


def test_generated_answers_are_those_of_plain_transformers_and_are_judged(command, sounds):
    arguments = ["--generate", "--metric", f"{__name__}:is_short", "--output", "rows.jsonl", "--max-new-tokens", 7]
    status, out, _ = command("eval", sounds, *arguments, "--require-better", "--json")
    result, rows = json.loads(out), tiny.read_rows("rows.jsonl")
    assert (status, result["verdict"], result["decided_by"], result["warnings"]) == (0, "better", "is_short", [])

    given = tiny.read_rows(sounds.parent / "rows.jsonl")
    assert [{"prompt": row["input"], "completion": row["expected"]} for row in rows] == [
        given[row["line"] - 1] for row in rows
    ]
    tokenizer = AutoTokenizer.from_pretrained(sounds)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(sounds.parent / "model"), sounds)
    for row in rows[:4]:
        turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["input"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]

        def answer(prompt=prompt):
            ids = model.generate(input_ids=prompt, max_new_tokens=7)[0, prompt.shape[1] :]
            return tokenizer.decode(ids).removesuffix("<|im_end|>").strip()

        assert row["tuned"] == answer()
        with model.disable_adapter():
            assert row["base"] == answer()
        ids = torch.cat([prompt, tokenizer(row["expected"] + "<|im_end|>", return_tensors="pt")["input_ids"]], 1)
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < prompt.shape[1], -100)
        assert row["tuned_loss"] == pytest.approx(model(input_ids=ids, labels=labels).loss.item(), abs=1e-4)

    figures = {name: (metric["base"], metric["tuned"]) for name, metric in result["metrics"].items()}
    assert all(row["tuned"] == row["expected"] for row in rows)
    assert (figures["exact_match"], figures["macro_f1"], figures["invalid_labels"]) == ((0, 1), (0, 1), (1, 0))
    assert figures["stopped"] == (0, 1)
    assert figures["is_short"][0] == sum(is_short(row["base"], row["expected"]) for row in rows) / len(rows)
    for metric in result["metrics"].values():
        low, high = metric["change_ci95"]
        assert low <= metric["tuned"] - metric["base"] <= high


def test_confusions_and_a_missed_gate(command, sounds):
    rows = [row | {"completion": SOUNDS["dog"]} for row in sound_rows(5, 2)]
    tiny.write_rows("few.jsonl", rows)
    status, out, err = command(
        "eval", sounds, "--data", "few.jsonl", "--generate", "--require-better", "--output", "a.csv"
    )
    assert status == 3
    assert "2  green -> red tree" in out
    assert "Verdict, by exact_match: too few rows to tell." in out
    assert "--require-better" in err
    with Path("a.csv").open(newline="", encoding="utf-8") as file:
        assert [row["tuned"] for row in csv.DictReader(file)] == ["red tree", "green", "'=1+1", "red tree", "green"]


def test_forgetting_and_a_worse_verdict(command, sounds):
    tiny.write_rows("general.jsonl", [{"text": f"the river finds {index} small houses"} for index in range(9)])
    arguments = ["--general", "general.jsonl", "--decide-by", "token_accuracy", "--json"]
    result = json.loads(command("eval", sounds, *arguments)[1])
    tokenizer, total, count = AutoTokenizer.from_pretrained(sounds), 0, 0
    model = AutoModelForCausalLM.from_pretrained(sounds.parent / "model")
    for row in tiny.read_rows("general.jsonl"):
        ids = tokenizer(row["text"] + "<|im_end|>", return_tensors="pt")["input_ids"]
        total, count = total + model(ids, labels=ids).loss.item() * (ids.shape[1] - 1), count + ids.shape[1] - 1
    perplexity = result["general"]["metrics"]["perplexity"]
    assert (result["general"]["examples"], result["decided_by"]) == (9, "token_accuracy")
    assert perplexity["base"] == pytest.approx(math.exp(total / count), rel=1e-4)
    assert perplexity["verdict"] == "worse"
    status, out, _ = command("eval", sounds, "--data", "general.jsonl", "--require-better", "--json")
    assert (status, json.loads(out)["verdict"]) == (3, "worse")


def test_trained_rows_are_counted_wherever_they_come_from(command, sounds):
    rows = tiny.read_rows(sounds.parent / "rows.jsonl")
    tiny.write_rows("copy.jsonl", [*reversed(rows), *(row | {"completion": "why"} for row in rows), *sound_rows(3, 2)])
    status, out, err = command("eval", sounds, "--data", "copy.jsonl")
    assert status == 0
    assert "54 of these 147 rows were trained on" in err
    assert "In 54 of these 147 rows the prompt was trained on" in err
    assert "But 54 of these rows were trained on." in out


def test_another_system_prompt_meets_the_same_held_out_rows(sounds, tmp_path):
    def rows(name, **options):
        tunecli.evaluate(sounds, output=tmp_path / name, limit=6, quiet=True, **options)
        return [(row["input"], row["base_loss"]) for row in tiny.read_rows(tmp_path / name)]

    trained, same, other = rows("a.jsonl"), rows("b.jsonl", system=SYSTEM), rows("c.jsonl", system="")
    assert trained == same != other
    assert dict(trained).keys() == dict(other).keys()


def test_a_run_whose_data_is_gone(make_config, tmp_path):
    config = make_config(sound_rows(9, 1), data__eval=0.3)
    run = tunecli.train(config, quiet=True)["output"]
    Path(config["data"]["train"]).unlink()
    with pytest.raises(tunecli.UserError, match="--data FILE"):
        tunecli.evaluate(run, quiet=True)
    result = tunecli.evaluate(
        run, data=tiny.write_rows(tmp_path / "b.jsonl", sound_rows(6, 2)), generate=True, quiet=True
    )
    assert (result["trained_rows"], result["metrics"]["macro_f1"]["examples"]) == (None, 6)
    assert "unknown whether these rows were trained on" in result["warnings"][0]


def test_cut_answers_are_scored_but_not_generated(train, tmp_path):
    run = train(sound_rows(9, 1), data__max_length=40)["output"]
    data = tiny.write_rows(tmp_path / "b.jsonl", [*sound_rows(6, 2), {"prompt": "why", "completion": "big " * 50}])
    result = tunecli.evaluate(run, data=data, generate=True, only_labels=True, quiet=True)
    metrics = result["metrics"]
    assert (metrics["loss"]["examples"], metrics["exact_match"]["examples"]) == (7, 6)
    assert (metrics["invalid_labels"]["base"], metrics["invalid_labels"]["tuned"]) == (0, 0)
    assert "1 of 7 rows" in result["warnings"][-1]


def test_a_caller_may_have_only_some_rows_answered(sounds):
    def best_two(rows):
        return sorted(range(len(rows)), key=lambda index: rows[index]["tuned_loss"] - rows[index]["base_loss"])[:2]

    (comparison,) = run_evaluation([find_target(sounds)], EvalOptions(), Events(), best_two).runs.values()
    answered = {index: row for index, row in enumerate(comparison.rows) if row["tuned"] is not None}
    assert set(answered) == set(best_two(comparison.rows))
    assert all(row["tuned"] == row["expected"] != row["base"] for row in answered.values())
    assert "exact_match" not in comparison.result["metrics"]


@pytest.mark.parametrize(
    ("arguments", "status", "sentence"),
    [
        ("--output mine.csv", 2, "--overwrite"),
        ("--data text.jsonl --output text.jsonl --overwrite", 2, "also an input"),
        ("--output rows.xls", 2, ".csv, .tsv"),
        ("--temperature 1", 2, "Add --generate"),
        ("--generate --temperature nan", 2, "0 or more"),
        ("--generate --max-new-tokens 0", 2, "at least 1"),
        ("--generate --metric absent_module:f", 2, "can't be imported"),
        ("--generate --metric math:sqrt", 2, "two texts"),
        ("--generate --data text.jsonl", 2, "bare text"),
        ("--decide-by exact_match", 2, "need --generate"),
        (f"--generate --limit 1 --metric {__name__}:broken", 1, "rows.jsonl, line"),
    ],
)
def test_mistakes(command, sounds, arguments, status, sentence):
    Path("mine.csv").write_text("mine")
    tiny.write_rows("text.jsonl", [{"text": "the cat sees the dog"}])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    actual, out, err = command("eval", sounds, *arguments.split())
    assert (actual, out) == (status, "")
    assert sentence in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
