"""`classify`, against plain transformers, peft, scikit-learn and sentence-transformers."""

import csv
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import SentenceTransformer
from sklearn.metrics import accuracy_score, f1_score
from torch.nn.functional import cross_entropy, mse_loss
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, resume, stop_at

LABELS = ["big", "green", "red"]
TEXTS = ["red cat", "green big house by the river"]
SGD = tiny.PLAIN_SGD | {"train__head_learning_rate": 0.05}
QUICK = {"train__learning_rate": 3e-3, "train__epochs": 6}


def plain_logits(model, base, *rows):
    tokenizer = AutoTokenizer.from_pretrained(base)
    inputs = (tokenizer(*([row] if isinstance(row, str) else row), return_tensors="pt") for row in rows)
    return torch.cat([model(**each).logits for each in inputs])


def start_adapter(base, folder, classes=3):
    torch.manual_seed(1)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=classes)
    head = [name for name in ("pooler", "head", "pre_classifier") if hasattr(model, name)] or None
    config = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False, modules_to_save=head)
    (model := get_peft_model(model, config)).save_pretrained(folder)
    return model.eval()


def probabilities(run, texts=TEXTS):
    results = tunecli.predict(run, texts, quiet=True)
    return torch.tensor([[result["probabilities"][label] for label in LABELS] for result in results])


@pytest.mark.parametrize(
    ("architecture", "paths"),
    [
        *((name, ["packing", "fused layers"]) for name in ("bert", "roberta", "mpnet", "distilbert", "llama", "gpt2")),
        *((name, ["batching", "fused layers"]) for name in ("deberta-v2", "modernbert")),
    ],
)
def test_two_steps_equal_plain_transformers_at_any_micro_batch(train, model_of, tmp_path, architecture, paths):
    base, rows = model_of(architecture), tiny.label_rows(24)
    rows = [{"premise": row["text"], "hypothesis": "a cat", "label": LABELS.index(row["label"])} for row in rows]
    model = start_adapter(base, tmp_path / "start")

    def loss_of(batch):
        logits = plain_logits(model, base, *((row["premise"], row["hypothesis"]) for row in batch))
        return cross_entropy(logits, torch.tensor([row["label"] for row in batch]))

    expected = oracle.descend(model, [rows[:12], rows[12:]], loss_of)
    keys = SGD | {"model": base, "adapter__from": tmp_path / "start", "train__batch_size": 12}
    for budget in (1, "auto"):
        run = train(rows, "classify", train__micro_batch_tokens=budget, **keys)
        assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=1e-4)
    assert run["fast_paths"] == paths


def test_regression_equals_plain_transformers(train, model_of, tmp_path):
    base, rows = model_of("bert"), [{"text": row["text"], "score": len(row["text"]) / 20} for row in tiny.label_rows(8)]
    model = start_adapter(base, tmp_path / "start", 1)

    def loss_of(batch):
        logits = plain_logits(model, base, *(row["text"] for row in batch))
        return mse_loss(logits[:, 0], torch.tensor([row["score"] for row in batch]))

    expected = oracle.descend(model, [rows[:4], rows[4:]], loss_of)
    run = train(rows, "classify", model=base, method__regression=True, adapter__from=tmp_path / "start", **SGD)
    assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=1e-4)
    result = tunecli.evaluate(run["output"], data=tiny.write_rows(tmp_path / "rows.jsonl", rows), quiet=True)
    assert result["metrics"]["mean_squared_error"]["tuned"] == pytest.approx(loss_of(rows).item(), rel=1e-3)
    number = tunecli.predict(run["output"], "a cat", quiet=True)[0]["output"]
    assert number == pytest.approx(plain_logits(model, base, "a cat").item(), rel=1e-3)


