"""Checkpoints that are stored quantised, and the memory plan of large mixtures and of towers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig, GptOssConfig, LlamaConfig, Qwen3MoeConfig

import tunecli
from tests import oracle, tiny, vision
from tests.training.test_memory import GIB, LLAMA_8B
from tunecli.errors import UserError
from tunecli.training import plan

ROWS = tiny.answer_rows(4)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def copy_with(base, folder, tensors=None, **config):
    shutil.copytree(base, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | config))
    if tensors:
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
    return folder


def in_mxfp4(name, weight):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    powers = torch.randint(121, 124, codes.shape[:3], dtype=torch.uint8)
    stored = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": powers}
    return stored, (FP4[codes.long()] * 2.0 ** (powers[..., None] - 127.0)).flatten(2).mT


def in_fp8(name, weight):
    if not name.endswith("proj.weight"):
        return {name: weight}, weight
    scales = 0.01 + 0.01 * torch.rand(weight.shape[0] // 16, weight.shape[1] // 16)
    spread = scales.kron(torch.ones(16, 16))
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


@pytest.mark.parametrize(
    ("family", "quantise", "options"),
    [
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
        ("qwen3_moe", in_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    ],
)
def test_mxfp4_and_fp8_train_as_their_dequantised_weights(train, family_of, tmp_path, family, quantise, options):
    base = family_of(family)
    both = {name: quantise(name, weight) for name, weight in load_file(base / "model.safetensors").items()}
    tensors = {key: each for parts, _ in both.values() for key, each in parts.items()}
    assert len(tensors) > len(both)
    stored = copy_with(base, tmp_path / "stored", tensors, quantization_config=options)
    plain = copy_with(base, tmp_path / "plain", {name: weight for name, (_, weight) in both.items()})
    ours, theirs = (train(ROWS, model=each, adapter__experts=True, train__fast=False) for each in (stored, plain))
    assert tiny.losses_and_norms(ours) == pytest.approx(tiny.losses_and_norms(theirs), rel=1e-5)
    assert any("It is dequantised" in warning for warning in ours["warnings"])
    with pytest.raises(UserError, match="type: lora, or"):
        train(model=stored, adapter__type="qlora")


@pytest.mark.parametrize(
    "options",
    [
        {"quant_method": "awq"},
        {"quant_method": "bitnet"},
        {"bits": 4},
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
    ],
)
def test_other_kinds_are_refused_before_loading(make_config, family_of, tmp_path, options):
    base = copy_with(family_of("llama4"), tmp_path / "base", quantization_config=options)
    with pytest.raises(UserError, match=r"is stored in .* Name the unquantised model"):
        tunecli.check(make_config(model=base), quiet=True)


def test_a_checkpoint_in_4_bits_trains_as_qlora_does(train, model, tmp_path):
    oracle.load_base(model, 4).save_pretrained(tmp_path / "saved")
    tiny.make_tokenizer().save_pretrained(tmp_path / "saved")
    options = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    options |= {"bnb_4bit_compute_dtype": "bfloat16", "llm_int8_skip_modules": ["lm_head"]}  # as published ones have
    stored = copy_with(tmp_path / "saved", tmp_path / "stored", quantization_config=options)
    for method in ("sft", "classify"):
        ours, theirs = train(None, method, model=stored), train(None, method, adapter__type="qlora")
        assert tiny.losses_and_norms(ours) == pytest.approx(tiny.losses_and_norms(theirs), rel=1e-5)
        assert ours["fast_paths"] == theirs["fast_paths"]
    for keys in ({"adapter__type": "full"}, {"adapter__full_modules": ["o_proj"]}):
        with pytest.raises(UserError, match="can't train in full"):
            train(model=stored, **keys)


# The published shapes, with two of their layers.
QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 2}
GPT_OSS_20B = {"num_local_experts": 32, "num_hidden_layers": 2}


@pytest.fixture
def planned(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "free_memory", lambda device: 1000 * GIB)
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")

    def estimate(config, **keys):
        config.save_pretrained(tmp_path / "base")  # and no weights
        config = make_config(ROWS[:1], model=tmp_path / "base", train__precision="bf16", train__batch_size=1, **keys)
        return tunecli.check(config, quiet=True)["memory"]["estimated_bytes"]

    return estimate


def test_the_plan_counts_weights_as_they_are_held(planned):
    shape, in_4_bits = LLAMA_8B | {"num_hidden_layers": 2}, BitsAndBytesConfig(load_in_4bit=True).to_dict()
    stored = planned(LlamaConfig(**shape, quantization_config=in_4_bits))
    assert stored == planned(LlamaConfig(**shape), adapter__type="qlora") < planned(LlamaConfig(**shape)) - GIB / 2
    in_mxfp4 = GptOssConfig(**GPT_OSS_20B, quantization_config={"quant_method": "mxfp4"})
    assert planned(in_mxfp4) == planned(GptOssConfig(**GPT_OSS_20B))
    experts, embeddings = 2 * (2 * 128 * 3 * 2048 * 768), 2 * (2 * 151_936 * 2048)
    frozen = planned(Qwen3MoeConfig(**QWEN3_30B), adapter__type="qlora")
    assert 0 < frozen - experts - embeddings < GIB / 2
    assert planned(Qwen3MoeConfig(**QWEN3_30B), adapter__type="qlora", adapter__experts=True) > frozen + experts


def test_the_plan_counts_a_tower_only_as_far_as_it_is_used(make_config, tmp_path):
    def estimate(base, rows, **keys):
        return tunecli.check(make_config(rows, model=base, **keys), quiet=True)["memory"]["estimated_bytes"]

    small, _ = vision.make("llava", tmp_path / "small")
    tower = json.loads((small / "config.json").read_text())["vision_config"] | {"intermediate_size": 2**20}
    large, rows = copy_with(small, tmp_path / "large", vision_config=tower), vision.rows(tmp_path)
    weights, wide_layer = 4 * 2 * 33 * 2**20, 4 * 2**20  # in fp32; the latter for one patch
    assert estimate(large, ROWS) == estimate(small, ROWS)
    assert (frozen := estimate(large, rows)) - estimate(small, rows) == pytest.approx(weights, rel=0.01)
    keys = {"adapter__vision": "tower", "adapter__rank": 1, "train__batch_size": 1}
    assert estimate(large, rows[:1], **keys) > frozen + 2 * 16 * 2 * wide_layer
