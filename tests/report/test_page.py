import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.report.contents import made_up, metric, text_of
from tunecli.report.content import select_rows
from tunecli.report.curves import charts, value_axis
from tunecli.report.page import clipped, differences, render


def test_rows_are_ranked_by_the_change_in_their_loss():
    losses = [(1, 0.9), (5, 1), (1, 2), (1, math.nan), (3, 3), (0, 0)]
    rows = [{"base_loss": base, "tuned_loss": tuned} for base, tuned in losses]
    assert select_rows(rows) == {"improved": [1, 0], "worsened": [3, 2], "hardest": [4]}


@pytest.mark.parametrize(
    "answers",
    [
        [("a", "b", "a"), ("a", "a", "b"), ("a", "b", "c"), ("a", "a", "a")],
        [(1.0, 5.0, 2.0), (1.0, 1.5, 0.0), (1.0, 2.0, 0.0), (1.0, 1.0, 1.0)],
    ],
    ids=["labels", "numbers"],
)
def test_rows_without_a_loss_are_ranked_by_their_answers(answers):
    rows = [dict(zip(("expected", "base", "tuned"), row, strict=True)) for row in answers]
    assert select_rows(rows) == {"improved": [0], "worsened": [1], "hardest": [2]}


def test_a_classifier_shows_its_metrics_confusions_and_labels():
    run = made_up(
        metrics={"accuracy": metric(0.25, 0.75), "macro_f1": metric(0.2, 0.25, "too few rows to tell")},
        rows=[{"input": "Where is my card?", "expected": "arrival", "base": "refund", "tuned": "arrival"}],
        confusions=[{"expected": "arrival", "answer": "delivery", "rows": 3}],
    )
    text = text_of(render([run]))
    assert "Better than the base Accuracy went from 0.250 to 0.750 on 40 held-out rows." in text
    assert "Macro F1 0.200 0.250 +0.050 \N{MINUS SIGN}0.050 to +0.150 too few rows to tell" in text
    assert "arrival delivery 3" in text
    assert "Improved most Where is my card? Expected arrival Base refund Tuned ✓ arrival" in text


def test_numbers_are_rounded_and_a_worse_run_is_called_so():
    rows = [{"input": "fine", "expected": 3.0, "base": 2.9, "tuned": 1 / 3}]
    text = text_of(render([made_up(metrics={"mean_squared_error": metric(1, 2, "worse")}, rows=rows)]))
    assert "Worse than the base Mean squared error went from 1.000 to 2.000" in text
    assert "Worsened most fine Expected 3.000 Base 2.900 Tuned 0.333" in text


def test_parts_that_a_run_lacks_are_left_out():
    run = made_up(metrics={"recall_at_1": metric(0.5, 0.8), "mrr": metric(0.6, 0.9) | {"change_ci95": None}})
    text = text_of(render([run]))
    assert "Recall at 1 0.500 0.800" in text
    assert "MRR 0.600 0.900 +0.300 none" in text
    assert "Answers" not in text
    assert "tokens" not in text.partition("Every setting")[0].lower()


def test_of_many_labels_the_commonest_and_the_rarest_are_counted():
    run = made_up()
    run.statistics["labels"] = {f"label{rows}": rows for rows in range(77, 0, -1)}
    text = text_of(render([run]))
    assert "commonest and rarest of 77 label77 77" in text
    assert "label72 72 label6 6" in text


def test_a_long_run_is_averaged_and_keeps_the_page_small():
    run = made_up(steps=30_000)
    page = render([run])
    assert "means of 200 steps" in text_of(page)
    assert len(page) < 40_000


def test_a_curve_breaks_where_the_loss_was_not_finite():
    run = made_up(steps=10)
    run.lines[5]["loss"] = None
    (curve,) = charts([run])[0].curves
    assert (curve.training.count("M"), curve.faults) == (2, [50])


def test_a_methods_own_figures_get_charts_on_which_runs_overlay():
    plain, paired = made_up("plain", steps=10), made_up("paired")
    paired.lines[1]["reward_margin"] = 0.5
    loss, rate, margin = charts([plain, paired])
    assert (loss.name, rate.name, margin.name) == ("loss", "learning_rate", "reward_margin")
    assert [curve.dots[-1].x for curve in loss.curves] == [50, 100]
    assert [bool(curve.training) for curve in margin.curves] == [False, True]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_an_axis_holds_every_value_between_distinct_ticks(values):
    axis = value_axis(values)
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8


def test_only_settings_that_differ_are_listed():
    first = {"method": {"name": "sft"}, "train": {"seed": 1, "epochs": 2}, "output": "a"}
    second = {"method": {"name": "dpo", "beta": 0.1}, "train": {"seed": 1, "epochs": 3}, "output": "b"}
    assert differences([first, second]) == {
        "method.name": ["sft", "dpo"],
        "method.beta": [None, "0.1"],
        "train.epochs": ["2", "3"],
    }


def test_runs_that_do_not_compare_are_said_not_to():
    row = {"input": "a", "expected": "b"}
    first, same = made_up("first", rows=[row]), made_up("same", rows=[row])
    other = made_up("other", rows=[row | {"input": "c"}], overrides=["method=dpo"])
    assert "don't compare" not in text_of(render([first, same]))
    assert text_of(render([first, other])).count("don't compare") == 2


def test_a_long_text_keeps_both_ends():
    assert (
        clipped("a" * 1000 + "b" * 5000 + "c" * 1000) == f"{'a' * 1000}\n[… 5,000 characters left out …]\n{'c' * 1000}"
    )
