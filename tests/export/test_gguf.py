"""GGUF files of tiny models, in the real llama.cpp where it is installed."""

import json
import random
import re
from pathlib import Path

import gguf
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.models.qwen3_5 import tokenization_qwen3_5
from typer.testing import CliRunner

from tests import families, oracle, tiny
from tests.export import helpers
from tests.export.helpers import contents, needs_llama_cpp
from tunecli import TunecliError, UserError
from tunecli.cli.app import app
from tunecli.commands.export import export_model

TEXT = "The cat's 12345 dogs WE'LL see 7890, camelCase.\n\n  why? (no)\tGrüße 你好 a  big 🙂"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 2.0, 3.0, 4.0],
    "long_factor": [9.0] * 4,
    "rope_theta": 500.0,
}
ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}


def export(source, path, **options):
    return export_model(source, path, quiet=True, **options)


def trained_bpe(splitter, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Trained without splitting, so that merges cross every border and a wrong splitter shows.
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT, "12345 7890"], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitter)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=tiny.CHATML)


def split_by(pattern):
    return [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]


def sentencepiece(scheme, template):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([" ".join(tiny.WORDS)] * 2, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    # Sorted, so that ids say nothing about the order of merges.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(learnt["vocab"])]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, learnt["merges"])), byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **names)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "vocab_size": 416}),
        ("llama", {"rope_parameters": LLAMA_3 | ORIGINAL}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | ORIGINAL}),
        ("gemma", tiny.ARCHITECTURES["llama"]),
        ("gemma2", {"query_pre_attn_scalar": 4}),
        ("phi", {}),
    ],
)
def test_llama_cpp_scores_text_as_base_plus_adapter_does(tmp_path, architecture, settings):
    base = tiny.make_model(tmp_path / "base", architecture, initializer_range=0.2, **settings)
    adapter = oracle.make_adapter(base, tmp_path / "adapter")
    assert export(adapter, tmp_path / "model.gguf")["warnings"] == []
    assert_same_perplexity(base, adapter, tmp_path / "model.gguf")


def assert_same_perplexity(base, adapter, model, *options):
    (path := model.with_name("text")).write_text(text := tiny.sentence(random.Random(0), 3000, 3000))
    ids = torch.tensor(AutoTokenizer.from_pretrained(base).encode(text))
    expected = helpers.own_perplexity(oracle.load_tuned(base, adapter), ids, 64)
    assert helpers.perplexity(model, path, 64, 40, *options) == pytest.approx(expected, rel=0.01)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {"text_config": {"query_pre_attn_scalar": 4, "rope_parameters": ROPES}}),
        ("gemma4", {}),
        ("gemma4_moe", {}),
        ("qwen3_5", {"text_config": HEADS}),
        ("qwen3_5_moe", {}),
        ("phi3", {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.5, "max_position_embeddings": 8192}),
    ],
)
def test_todays_families_score_alike_merged_or_with_lora(tmp_path, family, settings):
    base = families.make(family, tmp_path / "base", **settings)
    layers = (name for name, each in oracle.load_base(base).named_modules() if isinstance(each, torch.nn.Linear))
    targets = [
        name for name in layers if re.match(r"model\.(language_model|layers)(?!.*(router|per_layer_model))", name)
    ]
    patterns = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"o_proj": 9}}
    adapter = oracle.make_adapter(base, tmp_path / "adapter", target_modules=targets, use_rslora=True, **patterns)
    for source, name, format in [(adapter, "merged", "gguf"), (base, "base", "gguf"), (adapter, "lora", "gguf-lora")]:
        is_checked = name == "merged" and family in ("gemma3", "qwen3_5")  # their values are converted back for it
        result = export(source, tmp_path / f"{name}.gguf", format=format, check=is_checked)
        assert result["warnings"] == []
        assert not is_checked or result["gap"]["kl_divergence"] < 1e-4
    assert_same_perplexity(base, adapter, tmp_path / "merged.gguf")
    assert_same_perplexity(base, adapter, tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf")


@needs_llama_cpp
def test_a_lora_on_the_embeddings_and_the_head(model, tmp_path):
    adapter = oracle.make_adapter(model, tmp_path / "adapter", target_modules=["embed_tokens", "lm_head"])
    path = adapter / "adapter_model.safetensors"
    helpers.rewrite(path, lambda tensors: [each.normal_(std=0.15) for each in tensors.values()])
    export(model, tmp_path / "base.gguf")
    assert export(adapter, tmp_path / "lora.gguf", format="gguf-lora")["gap"]["kl_divergence"] < 1e-8
    assert_same_perplexity(model, adapter, tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf")


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llava", {"use_dora": True}, "DoRA"),
        ("llava", {"modules_to_save": ["multi_modal_projector"]}, "trained in full"),
        ("llava", {"target_modules": ["fc1"]}, "outside the language model"),
        ("llava", {"trainable_token_indices": [3]}, "added tokens"),
        ("gemma3", {"target_modules": ["lm_head"]}, "tied"),
        ("gemma4", {"target_modules": ["per_layer_model_projection"]}, "per_layer_model_projection"),
        ("qwen3_5_moe", {"target_parameters": ["experts.down_proj"]}, "stacked experts"),
    ],
)
def test_what_a_lora_file_cannot_hold_is_refused(tmp_path, family, options, reason):
    base = families.make(family, tmp_path / "base")
    adapter = oracle.make_adapter(base, tmp_path / "adapter", **{"target_modules": r".*language.*o_proj"} | options)
    with pytest.raises(UserError, match=f"{reason}.*--format gguf, which merges"):
        export(adapter, tmp_path / "lora.gguf", format="gguf-lora")
    assert not (tmp_path / "lora.gguf").exists()


