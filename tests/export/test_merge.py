import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tunecli
from tests import oracle, tiny
from tests.export.helpers import contents, rewrite
from tunecli.export import check
from tunecli.models import stored

IDS = torch.arange(10, 40)[None]


def assert_same_logits(merged, unmerged):
    torch.testing.assert_close(oracle.load_base(merged).eval()(IDS).logits, unmerged(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"lora_alpha": 37}),
        ("llama", {"use_rslora": True}),
        ("llama", {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 20}}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}),
        ("qwen2", {"use_dora": True}),
        ("gpt2", {}),
        ("gpt2", {"use_dora": True}),
        ("gemma2", {"target_modules": ["q_proj", "lm_head"]}),
        ("gemma2", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("mixtral", {}),
    ],
)
def test_merged_logits_equal_unmerged_ones(model_of, tmp_path, architecture, options):
    base = model_of(architecture)
    adapter = oracle.make_adapter(base, tmp_path / "adapter", **options)
    tunecli.merge_adapter(adapter, tmp_path / "merged", quiet=True)
    assert_same_logits(tmp_path / "merged", oracle.load_tuned(base, adapter))


@pytest.mark.parametrize(
    ("architecture", "kind", "bits"),
    [("llama", "qlora", 4), ("llama", "qlora", 8), ("qwen2", "qdora", 4), ("gpt2", "qdora", 8)],
)
def test_a_quantised_run_merges_into_the_weights_that_it_was_trained_on(
    train, model_of, tmp_path, architecture, kind, bits
):
    base = model_of(architecture)
    run = train(model=base, adapter__type=kind, adapter__bits=bits, train__learning_rate=0.01)
    result = tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)
    assert_same_logits(tmp_path / "merged", oracle.load_tuned(base, run["output"], bits))
    assert result["gap"]["kl_divergence"] < 1e-6


