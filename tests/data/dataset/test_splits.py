import random
from collections import Counter
from datetime import date

import pytest

from tests import tiny
from tunecli import UserError
from tunecli.config.schema import DataSettings
from tunecli.data.dataset.splits import load_splits
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.events import Events
from tunecli.tasks.registry import find_row_kind

TOKENIZER = tiny.make_tokenizer()


@pytest.fixture
def sides(tmp_path):
    """The rows that are trained on, those held out, and the warnings."""

    def load(rows, seed=42, kind="answers", **keys):
        settings = DataSettings(train=str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), **keys)
        events = Events()
        splits = load_splits(
            settings, ChatEncoder(TOKENIZER, settings, [], date.today()), find_row_kind(kind), seed, events
        )
        train, held_out = (
            [rows[line - 1] for line in examples.column("line")] if examples else []
            for examples in (splits.train, splits.held_out)
        )
        return train, held_out, events.warnings

    return load


def repeated_prompts(prompts, each):
    return [{"prompt": f"why {p}", "completion": f"yes {a}"} for a in range(each) for p in range(prompts)]


def prompts_of(rows):
    return {row["prompt"] for row in rows}


@pytest.mark.parametrize(("count", "expected"), [(99, 0), (100, 5), (400, 20), (10_400, 500)])
def test_auto_is_five_percent_at_most_500_and_none_under_100(sides, count, expected):
    rows = [{"text": f"cat {index}"} for index in range(count)]
    train, held_out, warnings = sides(rows)
    assert (len(held_out), warnings) == (expected, [])
    assert sorted(row["text"] for row in train + held_out) == sorted(row["text"] for row in rows)


@pytest.mark.parametrize("seed", range(3))
def test_equal_prompts_stay_on_one_side(sides, seed):
    train, held_out, _ = sides(repeated_prompts(60, 3), seed)
    assert (len(train), len(held_out)) == (171, 9)
    assert not prompts_of(train) & prompts_of(held_out)


def test_pairs_with_one_prompt_stay_on_one_side(sides):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in repeated_prompts(30, 4)]
    train, held_out, _ = sides(rows, kind="pairs", eval=0.2)
    assert len(held_out) == 24
    assert not prompts_of(train) & prompts_of(held_out)


def test_equal_texts_stay_on_one_side(sides):
    train, held_out, _ = sides([{"text": f"cat {index % 100}"} for index in range(200)])
    assert len(held_out) == 10
    assert not {row["text"] for row in train} & {row["text"] for row in held_out}


def test_a_sorted_file_holds_out_the_same_rows_as_a_shuffled_one(sides):
    rows = [{"prompt": f"why {index}", "completion": f"label {index // 250}"} for index in range(1000)]
    _, held_out, _ = sides(rows)
    _, from_shuffled, _ = sides(random.Random(0).sample(rows, len(rows)))
    assert prompts_of(held_out) == prompts_of(from_shuffled)
    labels = Counter(row["completion"] for row in held_out)
    assert len(labels) == 4
    assert min(labels.values()) >= 5


def test_the_seed_decides_the_split(sides):
    first, again, other = (sides(tiny.answer_rows(120), seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_the_limit_draws_from_all_training_rows_and_leaves_the_held_out_ones(sides):
    rows = tiny.answer_rows(200)
    train, held_out, _ = sides(rows)
    limited, still_held_out, _ = sides(rows, limit=20)
    assert still_held_out == held_out
    assert len(limited) == 20
    assert prompts_of(limited) < prompts_of(train)
    assert {rows.index(row) // 100 for row in limited} == {0, 1}


def test_auto_holds_out_one_prompt_when_each_has_more_than_its_share(sides):
    train, held_out, warnings = sides(repeated_prompts(10, 10))
    assert (len(train), len(held_out), len(prompts_of(held_out)), warnings) == (90, 10, 1, [])


@pytest.mark.parametrize("prompts", [1, 2])
def test_auto_says_so_rather_than_give_up_much_of_the_data(sides, prompts):
    train, held_out, warnings = sides(repeated_prompts(prompts, 120 // prompts))
    assert (len(train), held_out) == (120, [])
    assert "too few different prompts" in warnings[0]


@pytest.mark.parametrize(("fraction", "expected"), [(0.01, 1), (0.3, 3), (0.99, 9)])
def test_a_fraction_leaves_a_row_on_each_side(sides, fraction, expected):
    train, held_out, _ = sides(tiny.answer_rows(10), eval=fraction)
    assert (len(train), len(held_out)) == (10 - expected, expected)


def test_a_fraction_of_one_prompt_is_refused(sides):
    with pytest.raises(UserError, match="all have the same prompt"):
        sides(repeated_prompts(1, 10), eval=0.2)
