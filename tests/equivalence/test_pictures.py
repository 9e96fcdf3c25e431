"""On rows with pictures, SGD steps of tunecli equal those of plain transformers and peft on the processor's inputs."""

import functools

import pytest
import torch
from peft import get_peft_model_state_dict
from torch.nn.functional import logsigmoid

import tunecli
from tests import oracle, tiny, vision

FAMILIES = ["llava", "smolvlm", "gemma3", "qwen3_vl", "qwen3_5", "gemma4"]
TEXT_LAYERS = r".*(language|text)_model.*\.(q_proj|v_proj|up_proj)"


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return functools.cache(lambda name: vision.make(name, tmp_path_factory.mktemp(name)))


def loss_function(method, model, processor, rows):
    def scores(batch, side):
        return [vision.answer_logprobs(model, processor, row, side) for row in batch]

    def gap(row):
        return scores([row], "chosen")[0].sum() - scores([row], "rejected")[0].sum()

    if method == "sft":
        return lambda batch: -torch.cat(scores(batch, "completion")).mean()
    with torch.no_grad():
        reference = {id(row): gap(row) for row in rows}
    return lambda batch: -logsigmoid(0.1 * torch.stack([gap(row) - reference[id(row)] for row in batch])).mean()


@pytest.fixture
def compare(train, vision_model, tmp_path):
    """Two epochs, so that the second reads what the tower made in the first."""

    def run(name, method="sft", kind="lora", peft=None, **keys):
        (base, processor), bits = vision_model(name), 4 if kind.startswith("q") else None
        rows = vision.rows(tmp_path, pairs=method == "dpo")
        options = {"target_modules": TEXT_LAYERS, "use_dora": "dora" in kind} | (peft or {})
        start = oracle.make_adapter(base, tmp_path / "start", bits, **options)
        model = oracle.load_tuned(base, start, bits)
        steps = oracle.descend(model, [rows, rows], loss_function(method, model, processor, rows))
        keys |= tiny.PLAIN_SGD | {"train__batch_size": 8, "train__epochs": 2, "adapter__from": start}
        result = train(rows, method, model=base, adapter__type=kind, **keys)
        assert tiny.losses_and_norms(result) == pytest.approx(steps, rel=1e-4)
        expected = get_peft_model_state_dict(model, save_embedding_layers=False)
        assert oracle.update_error(oracle.saved_tensors(start), expected, oracle.saved_tensors(result["output"])) < 1e-4
        return result

    return run


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_trains_packed_and_answers_as_transformers_does(compare, vision_model, tmp_path, name):
    result = compare(name)
    assert result["fast_paths"] == ["chunked head", "packing", "fused layers"]
    assert result["computed_tokens"] < 0.85 * result["tokens"]
    (base, processor), rows = vision_model(name), vision.rows(tmp_path)[:5]
    model, data = oracle.load_tuned(base, result["output"]), tiny.write_rows(tmp_path / "asked.jsonl", rows)
    answers = tunecli.predict(result["output"], data=data, max_new_tokens=4, quiet=True)
    expected = [vision.greedy(model, processor, row["prompt"], row["images"], 4) for row in rows]
    assert [answer["output"] for answer in answers] == [text.strip() for text in expected]


@pytest.mark.parametrize(("name", "kind"), [("llava", "qlora"), ("gemma3", "dora"), ("qwen3_vl", "qdora")])
def test_preferences_with_the_other_adapters(compare, name, kind):
    compare(name, "dpo", kind, train__micro_batch_tokens=60)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_the_plain_twin(compare, name):
    assert compare(name, train__fast=False)["fast_paths"] == []


@pytest.mark.parametrize(
    ("name", "projectors"),
    [
        ("llava", ["multi_modal_projector"]),
        ("qwen3_vl", ["merger", "deepstack_merger_list.0"]),
    ],
)
def test_a_trained_projector(compare, name, projectors):
    compare(name, peft={"modules_to_save": projectors})


def test_a_trained_tower(compare):
    compare("smolvlm", peft={"target_modules": ["q_proj", "fc1"]}, train__activation_checkpointing=True)
