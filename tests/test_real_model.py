"""The main job on real weights and real data."""

import csv
import os
import random
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunecli
from tests import tiny
from tunecli.models.devices import fastest_precision, find_device

pytestmark = pytest.mark.real_model
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def data():
    if "TUNECLI_TEST_DATA" not in os.environ:
        pytest.skip("TUNECLI_TEST_DATA is not set")
    return Path(os.environ["TUNECLI_TEST_DATA"]) / "data"


def test_banking77_with_default_settings(data, tmp_path):
    with (data / "banking77" / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), 256)
    path = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": row["text"], "completion": row["category"]} for row in rows]
    )
    run = tunecli.train({"model": MODEL, "data": path, "output": tmp_path / "run"})
    assert run["fast_paths"] == ["chunked head", "packing", "fused layers"]
    assert run["eval_after"]["loss"] < 0.6 * run["eval_before"]["loss"]
    assert run["base_model"]["revision"]

    tunecli.merge_adapter(tmp_path / "run", tmp_path / "merged", dtype="fp32", check=False)
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tmp_path / "run"
    )
    merged, tokenizer = (kind.from_pretrained(tmp_path / "merged") for kind in (AutoModelForCausalLM, AutoTokenizer))
    stopped = []
    for row in rows[:3]:
        turns = [{"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        answer = merged.generate(**prompt, max_new_tokens=20)[0].tolist()
        assert answer == adapted.generate(**prompt, max_new_tokens=20)[0].tolist()
        new = answer[prompt["input_ids"].shape[1] :]
        assert tokenizer.eos_token_id not in new[:-1]
        stopped.append(new[-1] == tokenizer.eos_token_id)
    assert any(stopped)  # after 31 steps, greedy decoding may still repeat itself on a prompt


@pytest.mark.parametrize("method", ["dpo", "orpo"])
def test_margins_rise_with_qlora(data, tmp_path, method):
    settings = {"train": data / "bench" / "pairs.jsonl", "limit": 4, "max_length": 384}
    config = {"model": MODEL, "method": method, "adapter": "qlora", "data": settings, "train": {"epochs": 3}}
    first, *_, last = tiny.step_lines(tunecli.train(config | {"output": tmp_path / "run"}))
    assert last["margin"] > first["margin"]


@pytest.mark.skipif(fastest_precision(find_device("auto")) != "bf16", reason="emulated bf16 would take hours")
def test_fifty_steps_in_bf16_give_the_plain_loss_curve(data, tmp_path):
    with (data / "banking77" / "test.csv").open(encoding="utf-8", newline="") as file:
        rows = [{"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)]
    settings = {"train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "eval": "none"}
    curves = []
    for fast in (True, False):
        train = {"max_steps": 50, "batch_size": 2, "learning_rate": 1e-4, "precision": "bf16", "fast": fast}
        run = tunecli.train({"model": MODEL, "data": settings, "train": train, "output": tmp_path / str(fast)})
        curves.append(torch.tensor([line["loss"] for line in tiny.step_lines(run)]))
    # bf16 keeps three digits, and a step's loss here is the mean of about fifteen tokens.
    error = (curves[0] - curves[1]).abs() / curves[1]
    assert error.mean() < 0.015
    assert error.max() < 0.06