@needs_llama_cpp
def test_plain_prompts_are_served_as_they_were_trained(train, tmp_path):
    run = train(tiny.answer_rows(4), data__chat=False, data__system="a cat")["output"]
    export(run, tmp_path / "model.gguf", check=False)
    options = ["--jinja", "-st", "-sys", "a cat", "-p", "why", "-n", 1, "--no-warmup", "-t", 1]
    printed = helpers.llama("completion", tmp_path / "model.gguf", *options, until="total time")[0]
    assert printed.startswith("a cat\n\nwhy")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("splitter", "options"),
    [
        ([pre_tokenizers.ByteLevel(False)], {}),
        ([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)], {}),
        (split_by(PRETOKENIZE_REGEX), {}),
        (split_by(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), {}),
        (split_by(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), {"ignore_merges": True}),
        (split_by(tokenization_qwen3_5.PRETOKENIZE_REGEX), {}),
        (split_by(O200K), {}),
    ],
)
def test_byte_level_tokenizers_give_the_same_ids(tmp_path, splitter, options):
    tokenizer = trained_bpe(splitter, **options)
    tokenizer.add_tokens(["<think it>"])
    export(tiny.make_model(tmp_path / "base", tokenizer=tokenizer), tmp_path / "model.gguf")
    text = f"<|im_start|>{TEXT}<think it> no<|im_end|>"
    assert helpers.token_ids(tmp_path / "model.gguf", text) == tokenizer.encode(text)


@needs_llama_cpp
@pytest.mark.parametrize(("scheme", "is_chat"), [("first", True), ("always", True), ("first", False)])
def test_sentencepiece_tokenizers_give_the_same_ids(tmp_path, scheme, is_chat):
    template = "<s>{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    tokenizer = sentencepiece(scheme, template if is_chat else None)
    result = export(tiny.make_model(tmp_path / "base", tokenizer=tokenizer), tmp_path / "model.gguf")
    rng = random.Random(0)
    text = f"x{TEXT} {tiny.sentence(rng, 30, 30)} {tiny.sentence(rng, 99, 99).replace(' ', '')}"
    if is_chat:
        text = f"user: {text}</s>assistant:"
    expected = tokenizer.encode(f"<s>{text}", add_special_tokens=False) if is_chat else tokenizer.encode(text)
    assert helpers.token_ids(tmp_path / "model.gguf", text) == expected
    assert result["warnings"] == []
    assert "<s>" not in (tmp_path / "Modelfile").read_text()  # llama.cpp adds it


