import json
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.splits import load_splits
from tunecli.data.dataset.statistics import describe, lengths, split_warnings, summary
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.events import Events
from tunecli.tasks.registry import find_row_kind

TOKENIZER = tiny.make_tokenizer()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(rows, held_out=None, kind="answers", **keys):
        if held_out:
            keys["eval"] = tiny.write_rows("eval.jsonl", held_out).name
        settings = DataSettings(train=tiny.write_rows("rows.jsonl", rows).name, **keys)
        return load_splits(
            settings, ChatEncoder(TOKENIZER, settings, [], date.today()), find_row_kind(kind), 42, Events()
        )

    return load


def count(text):
    return len(TOKENIZER.encode(text))


def context(row):
    return count(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")


def answer(row):
    return count(row["completion"] + "<|im_end|>")


def test_clean_rows_get_two_lines_and_no_warning(load):
    rows = tiny.answer_rows(12)
    splits = load(rows)
    trained = sum(map(answer, rows))
    tokens = sum(len(splits.train[index].sequences[0]) for index in range(12))
    assert split_warnings(splits) == []
    assert summary(splits).splitlines() == [
        "Read 12 rows as prompt-completion (prompt: prompt, completion: completion).",
        f"12 rows to train on, 0 held out. An epoch has {tokens} tokens, of which {trained} are trained.",
    ]


@pytest.mark.parametrize("kind", ["answers", "pairs"])
def test_the_figures_are_plain_json(load, kind):
    rows = tiny.pair_rows(6)
    figures = describe(load(rows + rows[:1], held_out=rows[:2], kind=kind, max_length=30))
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures


@given(st.lists(st.integers(1, 3) | st.integers(1, 200_000), min_size=1, max_size=40))
def test_the_histogram_counts_each_length_in_its_bin(values):
    figures = lengths(np.array(values, np.uint32))
    bins = figures["histogram"]
    assert len(bins) <= 10
    assert [part["rows"] for part in bins] == [sum(p["from"] <= value <= p["to"] for value in values) for p in bins]
    assert sum(part["rows"] for part in bins) == len(values)
    assert (figures["min"], figures["max"]) == (min(values), max(values))
    assert figures["median"] == sorted(values)[(len(values) - 1) // 2]


def test_truncation_is_priced_in_trained_tokens(load):
    rows = [{"prompt": "why", "completion": "yes"}, {"prompt": "how", "completion": "a" + " cat" * 50}]
    splits = load(rows, max_length=40)
    lost = context(rows[1]) + answer(rows[1]) - 40
    cut = describe(splits)["truncation"]
    assert (cut["rows"], cut["trained_tokens_lost"], cut["first"][0]["line"]) == (1, lost, 2)
    assert cut["share_lost"] == lost / sum(map(answer, rows))
    (warning,) = split_warnings(splits)
    assert f"Truncated 1 row, which loses {cut['share_lost']:.1%}" in warning


def test_duplicates_are_counted_and_lead_to_their_originals(load):
    a, b, c = tiny.answer_rows(3)
    splits = load([a, b, c, b, a, b, a | {"completion": "another answer"}])
    copies = describe(splits)["duplicates"]
    assert copies["rows"] == 3
    assert [(row["line"], row["same_as"]["line"]) for row in copies["first"]] == [(4, 2), (5, 1), (6, 2)]
    (warning,) = split_warnings(splits)
    assert "3 duplicate rows (first: rows.jsonl, line 4 repeats line 2)" in warning


def test_held_out_rows_and_prompts_that_are_trained_on_are_told_apart(load):
    rows = tiny.answer_rows(8)
    splits = load(rows[:6], held_out=[rows[6], rows[1] | {"completion": "another answer"}, rows[4], rows[7]])
    shared = describe(splits)["overlap"]
    assert (shared["rows"], shared["prompts_only"]) == (1, 1)
    assert [(row["line"], row["same_as"]["line"]) for row in shared["first"]] == [(3, 5), (2, 2)]
    (warning,) = split_warnings(splits)
    assert "eval.jsonl, line 3 repeats rows.jsonl, line 5" in warning


def test_separate_sets_do_not_overlap(load):
    rows = tiny.answer_rows(8)
    splits = load(rows[:6], held_out=rows[6:])
    assert describe(splits)["overlap"] == {"rows": 0, "prompts_only": 0, "first": []}
    assert split_warnings(splits) == []


@pytest.mark.parametrize(("pairs", "longer", "warns"), [(20, 19, True), (20, 12, False), (20, 0, False), (3, 3, False)])
def test_chosen_answers_that_are_nearly_always_longer_are_reported(load, pairs, longer, warns):
    rows = [
        {"prompt": f"why {index}", "chosen": "yes" + " cat" * (9 if index < longer else 0), "rejected": "no a dog"}
        for index in range(pairs)
    ]
    splits = load(rows, kind="pairs")
    bias = describe(splits)["length_bias"]
    assert (bias["pairs"], bias["chosen_longer"], bias["rejected_longer"]) == (pairs, longer, pairs - longer)
    assert ["longer one in 95%" in warning for warning in split_warnings(splits)] == [True] * warns
    assert describe(load(rows))["length_bias"] is None


def test_a_long_list_of_skipped_rows_says_where_the_rest_is(load):
    splits = load(tiny.answer_rows(3) + [{"prompt": "why", "completion": None}] * 12, bad_rows="skip")
    head, *listed, last = split_warnings(splits)[0].splitlines()
    assert head == "Dropped 12 of 15 rows:"
    assert [Path(line.split(":")[0].strip()).name for line in listed] == [f"rows.jsonl, line {n}" for n in range(4, 14)]
    assert "2 more; `tunecli check --json`" in last
