"""The field's metrics equal their libraries', and rows with one prompt are one piece of evidence."""

import math
import random

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import matthews_corrcoef

import tunecli
from tests import tiny
from tunecli.evaluation.asked_metrics import Answered, asked_stats
from tunecli.evaluation.intervals import by_prompt, compare, mean_of
from tunecli.evaluation.text_metrics import text_stats
from tunecli.inference.options import EvalOptions


def lengths(answers, references):
    return sum(len(answer) / max(map(len, own)) for answer, own in zip(answers, references, strict=True)) / len(answers)


def has_cat(answer, expected):
    return "a" in answer


def test_answers_are_scored_against_all_of_their_prompts_references(train, tmp_path):
    rng = random.Random(0)
    references = {f"why {n}": [f"the cat sees a {tiny.sentence(rng)}" for _ in range(1 + n % 4)] for n in range(10)}
    rows = [{"prompt": prompt, "completion": text} for prompt, own in references.items() for text in own]
    rng.shuffle(rows)
    run = train(rows, train__epochs=10, train__learning_rate=0.01, adapter__type="full")["output"]
    file, asked = tiny.write_rows(tmp_path / "test.jsonl", rows), ["bleu", "rouge", lengths]
    result = tunecli.evaluate(run, data=file, metrics=asked, max_new_tokens=12, quiet=True)
    answers = [row["output"] for row in tunecli.predict(run, references, max_new_tokens=12, quiet=True)]
    streams = [[(own + [None] * 4)[place] for own in references.values()] for place in range(4)]
    scores = [
        RougeScorer(["rouge2", "rougeL"]).score_multi(own, answer)
        for own, answer in zip(references.values(), answers, strict=True)
    ]
    expected = {
        "bleu": sacrebleu.corpus_bleu(answers, streams).score,
        "chrf": sacrebleu.corpus_chrf(answers, streams).score,
        "lengths": lengths(answers, list(references.values())),
        **{name: np.mean([each[name].fmeasure for each in scores]) for name in ("rouge2", "rougeL")},
    }
    assert min(expected.values()) > 0
    assert {name: result["metrics"][name]["tuned"] for name in expected} == pytest.approx(expected)
    assert (result["decided_by"], result["examples"], result["prompts"]) == ("bleu", 23, 10)
    assert {(each["examples"], each["prompts"]) for each in result["metrics"].values()} == {(23, 10)}
    assert tunecli.evaluate(run, data=file, limit=5, quiet=True)["prompts"] <= 3


def test_repeating_rows_adds_no_evidence():
    before, after = np.random.default_rng(0).normal(size=(2, 10))
    once, repeated = (
        compare(
            *(by_prompt(mean_of("x", side.repeat(times)), np.arange(10).repeat(times)) for side in (before, after)), 0
        )["x"]
        for times in (1, 6)
    )
    assert repeated["change_ci95"] == pytest.approx(once["change_ci95"])


@pytest.mark.parametrize(
    ("rows", "changed", "finding"),
    [(200, 0, "no difference"), (200, 3, "no clear difference"), (10, 0, "too few rows to tell")],
)
def test_the_finding_tells_equal_scores_from_too_few_rows(rows, changed, finding):
    metric = compare(mean_of("x", [0] * rows), mean_of("x", [n < changed for n in range(rows)]), 0)["x"]
    assert (metric["verdict"], metric["finding"]) == ("too few rows to tell", finding)


def test_correlations(train, model_of, tmp_path):
    rows = tiny.label_rows(40)
    for regression, metrics in (
        (False, {"matthews_correlation": matthews_corrcoef}),
        (True, {"pearson": pearsonr, "spearman": spearmanr}),
    ):
        own = [row | {"label": len(row["label"]) if regression else row["label"]} for row in rows]
        run = train(own, "classify", model=model_of("bert"), method__regression=regression, train__learning_rate=0.003)[
            "output"
        ]
        file = tiny.write_rows(tmp_path / "test.jsonl", own)
        result = tunecli.evaluate(run, data=file, metrics=metrics.keys(), quiet=True)
        answers = [row["output"] for row in tunecli.predict(run, data=file, quiet=True)]
        for name, function in metrics.items():
            found, expected = result["metrics"][name], np.ravel(function([row["label"] for row in own], answers))[0]
            assert found["tuned"] == pytest.approx(expected, abs=1e-5)
            assert found["change_ci95"][0] <= found["tuned"] - found["base"] <= found["change_ci95"][1]
    with pytest.raises(tunecli.UserError, match="bleu is for texts"):
        tunecli.evaluate(run, data=file, metrics=["bleu"], quiet=True)


def test_matthews_correlation_with_many_classes():
    rng = random.Random(0)
    expected = rng.choices("abcd", k=60)
    answers = [label if rng.random() < 0.6 else rng.choice("abe") for label in expected]
    (stats,) = asked_stats(
        EvalOptions(metrics={"matthews_correlation": None}), Answered(answers, [[each] for each in expected], [])
    )
    assert stats.compute(stats.totals)["matthews_correlation"][0] == pytest.approx(matthews_corrcoef(expected, answers))


def test_pass_at_k_is_the_unbiased_estimate_from_the_draws(model, tmp_path):
    file, options = (
        tiny.write_rows(tmp_path / "rows.jsonl", tiny.answer_rows(6)),
        {"max_new_tokens": 2, "temperature": 1.0, "samples": 5},
    )
    metrics = tunecli.evaluate(model, data=file, metrics=["pass@1", "pass@3", has_cat], quiet=True, **options)[
        "metrics"
    ]
    drawn = [has_cat(row["output"], "") for row in tunecli.predict(model, data=file, quiet=True, **options)]
    right = np.reshape(drawn, (6, 5)).sum(1).tolist()
    assert 0 < sum(right) < 30
    for k in (1, 3):
        assert metrics[f"pass@{k}"]["tuned"] == pytest.approx(
            np.mean([1 - math.comb(5 - c, k) / math.comb(5, k) for c in right])
        )


def test_labels_that_contradict_each_other_are_scored_row_by_row():
    stats = text_stats([["yes", "yes", "no"], ["no"]], ["yes", "no"], by_row=True)
    found = {name: value[0] for each in stats for name, value in each.compute(each.totals).items()}
    chrf = sacrebleu.corpus_chrf(["yes", "yes", "yes", "no"], [["yes", "yes", "no", "no"]]).score
    assert found == pytest.approx({"exact_match": 0.75, "token_f1": 0.75, "chrf": chrf})
