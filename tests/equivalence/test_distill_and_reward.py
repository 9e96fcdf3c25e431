"""Distillation and reward models, against their formulas in plain transformers and peft."""

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from torch.nn.functional import kl_div, logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunecli
from tests import oracle, tiny
from tunecli.kernels.divergence import Head, chunked_divergence
from tunecli.kernels.logprobs import LogitTransform
from tunecli.kernels.ops import Ops


def chat(row, side="completion"):
    return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]


def divergence(kind, student, teacher):
    def kl(first, second):
        return kl_div(second, first, reduction="none", log_target=True).sum(-1)

    p, q = student.log_softmax(-1), teacher.log_softmax(-1)
    mixture = ((p.exp() + q.exp()) / 2).log()
    return {"forward": kl(q, p), "reverse": kl(p, q), "jsd": (kl(p, mixture) + kl(q, mixture)) / 2}[kind]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width, with soft-capped logits and a padded vocabulary."""
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), "gemma2", hidden_size=48, vocab_size=448)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("forward", {}),
        ("reverse", {"train__micro_batch_tokens": 1}),
        ("jsd", {}),
        ("jsd", {"train__fast": False}),
        ("reverse", {"adapter__type": "full"}),
    ],
)
def test_distillation(train, model, teacher, tmp_path, kind, keys):
    rows, tokenizer = tiny.answer_rows(4), AutoTokenizer.from_pretrained(model)
    start = None if "adapter__type" in keys else oracle.make_adapter(model, tmp_path / "start")
    student, taught = oracle.load_tuned(model, start), oracle.load_base(teacher).requires_grad_(False)

    def terms(row):
        ids = tokenizer.apply_chat_template(chat(row), return_tensors="pt")["input_ids"]
        context = len(tokenizer.apply_chat_template(chat(row)[:1], add_generation_prompt=True)["input_ids"])
        logits = (each(input_ids=ids).logits[0, context - 1 : -2, : len(tokenizer)] / 2 for each in (student, taught))
        return 4 * divergence(kind, *logits)

    steps = oracle.descend(student, [rows], lambda batch: torch.cat(list(map(terms, batch))).mean())
    keys = keys | ({"adapter__from": str(start)} if start else {})
    options = {"method__teacher": str(teacher), "method__divergence": kind, "method__temperature": 2}
    run = train(rows, "distill", **tiny.PLAIN_SGD, **options, **keys)
    assert tiny.losses_and_norms(run) == pytest.approx(steps, rel=1e-4)
    expected = get_peft_model_state_dict(student, save_embedding_layers=False) if start else student.state_dict()
    assert (
        oracle.update_error(oracle.saved_tensors(start or model), expected, oracle.saved_tensors(run["output"])) < 1e-4
    )


@pytest.mark.parametrize("kind", ["forward", "reverse", "jsd"])
def test_the_vocabulary_is_taken_in_blocks(kind):
    class Narrow(Ops):
        cpu_logits = 2048

        def multiply(self, left, right):
            widths.append(right.shape[1])
            return super().multiply(left, right)

    torch.manual_seed(0)
    heads = [torch.nn.Linear(*shape).requires_grad_(False) for shape in ((8, 1000), (12, 1030))]
    hidden, taught, weights, widths = 5 * torch.randn(7, 8), 5 * torch.randn(7, 12), torch.randn(7), []
    student, teacher = Head(heads[0], LogitTransform(0.7, 3.0)), Head(heads[1], LogitTransform(1.5))
    ours = chunked_divergence(Narrow(), kind, hidden.requires_grad_(), student, taught, teacher)
    expected = divergence(kind, 3 * torch.tanh(0.7 * heads[0](hidden) / 3), 1.5 * heads[1](taught)[:, :1000])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, hidden, weights) for each in (ours, expected)))
    assert max(widths) <= 128


NO_TRAILER = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")
PADS = {
    "pad is the end of turn": ({}, {}),
    "the chat ends in the pad": ({"chat_template": NO_TRAILER}, {}),
    "the config has no pad": ({"chat_template": NO_TRAILER}, {"pad_token_id": None}),
    "the config has another pad": ({"chat_template": NO_TRAILER}, {"pad_token_id": 0}),
}


@pytest.mark.parametrize("pads", PADS)
def test_a_reward_model(train, tmp_path, pads):
    assert NO_TRAILER != tiny.CHATML
    tokenizer, rows = tiny.make_tokenizer(**PADS[pads][0]), tiny.pair_rows(4)
    base = tiny.make_model(tmp_path / "base", tokenizer=tokenizer, **PADS[pads][1])
    start = train(rows, "reward", model=base, train__learning_rate=0.01)["output"]
    stock = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    stock = PeftModel.from_pretrained(stock, start, is_trainable=True).eval()

    def scores(side, model=stock):
        return torch.cat(
            [model(**tokenizer.apply_chat_template(chat(row, side), return_tensors="pt")).logits[0] for row in rows]
        )

    file = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    predicted = tunecli.predict(start, data=file, quiet=True)
    merged = AutoModelForSequenceClassification.from_pretrained(
        tunecli.merge_adapter(start, tmp_path / "merged", quiet=True)["output"]
    )
    for name, side in (("output", "chosen"), ("rejected_output", "rejected")):
        assert [row[name] for row in predicted] == pytest.approx(scores(side).tolist(), abs=1e-5)
    assert scores("chosen", merged).tolist() == pytest.approx(scores("chosen").tolist(), abs=1e-4)
    result = tunecli.evaluate(start, data=file, quiet=True)
    assert result["decided_by"] == "preference_accuracy"
    assert result["metrics"]["preference_accuracy"]["tuned"] == (scores("chosen") > scores("rejected")).float().mean()

    oracle.descend(stock, [None], lambda _: -logsigmoid(scores("chosen") - scores("rejected")).mean())
    keys = tiny.PLAIN_SGD | {"model": base, "adapter__from": start, "train__head_learning_rate": 0.05}
    for size in (1, 1000):
        run = train(rows, "reward", **keys, train__micro_batch_tokens=size)
        expected = get_peft_model_state_dict(stock, save_embedding_layers=False)
        assert oracle.update_error(oracle.saved_tensors(start), expected, oracle.saved_tensors(run["output"])) < 1e-4
        assert run["computed_tokens"] < 0.8 * run["tokens"]