def test_the_dtype_is_stored_and_its_rounding_is_reported(train, tmp_path):
    result = tunecli.merge_adapter(train()["output"], tmp_path / "merged", dtype="bf16", quiet=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    assert 1e-7 < result["gap"]["kl_divergence"] < 1e-2


def test_the_output_alone_gives_the_trained_prompt_and_stops(train, tmp_path):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None, eos_token="<|endoftext|>"))
    template = tmp_path / "template.jinja"
    template.write_text(
        tiny.CHATML.replace("\n{{ message['content']", ":\n{{ message['content']").replace("t\n{", "t:\n{")
    )
    rows = [{"prompt": row["prompt"], "completion": "yes"} for row in tiny.answer_rows(8)]
    run = train(rows, model=base, model__chat_template=template, train__epochs=20, train__learning_rate=0.01)
    template.unlink()
    tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)
    assert AutoConfig.from_pretrained(tmp_path / "merged").eos_token_id == [2, 0]  # end of turn, then EOS
    for folder in (run["output"], tmp_path / "merged"):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        if folder == run["output"]:  # transformers looks for an adapter's generation config beside its base
            model.generation_config = GenerationConfig.from_pretrained(folder)
        turns = [{"role": "user", "content": rows[0]["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith("assistant:\nyes<|im_end|>")


def test_a_folder_with_files_in_it_is_left_alone(train, tmp_path):
    (tmp_path / "merged").mkdir()
    (tmp_path / "merged" / "notes.txt").write_text("mine")
    with pytest.raises(tunecli.UserError, match="merged"):
        tunecli.merge_adapter(train()["output"], tmp_path / "merged")
    assert [path.name for path in (tmp_path / "merged").iterdir()] == ["notes.txt"]


def test_overwrite_replaces_only_an_earlier_merge(model, tmp_path, monkeypatch):
    first = oracle.make_adapter(model, tmp_path / "first")
    second = oracle.make_adapter(model, tmp_path / "second", lora_alpha=20)
    output = tmp_path / "deep" / "merged"
    with monkeypatch.context() as patch:
        patch.setattr(stored, "SHARD_BYTES", 100_000)
        tunecli.merge_adapter(first, output, quiet=True)
    (output / "notes.txt").write_text("mine")
    with pytest.raises(tunecli.UserError, match="--overwrite"):
        tunecli.merge_adapter(second, output)
    assert_same_logits(output, oracle.load_tuned(model, first))

    tunecli.merge_adapter(second, output, overwrite=True, quiet=True)
    assert_same_logits(output, oracle.load_tuned(model, second))
    assert [path.name for path in output.glob("model*")] == ["model.safetensors"]
    assert (output / "notes.txt").read_text() == "mine"

    on_top = oracle.make_adapter(output, tmp_path / "third")
    for target, complaint in [(output, "reads from"), (on_top, "reads from"), (first, "didn't write")]:
        before = contents(tmp_path)
        with pytest.raises(tunecli.UserError, match=complaint):
            tunecli.merge_adapter(on_top, target, overwrite=True)
        assert contents(tmp_path) == before


def test_a_large_gap_fails_and_changes_nothing(tmp_path):
    base = tiny.make_model(tmp_path / "base", "gpt2", initializer_range=0.3)
    # Layer norms take this offset out again, but in bf16 it swamps the positions.
    rewrite(base / "model.safetensors", lambda tensors: tensors["transformer.wpe.weight"].add_(300))
    adapter = oracle.make_adapter(base, tmp_path / "adapter")
    tunecli.merge_adapter(adapter, tmp_path / "earlier", quiet=True)
    before = contents(tmp_path)
    for output in ("earlier", "new/merged"):
        with pytest.raises(tunecli.TunecliError, match=r"KL divergence.*--dtype fp32") as failure:
            tunecli.merge_adapter(adapter, tmp_path / output, dtype="bf16", overwrite=True, quiet=True)
        assert failure.value.exit_status == 1
        assert contents(tmp_path) == before


@pytest.mark.parametrize(("value", "complaint"), [(float("nan"), "not finite"), (1e9, "too large for fp16")])
def test_weights_that_cannot_be_stored_fail_and_leave_nothing(model, tmp_path, value, complaint):
    adapter = oracle.make_adapter(model, tmp_path / "adapter")
    rewrite(adapter / "adapter_model.safetensors", lambda tensors: tensors[max(tensors)].fill_(value))
    with pytest.raises(tunecli.TunecliError, match=complaint):
        tunecli.merge_adapter(adapter, tmp_path / "merged", dtype="fp16", check=False, quiet=True)
    assert list(tmp_path.iterdir()) == [adapter]


def test_without_the_memory_the_check_is_skipped_and_said_to_be(model, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "free_memory", lambda device: 1000)
    adapter = oracle.make_adapter(model, tmp_path / "adapter")
    result = tunecli.merge_adapter(adapter, tmp_path / "merged", quiet=True)
    assert result["gap"] is None
    assert "not checked" in result["warnings"][0]
    assert_same_logits(tmp_path / "merged", oracle.load_tuned(model, adapter))


def test_a_fully_tuned_run_needs_no_base(train, tmp_path):
    run = train(model=tiny.make_model(tmp_path / "base"), adapter__type="full")["output"]
    shutil.rmtree(tmp_path / "base")
    tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)
    assert_same_logits(tmp_path / "merged", oracle.load_tuned(run))


@pytest.mark.parametrize("write", [tunecli.merge_adapter, tunecli.export_model])
def test_a_changed_base_is_refused_unless_it_is_allowed(train, tmp_path, write):
    run = train(model=tiny.make_model(tmp_path / "base"))["output"]
    rewrite(tmp_path / "base" / "model.safetensors", lambda tensors: tensors["lm_head.weight"].mul_(2))
    with pytest.raises(tunecli.UserError, match="--allow-changed-base"):
        write(run, tmp_path / "written", quiet=True)
    assert write(run, tmp_path / "written", allow_changed_base=True, quiet=True)["tuning"]["kept"] == pytest.approx(
        1, 0.1
    )
