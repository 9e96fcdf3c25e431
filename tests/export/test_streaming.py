"""The streaming merge against peft's own, and what it hands back to peft."""

import json
import re
import subprocess
import sys

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tunecli
from tests import oracle, tiny
from tests.export.helpers import rewrite
from tunecli.config.schema import ModelSettings
from tunecli.export import streaming
from tunecli.export.source import Source
from tunecli.kernels.weights import dense_weight
from tunecli.models import stored
from tunecli.models.weights import load_weights
from tunecli.tasks.loading import open_model

IDS = torch.tensor([[*range(10, 30), 3, 5]])
SIZE = len(tiny.make_tokenizer())
IN_MEMORY = "whole model has to be loaded"


def adapt(base, folder, config, *, grow=0, saves_embeddings=False, **saving):
    """An adapter by peft alone, with every trained tensor moved. Returns the model that was saved."""
    torch.manual_seed(1)
    model = oracle.load_base(base)
    model.resize_token_embeddings(model.config.vocab_size + grow, mean_resizing=False)
    model = get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=saves_embeddings, **saving)
    return model


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)


def merge(tmp_path, adapted, capsys):
    """Returns the merged model, which must behave like the adapted one, and what the user was told."""
    result = tunecli.merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    merged, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, rtol=1e-4, atol=1e-4)
    assert result["gap"]["kl_divergence"] < 1e-5
    return merged, capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (
            "qwen3",
            {"use_rslora": True, "use_dora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 9}},
        ),
        ("gpt2", {"use_dora": True, "bias": "all"}),
        ("qwen2", {"bias": "lora_only"}),
        ("mixtral", {}),
        ("phi", {"lora_bias": True, "modules_to_save": ["lm_head", "final_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [5, 3], "lm_head": [7]}}),
    ],
)
def test_shards_equal_pefts_merge(model_of, tmp_path, capsys, monkeypatch, architecture, options):
    monkeypatch.setattr(stored, "SHARD_BYTES", 100_000)
    adapted = adapt(model_of(architecture), tmp_path / "adapter", lora(**options))
    merged, said = merge(tmp_path, adapted, capsys)
    assert IN_MEMORY not in said
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 2
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "saving", "stays_tied"),
    [
        ({}, {}, True),
        ({}, {"grow": 8, "saves_embeddings": True}, True),
        ({"trainable_token_indices": [5, 3]}, {}, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}, True),
        ({"modules_to_save": ["embed_tokens"]}, {}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, {"grow": 8}, False),
        ({"target_modules": ["embed_tokens"]}, {"grow": 8, "saves_embeddings": True}, False),
        ({"target_modules": ["lm_head"]}, {}, False),
    ],
)
def test_a_head_stays_tied_only_if_it_still_equals_the_embeddings(tmp_path, capsys, options, saving, stays_tied):
    base = tiny.make_model(tmp_path / "base", tie_word_embeddings=True)
    merged, said = merge(tmp_path, adapt(base, tmp_path / "adapter", lora(**options), **saving), capsys)
    assert IN_MEMORY not in said
    assert merged.config.tie_word_embeddings == stays_tied
    assert ("lm_head.weight" in load_file(tmp_path / "merged" / "model.safetensors")) != stays_tied