@pytest.mark.parametrize("kind", ["lora", "qlora", "dora", "head", "full"])
@pytest.mark.parametrize("architecture", ["bert", "llama", "sentences"])
def test_the_merged_model_and_its_labels_load_elsewhere(train, model_of, tmp_path, architecture, kind):
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", tiny.label_rows(6, seed=1))
    run = train(None, "classify", model=model_of(architecture), adapter__type=kind, data__eval=held_out, **QUICK)
    losses = [line["loss"] for line in tiny.step_lines(run)]
    assert sum(losses[-2:]) < sum(losses[:2])
    loss = tunecli.evaluate(run["output"], quiet=True)["metrics"]["loss"]
    assert [loss["base"], loss["tuned"]] == pytest.approx([run[f"eval_{s}"]["loss"] for s in ("before", "after")], 1e-4)

    merged, expected = tmp_path / "merged", probabilities(run["output"])
    tunecli.merge_adapter(run["output"], merged, quiet=True)
    if architecture == "sentences":
        logits = SentenceTransformer(str(merged)).encode(TEXTS, convert_to_tensor=True)
    else:
        model = AutoModelForSequenceClassification.from_pretrained(merged)
        assert list(model.config.id2label.values()) == LABELS
        logits = model(**AutoTokenizer.from_pretrained(merged)(TEXTS, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(logits.softmax(-1), expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(probabilities(merged), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("architecture", "kind"), [("roberta", "lora"), ("distilbert", "lora"), ("bert", "head")])
def test_stock_peft_loads_the_run(train, model_of, architecture, kind):
    base = model_of(architecture)
    folder = train(None, "classify", model=base, adapter__type=kind, **QUICK)["output"]
    model = PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(base, num_labels=3), folder)
    torch.testing.assert_close(plain_logits(model, base, *TEXTS).softmax(-1), probabilities(folder))
    assert any("lora_" in name for name in oracle.saved_tensors(folder)) == (kind == "lora")


def test_sentence_transformers_loads_a_run_with_a_kept_pooling(train, model_of):
    folder = train(None, "classify", model=model_of("sentences"), **QUICK)["output"]
    logits = SentenceTransformer(folder).encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(logits.softmax(-1), probabilities(folder))


def test_a_head_without_names_is_replaced_and_labels_read_the_same_from_a_table(train, model_of, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(model_of("bert"), num_labels=9).save_pretrained(tmp_path / "b")
    AutoTokenizer.from_pretrained(model_of("bert")).save_pretrained(tmp_path / "b")
    (tmp_path / "rows.csv").write_text("text,label\na,1\nb,1.0\nc,0\nd,TRUE\ne,True\n")
    assert train(None, "classify", model=tmp_path / "b", data__train=tmp_path / "rows.csv")["labels"] == [
        "0",
        "1",
        "true",
    ]


def test_predict_reads_pairs_exactly_if_training_did(train, model_of, tmp_path):
    rows = [{"question": row["text"], "answer": "a cat", "label": row["label"]} for row in tiny.label_rows(4)]
    data, keys = tiny.write_rows(tmp_path / "rows.jsonl", rows), {"model": model_of("bert")}
    paired, named = train(rows, "classify", **keys), train(rows, "classify", data__columns={"text": "question"}, **keys)
    assert tunecli.predict(paired["output"], data=data, quiet=True)[0]["input"] == [rows[0]["question"], "a cat"]
    for run in (named, train(None, "classify", **keys)):
        assert tunecli.predict(run["output"], data=data, quiet=True)[0]["input"] == rows[0]["question"]
    with pytest.raises(tunecli.UserError, match="trained on pairs"):
        tunecli.predict(paired["output"], "a cat", quiet=True)


def test_an_encoder_is_never_trained_to_generate(train, model_of, tmp_path):
    with pytest.raises(tunecli.UserError, match="is an encoder"):
        train(model=model_of("roberta"))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.label_rows(6))
    tunecli.init(data, model=str(model_of("roberta")), output=tmp_path / "tune.yaml", quiet=True)
    assert tunecli.check(tmp_path / "tune.yaml", quiet=True)["kind"] == "labels"


def test_metrics_agree_with_scikit_learn_and_an_unseen_label_is_named(train, model_of, tmp_path):
    rows = [*tiny.label_rows(20, seed=3), {"text": "a dog", "label": "blue"}]
    data = tiny.write_rows(tmp_path / "held-out.jsonl", rows)
    run = train(None, "classify", model=model_of("sentences"), data__eval=data)
    result = tunecli.evaluate(run["output"], output=tmp_path / "rows.jsonl", quiet=True)
    for warnings in (run["warnings"], result["warnings"]):
        assert any("line 21" in warning and "'blue'" in warning for warning in warnings)
    expected, answers = [row["label"] for row in rows], [r["tuned"] for r in tiny.read_rows(tmp_path / "rows.jsonl")]
    assert answers == [row["output"] for row in tunecli.predict(run["output"], data=data, quiet=True)]
    assert result["metrics"]["accuracy"]["tuned"] == pytest.approx(accuracy_score(expected, answers))
    assert result["metrics"]["macro_f1"]["tuned"] == pytest.approx(f1_score(expected, answers, average="macro"))
    assert run["eval_after"]["macro_f1"] == pytest.approx(result["metrics"]["macro_f1"]["tuned"])
    assert (result["examples"], result["decided_by"]) == (21, "accuracy")
    assert {"expected": "blue", "answer": answers[-1], "rows": 1} in result["confusions"]
    tunecli.write_report(run["output"], output=tmp_path / "report.html", quiet=True)
    assert "blue" in (tmp_path / "report.html").read_text()


def test_a_base_keeps_its_head_for_its_own_labels_and_gets_a_new_one_for_others(train, model_of, tmp_path):
    first = train(None, "classify", model=model_of("bert"), **QUICK)["output"]
    tunecli.merge_adapter(first, tmp_path / "merged", quiet=True)
    keys = {"model": tmp_path / "merged", "train__learning_rate": 0}
    same = train([row for row in tiny.label_rows(8) if row["label"] != "big"], "classify", **keys)["output"]
    torch.testing.assert_close(probabilities(same), probabilities(first))
    others = [{"text": row["text"], "label": len(row["label"]) > 3} for row in tiny.label_rows(8)]
    assert train(others, "classify", **keys)["labels"] == ["false", "true"]
    with pytest.raises(tunecli.UserError, match="no class for the labels 'false', 'true'"):
        train(others, "classify", model=model_of("bert"), adapter__from=first)
    with pytest.raises(tunecli.UserError, match="was trained to classify, and this method is to embed"):
        train(None, "embed", model=model_of("bert"), adapter__from=first)


def test_a_long_text_is_cut_as_the_tokenizer_would_cut_it(make_config, model_of):
    rows = [{"text": "cat " * 200, "label": "a"}, {"text": "dog", "label": "b"}]
    config = make_config(rows, "classify", model=model_of("roberta"))
    tokenizer, result = AutoTokenizer.from_pretrained(model_of("roberta")), tunecli.check(config, quiet=True)
    ids = tokenizer(rows[0]["text"], truncation=True, max_length=62)["input_ids"]
    assert result["examples"][0]["sequences"][0]["text"] == tokenizer.decode(ids)
    assert (result["labels"], result["truncation"]["rows"]) == ({"a": 1, "b": 1}, 1)
    folder = tunecli.train(config, quiet=True)["output"]
    assert tunecli.predict(folder, rows[0]["text"], quiet=True)[0]["output"] in ("a", "b")


@pytest.mark.parametrize("architecture", ["sentences", "llama"])
def test_half_precision_keeps_the_fast_paths_and_resumes_exactly(make_config, model_of, architecture):
    keys = {"model": model_of(architecture), "train__precision": "bf16", "adapter__dropout": 0.1, "train__epochs": 2}
    whole, stopped = (make_config(None, "classify", **keys) for _ in range(2))
    assert tunecli.train(whole, quiet=True)["fast_paths"] == ["packing", "fused layers"]
    stop_at(stopped, 2)
    assert json.loads(Path(stopped["output"], "checkpoints/step-2/task.json").read_text())["labels"] == LABELS
    assert_same_run(whole["output"], resume(stopped)["output"])


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"text": "a", "label": "x"}, {"text": "b", "label": ""}], {}, "line 2: the column 'label' is empty"),
        (
            [{"text": "a", "label": ["x", "y"]}],
            {"method__multi_label": False},
            "line 1: the column 'label' must hold one label",
        ),
        ([{"text": "a", "label": ["x"]}, {"text": "b", "label": []}], {}, "line 2: the column 'label' is empty"),
        (None, {"method__regression": True, "method__separator": ";"}, "separator has no effect with regression"),
        (None, {"method__multi_label": False, "method__separator": ";"}, "separator has no effect with multi_label"),
        ([{"text": "a", "label": "x"}] * 2, {}, "A classifier needs two"),
        ([{"wish": "a", "kind": "x"}], {}, "columns: {text: wish, label: kind}"),
        (None, {"method__regression": True}, "line 1: the column 'label' holds 'red'"),
        (None, {"data__system": "Hi"}, "data.system has no effect"),
    ],
)
def test_unusable_data_and_settings_are_explained(train, model_of, rows, keys, message):
    with pytest.raises(tunecli.UserError) as error:
        train(rows, "classify", model=model_of("bert"), **keys)
    assert message in str(error.value)


