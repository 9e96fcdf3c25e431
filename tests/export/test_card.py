import math
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from sentence_transformers import SentenceTransformer

import tunecli
from tunecli.config import load_config
from tunecli.config.schema import ModelSettings
from tunecli.export.card import model_card
from tunecli.methods import Task
from tunecli.runs.record import RunRecord
from tunecli.tasks.generate.model import usage_of
from tunecli.tasks.loading import open_model

USAGE = usage_of("AutoModelForCausalLM", "text-generation")


def card_of(*overrides, usage=USAGE, **record):
    """As the Hub's own library reads it."""
    config = load_config({"model": "owner/base", "data": "owner/rows:english@train"}, overrides)
    figures = {"eval_before": {"loss": 2.0}, "eval_after": {"loss": 0.5}}
    return ModelCard(model_card(config, RunRecord(output="runs/tickets", date="2026-01-02", **figures | record), usage))


def test_the_metadata_names_the_base_the_data_and_the_evaluation():
    card = card_of("data.eval=owner/rows:english@test")
    data = card.data
    assert (data.base_model, data.base_model_relation, data.library_name) == ("owner/base", "adapter", "peft")
    assert (data.datasets, data.tags, data.model_name) == (["owner/rows"], ["tunecli", "sft", "lora"], "tickets")
    (result,) = data.eval_results
    assert (result.dataset_type, result.dataset_config, result.dataset_split) == ("owner/rows", "english", "test")
    assert (result.metric_type, result.metric_value) == ("loss", 0.5)
    assert "| loss | 2 | 0.5 |" in card.text


def test_rows_held_out_of_a_split_are_not_passed_off_as_that_split():
    (result,) = card_of().data.eval_results
    assert (result.dataset_name, result.dataset_split) == ("held-out rows of owner/rows:english@train", None)


def test_a_full_run_is_a_model_of_its_own():
    card = card_of("adapter=full")
    assert (card.data.base_model_relation, card.data.library_name) == ("finetune", "transformers")
    assert "merge-adapter" not in card.text


@pytest.mark.parametrize(
    ("task", "pipeline"),
    [
        ("generate", "text-generation"),
        ("classify", "text-classification"),
        ("embed", "sentence-similarity"),
        ("classify-image", "image-classification"),
    ],
)
def test_each_task_has_its_pipeline(model_of, task, pipeline):
    name = {"generate": "llama", "classify-image": "vit"}.get(task, "bert")
    card = card_of(usage=open_model(ModelSettings(name=str(model_of(name))), task=Task(task)).usage)
    assert card.data.pipeline_tag == card.data.eval_results[0].task_type == pipeline
    assert ("AutoModelForCausalLM" in card.text) == (task == "generate")


@pytest.mark.parametrize("after", [None, {"loss": math.nan}])
def test_no_result_is_claimed_without_a_finite_figure(after):
    assert not card_of(eval_after=after).data.eval_results


def test_a_glob_or_a_missing_file_is_not_taken_for_a_hub_data_set():
    assert card_of("data.train=[data/rows.jsonl, 'parts/*.csv']").data.datasets is None


def test_labels_and_the_system_prompt_cannot_end_their_code_spans():
    text = card_of(labels=["a`b", "<c>"], system="Use ```json fences.").text
    assert "Its 2 labels: `` a`b ``, `<c>`." in text
    assert "````\nUse ```json fences.\n````" in text


def test_a_local_run_names_no_path_and_its_example_works(train, tmp_path_factory, monkeypatch):
    run = train(data__eval=0.25)
    card = ModelCard.load(Path(run["output"], "README.md"))
    assert (card.data.base_model, card.data.datasets) == (None, None)
    assert str(tmp_path_factory.getbasetemp()) not in card.content
    assert {each.metric_type: each.metric_value for each in card.data.eval_results} == pytest.approx(
        run["eval_after"], rel=1e-5
    )
    monkeypatch.chdir(run["output"])
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names := {})
    assert any("lora_B" in name for name in names["model"].state_dict())


def test_a_pooled_classifier_says_how_to_load_it(train, model_of, tmp_path, capsys):
    run = train(None, "classify", model=model_of("sentences"))["output"]
    tunecli.merge_adapter(run, merged := tmp_path / "merged")
    said = " ".join(capsys.readouterr().err.split())
    for text in (said, Path(run, "README.md").read_text(), (merged / "README.md").read_text()):
        assert re.search("`SentenceTransformer.FOLDER.`.*`AutoModelForSequenceClassification` .* random", text)
    (row,) = tunecli.predict(run, "a cat", quiet=True)
    for folder in (run, merged):
        logits = SentenceTransformer(str(folder)).encode("a cat", convert_to_tensor=True)
        assert logits.softmax(-1).max().item() == pytest.approx(max(row["probabilities"].values()), abs=1e-5)
