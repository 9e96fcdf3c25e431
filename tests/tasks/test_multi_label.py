"""Several labels a row, against plain transformers, peft, scikit-learn and sentence-transformers."""

import csv
import hashlib
import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from scipy.special import expit
from sentence_transformers import SentenceTransformer
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunecli
from tests import oracle, tiny, tiny_tasks
from tests.serving.test_server import post, serving
from tests.stopping import assert_same_run, resume, stop_at
from tests.tasks.test_classify import LABELS, QUICK, SGD, TEXTS, probabilities, start_adapter
from tunecli.tasks.classify.thresholds import choose_thresholds


def tagged_rows(count, seed=0):
    """The labels are those of LABELS that the text has. The first rows have none, one and two."""
    rng = random.Random(seed)
    tags = [[], ["red"], ["green", "big"], *([tag for tag in LABELS if rng.random() < 0.3] for _ in range(count - 3))]
    return [{"text": " ".join([*each, f"cat {seed} {index}"]), "tags": each} for index, each in enumerate(tags)]


def write_table(path, rows, spell):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "tags"), *((row["text"], spell(row["tags"])) for row in rows)])
    return path


def task_of(folder):
    return json.loads(Path(folder, "task.json").read_text())


def scikit_learn_figures(run, data, rows):
    expected, answers = (
        [row["tags"] for row in rows],
        [r["output"] for r in tunecli.predict(run, data=data, quiet=True)],
    )
    binarizer = MultiLabelBinarizer().fit(expected + answers)
    sides = binarizer.transform(expected), binarizer.transform(answers)
    f1 = {f"{average}_f1": f1_score(*sides, average=average) for average in ("micro", "macro")}
    return pytest.approx(f1 | {"accuracy": accuracy_score(*sides)})


def figures(result):
    return {name: metric["tuned"] for name, metric in result["metrics"].items() if name != "loss"}


@pytest.fixture
def held_out(tmp_path):
    return tiny.write_rows(tmp_path / "held-out.jsonl", tagged_rows(20, seed=1))


@pytest.fixture
def run(train, model_of, held_out):
    return train(tagged_rows(24), "classify", model=model_of("sentences"), data__eval=held_out, **QUICK)


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_two_steps_equal_plain_transformers_at_any_micro_batch(train, model_of, tmp_path, architecture):
    base, rows = model_of(architecture), tagged_rows(16)
    rows = [row | {"tags": list(map(LABELS.index, row["tags"]))} for row in rows]
    model, tokenizer = start_adapter(base, tmp_path / "start"), AutoTokenizer.from_pretrained(base)
    model.config.problem_type = "multi_label_classification"

    def loss_of(batch):
        targets = torch.tensor([[float(number in row["tags"]) for number in range(3)] for row in batch])
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        return model(**inputs, labels=targets).loss

    expected = oracle.descend(model, [rows[:8], rows[8:]], loss_of)
    keys = SGD | {"model": base, "adapter__from": tmp_path / "start", "train__batch_size": 8}
    for budget in (1, "auto"):
        run = train(rows, "classify", train__micro_batch_tokens=budget, **keys)
        assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=1e-4)


def test_the_held_out_figures_equal_scikit_learns_and_say_that_they_chose_the_thresholds(run, held_out, tmp_path):
    folder = run["output"]
    result = tunecli.evaluate(folder, output=tmp_path / "rows.jsonl", quiet=True)
    assert figures(result) == scikit_learn_figures(folder, held_out, tiny.read_rows(held_out))
    assert figures(result) == pytest.approx({name: run["eval_after"][name] for name in figures(result)})
    assert result["metrics"]["loss"]["base"] == pytest.approx(run["eval_before"]["loss"], rel=1e-4)
    assert (result["decided_by"], result["verdict"]) == ("micro_f1", "better")
    assert [row["expected"] for row in tiny.read_rows(tmp_path / "rows.jsonl")[:3]] == [[], ["red"], ["big", "green"]]
    assert any("thresholds were chosen on these 20 rows" in warning for warning in result["warnings"])
    mixed = tiny.write_rows(tmp_path / "mixed.jsonl", [*tagged_rows(4, seed=1), *tagged_rows(4, seed=2)])
    (warning,) = tunecli.evaluate(folder, data=mixed, quiet=True)["warnings"]
    assert "thresholds were chosen on 4 of these rows" in warning
    tunecli.write_report(folder, output=tmp_path / "report.html", quiet=True)
    assert "micro F1" in (tmp_path / "report.html").read_text()


