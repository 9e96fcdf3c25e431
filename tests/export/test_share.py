"""A small update survives being stored, and each command says how much of it did."""

import json
import os
import shutil
import signal

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import tunecli
from tests import oracle, tiny
from tests.export.helpers import needs_llama_cpp, rewrite
from tunecli.cli.app import app
from tunecli.export import check, deltas, streaming
from tunecli.models import stored

PAIRS = tiny.pair_rows(8)
WEIGHTS = "model.safetensors"


def in_bf16(folder, architecture="llama", **settings):
    oracle.load_base(tiny.make_model(folder, architecture, **settings)).bfloat16().save_pretrained(folder)
    return folder


def small_adapter(base, folder, size, **options):
    adapter = oracle.make_adapter(base, folder, **options)
    rewrite(adapter / "adapter_model.safetensors", lambda t: [t[name].mul_(size) for name in t if "lora_B" in name])
    return adapter


def along(update, actual):
    return ((update * actual).sum() / update.square().sum()).item()


def margin(model, tokenizer):
    def total(side):
        return sum(oracle.answer_logprobs(model, tokenizer, row["prompt"], row[side]).sum().item() for row in PAIRS)

    return total("chosen") - total("rejected")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return in_bf16(tmp_path_factory.mktemp("bf16"), initializer_range=0.02)


@pytest.fixture
def dpo(train, base):
    """A run whose update is mostly under half a step of bf16."""

    def run(**keys):
        return train(PAIRS, "dpo", **{"model": base, "train__learning_rate": 2e-5, "train__epochs": 3} | keys)["output"]

    return run


def margin_kept(base, run, merged):
    tokenizer = AutoTokenizer.from_pretrained(base)
    before, tuned, written = (
        margin(model, tokenizer)
        for model in (oracle.load_base(base), oracle.load_tuned(base, run), oracle.load_base(merged))
    )
    return (written - before) / (tuned - before)


def test_a_dpo_run_keeps_its_margin_in_bf16_and_in_the_same_bytes_each_time(dpo, base, tmp_path):
    run = dpo()
    result = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)
    assert margin_kept(base, run, tmp_path / "merged") == pytest.approx(1, abs=0.1)
    assert result["tuning"]["kept"] == pytest.approx(1, abs=0.1)
    assert (result["tuning"]["measured_on"], result["warnings"]) == ("training rows", [])
    assert (tmp_path / "merged" / WEIGHTS).stat().st_size == (base / WEIGHTS).stat().st_size
    tunecli.merge_adapter(run, tmp_path / "again", check=False, quiet=True)
    assert (tmp_path / "again" / WEIGHTS).read_bytes() == (tmp_path / "merged" / WEIGHTS).read_bytes()


@pytest.mark.parametrize("free", [10**12, 400_000], ids=["in fp32", "as stored"])
def test_the_check_exposes_rounding_to_nearest(dpo, base, tmp_path, monkeypatch, free):
    monkeypatch.setattr(streaming, "rounded", lambda name, tensor, dtype, changed: tensor.to(dtype))
    monkeypatch.setattr(check, "free_memory", lambda device: free)
    run = dpo(adapter__full_modules=["norm"], train__learning_rate=5e-6)
    result = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)
    assert (kept := margin_kept(base, run, tmp_path / "merged")) < 0.6
    assert result["tuning"]["kept"] == pytest.approx(kept, abs=0.1)
    (warning,) = result["warnings"]
    assert f"Only {result['tuning']['kept']:.0%} of the tuning" in warning
    assert "--dtype fp32" in warning