def test_what_only_a_language_model_does_is_refused(train, model_of, tmp_path):
    folder = train(None, "classify", model=model_of("bert"), data__eval=0.25)["output"]
    with pytest.raises(tunecli.UserError, match="generates no text"):
        tunecli.evaluate(folder, generate=True, quiet=True)
    with pytest.raises(tunecli.UserError, match="generates no text"):
        tunecli.predict(folder, "a", temperature=1, quiet=True)
    with pytest.raises(tunecli.UserError, match="--format onnx"):
        tunecli.export_model(folder, tmp_path / "model.gguf", quiet=True)
    with pytest.raises(tunecli.UserError, match="only a classifier has a head"):
        train(adapter__type="head")


def respelled(rows, spell):
    return [row | {"label": spell(row["label"])} for row in rows]


def test_a_head_is_kept_for_labels_that_differ_only_in_spelling(train, model_of, tmp_path):
    names = {"red": "NOT_RED", "green": "GREEN", "big": "A-BIG"}
    rows, base = tiny.label_rows(12), tmp_path / "classifier"
    first = train(respelled(rows, names.get), "classify", model=model_of("bert"), train__learning_rate=0.01)
    tunecli.merge_adapter(first["output"], base, check=False, quiet=True)
    spelled = respelled(rows, lambda label: names[label].lower().replace("_", " "))
    run = train(spelled, "classify", model=base, train__learning_rate=0)
    (ours,), (theirs,) = (tunecli.predict(folder, "red cat", quiet=True) for folder in (run["output"], base))
    assert list(ours["probabilities"].values()) == pytest.approx(list(theirs["probabilities"].values()), rel=1e-4)
    assert (run["labels"], run["warnings"]) == (["a-big", "green", "not red"], [])
    (warning,) = train(rows, "classify", model=base)["warnings"]
    assert "predicts 'A-BIG', 'GREEN', 'NOT_RED'. It is replaced" in warning