def test_predict_gives_the_labels_that_reach_the_stored_thresholds(run):
    folder = Path(run["output"])
    assert 0.5 not in task_of(folder)["thresholds"]
    (folder / "task.json").write_text(json.dumps(task_of(folder) | {"thresholds": [0, 1, 0]}))
    (row,) = tunecli.predict(folder, "green cat", quiet=True)
    big, green, red = (row["probabilities"][label] for label in LABELS)
    assert (row["output"], row["confidence"]) == (["big", "red"], pytest.approx(big * (1 - green) * red, rel=1e-4))
    (folder / "task.json").write_text(json.dumps(task_of(folder) | {"thresholds": [0.5]}))
    with pytest.raises(tunecli.UserError, match="is damaged"):
        tunecli.predict(folder, "green cat", quiet=True)


def test_the_server_gives_what_predict_gives(run):
    with serving(run["output"]) as client:
        rows = post(client, "classify", {"model": Path(run["output"]).name, "input": TEXTS}).json()["data"]
    assert [row["output"] for row in rows] == [
        row["output"] for row in tunecli.predict(run["output"], TEXTS, quiet=True)
    ]


def test_other_files_score_whatever_their_rows_list(run, tmp_path):
    rows, folder = tagged_rows(16, seed=2), run["output"]
    files = {
        "single": [row for row in rows if len(row["tags"]) < 2],
        "unseen": [*rows, {"text": "red dog", "tags": ["red", "blue"]}],
    }
    for name, own in files.items():
        result = tunecli.evaluate(folder, data=(data := tiny.write_rows(tmp_path / f"{name}.jsonl", own)), quiet=True)
        assert figures(result) == scikit_learn_figures(folder, data, own)
        assert [("line 17" in each and "'blue'" in each) for each in result["warnings"]] == [True] * (name == "unseen")
    empty = tunecli.evaluate(folder, data=tiny.write_rows(tmp_path / "empty.jsonl", rows[:1]), quiet=True)
    assert (figures(empty)["micro_f1"], figures(empty)["macro_f1"]) == (0, 0)


def test_every_spelling_of_the_lists_gives_the_same_run(train, model_of, tmp_path):
    rows, keys = tagged_rows(8), {"model": model_of("bert")}
    listed = train(rows, "classify", **keys)
    assert (listed["labels"], task_of(listed["output"])["thresholds"]) == (LABELS, [0.5] * 3)
    spellings = {"json": json.dumps, "python": str, "numpy": lambda tags: str(np.array(tags)), "joined": "; ".join}
    for name, spell in spellings.items():
        data, more = write_table(tmp_path / f"{name}.csv", rows, spell), {"method__separator": ";"}
        run = train(None, "classify", data__train=data, **keys, **more if name == "joined" else {})
        assert (run["data_fingerprints"], run["warnings"]) == (listed["data_fingerprints"], [])
    tunecli.merge_adapter(run["output"], tmp_path / "merged", check=False, quiet=True)
    assert tunecli.evaluate(tmp_path / "merged", data=data, quiet=True)["warnings"] == []
    (warning,) = train(None, "classify", data__train=data, method__separator="|", **keys)["warnings"]
    assert "Check method.separator" in warning


def test_a_list_far_down_the_file_decides(make_config, model_of):
    rows = [{"text": f"cat {index}", "tags": ["red"] * (index % 2)} for index in range(600)]
    config = make_config([*rows, {"text": "dog", "tags": ["red", "big"]}], "classify", model=model_of("bert"))
    result = tunecli.check(config, overrides=["data.eval=none"], quiet=True)
    assert (result["labels"], result["examples"][0]["label"]) == ({"red": 301, "big": 1}, [])


def test_lists_of_one_stay_single_label_and_refuse_several(train, model_of, held_out, tmp_path):
    rows, keys = tiny.label_rows(6), {"model": model_of("bert")}
    lists = [{"text": row["text"], "tags": [row["label"]]} for row in rows]
    plain, table = train(rows, "classify", **keys), write_table(tmp_path / "lists.csv", lists, str)
    for run in (train(lists, "classify", **keys), train(None, "classify", data__train=table, **keys)):
        assert run["data_fingerprints"] == plain["data_fingerprints"]
        assert list(task_of(run["output"])) == ["name", "regression", "pooled", "labels", "paired", "image_size"]
    for data in (held_out, write_table(tmp_path / "several.csv", tagged_rows(3)[1:], str)):
        with pytest.raises(tunecli.UserError, match=r"line 3: .* gives one label a row"):
            tunecli.evaluate(plain["output"], data=data, quiet=True)


