import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

import tunecli
from tests import oracle, tiny


@pytest.mark.parametrize("method", ["sft", "dpo", "orpo"])
def test_evaluation_does_not_depend_on_the_micro_batch(train, tmp_path, method):
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", tiny.pair_rows(70, seed=3))
    first, *others = (
        train(tiny.pair_rows(8), method, data__eval=held_out, train__micro_batch_tokens=tokens, **tiny.PLAIN_SGD)
        for tokens in (1, 150, 5000)
    )
    for other in others:
        assert other["eval_after"] == pytest.approx(first["eval_after"], rel=1e-4, abs=1e-5)


def test_held_out_loss_is_the_plain_models(train, model, tmp_path):
    rows = tiny.answer_rows(5, seed=3)
    run = train(data__eval=tiny.write_rows(tmp_path / "held-out.jsonl", rows), train__learning_rate=0.01)
    for figures, adapter in ((run["eval_before"], None), (run["eval_after"], run["output"])):
        plain, tokenizer = oracle.load_tuned(model, adapter), tiny.make_tokenizer()
        logprobs = torch.cat([oracle.answer_logprobs(plain, tokenizer, *row.values()) for row in rows])
        assert figures["loss"] == pytest.approx(-logprobs.mean().item(), rel=1e-5)


def test_the_resolved_config_repeats_the_run_in_a_fresh_process(train, tmp_path):
    run = Path(train(adapter__type="dora", adapter__dropout=0.2, train__precision="auto", train__epochs=2)["output"])
    command = [sys.executable, "-m", "tunecli", "train", run / "config.yaml", f"output={tmp_path / 'again'}"]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    for name in ("adapter_model.safetensors", "adapter_config.json", "metrics.jsonl"):
        assert (tmp_path / "again" / name).read_bytes() == (run / name).read_bytes()


@pytest.mark.parametrize(
    ("schedule", "theirs"), [("linear", get_linear_schedule_with_warmup), ("cosine", get_cosine_schedule_with_warmup)]
)
def test_schedules_decay_as_transformers_do_after_a_warm_up_that_wastes_no_step(train, schedule, theirs):
    run = train(train__max_steps=10, train__schedule=schedule, train__warmup=0.2, train__learning_rate=0.001)
    factor = theirs(torch.optim.SGD([torch.zeros(1)], lr=1), 2, 10).lr_lambdas[0]
    expected = [0.5, 1, *map(factor, range(2, 10))]
    assert [line["learning_rate"] for line in tiny.step_lines(run)] == pytest.approx([0.001 * f for f in expected])


@pytest.mark.parametrize("kind", ["dora", "full"])
def test_decay_spares_biases_norms_and_magnitudes(train, model_of, kind):
    keys = tiny.PLAIN_SGD | {"model": model_of("qwen2"), "adapter__type": kind, "train__max_steps": 1}
    kept, decayed = (oracle.saved_tensors(train(**keys | {"train__weight_decay": decay})["output"]) for decay in (0, 1))
    moved = {name for name in kept if not torch.equal(kept[name], decayed[name])}
    assert moved == {name for name, tensor in kept.items() if tensor.ndim == 2 and "lora_B" not in name}


def test_clipping_scales_the_update_and_the_norm_is_logged_before_it(train, model, tmp_path):
    start = oracle.make_adapter(model, tmp_path / "start")
    run = train(**tiny.PLAIN_SGD | {"train__max_grad_norm": 0.1, "train__max_steps": 1, "adapter__from": start})
    before, after = oracle.saved_tensors(start), oracle.saved_tensors(run["output"])
    assert torch.cat([(after[name] - before[name]).flatten() for name in after]).norm() == pytest.approx(0.005, 1e-3)
    assert tiny.step_lines(run)[0]["grad_norm"] > 0.2


@pytest.mark.parametrize("kind", ["lora", "qdora", "full"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_bf16_follows_fp32(train, model_of, architecture, kind):
    keys = tiny.PLAIN_SGD | {"model": model_of(architecture), "adapter__type": kind}
    exact, rounded = (train(train__precision=precision, **keys) for precision in ("fp32", "bf16"))
    assert "packing" in rounded["fast_paths"]
    assert {tensor.dtype for tensor in oracle.saved_tensors(rounded["output"]).values()} == {torch.float32}
    for ours, theirs in zip(tiny.step_lines(rounded), tiny.step_lines(exact), strict=True):
        assert ours["loss"] != theirs["loss"]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)


def test_tokens_count_each_sequence_in_full(train):
    rows, tokenizer = tiny.pair_rows(8), tiny.make_tokenizer()
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for row in rows
        for side in ("chosen", "rejected")
    ]
    run = train(rows, "orpo", method__nll_on_prompt=True)
    assert (run["examples"], run["tokens"]) == (8, sum(map(len, tokenizer.apply_chat_template(chats)["input_ids"])))


def test_eval_notices_that_the_data_has_changed(make_config):
    config = make_config(data__eval=0.25)
    run = tunecli.train(config, quiet=True)
    tiny.write_rows(config["data"]["train"], tiny.answer_rows(8, seed=9))
    with pytest.raises(tunecli.UserError, match="has changed"):
        tunecli.evaluate(run["output"])