def test_trained_tokens_go_on_top_of_saved_embeddings(tmp_path):
    base, config = (
        tiny.make_model(tmp_path / "base", tie_word_embeddings=True),
        lora(trainable_token_indices=[SIZE + 7]),
    )
    adapted = adapt(base, tmp_path / "adapter", config, grow=8, saves_embeddings=True)
    # Unchecked, because peft's strict loading rejects the copy of the rows that it saves for a tied head.
    tunecli.merge_adapter(tmp_path / "adapter", tmp_path / "merged", check=False, quiet=True)
    torch.testing.assert_close(
        oracle.load_base(tmp_path / "merged")(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("is_tied", [True, False])
def test_added_tokens_stream(train, tmp_path, capsys, is_tied):
    base = tiny.make_model(tmp_path / "base", tie_word_embeddings=is_tied)
    rows = [{"prompt": f"why <new> {index}", "completion": "<new> yes"} for index in range(8)]
    run = train(rows, model=base, model__add_tokens=["<new>"], train__learning_rate=0.01)
    result = tunecli.merge_adapter(run["output"], tmp_path / "merged")
    assert IN_MEMORY not in capsys.readouterr().err
    assert result["gap"]["kl_divergence"] < 1e-5
    saved = [rows for name, rows in oracle.saved_tensors(run["output"]).items() if "embed_tokens" in name]
    embeddings = oracle.load_base(tmp_path / "merged").get_input_embeddings().weight
    assert torch.equal(embeddings, torch.cat([oracle.load_base(base).get_input_embeddings().weight, *saved]))


def test_a_sharded_backbone_without_its_prefix_streams(model_of, tmp_path, capsys):
    oracle.load_base(model_of("gpt2")).transformer.save_pretrained(tmp_path / "base", max_shard_size="100KB")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    assert IN_MEMORY not in merge(tmp_path, adapt(tmp_path / "base", tmp_path / "adapter", lora()), capsys)[1]


@pytest.mark.parametrize(("architecture", "bits"), [("llama", 4), ("gpt2", 4), ("phi", 8), ("mamba", 4)])
def test_weights_are_rounded_to_the_bit_as_loading_rounds_them(model_of, architecture, bits):
    base = open_model(ModelSettings(name=str(model_of(architecture))))
    streamed = streaming.StreamedModel(Source(base, None, bits, torch.bfloat16))
    expected = oracle.load_base(model_of(architecture)).state_dict()
    for name, module in load_weights(base, torch.bfloat16, torch.device("cpu"), bits).named_modules():
        if type(module).__module__.startswith("bitsandbytes"):
            weight = dense_weight(module, torch.float32)
            expected[f"{name}.weight"] = weight.T if architecture == "gpt2" else weight
    assert [name for name in streamed.shapes if not torch.equal(streamed.read(name), expected[name])] == []


@pytest.mark.parametrize(
    ("architecture", "config", "saving", "reason"),
    [
        ("llama", lora(), {"safe_serialization": False}, "no adapter_model.safetensors"),
        ("llama", lora(init_lora_weights="pissa"), {}, "changes its base"),
        ("llama", IA3Config(), {}, "IA3"),
    ],
)
def test_what_cannot_stream_is_merged_in_memory(model_of, tmp_path, capsys, architecture, config, saving, reason):
    adapted = adapt(model_of(architecture), tmp_path / "adapter", config, **saving)
    assert re.search(f"{IN_MEMORY}.*{reason}", merge(tmp_path, adapted, capsys)[1])


@pytest.mark.parametrize("form", ["pickled", "quantised"])
def test_so_is_a_base_in_another_form(tmp_path, capsys, form):
    base = tiny.make_model(tmp_path / "plain")
    if form == "pickled":
        torch.save(oracle.load_base(base).state_dict(), base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    else:
        oracle.load_base(base, 4).save_pretrained(base := tmp_path / "quantised")
        tiny.make_tokenizer().save_pretrained(base)
    torch.manual_seed(1)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.train()  # or bitsandbytes would compute in bf16 on some CPUs
    assert IN_MEMORY in merge(tmp_path, adapted, capsys)[1]
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())


def test_an_adapter_without_weights_to_fold_in_is_refused(model, tmp_path):
    adapt(model, tmp_path / "adapter", PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(tunecli.UserError, match="can't be merged"):
        tunecli.merge_adapter(tmp_path / "adapter", tmp_path / "merged", quiet=True)


@pytest.mark.parametrize(
    ("damage", "detail"),
    [
        (lambda tensors: tensors.pop(min(tensors)), "it has no"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "no place for stray"),
        (lambda tensors: tensors.update({min(tensors): torch.ones(4, 1)}), "the model needs"),
    ],
)
def test_every_adapter_tensor_is_accounted_for(model, tmp_path, damage, detail):
    adapter = oracle.make_adapter(model, tmp_path / "adapter")
    rewrite(adapter / "adapter_model.safetensors", damage)
    with pytest.raises(tunecli.UserError, match=f"doesn't fit.*{detail}"):
        tunecli.merge_adapter(adapter, tmp_path / "merged", check=False, quiet=True)
    assert list(tmp_path.iterdir()) == [adapter]


_MEASURE = """
import sys, torch, tunecli
from tunecli.models import stored
from tunecli.models.devices import peak_memory
stored.SHARD_BYTES = 2**23
for adapter in sys.argv[1:]:
    tunecli.merge_adapter(adapter, adapter + "-merged", check=False, quiet=True)
    print(peak_memory(torch.device("cpu")))
"""


@pytest.mark.slow
def test_peak_memory_follows_the_shard_and_not_the_model(model, tmp_path):
    large = tiny.make_model(tmp_path / "large", hidden_size=512, intermediate_size=1024, num_hidden_layers=24)
    adapters = [oracle.make_adapter(base, tmp_path / f"on-{base.name}") for base in (model, large)]
    printed = subprocess.run([sys.executable, "-c", _MEASURE, *adapters], capture_output=True, text=True, check=True)
    before, after = map(int, printed.stdout.split())
    assert after - before < (large / "model.safetensors").stat().st_size / 3