@pytest.mark.parametrize(
    ("architecture", "dtype", "options"),
    [("llama", None, {}), ("llama", "fp16", {}), ("llama", None, {"use_dora": True}), ("mixtral", None, {})],
)
def test_a_small_update_keeps_its_size_in_the_weights(tmp_path, architecture, dtype, options):
    base = in_bf16(tmp_path / "base", architecture, hidden_size=256, head_dim=64)
    adapter = small_adapter(base, tmp_path / "adapter", 2e-3, target_modules=["q_proj", "o_proj"], **options)
    if options:  # DoRA's magnitudes, as small a change as the rest
        norms = {name: tensor.float().norm(dim=-1) for name, tensor in load_file(base / WEIGHTS).items()}
        rewrite(
            adapter / "adapter_model.safetensors",
            lambda t: [t[key].copy_(norms[key[17:-21] + "weight"]) for key in t if "magnitude" in key],
        )
    tunecli.merge_adapter(adapter, tmp_path / "merged", dtype=dtype, check=False, quiet=True)
    exact = oracle.load_tuned(base, adapter).merge_and_unload()
    start, tuned, written = (
        torch.nn.utils.parameters_to_vector(model.parameters()).double()
        for model in (oracle.load_base(base), exact, oracle.load_base(tmp_path / "merged"))
    )
    assert along(tuned - start, written - start) == pytest.approx(1, abs=0.05)
    nearest = start.to(torch.float16 if dtype else torch.bfloat16)
    assert torch.equal(written[tuned == start], nearest[tuned == start].double())


def test_what_was_not_trained_rounds_to_nearest(train, model, tmp_path):
    rows = [{"prompt": f"why {index}", "completion": "<new> yes"} for index in range(4)]
    run = train(rows, model__add_tokens=["<new>"], adapter__targets=["q_proj"])["output"]
    tunecli.merge_adapter(run, tmp_path / "merged", dtype="bf16", check=False, quiet=True)
    written = load_file(tmp_path / "merged" / WEIGHTS)
    for name, tensor in load_file(model / WEIGHTS).items():
        assert torch.equal(written[name][: len(tensor)], tensor.bfloat16()) != ("q_proj" in name), name


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({"adapter__type": "full", "train__learning_rate": 3e-6}, "bf16"),
        ({"adapter__type": "qlora", "train__precision": "bf16"}, None),
    ],
    ids=["full", "qlora"],
)
def test_so_do_other_kinds_of_run(dpo, tmp_path, keys, dtype):
    run = dpo(**keys)
    result = tunecli.merge_adapter(run, tmp_path / "merged", dtype=dtype, quiet=True)
    tunecli.merge_adapter(run, tmp_path / "exact", dtype="fp32", check=False, quiet=True)
    still = dpo(**keys | {"train__learning_rate": 0})
    assert tunecli.merge_adapter(still, tmp_path / "start", dtype="fp32", quiet=True)["tuning"] is None
    tokenizer = AutoTokenizer.from_pretrained(run)
    start, exact, written = (margin(oracle.load_base(tmp_path / n), tokenizer) for n in ("start", "exact", "merged"))
    assert [(written - start) / (exact - start), result["tuning"]["kept"]] == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("quant", ["f16", "q8_0", "q4_0", pytest.param("q4_k_m", marks=needs_llama_cpp)])
def test_a_small_update_keeps_its_size_in_gguf(tmp_path, quant):
    base = in_bf16(tmp_path / "base", hidden_size=256, intermediate_size=4096, num_hidden_layers=1)
    adapter = small_adapter(base, tmp_path / "adapter", {"f16": 1e-3, "q8_0": 2e-3}.get(quant, 1e-2))

    def weights(source):
        tunecli.export_model(source, path := tmp_path / f"{source.name}.gguf", quant=quant, check=False, quiet=True)
        stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
        entries = [stored[f"blk.0.ffn_{part}.weight"] for part in ("gate", "up")]
        return torch.cat([torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in entries])

    mlp = oracle.load_tuned(base, adapter).base_model.model.model.layers[0].mlp
    update = torch.cat([layer.get_delta_weight("default") for layer in (mlp.gate_proj, mlp.up_proj)])
    assert along(update, weights(adapter) - weights(base)) == pytest.approx(1, abs=0.07)