def test_a_run_from_before_reads_its_lists_as_names_still(make_config, model_of, tmp_path):
    rows = [{"text": row["text"], "label": str([row["label"], "cat"])} for row in tiny.label_rows(12)]
    config = make_config(rows, "classify", model=model_of("bert"), data__eval=0.25, train__epochs=2)
    stop_at(config | {"method": {"name": "classify", "multi_label": False}}, 2)
    for path in Path(config["output"]).rglob("*"):
        if path.name in ("config.yaml", "state.json"):
            stored = json.loads(path.read_text()) if path.suffix == ".json" else yaml.safe_load(path.read_text())
            method = stored.get("config", stored)["method"]
            del method["multi_label"], method["separator"]
            path.write_text(json.dumps(stored))
    for path in Path(config["output"]).rglob("checksums.json"):
        stored = json.loads(path.read_text())
        stored["sha256"]["state.json"] = hashlib.sha256(path.with_name("state.json").read_bytes()).hexdigest()
        path.write_text(json.dumps(stored))
    assert resume(config)["labels"] == [str([label, "cat"]) for label in LABELS]
    assert tunecli.evaluate(config["output"], quiet=True)["decided_by"] == "accuracy"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "is empty; write [] for a row without labels"),
        ("[red, big]", "which is no valid list"),
        ([["red"]], "must hold the names of labels"),
        ([0, 1, 0], "holds a flag for each label"),
    ],
)
def test_a_bad_cell_is_explained(train, model_of, cell, message):
    with pytest.raises(tunecli.UserError, match="line 4: the column 'tags'") as error:
        train([*tagged_rows(3), {"text": "a dog", "tags": cell}], "classify", model=model_of("bert"))
    assert message in str(error.value)


def test_joined_labels_without_a_separator_are_pointed_out(train, model_of):
    (warning,) = train([*tiny.label_rows(6), {"text": "a", "label": "red|big"}], "classify", model=model_of("bert"))[
        "warnings"
    ]
    assert 'set method.separator: "|"' in warning


def test_a_new_head_starts_at_the_labels_shares(train, model_of):
    rows = [{"text": f"cat {index}", "tags": ["big", "green"] if index < 2 else ["big"]} for index in range(38)]
    folder = train(rows, "classify", model=model_of("sentences"), train__max_steps=1)["output"]
    (row,) = tunecli.predict(folder, "a cat", base=True, quiet=True)
    assert row["probabilities"] == pytest.approx({"big": 39 / 40, "green": 3 / 40}, abs=0.03)


@pytest.mark.parametrize(
    ("architecture", "rates"), [("sentences", [1e-3, 2e-2]), ("bert", [1e-3, 1e-2]), ("llama", [5e-4, 1e-3])]
)
def test_an_encoder_gets_higher_rates(train, model_of, architecture, rates):
    folder = train(tagged_rows(4), "classify", model=model_of(architecture))["output"]
    stored = yaml.safe_load(Path(folder, "config.yaml").read_text())["train"]
    assert [stored["learning_rate"], stored["head_learning_rate"]] == pytest.approx(rates)


