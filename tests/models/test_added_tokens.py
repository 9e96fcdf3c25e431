"""`model.add_tokens`, against plain transformers and peft."""

import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

import tunecli
from tests import oracle, tiny
from tunecli.config.schema import AdapterSettings, ModelSettings
from tunecli.models.adapters import add_adapter, load_adapter
from tunecli.models.weights import build_skeleton, load_weights
from tunecli.tasks.loading import open_model

TOKENS = ["<ask>", "<yes>"]
ROWS = [{"prompt": f"<ask> {row['prompt']}", "completion": f"<yes> {row['completion']}"} for row in tiny.answer_rows(8)]
TEXT = "<|im_start|>user\n<ask> a cat<|im_end|>\n<|im_start|>assistant\n<yes> a dog"
SIZE = len(tiny.make_tokenizer())
CPU = torch.device("cpu")
BASES = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied-with-bias": ("phi", {"tie_word_embeddings": False}),
    "spare-rows": ("gemma2", {"vocab_size": SIZE + 9}),
}


@torch.no_grad()
def logits(model, folder):
    return model.eval()(AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids).logits


def reloaded(base, run, dtype=torch.float32):
    opened = open_model(ModelSettings(name=str(base)), trained_in=Path(run))
    return load_adapter(load_weights(opened, dtype, CPU), Path(run))


def saved_rows(run):
    tensors = load_file(f"{run['output']}/adapter_model.safetensors")
    return [tensor for name, tensor in tensors.items() if "trainable_tokens" in name]


@pytest.mark.parametrize("kind", BASES)
def test_added_rows_train_alike_on_both_paths_and_survive_saving_and_merging(kind, train, tmp_path):
    base = tiny.make_model(tmp_path / "base", BASES[kind][0], **BASES[kind][1])
    if kind == "untied-with-bias" and peft.__version__.startswith("0.21."):
        with pytest.raises(tunecli.UserError, match=r"has a bias.*Install peft 0\.22"):
            train(ROWS, model=base, model__add_tokens=TOKENS)
        pytest.skip("peft 0.21 has no trained rows in a head with a bias")
    fast, plain = (
        train(ROWS, model=base, model__add_tokens=TOKENS, train__fast=fast, **tiny.PLAIN_SGD) for fast in (True, False)
    )
    run = fast["output"]
    assert "packing" in fast["fast_paths"]
    norms = [[line["grad_norm"] for line in tiny.step_lines(each)] for each in (fast, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    torch.testing.assert_close(saved_rows(fast), saved_rows(plain))

    stock = oracle.load_base(base)
    if kind != "spare-rows":
        stock.resize_token_embeddings(SIZE + 2)
    start = load_weights(open_model(ModelSettings(name=str(base), add_tokens=TOKENS)), torch.float32, CPU)
    ends = [start.get_input_embeddings(), start.get_output_embeddings()][: 2 if kind == "untied-with-bias" else 1]
    assert len(saved_rows(fast)) == len(ends)
    for rows in saved_rows(fast):
        assert all((rows != end.weight[SIZE : SIZE + 2]).any(dim=1).all() for end in ends)
    expected = logits(PeftModel.from_pretrained(stock, run, strict_adapter_check="error"), run)
    assert expected.shape[-1] == SIZE + (9 if kind == "spare-rows" else 2)
    torch.testing.assert_close(logits(reloaded(base, run), run), expected, atol=1e-4, rtol=0)

    tunecli.merge_adapter(run, tmp_path / "merged")
    merged = oracle.load_base(tmp_path / "merged")
    torch.testing.assert_close(logits(merged, tmp_path / "merged"), expected, atol=1e-4, rtol=0)
    assert merged.config.tie_word_embeddings == stock.config.tie_word_embeddings


@pytest.mark.parametrize("adapter", ["full", "qlora"])
def test_other_adapter_types_learn_the_tokens_and_can_be_evaluated(adapter, train, tmp_path):
    run = train(ROWS, model__add_tokens=TOKENS, adapter__type=adapter, train__learning_rate=3e-3)
    loss = tunecli.evaluate(run["output"], data=str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS)))["metrics"]["loss"]
    assert loss["tuned"] < loss["base"]


def test_a_continued_adapter_keeps_its_tokens_and_takes_no_new_ones(train, model):
    first = train(ROWS, model__add_tokens=TOKENS, train__learning_rate=1e-2)
    second = train(ROWS, adapter__from=first["output"], train__learning_rate=0, train__precision="bf16")
    torch.testing.assert_close(saved_rows(second), saved_rows(first), atol=0, rtol=0)
    third = train(ROWS, adapter__from=first["output"], model__tokenizer=str(model), model__add_tokens=TOKENS[::-1])
    assert AutoTokenizer.from_pretrained(third["output"]).convert_tokens_to_ids(TOKENS) == [SIZE, SIZE + 1]
    assert not torch.equal(saved_rows(third)[0], saved_rows(first)[0])
    with pytest.raises(tunecli.UserError, match="merge-adapter"):
        train(ROWS, adapter__from=first["output"], model__add_tokens=["<other>"])


def test_only_a_templates_tokens_become_control_tokens_and_known_ones_split_nothing(model, tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<done>"))
    settings = {"chat_template": str(tmp_path / "chat.jinja"), "add_tokens": ["<done>", "<yes>", " cat", "a"]}
    base, own = open_model(ModelSettings(name=str(model), **settings)), AutoTokenizer.from_pretrained(model)
    assert base.added_ids == tuple(sorted([*own.encode("a cat"), SIZE, SIZE + 1]))
    assert base.tokenizer.decode([SIZE, SIZE + 1], skip_special_tokens=True) == "<yes>"
    assert base.tokenizer.encode(" a small cat") == own.encode(" a small cat")


def test_the_tokens_that_another_tokenizer_brings_are_trained(train, model, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    run = train(ROWS, model__tokenizer=str(tmp_path / "tokenizer"))["output"]
    indices = json.loads(Path(run, "adapter_config.json").read_text())["trainable_token_indices"]
    assert indices == {"model.embed_tokens": [SIZE, SIZE + 1], "lm_head": [SIZE, SIZE + 1]}
    assert logits(reloaded(model, run), run).shape[-1] == SIZE + 2


def test_another_tools_adapter_with_whole_resized_embeddings_loads(model, tmp_path):
    tokenizer, stock = tiny.make_tokenizer(), oracle.load_base(model)
    tokenizer.add_tokens(TOKENS)
    stock.resize_token_embeddings(SIZE + 8)
    stock = get_peft_model(stock, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    stock.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(reloaded(model, tmp_path), tmp_path), logits(stock, tmp_path), atol=1e-4, rtol=0)


def test_a_stop_token_that_the_base_never_learnt_gets_a_warning_until_its_rows_are_trained(model, tmp_path):
    raw = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(eos_token="<|endoftext|>", pad_token=None))

    def warnings(folder, adapter="lora", **settings):
        base = open_model(ModelSettings(name=str(folder), **settings))
        skeleton = add_adapter(build_skeleton(base), AdapterSettings(type=adapter), base.peft_task_type)
        return list(replace(base, trained_stop_ids=base.tokenizer.encode("<|im_end|>")).adapter_warnings(skeleton))

    for settings in ({}, {"tokenizer": str(model)}):
        (warning,) = warnings(raw, **settings)
        assert 'model.add_tokens: ["<|im_end|>"]' in warning
    assert warnings(raw, add_tokens=["<|im_end|>"]) == warnings(raw, "full") == warnings(model) == []