def test_gguf_is_measured_from_its_file_and_noise_is_not_taken_for_tuning(dpo, base, tmp_path, monkeypatch):
    run = dpo(train__learning_rate=5e-6)
    monkeypatch.setenv("PATH", "")  # without llama.cpp
    fine = tunecli.export_model(run, tmp_path / "f16.gguf", quiet=True)
    written = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="f16.gguf", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(base)
    before, after = (margin(oracle.load_tuned(base, adapter), tokenizer) for adapter in (None, run))
    kept = (margin(written, tokenizer) - before) / (after - before)
    assert [kept, fine["tuning"]["kept"]] == pytest.approx([1, 1], abs=0.05)
    assert fine["warnings"] == []

    coarse = tunecli.export_model(run, tmp_path / "q4_0.gguf", quant="q4_0", quiet=True)
    assert coarse["tuning"]["kept"] is None
    assert coarse["tuning"]["error"] > 10
    assert "--quant q8_0" in coarse["warnings"][0]
    assert sorted(path.name for path in tmp_path.glob("*.gguf")) == ["f16.gguf", "q4_0.gguf"]


@pytest.mark.parametrize(("architecture", "method"), [("bert", "classify"), ("sentences", "embed")])
def test_classifiers_and_embedding_models_are_measured(train, model_of, tmp_path, monkeypatch, architecture, method):
    run = train(None, method, model=model_of(architecture), train__learning_rate=0.003, train__epochs=8)["output"]
    whole = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)["tuning"]
    assert (whole["kept"], whole["measured_on"]) == (pytest.approx(1, abs=1e-3), "training rows")
    monkeypatch.setattr(deltas.LowRank, "__call__", lambda *_: None)  # a merge that loses the adapter's layers
    monkeypatch.setattr("tunecli.export.merge.LARGE_GAP", 10)
    assert tunecli.merge_adapter(run, tmp_path / "broken", quiet=True)["tuning"]["kept"] < 0.9


def test_without_its_rows_a_run_is_measured_on_samples_and_without_its_base_it_says_so(train, tmp_path):
    run = train(model=tiny.make_model(tmp_path / "base"), adapter__type="full")["output"]
    (tmp_path / "rows-0.jsonl").unlink()
    assert tunecli.merge_adapter(run, tmp_path / "first", quiet=True)["tuning"]["measured_on"] == "samples"
    shutil.rmtree(tmp_path / "base")
    result = tunecli.merge_adapter(run, tmp_path / "second", quiet=True)
    assert result["tuning"] is None
    assert "the base is gone" in result["warnings"][0]


def test_the_share_is_on_the_screen_and_the_merge_describes_itself(dpo, tmp_path):
    run = dpo(train__learning_rate=1e-3, data__system="a cat")
    for command in ("merge-adapter", "export --format gguf"):
        result = CliRunner().invoke(app, [*command.split(), run, "--output", str(tmp_path / command.split()[0])])
        assert "It keeps 100% of the tuning, measured against the base on training rows." in result.stdout
    description = json.loads((tmp_path / "merge-adapter" / "tunecli-merge.json").read_text())["description"]
    assert description["system"] == "a cat"


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_hangup_leaves_nothing_behind(model, tmp_path, monkeypatch):
    adapter = oracle.make_adapter(model, tmp_path / "adapter")
    monkeypatch.setattr(stored, "save_file", lambda *_, **__: os.kill(os.getpid(), signal.SIGHUP))
    earlier = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("SIGHUP would have ended the process on the spot"))
    try:
        result = CliRunner().invoke(app, ["merge-adapter", str(adapter), "--output", str(tmp_path / "merged")])
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert result.exit_code == 128 + signal.SIGHUP
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_merged_folder_exports_as_its_run_does(dpo, tmp_path):
    run = dpo(train__learning_rate=5e-6, data__system="a cat")
    tunecli.merge_adapter(run, tmp_path / "merged", dtype="fp32", check=False, quiet=True)
    result = tunecli.export_model(tmp_path / "merged", tmp_path / "model.gguf", quiet=True)
    assert (result["system"], result["tuning"]["kept"]) == ("a cat", pytest.approx(1, abs=0.1))
