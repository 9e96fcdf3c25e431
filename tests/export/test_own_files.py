"""Runs and merges keep the base's own config and tokenizer files, here in the form of an older transformers."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

import tunecli
from tests import tiny

TEXT = "<|im_start|>why <new> 1234<|im_end|>"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model")


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def changes(folder, base, name):
    new, old = read(folder, name), read(base, name)
    return {key: new.get(key) for key in new.keys() | old.keys() if new.get(key) != old.get(key)}


@pytest.fixture
def base(tmp_path):
    folder = tiny.make_model(tmp_path / "base")
    config = {
        key: value for key, value in read(folder, "config.json").items() if key not in ("rope_parameters", "dtype")
    }
    config |= {"rope_theta": 100000, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.42.3"}
    added = {str(token.pop("id")): token for token in read(folder, "tokenizer.json")["added_tokens"]}
    special = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    settings = {"added_tokens_decoder": added, "chat_template": tiny.CHATML, "tokenizer_class": "GPT2Tokenizer"}
    contents = {"config": config, "tokenizer_config": settings | special, "special_tokens_map": special}
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer.model").write_bytes(b"what llama.cpp's converter reads")
    return folder


@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_files_that_training_did_not_change_are_copied(train, base, tmp_path, adapter):
    run = Path(train(model=base, adapter__type=adapter)["output"])
    tunecli.merge_adapter(run, merged := tmp_path / "merged", check=False, quiet=True)
    for folder in (run, merged):
        for name in (
            *TOKENIZER_FILES,
            "generation_config.json",
            *["config.json"] * (folder != run or adapter == "full"),
        ):
            assert (folder / name).read_bytes() == (base / name).read_bytes(), folder / name


@pytest.mark.parametrize("saved_by", ["tunecli", "transformers"])
def test_only_what_training_changed_differs(train, base, tmp_path, saved_by):
    (template := tmp_path / "template.jinja").write_text("why\n" + tiny.CHATML)
    run = train(model=base, model__add_tokens=["<new>"], model__chat_template=template)["output"]
    if saved_by == "transformers":  # as the first release did
        tokenizer = AutoTokenizer.from_pretrained(run)
        for name in TOKENIZER_FILES:
            Path(run, name).unlink()
        tokenizer.save_pretrained(run)
    tunecli.merge_adapter(run, merged := tmp_path / "merged", dtype="bf16", check=False, quiet=True)

    expected = AutoTokenizer.from_pretrained(base)
    expected.add_tokens(["<new>"])
    assert changes(merged, base, "config.json") == {"vocab_size": len(expected), "torch_dtype": "bfloat16"}
    assert changes(merged, base, "tokenizer.json").keys() == {"added_tokens"}
    assert changes(merged, base, "tokenizer_config.json").keys() == {"added_tokens_decoder", "chat_template"}
    for folder in (run, merged):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.encode(TEXT), tokenizer.chat_template) == (expected.encode(TEXT), template.read_text())


def test_a_classifier_gets_its_labels_and_its_pad_token(train, base, tmp_path):
    run = train(None, "classify", model=base)["output"]
    tunecli.merge_adapter(run, merged := tmp_path / "merged", check=False, quiet=True)
    assert changes(merged, base, "config.json").keys() == {"architectures", "id2label", "label2id", "problem_type"}
    assert changes(merged, base, "tokenizer_config.json").keys() == {"pad_token", "model_max_length"}
    assert AutoTokenizer.from_pretrained(merged).pad_token_id == AutoConfig.from_pretrained(merged).pad_token_id


def test_another_tokenizer_brings_its_own_files(train, base, tmp_path):
    other = tiny.make_tokenizer().train_new_from_iterator([TEXT], 270)
    other.save_pretrained(tmp_path / "other")
    run = train(model=base, model__tokenizer=str(tmp_path / "other"))["output"]
    shutil.rmtree(tmp_path / "other")
    tunecli.merge_adapter(run, merged := tmp_path / "merged", check=False, quiet=True)
    assert AutoTokenizer.from_pretrained(merged).encode(TEXT) == other.encode(TEXT)
    assert not (merged / "tokenizer.model").exists()
