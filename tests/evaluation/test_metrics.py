import json
import random

import pytest
import sacrebleu
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

from tests import tiny
from tunecli.data.tokenize.responses import ResponseParser
from tunecli.evaluation.intervals import compare
from tunecli.evaluation.labels import closed_set, confusions, invalid_labels, macro_f1
from tunecli.evaluation.text_metrics import text_stats


def figures(*stats):
    return {name: metric["base"] for stat in stats for name, metric in compare(stat, stat, 0).items()}


def judged(expected, answers):
    return figures(*text_stats([[each] for each in expected], answers))


def test_text_metrics_equal_their_references():
    rng = random.Random(0)
    expected = [tiny.sentence(rng) for _ in range(40)] + ["Grüße, Welt!", "no", "the", ""]
    answers = [rng.choice([text, text.title(), tiny.sentence(rng), ""]) for text in expected]
    result = judged(expected, answers)
    assert list(result) == ["exact_match", "token_f1", "chrf"]
    assert result["exact_match"] == pytest.approx(accuracy_score(expected, answers))
    assert result["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, [expected]).score)


@pytest.mark.parametrize(
    ("expected", "answer", "precision", "recall"),
    [("The red cat.", "a RED cat", 1, 1), ("red cat", "red red dog", 1 / 3, 1 / 2), ("no no no", "no, no", 1, 2 / 3)],
)
def test_token_f1(expected, answer, precision, recall):
    assert judged([expected], [answer])["token_f1"] == pytest.approx(2 * precision * recall / (precision + recall))
    assert judged([expected], [""])["token_f1"] == 0


def test_label_metrics_equal_scikit_learns():
    rng, labels = random.Random(0), ["a", "b", "c", "only given", "unused"]
    expected = rng.choices(labels[:3], [10, 3, 1], k=80)
    answers = [rng.choice([label, rng.choice(labels[:4]), "no label"]) for label in expected]
    assert figures(macro_f1(expected, answers, labels), invalid_labels(answers, labels)) == pytest.approx(
        {
            "macro_f1": f1_score(expected, answers, labels=labels[:4], average="macro"),
            "invalid_labels": answers.count("no label") / 80,
        }
    )
    matrix, pairs = confusion_matrix(expected, answers, labels=labels), confusions(expected, answers, labels)
    assert [pair["rows"] for pair in pairs] == sorted(
        (matrix[i, j] for i in range(5) for j in range(5) if i != j and matrix[i, j]), reverse=True
    )[:5]
    assert all(matrix[labels.index(pair["expected"]), labels.index(pair["answer"])] == pair["rows"] for pair in pairs)


@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (["yes", "no"] * 5, ["no", "yes"]),
        (["yes", "no"] * 10 + ["rare"], ["no", "rare", "yes"]),
        (["yes"] * 10, None),
        (["yes", "no"] * 5 + ["1", "2", "3"], None),
        (["long " * 40, "no"] * 5, None),
    ],
)
def test_closed_sets(answers, labels):
    assert closed_set(answers) == labels


@pytest.mark.parametrize(
    ("expected", "answer", "score"),
    [
        ("48+24 = <<48+24=72>>72 clips.\n#### 72", "She sold 48, so 72 in all.", 1),
        ("#### 1,200", "It costs $1200.00.", 1),
        ("-5", "5", 0),
        ("5", "10-5", 1),
        ("0.5", r"\boxed{.50}", 1),
        ("72", "72, or rather 73", 0),
        ("3", "1,2,3", 1),
        ("72", "no idea", 0),
        ("It is 51/100", "It is 11/100", 0),
        ("It is 51/100", "So 0.51.", 1),
        (r"\frac{52}{97}", r"\frac{12}{97}", 0),
        (r"\frac{52}{97}", "104/194", 1),
        (r"2\sqrt{3}", r"5\sqrt{3}", 0),
        (r"\boxed{\dfrac{1}{2}}", "0.5", 1),
        ("2 1/2", "1 1/2", 0),
        ("3^2", "4^2", 0),
        ("1.5e3", "1,500", 1),
        ("At 10:30", "At 11:30", 0),
        ("1/3000000", "1/4000000", 0),
    ],
)
def test_final_number(expected, answer, score):
    assert judged([expected], [answer])["final_number_match"] == score


def test_valid_json_counts_only_the_rows_that_expect_it():
    answers = ['{"b": 2}', '{"a": 1} Hope that helps!', "[NaN]", "7", "{}"]
    result = judged(['{"a": 1}'] * 4 + ["prose"], answers)
    assert result["valid_json"] == 0.25
    assert "final_number_match" not in result


@pytest.mark.parametrize(
    "write",
    [
        lambda name, given: f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>",
        lambda name, given: json.dumps({"name": name, "parameters": given}),
        lambda name, given: "[TOOL_CALLS] " + json.dumps([{"name": name, "arguments": json.dumps(given)}]),
        lambda name, given: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}",
        lambda name, given: (
            f"<function={name}>" + "".join(f"<parameter={k}>\n{v}\n</parameter>" for k, v in sorted(given.items()))
        ),
    ],
)
def test_tool_calls_match_by_name_and_arguments(write):
    right = write("weather", {"city": "Oslo", "days": 2})
    answers = [
        "Let me look. " + write("weather", {"days": 2, "city": "Oslo"}),
        write("weather", {"city": "Oslo", "days": 3}),
        write("climate", {"city": "Oslo", "days": 2}),
        right + right,
        "It is cold.",
    ]
    assert [judged([right, "Hello"], [answer, "Hello"])["tool_call_match"] for answer in answers] == [1, 0, 0, 0, 0]


def test_reasoning_is_not_judged():
    assert ResponseParser(None).parse("<think>\nno, or rather\n</think>\n\nyes ").answer == "yes"