@pytest.mark.parametrize(("architecture", "kind"), [("bert", "lora"), ("bert", "full"), ("sentences", "lora")])
def test_the_merged_model_loads_as_multi_label(train, model_of, held_out, tmp_path, architecture, kind):
    keys = QUICK | {"model": model_of(architecture), "adapter__type": kind, "data__eval": held_out}
    folder, merged = train(tagged_rows(12), "classify", **keys)["output"], tmp_path / "merged"
    assert tunecli.merge_adapter(folder, merged, quiet=True)["tuning"]["kept"] == pytest.approx(1, abs=1e-3)
    assert json.loads((merged / "config.json").read_text())["problem_type"] == "multi_label_classification"
    if architecture == "sentences":
        logits = SentenceTransformer(str(merged)).encode(TEXTS, convert_to_tensor=True)
    else:
        model = AutoModelForSequenceClassification.from_pretrained(merged)
        logits = model(**AutoTokenizer.from_pretrained(merged)(TEXTS, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(logits.sigmoid(), probabilities(folder), atol=1e-4, rtol=1e-3)
    assert task_of(merged) == task_of(folder)
    assert figures(tunecli.evaluate(merged, data=held_out, quiet=True)) == figures(tunecli.evaluate(folder, quiet=True))
    if architecture == "bert":  # as another program would have saved it
        (merged / "task.json").unlink()
        expected = [[label for label, logit in zip(LABELS, row, strict=True) if logit >= 0] for row in logits]
        assert [row["output"] for row in tunecli.predict(merged, TEXTS, quiet=True)] == expected


@pytest.mark.slow
def test_the_onnx_file_has_all_that_it_takes_to_give_the_labels(run, tmp_path):
    tunecli.export_model(folder := run["output"], path := tmp_path / "model.onnx", format="onnx", quiet=True)
    session, inputs = onnxruntime.InferenceSession(path), AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True)
    (logits,), metadata = session.run(None, dict(inputs)), session.get_modelmeta().custom_metadata_map
    labels, thresholds = np.array(json.loads(metadata["labels"])), json.loads(metadata["thresholds"])
    assert (metadata["problem_type"], thresholds) == ("multi_label_classification", task_of(folder)["thresholds"])
    answers = [labels[row].tolist() for row in expit(logits) >= thresholds]
    assert answers == [row["output"] for row in tunecli.predict(folder, TEXTS, quiet=True)]


def test_a_run_that_watches_micro_f1_resumes_exactly_and_ends_with_its_best(make_config, model_of, held_out):
    watch = [{"name": "early-stopping", "metric": "micro_f1", "patience": 2}]
    keys = QUICK | {"model": model_of("sentences"), "data__eval": held_out, "callbacks": watch}
    whole, stopped = (make_config(tagged_rows(24), "classify", **keys) for _ in range(2))
    run = tunecli.train(whole, quiet=True)
    stop_at(stopped, 8)
    assert_same_run(run["output"], resume(stopped)["output"])
    assert task_of(run["output"]) == task_of(stopped["output"])
    seen = [line["eval"]["micro_f1"] for line in tiny.read_rows(Path(run["output"], "metrics.jsonl")) if "eval" in line]
    assert figures(tunecli.evaluate(run["output"], quiet=True))["micro_f1"] == pytest.approx(max(seen))


def test_a_continued_adapter_stays_multi_label(run, train, model_of):
    rows = [row for row in tagged_rows(8) if len(row["tags"]) < 2]
    later = train(rows, "classify", model=model_of("sentences"), adapter__from=run["output"], train__learning_rate=0)
    torch.testing.assert_close(probabilities(later["output"]), probabilities(run["output"]))
    assert task_of(later["output"])["thresholds"] == [0.5] * 3


def test_pictures_may_have_several_labels(train, model_of, tmp_path):
    paths = sorted(tiny_tasks.write_pictures(tmp_path / "pictures", 6).rglob("*.png"))
    rows = [{"image": str(path), "tags": row["tags"]} for path, row in zip(paths, tagged_rows(6), strict=True)]
    folder = train(rows, "classify-image", model=model_of("vit"), train__learning_rate=0.01, train__epochs=8)["output"]
    data = tiny.write_rows(tmp_path / "pictures.jsonl", rows)
    assert figures(tunecli.evaluate(folder, data=data, quiet=True)) == scikit_learn_figures(folder, data, rows)


@pytest.mark.parametrize(
    ("columns", "method"),
    [(("text", "intents"), "classify"), (("plot", "moods"), "classify"), (("prompt", "completion"), "sft")],
)
def test_init_takes_lists_of_labels_for_classify(model_of, tmp_path, columns, method):
    rows = [dict(zip(columns, row.values(), strict=True)) for row in tagged_rows(20)]
    rows = [row for row in rows if row.get("completion") != []]
    data, config = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "tune.yaml"
    tunecli.init(data, model=str(model_of("llama")), output=config, quiet=True)
    written = yaml.safe_load(config.read_text())
    assert (written["method"], tuple(written["data"]["columns"].values())) == (method, columns)
    assert ("bad_rows" in written["data"], written["train"]["epochs"]) == (False, 20 if method == "classify" else 3)


def test_a_label_gets_its_own_threshold_only_with_enough_rows():
    rng = np.random.default_rng(0)
    applies = rng.random((4000, 4)) < [0.5, 0.5, 0.001, 0]
    logits = np.where(applies, 1.5, -1.5) + rng.normal(size=applies.shape) + [-1, -2, -4, -4]
    first, second, rare, absent = choose_thresholds(logits, applies)
    assert [first, second] == pytest.approx(expit([-1, -2]), abs=0.05)
    assert second < absent < first
    assert rare == pytest.approx(absent, abs=0.05)
    assert choose_thresholds(logits, applies & False) == (0.5,) * 4