@needs_llama_cpp
@pytest.mark.parametrize("family", ["gemma", "phi3", "another named phi3"])
def test_gemmas_and_phis_tokenizers_give_the_same_ids(tmp_path, family):
    tokenizer = sentencepiece("always", None)
    if family == "gemma":
        model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        vocabulary, merges = model["vocab"] | {"▁▁": len(tokenizer)}, [("▁", "▁"), *map(tuple, model["merges"])]
        tokenizer = GemmaTokenizer(vocabulary, merges, bos_token="<s>", eos_token="</s>")
        tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    elif family == "phi3":
        tokenizer.add_tokens(["<|endoftext|>", AddedToken("<|end|>", rstrip=True)], special_tokens=True)
    folder = tmp_path / ("phi3" if "named" in family else "base")
    export(tiny.make_model(folder, tokenizer=tokenizer), tmp_path / "model.gguf")
    text = "the cat<|end|>\nsees    a dog"
    assert helpers.token_ids(tmp_path / "model.gguf", text) == tokenizer.encode(text)
    assert "▁" not in helpers.llama("tokenize", tmp_path / "model.gguf", "--stdin", text=text)[0]


def test_the_lora_command_says_how_to_use_the_file(train, model, tmp_path):
    (template := tmp_path / "template.jinja").write_text("why\n" + tiny.CHATML)
    run, path = train(tiny.answer_rows(4), model__chat_template=template)["output"], tmp_path / "lora.gguf"
    result = CliRunner().invoke(app, ["export", run, "--format", "gguf-lora", "--output", str(path), "--no-check"])
    assert f"llama-completion -m base.gguf --lora {path}" in " ".join(result.stdout.split())
    assert "takes the chat template from the base's file" in " ".join(result.stderr.split())
    with pytest.raises(UserError, match="is a whole model"):
        export(model, path, format="gguf-lora", overwrite=True)


@needs_llama_cpp
@pytest.mark.parametrize("adapter", ["qlora", "full"])
def test_a_run_answers_and_stops_in_llama_cpp(train, tmp_path, adapter):
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("<|im_end|>", "<stop>"), eos_token="<|endoftext|>")
    tokenizer.add_tokens(["<stop>"])  # not a name that llama.cpp would guess
    rows = [{"prompt": row["prompt"], "completion": "red bird"} for row in tiny.answer_rows(4)]
    keys = {"adapter__type": adapter, "data__system": "a cat", "train__epochs": 25, "train__learning_rate": 0.01}
    run = train(rows, model=tiny.make_model(tmp_path / "base", tokenizer=tokenizer), **keys)
    export(run["output"], tmp_path / "model.gguf")
    answer = helpers.completion(
        tmp_path / "model.gguf", "--jinja", "-st", "-sys", "a cat", "-p", rows[0]["prompt"], "-n", 9
    )
    assert answer.strip() == "red bird [end of text]"
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    assert {"FROM ./model.gguf", 'SYSTEM """a cat"""', 'PARAMETER stop "<stop>"'} <= set(lines)


@pytest.mark.parametrize(
    ("quant", "kind", "error"),
    [("q8_0", "Q8_0", 0.01), ("q4_0", "Q4_0", 0.12), pytest.param("q4_k_m", "Q4_K", 0.1, marks=needs_llama_cpp)],
)
def test_quantised_tensors_are_close_to_the_originals(tmp_path, quant, kind, error):
    base = tiny.make_model(tmp_path / "base", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    export(base, tmp_path / "out" / "model.gguf", quant=quant)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["Modelfile", "model.gguf"]
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "out" / "model.gguf").tensors}
    stored, original = tensors["blk.0.ffn_up.weight"], oracle.load_base(base).model.layers[0].mlp.up_proj.weight
    assert (stored.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (kind, "F32")
    assert (torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)) - original).norm() < error * original.norm()
    export(base, tmp_path / "out" / "model.gguf", overwrite=True)  # it is still known as tunecli's


