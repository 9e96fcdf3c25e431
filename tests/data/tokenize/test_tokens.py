"""Which tokens are trained, and how much each counts."""

from datetime import date

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tunecli.config.schema import DataSettings
from tunecli.data.rows import Completion, Conversation
from tunecli.data.tokenize.encoder import ChatEncoder


def encoder_for(tokenizer):
    return ChatEncoder(tokenizer, DataSettings(train="-"), [tokenizer.eos_token_id], date(2026, 1, 1))


def encode(tokenizer, sample):
    encoder = encoder_for(tokenizer)
    (sequence,) = encoder.vocabulary.tokenize(encoder.passages(sample, set()))
    return sequence


def trained_text(tokenizer, sequence):
    return [tokenizer.decode(sequence.ids[span]) for span in sequence.spans()]


def plain_losses(folder, row):
    """The loss of each token of the answer and of its EOS, by transformers alone."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
    answer = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")


@pytest.mark.parametrize("fast", [True, False])
def test_each_step_is_the_mean_over_its_own_answers_and_their_eos(train, model, fast):
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    rows = tiny.answer_rows(5)
    run = train(rows, train__batch_size=2, train__shuffle=False, train__learning_rate=0, train__fast=fast)
    losses = [plain_losses(model, row) for row in rows]
    expected = [torch.cat(losses[start : start + 2]).mean().item() for start in (0, 2, 4)]
    lines = tiny.read_rows(f"{run['output']}/metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(expected, rel=1e-5)
    assert (run["steps"], run["examples"]) == (3, 5)


def test_a_short_last_step_has_the_gradient_of_its_own_rows(train):
    rows = tiny.answer_rows(5)
    runs = [train(part, train__batch_size=2, train__shuffle=False, train__learning_rate=0) for part in (rows, rows[4:])]
    last, alone = (tiny.read_rows(f"{run['output']}/metrics.jsonl")[-1] for run in runs)
    assert last["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-5)


@pytest.mark.parametrize("template", ["{{ bos_token }}" + tiny.CHATML, None], ids=["template", "raw"])
def test_there_is_one_bos_and_generation_starts_from_the_trained_ids(template):
    tokenizer = tiny.make_tokenizer(template, bos_token="<|endoftext|>")
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", bos)]
    )
    assert tokenizer.encode("a")[0] == bos
    ids = encode(tokenizer, Completion("why a cat", " a dog")).ids.tolist()
    prompt = encoder_for(tokenizer).prompt("why a cat").ids.tolist()
    assert (ids[0], ids.count(bos)) == (bos, 1)
    assert ids[: len(prompt)] == prompt


def test_exactly_the_answers_and_their_ends_are_trained():
    tokenizer = tiny.make_tokenizer()
    turns = [("system", "yes"), ("user", "yes"), ("assistant", "yes"), ("user", "why"), ("assistant", "a red cat")]
    messages = [{"role": role, "content": content} for role, content in turns]
    sequence = encode(tokenizer, Conversation(messages, (2, 4)))
    assert trained_text(tokenizer, sequence) == ["yes<|im_end|>", "a red cat<|im_end|>"]
    assert sequence.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_the_token_across_the_border_of_a_raw_prompt_is_trained():
    tokenizer = tiny.make_tokenizer(chat_template=None)
    assert len(tokenizer.encode(" yes")) == 1
    sequence = encode(tokenizer, Completion("Answer: ", "yes"))
    assert sequence.ids.tolist() == tokenizer.encode("Answer: yes<|im_end|>")
    assert trained_text(tokenizer, sequence) == [" yes<|im_end|>"]
