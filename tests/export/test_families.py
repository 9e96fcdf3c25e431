"""Merges of today's families: every tensor and file of the base, under the base's own names."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tunecli
from tests import families, oracle, tiny
from tests.export.helpers import rewrite

IDS = torch.arange(10, 40)[None]
WEIGHTS = "model.safetensors"
LINEAR = tuple(f"{name}.weight" for name in ("q_proj", "qkv_proj", "o_proj", "qkv", "linear"))  # in towers too
COMPANIONS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "LICENSE")


def layout(folder):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in load_file(Path(folder, WEIGHTS)).items()}


def merge(source, folder, capsys, **options):
    result = tunecli.merge_adapter(source, folder, **options)
    assert "whole model has to be loaded" not in capsys.readouterr().err
    return result


def assert_same_logits(merged, expected):
    torch.testing.assert_close(oracle.load_base(merged)(IDS).logits, expected(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "mistral3", "llama4"])  # one of each way to store a wrapper
def test_a_merge_equals_pefts_in_the_layout_of_the_base(tmp_path, capsys, family):
    base = families.make(family, tmp_path / "base")
    shapes = {name: each.ndim for name, each in oracle.load_base(base).named_parameters()}
    stacked = [name for name, ndim in shapes.items() if ndim == 3 and "expert" in name]
    linear = [name.removesuffix(".weight") for name in shapes if name.endswith(LINEAR)]
    options = {"target_parameters": stacked} if stacked else {"use_dora": True}
    adapter = oracle.make_adapter(base, tmp_path / "adapter", target_modules=linear, **options)
    merge(adapter, tmp_path / "merged", capsys, check=False)
    assert layout(tmp_path / "merged") == layout(base)
    expected = oracle.load_tuned(base, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(oracle.load_base(tmp_path / "merged").state_dict(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("family", "kind"), [("gemma4", "qlora"), ("qwen3_5_moe", "full")])
def test_what_a_run_never_loaded_is_kept(train, tmp_path, capsys, family, kind):
    base = families.make(family, tmp_path / "base")
    for name in (*COMPANIONS, "tekken.json", "my-notes.json"):
        (base / name).write_text(json.dumps({"name": name}))
    run = Path(train(tiny.answer_rows(4), model=base, adapter__type=kind, train__learning_rate=0.01)["output"])
    result = merge(run, merged := tmp_path / "merged", capsys)
    assert result["gap"]["kl_divergence"] < 1e-6
    assert result["tuning"]["kept"] == pytest.approx(1, abs=0.01)
    stored = load_file(base / WEIGHTS)
    others = {key: tensor for key, tensor in stored.items() if "language_model" not in key and "lm_head" not in key}
    for folder in (merged, run) if kind == "full" else (merged,):
        assert layout(folder) == layout(base)
        tensors = load_file(folder / WEIGHTS)
        assert [key for key in others if "embed_" not in key and not torch.equal(tensors[key], others[key])] == []
        for name in (*COMPANIONS, "tekken.json", "config.json"):
            assert (folder / name).read_bytes() == (base / name).read_bytes()
        assert not (folder / "my-notes.json").exists()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_experts_keep_the_other_layout_that_a_family_has(tmp_path, capsys, family):
    base = families.make(
        family, tmp_path / "base", **{"text_config": {"moe_intermediate_size": 24}} if "vl" in family else {}
    )
    state = oracle.load_base(base).state_dict()  # stacked, and in Qwen3-VL's published files transposed
    tensors = {name: (each.mT if "vl" in family and ".experts." in name else each) for name, each in state.items()}
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, base / WEIGHTS, {"format": "pt"})
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}
    adapter = oracle.make_adapter(base, tmp_path / "adapter", **options)
    merge(adapter, tmp_path / "merged", capsys, check=False)
    assert layout(tmp_path / "merged") == layout(base)
    assert_same_logits(tmp_path / "merged", oracle.load_tuned(base, adapter))


def test_an_adapter_of_the_text_only_class_merges_into_the_wrapper(tmp_path, capsys):
    base = families.make("qwen3_5", tmp_path / "base")
    rewrite(
        base / WEIGHTS,
        lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items() if "A_log" not in k}),
    )
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    adapted.save_pretrained(tmp_path / "adapter")
    merge(tmp_path / "adapter", tmp_path / "fp32", capsys, check=False)
    assert_same_logits(tmp_path / "fp32", adapted)
    merge(tmp_path / "adapter", tmp_path / "bf16", capsys, check=False, dtype="bf16")
    assert layout(tmp_path / "bf16") == layout(base)  # with the decay rates still in fp32


def test_mxfp4_experts_are_expanded(tmp_path, capsys):
    plain = families.make("gpt_oss", tmp_path / "plain")
    base = shutil.copytree(plain, tmp_path / "base")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors, packed = load_file(plain / WEIGHTS), {}
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors[key].shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
        packed |= {f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{key}_scales": scales}
        expanded = torch.cat([values, -values])[codes.long()] * (scales[..., None] - 127.0).exp2()
        tensors[key] = expanded.flatten(2).mT.contiguous()
    save_file({key: each for key, each in tensors.items() if not key.endswith("_proj")} | packed, base / WEIGHTS)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    rewrite(plain / WEIGHTS, lambda old: old.update({key: each.clone() for key, each in tensors.items()}))

    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    adapter = oracle.make_adapter(plain, tmp_path / "adapter", **options)
    expected = oracle.load_tuned(plain, adapter)
    (path := adapter / "adapter_config.json").write_text(path.read_text().replace(str(plain), str(base)))
    assert merge(adapter, tmp_path / "merged", capsys)["gap"]["kl_divergence"] < 1e-6
    assert layout(tmp_path / "merged") == layout(plain)
    assert json.loads((tmp_path / "merged" / "config.json").read_text()) == config
    assert_same_logits(tmp_path / "merged", expected)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_processors_own_template_follows_training(train, tmp_path, is_changed):
    base, own = tiny.make_model(tmp_path / "base"), "with pictures"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    (template := tmp_path / "template.jinja").write_text("why\n" + tiny.CHATML)
    run = train(tiny.answer_rows(4), model=base, model__chat_template=template if is_changed else None)["output"]
    tunecli.merge_adapter(run, tmp_path / "merged", check=False, quiet=True)
    for folder in (Path(run), tmp_path / "merged"):
        written = json.loads((folder / "chat_template.json").read_text())["chat_template"]
        assert written == (template.read_text() if is_changed else own)