def test_what_llama_cpp_does_differently_is_said(tmp_path):
    base = tiny.make_model(tmp_path / "base", "mistral", intermediate_size=72)
    window, width = export(base, tmp_path / "model.gguf", quant="q8_0")["warnings"]
    assert "beyond 5 tokens" in window
    assert "2 tensors stay in f16" in width


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gpt2", {}, "gpt2 models"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}, "dynamic"),
        ("llama", {"tokenizer": trained_bpe(split_by(r"\w+"))}, "splits text"),
    ],
)
def test_other_models_are_told_of_llama_cpps_converter(tmp_path, architecture, settings, reason):
    adapter = oracle.make_adapter(tiny.make_model(tmp_path / "base", architecture, **settings), tmp_path / "adapter")
    with pytest.raises(UserError, match=f"(?s){reason}.*tunecli merge-adapter.*convert_hf_to_gguf.py merged"):
        export(adapter, tmp_path / "out" / "model.gguf")
    assert not (tmp_path / "out").exists()


def test_q4_k_m_says_what_it_needs(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="llama-quantize"):
        export(model, tmp_path / "model.gguf", quant="q4_k_m")
    assert export(model, tmp_path / "model.gguf", quant="q4_0")["bytes"] > 0


def test_nothing_but_an_earlier_export_is_replaced(model, tmp_path):
    broken = oracle.make_adapter(model, tmp_path / "broken")
    helpers.rewrite(broken / "adapter_model.safetensors", lambda tensors: tensors[max(tensors)].fill_(torch.nan))
    (tmp_path / "mine.gguf").write_text("mine")
    large = export(model, tmp_path / "first.gguf")
    assert export(model, tmp_path / "second.gguf")["modelfile"] == str(tmp_path / "second.Modelfile")
    before = contents(tmp_path)
    for source, name, overwrite, complaint in [
        (model, "first.gguf", False, "--overwrite"),
        (model, "mine.gguf", True, "didn't write"),
        (model, "broken", True, "is a folder"),
        (broken, "first.gguf", True, "not finite"),
    ]:
        with pytest.raises(TunecliError, match=complaint):
            export(source, tmp_path / name, overwrite=overwrite)
        assert contents(tmp_path) == before
    small = export(model, tmp_path / "first.gguf", quant="q4_0", overwrite=True)
    assert small["bytes"] < large["bytes"] / 2
    assert small["modelfile"] == large["modelfile"] == str(tmp_path / "Modelfile")


@pytest.mark.real_model
@needs_llama_cpp
def test_smollm2_in_llama_cpp(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    adapter = oracle.make_adapter(name, tmp_path / "adapter", lora_alpha=1)
    for quant in ("f16", "q8_0"):
        assert export(adapter, tmp_path / f"{quant}.gguf", quant=quant)["warnings"] == []
    tokenizer, model = AutoTokenizer.from_pretrained(name), oracle.load_tuned(name, adapter).requires_grad_(False)
    assert helpers.token_ids(tmp_path / "f16.gguf", TEXT) == tokenizer.encode(TEXT)

    question = "What is the capital of France?"
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=16)[0, prompt["input_ids"].shape[1] :]
    answer = helpers.completion(tmp_path / "f16.gguf", "--jinja", "-st", "-p", question, "-n", 16)
    assert answer.strip() == tokenizer.decode(ids).replace("<|im_end|>", " [end of text]").strip()

    licence = Path(__file__).parents[2] / "LICENSE"
    expected = helpers.own_perplexity(model, torch.tensor(tokenizer.encode(licence.read_text())), 256)
    assert helpers.perplexity(tmp_path / "q8_0.gguf", licence, 256) == pytest.approx(expected, rel=0.01)
