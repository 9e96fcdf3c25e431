import math
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from tunecli.evaluation.intervals import BETTER, UNDECIDED, WORSE, compare, mean_of
from tunecli.evaluation.labels import macro_f1
from tunecli.evaluation.measure import method_stats, summarise
from tunecli.methods.base import metric_direction
from tunecli.methods.orpo import ORPO
from tunecli.methods.sft import SFT
from tunecli.scoring.measurements import Measurement


def losses(rng, count):
    """Rows of very different lengths and difficulty, on which tuning takes 0.2 a token off, on average."""
    tokens, base = rng.integers(1, 60, count), rng.gamma(4, 0.5, count)
    sides = [
        [Measurement(i, {"tokens": tokens[i]}, {("loss", "tokens"): side[i] * tokens[i]}) for i in range(count)]
        for side in (base, base - rng.normal(0.2, 0.3, count))
    ]
    return method_stats(ORPO(), *sides), "loss", -0.2


def accuracies(rng, count):
    outcomes = rng.choice([(1, 1), (0, 0), (0, 1), (1, 0)], count, p=[0.5, 0.2, 0.2, 0.1])
    return [mean_of("accuracy", side) for side in outcomes.T], "accuracy", 0.1


def label_sets(rng, count):
    """Even classes and even mistakes, so the true macro F1 is the accuracy."""
    labels, expected = list("abcde"), rng.integers(5, size=count)
    sides = [(expected + (rng.random(count) > right) * rng.integers(1, 5, count)) % 5 for right in (0.5, 0.7)]
    stats = [macro_f1([labels[i] for i in expected], [labels[i] for i in side], labels) for side in sides]
    return stats, "macro_f1", 0.2


@pytest.mark.parametrize(
    ("simulate", "count"),
    [(losses, 5), (losses, 20), (losses, 150), (accuracies, 30), (accuracies, 150), (label_sets, 100)],
)
def test_intervals_cover_the_true_change_about_95_times_in_100(simulate, count):
    rng, covered = np.random.default_rng(0), 0
    trials = max(400, 10_000 // count)  # enough that chance moves the result by about 1%; few rows are cheap
    for trial in range(trials):
        stats, name, truth = simulate(rng, count)
        low, high = compare(*stats, trial)[name]["change_ci95"]
        covered += low <= truth <= high
    assert 0.92 <= covered / trials <= 0.98


@pytest.mark.parametrize("count", [4, 12, 400])
def test_on_normal_rows_the_interval_is_the_paired_t_tests(count):
    rng = np.random.default_rng(1)
    base = rng.normal(0, 50, count)  # what the rows have in common must cancel
    tuned = base + rng.normal(1, 1, count)
    low, high = stats.ttest_rel(tuned, base).confidence_interval()
    interval = compare(mean_of("x", base), mean_of("x", tuned), 0)["x"]["change_ci95"]
    assert interval == pytest.approx([low, high], abs=0.1 * (high - low))


@pytest.mark.parametrize(
    ("name", "base", "tuned", "verdict"),
    [
        ("accuracy", [0] * 6, [1] * 6, BETTER),
        ("accuracy", [1] * 6, [0] * 6, WORSE),
        ("loss", [1] * 6, [0] * 6, BETTER),
        ("invalid_labels", [0] * 6, [1] * 6, WORSE),
        ("accuracy", [0] * 5, [1] * 5, UNDECIDED),
        ("accuracy", [0] * 100, [1] * 5 + [0] * 95, UNDECIDED),  # a sign test gives 0.06
        ("accuracy", [0, 1] * 20, [1, 0] * 20, UNDECIDED),
        ("accuracy", [0, 1] * 20, [0, 1] * 20, UNDECIDED),
        ("loss", [1.0] * 8, [math.nan] * 8, WORSE),
    ],
)
def test_verdicts(name, base, tuned, verdict):
    direction = metric_direction(SFT(), name)
    assert compare(mean_of(name, base, direction), mean_of(name, tuned, direction), 0)[name]["verdict"] == verdict


def test_one_row_has_no_interval():
    metric = compare(mean_of("loss", [2]), mean_of("loss", [1]), 0)["loss"]
    assert (metric["change_ci95"], metric["verdict"]) == (None, UNDECIDED)


def test_a_methods_figures_are_those_of_training_and_only_directed_ones_get_a_verdict():
    rng = np.random.default_rng(2)
    keys, tokens = [("loss", "tokens"), ("loss", "examples"), ("margin", "examples")], rng.integers(1, 9, 30)
    sides = [
        [
            Measurement(i, {"examples": 1, "tokens": tokens[i]}, {key: shift + rng.random() for key in keys})
            for i in range(30)
        ]
        for shift in (2, 1)
    ]
    metrics = compare(*method_stats(SFT(), *sides), 0)
    for side, measurements in zip(("base", "tuned"), sides, strict=True):
        assert {name: each[side] for name, each in metrics.items()} == pytest.approx(summarise(SFT(), measurements))
    assert [each["verdict"] for each in metrics.values()] == [BETTER, BETTER, None]
    assert metrics == compare(*method_stats(SFT(), *sides), 0) != compare(*method_stats(SFT(), *sides), 1)


def test_macro_f1_never_holds_a_number_for_each_row_and_label():
    labels = list(map(str, range(1000)))
    expected = labels * 4
    tracemalloc.start()
    try:
        metric = compare(macro_f1(expected, expected[::-1], labels), macro_f1(expected, expected, labels), 0)[
            "macro_f1"
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (metric["base"], metric["tuned"], metric["verdict"]) == (0, 1, "better")
    assert peak < 8 * len(expected) * len(labels)