@pytest.mark.parametrize(
    ("exact", "labels"), [(False, ["big", "green", "red"]), (True, ["Red", "big", "green", "red"])]
)
def test_spellings_of_a_label_are_one_class_unless_asked(train, model_of, exact, labels):
    rows = [*tiny.label_rows(9), {"text": "a dog", "label": "Red"}]
    run = train(rows, "classify", model=model_of("bert"), method__exact_labels=exact)
    assert run["labels"] == labels
    assert any("method.exact_labels" in warning for warning in run["warnings"]) != exact


def test_many_classes_fit_in_a_spreadsheet_with_top_labels(train, model_of, tmp_path, capsys):
    rows = [{"text": f"cat {number}", "label": f"the class of the number {number}"} for number in range(800)]
    run = train(rows, "classify", model=model_of("bert"), train__max_steps=1, data__eval="none")["output"]
    (every,) = tunecli.predict(run, "a cat", output=tmp_path / "all.csv")
    assert "--top-labels N" in capsys.readouterr().err
    (top,) = tunecli.predict(run, "a cat", top_labels=3, output=tmp_path / "top.csv")
    assert "--top-labels" not in capsys.readouterr().err
    assert list(top["probabilities"].items()) == sorted(every["probabilities"].items(), key=lambda pair: -pair[1])[:3]
    (line,) = csv.DictReader((tmp_path / "top.csv").read_text().splitlines())
    assert json.loads(line["probabilities"]) == json.loads(json.dumps(top))["probabilities"]
