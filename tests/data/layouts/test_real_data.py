"""Public data sets, read as they are."""

import csv
import json
import os
from pathlib import Path

import pytest

from tunecli.data.layouts.recognition import recognise
from tunecli.data.rows import Completion, Row
from tunecli.errors import UserError
from tunecli.tasks.generate.rows import ANSWERS, PAIRS

FOLDER = os.environ.get("TUNECLI_TEST_DATA")
pytestmark = pytest.mark.skipif(not FOLDER, reason="TUNECLI_TEST_DATA is not set")


def load(name):
    with (Path(FOLDER) / "data" / name).open(encoding="utf-8", newline="") as file:
        readers = {"csv": csv.DictReader, "json": json.load, "jsonl": lambda lines: map(json.loads, lines)}
        return [Row(name, line, values) for line, values in enumerate(readers[name.split(".")[1]](file), start=1)]


def answers(sample):
    if isinstance(sample, Completion):
        return [sample.answer]
    turns = [sample.messages[index] for index in sample.trained]
    return [turn["tool_calls"][0]["function"] if "tool_calls" in turn else turn["content"] for turn in turns]


def sharegpt_answers(row):
    turns = [turn for turn in row["conversations"] if turn["from"] in ("gpt", "function_call")]
    return [turn["value"] if turn["from"] == "gpt" else json.loads(turn["value"]) for turn in turns]


@pytest.mark.parametrize(
    ("name", "columns", "shape_name", "expected"),
    [
        ("alpaca.json", {}, "alpaca", lambda row: [row["output"]]),
        ("gsm8k.jsonl", {}, "prompt-completion", lambda row: [row["answer"]]),
        ("tool_calls.json", {}, "sharegpt", sharegpt_answers),
        ("preferences.json", {}, "preference", lambda row: [row["chosen"]["value"], row["rejected"]["value"]]),
        (
            "bench/pairs.jsonl",
            {},
            "preference",
            lambda row: [row["chosen"][0]["content"], row["rejected"][0]["content"]],
        ),
        (
            "banking77/test.csv",
            {"prompt": "text", "completion": "category"},
            "prompt-completion",
            lambda row: [row["category"]],
        ),
    ],
)
def test_every_row_gives_its_answers(name, columns, shape_name, expected):
    rows = load(name)
    shape = recognise(rows[:100], columns, PAIRS if shape_name == "preference" else ANSWERS)
    assert (shape.name, shape.unused) == (shape_name, [])
    for row in rows:
        record = shape.read(row.values)
        assert [answer for sample in record.samples for answer in answers(sample)] == expected(row.values)
        assert record.notes == ()


@pytest.mark.parametrize(
    ("name", "message"),
    [("banking77/train.csv", "columns: {prompt: text, completion: category}"), ("feedback.json", "'label' is false")],
)
def test_labelled_rows_are_refused(name, message):
    with pytest.raises(UserError, match=message):
        recognise(load(name)[:512], {}, ANSWERS)
