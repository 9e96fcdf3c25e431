"""Mixtures of experts: what is adapted, and the router's loss, against plain transformers and peft."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, resume, stop_at
from tunecli.errors import UserError

ROWS = tiny.answer_rows(4)
USUAL = ["q_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture
def mixture(family_of, model_of, tmp_path):
    def make(name):
        if name != "qwen2_moe":
            return model_of(name) if name == "mixtral" else family_of(name)
        # Its shared expert's layers are named like the stacked tensors, and are enough for peft to shorten the names.
        shape = {"num_hidden_layers": 3, "num_experts": 4, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
        shape = tiny.ARCHITECTURES["qwen2"] | shape | {"shared_expert_intermediate_size": 16}
        return tiny.make_model(tmp_path / name, name, **shape)

    return make


def adapted_tensors(base, run):
    """The rank of each tensor that stock peft adapts when it loads the run."""
    wrappers = (each for each in oracle.load_tuned(base, run["output"]).modules() if hasattr(each, "parameter_name"))
    return {wrapper.parameter_name: wrapper.r["default"] for wrapper in wrappers}


def batch_of(base, rows, sides=("completion",)):
    tokenizer, ids, labels = AutoTokenizer.from_pretrained(base), [], []
    for row, side in ((row, side) for row in rows for side in sides):
        turns = [{"role": "user", "content": row["prompt"]}]
        start = len(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])
        tokens = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": row[side]}])["input_ids"]
        ids.append(torch.tensor(tokens))
        labels.append(torch.tensor([-100] * start + tokens[start:-1] + [-100]))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
        "output_router_logits": True,
        "use_cache": False,
    }


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe", "gemma4_moe", "llama4", "gpt_oss", "mixtral"]
)
def test_experts_and_routers_train_as_in_transformers_and_peft(make_config, mixture, name):
    base, router = mixture(name), "router" if name in ("gemma4_moe", "llama4", "gpt_oss") else "gate"
    keys = {"adapter__experts": True, "adapter__targets": ["q_proj", router], "adapter__rank": 4}
    config = make_config(ROWS, model=base, train__epochs=2, train__save_every=1, **keys | tiny.PLAIN_SGD)
    run = tunecli.train(config, quiet=True)
    first = Path(run["output"], "checkpoints/step-1")  # where B is no longer zero
    model, batch = oracle.load_tuned(base, first), batch_of(base, ROWS)
    expected = oracle.descend(model, [batch], lambda batch: model(**batch).loss)
    assert tiny.losses_and_norms(run)[2:] == pytest.approx(expected, rel=1e-5)
    trained = oracle.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert oracle.update_error(oracle.saved_tensors(first), trained, oracle.saved_tensors(run["output"])) < 1e-4
    ranks = adapted_tensors(base, run)
    assert ranks["gate_up_proj"] == ranks["down_proj"] == (4 if name == "llama4" else 2)
    assert any(f".{router}." in key and "lora_B" in key and each.any() for key, each in trained.items())
    has_loss = name not in ("gemma4_moe", "llama4")
    assert ("router_loss" in tiny.step_lines(run)[0]) == has_loss
    assert any("without a balancing loss" in warning for warning in run["warnings"]) != has_loss


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("qwen2_moe", {"adapter__type": "qlora"}, {}),
        ("qwen3_moe", {"adapter__targets": USUAL}, {"gate_up_proj": 8, "down_proj": 8}),
        ("gpt_oss", {"adapter__targets": "experts.down_proj", "adapter__ranks": {"experts": 3}}, {"down_proj": 3}),
    ],
)
def test_experts_are_frozen_unless_they_are_asked_for(train, mixture, name, keys, expected):
    run = train(ROWS, model=(base := mixture(name)), train__fast=False, **keys)
    assert adapted_tensors(base, run) == expected
    assert "router_loss" not in tiny.step_lines(run)[0]
    for told in ("adapter.experts: true", "aren't quantised"):
        assert any(told in warning for warning in run["warnings"]) == (not expected)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("qwen3_moe", {"adapter__experts": True, "adapter__type": "dora"}, "can't adapt .* with DoRA"),
        ("qwen3_moe", {"adapter__targets": ["gate"], "adapter__dropout": 0.1}, "with adapter.dropout"),
        ("qwen3_moe", {"adapter__targets": USUAL, "adapter__init": "pissa"}, "with PiSSA"),
        ("qwen3_moe", {"adapter__targets": ["up_proj"]}, "gate_proj"),
        ("qwen3_moe", {"adapter__experts": True, "adapter__full_modules": ["mlp"]}, "Choose one way"),
        ("qwen3_moe", {"adapter__ranks": {"experts": 2}}, "has no adapter"),
        ("gpt_oss", {"adapter__targets": ["gate_proj"]}, "Did you mean 'gate_up_proj'"),
        ("phi3", {"adapter__experts": True}, "no stacked experts"),
        ("llama4", {"train__router_loss": 0.1}, "no balancing loss for llama4"),
    ],
)
def test_what_cannot_be_done_is_refused_before_loading(make_config, mixture, name, keys, message):
    with pytest.raises(UserError, match=message):
        tunecli.check(make_config(ROWS, model=mixture(name), **keys), quiet=True)


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("sft", {"train__micro_batch_tokens": 1, "train__fast": False}),
        ("dpo", {"train__micro_batch_tokens": 150, "train__activation_checkpointing": True}),
        ("kto", {"train__micro_batch_tokens": 1}),
    ],
)
def test_the_routers_loss_is_that_of_the_whole_step(train, mixture, method, keys):
    base = mixture("qwen3_moe")
    rows = {"sft": ROWS, "dpo": tiny.pair_rows(4), "kto": tiny.feedback_rows(4)}[method]
    keys = tiny.PLAIN_SGD | keys | {"model": base, "adapter__type": "full"}
    without, run = (train(rows, method, train__router_loss=weight, **keys) for weight in (0, 3))
    model = oracle.load_tuned(base)
    loss = model(**batch_of(base, rows, ("chosen", "rejected") if method == "dpo" else ("completion",))).aux_loss
    loss.backward()
    (line,), (plain,) = tiny.step_lines(run), tiny.step_lines(without)
    assert (line["router_loss"], line["loss"]) == pytest.approx((loss.item(), plain["loss"] + 3 * loss.item()), 1e-5)
    start = oracle.saved_tensors(without["output"])
    moved = {key: start[key] - 0.05 * 3 * each.grad for key, each in model.named_parameters() if each.grad is not None}
    assert oracle.update_error(start, start | moved, oracle.saved_tensors(run["output"])) < 1e-4


def test_a_run_from_before_the_routers_loss_resumes_without_it(make_config, mixture, tmp_path):
    """It had `all-linear`, which peft then took to mean experts and routers."""
    keys = {"model": mixture("mixtral"), "train__epochs": 3, "train__fast": False, "train__router_loss": 0}
    linear = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = make_config(ROWS, adapter__targets=[*linear, "gate"], adapter__experts=True, **keys)
    stop_at(config, 1)
    folder = shutil.copytree(config["output"], tmp_path / "old")
    file = folder / "checkpoints/step-1/state.json"
    state = json.loads(file.read_text())
    del state["config"]["train"]["router_loss"], state["config"]["adapter"]["experts"]
    state["config"]["adapter"]["targets"] = "all-linear"
    file.write_text(json.dumps(state))
    sums = json.loads(file.with_name("checksums.json").read_text())
    sums["sha256"][file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    file.with_name("checksums.json").write_text(json.dumps(sums))
    old = config | {"adapter": {}, "train": config["train"] | {"router_loss": "auto"}, "output": str(folder)}
    stop_at(old, 2)
    assert_same_run(resume(old)["output"], resume(config)["output"])
