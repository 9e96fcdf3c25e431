"""On the same samples and rewards, GRPO's updates are TRL's."""

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model_state_dict
from PIL import Image
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests import oracle, rewarding, tiny, vision
from tests.rewarding import CALLS, OWN, SHORT

VARIANTS = {
    "default": ({}, {}),
    "temperature": ({"temperature": 0.6}, {"temperature": 0.6}),
    "sequences": ({"normalizer": "sequences"}, {"loss_type": "grpo"}),
    "constant": ({"normalizer": "constant", "scale_rewards": False}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "masked": ({"mask_truncated": True}, {"mask_truncated_completions": True}),
    "masked sequences": (
        {"mask_truncated": True, "normalizer": "sequences", "beta": 0.5},
        {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.5},
    ),
    "kl": ({"beta": 0.5, "temperature": 1.3}, {"beta": 0.5, "temperature": 1.3}),
    "clipped": (
        {"updates": 3, "clip": 0.02, "clip_high": 0.05, "beta": 0.1},
        {"num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.05, "beta": 0.1},
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return rewarding.with_many_stop_tokens(tiny.make_model(tmp_path_factory.mktemp("stops")))


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()


def replay_in_trl(model, base, rows, calls, folder, **options):
    class Replay(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(sampled), None, None

    sampled = iter([call["completion_ids"] for call in calls])
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=4 * len(rows),
        num_generations=4,
        max_completion_length=6,
        max_steps=len(calls) * options.get("num_iterations", 1),
        shuffle_dataset=False,
        optim="sgd",
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    Replay(model, rewarding.by_ids, config, Dataset.from_list(rows), processing_class=tokenizer).train()


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_at_any_micro_batch_size(train, base, tmp_path, variant):
    ours, theirs = VARIANTS[variant]
    rows, start = rewarding.rows(), oracle.make_adapter(base, tmp_path / "start")
    keys = tiny.PLAIN_SGD | SHORT | {f"method__{key}": value for key, value in ours.items()}
    keys |= {"model": base, "method__rewards": OWN, "adapter__from": str(start), "train__max_steps": 2}
    run = train(rows, "grpo", **keys)
    calls = list(CALLS)
    lengths = {len(ids) for call in calls for ids in call["completion_ids"]}
    assert len(calls) == 2
    assert len(lengths) > 2
    assert 0 < tiny.step_lines(run)[0]["cut_off"] < 1
    assert tiny.step_lines(run)[0].get("clipped", 1) > 0
    replay_in_trl(model := oracle.load_tuned(base, start), base, rows, calls, tmp_path / "trl", **theirs)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    others = [train(rows, "grpo", **keys, train__micro_batch_tokens=1), train(rows, "grpo", **keys, train__fast=False)]
    for each in (run, *others):
        assert oracle.update_error(oracle.saved_tensors(start), expected, oracle.saved_tensors(each["output"])) < 1e-4


def by_the_formula(model, inputs_of, call, temperature=1.0):
    """Takes one step of SGD on the default loss, for groups of four."""
    rewards = torch.tensor(rewarding.by_ids(**call)).view(-1, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()

    def loss_of(_):
        total = 0
        for number, ids in enumerate(map(torch.tensor, call["completion_ids"])):
            inputs = dict(inputs_of(number // 4))
            for name in [name for name in inputs if name.endswith(("ids", "attention_mask")) and "pixel" not in name]:
                more = ids if name == "input_ids" else torch.full_like(ids, name == "attention_mask")
                inputs[name] = torch.cat([inputs[name], more[None]], 1)
            logits = model(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1] / temperature
            total += -advantages[number] * logits.log_softmax(-1).gather(1, ids[:, None]).sum()
        return total / sum(map(len, call["completion_ids"]))

    oracle.descend(model, [None], loss_of)
    return get_peft_model_state_dict(model, save_embedding_layers=False)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"adapter__type": "dora", "adapter__dropout": 0.5}),
        ("llama", {"adapter__type": "qlora", "train__activation_checkpointing": True}),
        ("gemma2", {}),
        ("lfm2", {"train__activation_checkpointing": True}),
    ],
)
def test_other_adapters_and_families(train, model_of, tmp_path, family, keys):
    base, rows, kind = model_of(family), rewarding.rows(["plain"] * 3), keys.get("adapter__type")
    bits = 4 if kind == "qlora" else None
    start = oracle.make_adapter(base, tmp_path / "start", bits, use_dora=kind == "dora")
    keys = keys | {"method__rewards": OWN, "method__temperature": 0.7, "adapter__from": str(start)}
    run, tokenizer = (
        train(rows, "grpo", model=base, **tiny.PLAIN_SGD, **SHORT, **keys),
        AutoTokenizer.from_pretrained(base),
    )

    def inputs_of(row):
        return tokenizer.apply_chat_template(rows[row]["prompt"], add_generation_prompt=True, return_tensors="pt")

    expected = by_the_formula(oracle.load_tuned(base, start, bits), inputs_of, CALLS[0], 0.7)
    assert oracle.update_error(oracle.saved_tensors(start), expected, oracle.saved_tensors(run["output"])) < 1e-4


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_pictures(train, tmp_path, family):
    (base, processor), rows = vision.make(family, tmp_path / "base"), vision.rows(tmp_path)[:4]
    start = oracle.make_adapter(base, tmp_path / "start", target_modules=r".*(language|text)_model.*[qv]_proj")
    keys = {"method__rewards": OWN, "adapter__from": str(start)}
    run = train(rows, "grpo", model=base, **tiny.PLAIN_SGD, **SHORT, **keys)
    assert CALLS[0]["images"][4][0].tobytes() == Image.open(rows[1]["images"][0]).tobytes()

    def inputs_of(row):
        return vision.prompt_inputs(processor, rows[row]["prompt"], rows[row]["images"])

    expected = by_the_formula(oracle.load_tuned(base, start), inputs_of, CALLS[0])
    assert oracle.update_error(oracle.saved_tensors(start), expected, oracle.saved_tensors(run["output"])) < 1e-4
