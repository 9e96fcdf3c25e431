"""What is shipped gives the prompt that was trained, also where the run has no record of it."""

import json
from pathlib import Path

import gguf
import pytest
from transformers import AutoTokenizer

import tunecli
from tests import tiny

OPENS_REASONING = tiny.CHATML.replace("assistant\n", "assistant\n<think>\n")  # in the prompt, and in no trained turn


def as_first_released(run):
    record = json.loads((path := Path(run, "run.json")).read_text())
    del record["prompts"]
    path.write_text(json.dumps(record))


def test_an_old_run_is_shipped_with_the_prompt_that_it_trained(train, tmp_path):
    (template := tmp_path / "template.jinja").write_text(OPENS_REASONING)
    as_first_released(run := train(model__chat_template=template)["output"])
    Path(run, "chat_template.jinja").write_text(OPENS_REASONING)
    tunecli.merge_adapter(run, tmp_path / "merged", check=False, quiet=True)
    tunecli.export_model(run, tmp_path / "model.gguf", check=False, quiet=True)

    tokenizer, turns = AutoTokenizer.from_pretrained(tmp_path / "merged"), [{"role": "user", "content": "why"}]
    assert tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False).endswith("assistant\n")
    in_file = gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.chat_template"].contents()
    assert in_file == tokenizer.chat_template
    assert "<think>" not in (tmp_path / "Modelfile").read_text()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_merged_model_that_was_trained_on_plain_text_is_exported_for_it(train, tmp_path, is_old):
    run = train(data__chat=False)["output"]
    if is_old:
        as_first_released(run)
    tunecli.merge_adapter(run, tmp_path / "merged", check=False, quiet=True)
    assert not tunecli.export_model(tmp_path / "merged", tmp_path / "model.gguf", check=False, quiet=True)["chat"]
    assert "<|im_start|>" not in (tmp_path / "Modelfile").read_text()
