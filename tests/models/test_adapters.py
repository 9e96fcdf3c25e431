import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import tunecli
from tests import oracle, tiny
from tunecli import UserError


def test_a_misspelt_target_is_named_with_the_models_modules(make_config):
    config = make_config(adapter__targets=["q_proj", "v_porj"])
    with pytest.raises(UserError, match=r"'v_porj'.*Did you mean 'v_proj'.*q_proj, k_proj, v_proj, o_proj"):
        tunecli.train(config)
    assert not Path(config["output"]).exists()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_dora_on_a_half_precision_base_trains_in_fp32(train, model, tmp_path, stored):
    oracle.load_base(model).to(stored).save_pretrained(tmp_path / "half")
    tiny.make_tokenizer().save_pretrained(tmp_path / "half")
    keys = {"model": tmp_path / "half", "adapter__type": "dora", "train__precision": "bf16"}
    start, end = (oracle.saved_tensors(train(train__learning_rate=rate, **keys)["output"]) for rate in (0, 1e-4))
    assert {tensor.dtype for tensor in end.values()} == {torch.float32}
    # A step this small would round away in bf16.
    assert all(0 < (end[name] - start[name]).abs().max() < 1e-3 for name in end if "magnitude" in name)


@pytest.mark.parametrize("fast", [True, False])
def test_dora_on_an_all_zero_row_stays_finite(train, model, tmp_path, fast):
    pruned = oracle.load_base(model)
    pruned.model.layers[0].mlp.up_proj.weight.data[3] = 0
    pruned.save_pretrained(tmp_path / "pruned")
    tiny.make_tokenizer().save_pretrained(tmp_path / "pruned")
    run = train(model=tmp_path / "pruned", adapter__type="dora", train__fast=fast)
    plain_lora = train(model=tmp_path / "pruned")
    assert tiny.step_lines(run)[0]["loss"] == pytest.approx(tiny.step_lines(plain_lora)[0]["loss"], rel=1e-5)
    tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)
    for tuned in (oracle.load_base(tmp_path / "merged"), PeftModel.from_pretrained(pruned, run["output"])):
        assert tuned(input_ids=torch.tensor([[5, 6, 7]])).logits.isfinite().all()


def test_an_adapter_with_a_renamed_key_is_refused(train, model, tmp_path):
    adapter = oracle.make_adapter(model, tmp_path / "adapter")
    tensors = load_file(adapter / "adapter_model.safetensors")
    name = next(iter(tensors))
    tensors[name.replace("layers", "blocks")] = tensors.pop(name)
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match="doesn't fit"):
        train(adapter__from=adapter)
    with pytest.raises(UserError, match="doesn't fit"):
        tunecli.merge_adapter(adapter, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("shape", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_base_is_refused(train, tmp_path, shape):
    adapter = oracle.make_adapter(tiny.make_model(tmp_path / "other", **shape), tmp_path / "adapter")
    with pytest.raises(UserError, match="another base"):
        train(adapter__from=adapter)


def test_a_continued_adapter_brings_its_shape(train):
    first = train(adapter={"type": "qdora", "bits": 8, "rank": 3, "alpha": 5, "targets": ["q_proj"]})
    second = train(adapter__from=first["output"], train__learning_rate=0)
    assert "type: qdora\n  rank: 3\n  alpha: 5.0" in Path(second["output"], "config.yaml").read_text()
    torch.testing.assert_close(oracle.saved_tensors(second["output"]), oracle.saved_tensors(first["output"]))
    with pytest.raises(UserError, match=r"adapter.rank is 7, but .* has 3"):
        train(adapter__from=first["output"], adapter__rank=7)


@pytest.mark.parametrize("kind", ["lora", "qdora"])
def test_mamba_trains_with_the_default_targets(train, model_of, kind):
    run = train(model=model_of("mamba"), adapter__type=kind)
    assert all(tensor.any() for tensor in oracle.saved_tensors(run["output"]).values())
    assert json.loads(Path(run["output"], "adapter_config.json").read_text())["target_modules"]
