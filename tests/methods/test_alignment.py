"""KTO, SimPO and DPO's options, against the formulas of their papers."""

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, resume, stop_at

# Of each side's token log-probabilities, and the gap between their summed log-ratios.
PAIR_LOSSES = {
    "simpo": ({"name": "simpo"}, lambda c, r, gap: -logsigmoid(2 * c.mean() - 2 * r.mean() - 0.5)),
    "hinge": ({"name": "dpo", "loss": "hinge"}, lambda c, r, gap: (1 - 0.1 * gap).clamp(min=0)),
    "smoothing": (
        {"name": "dpo", "label_smoothing": 0.2},
        lambda c, r, gap: -0.8 * logsigmoid(0.1 * gap) - 0.2 * logsigmoid(-0.1 * gap),
    ),
}


@pytest.fixture
def compare(make_config, model, tmp_path):
    start, tokenizer = oracle.make_adapter(model, tmp_path / "start"), AutoTokenizer.from_pretrained(model)
    tuned, reference = oracle.load_tuned(model, start), oracle.load_tuned(model, start).requires_grad_(False)

    def score(prompt, answer):
        own = oracle.answer_logprobs(tuned, tokenizer, prompt, answer)
        return own, own.sum() - oracle.answer_logprobs(reference, tokenizer, prompt, answer).sum()

    def run(rows, method, loss_of):
        expected = oracle.descend(tuned, [rows[:4], rows[4:]] * 2, lambda batch: loss_of(batch, score))
        for budget in (1, "auto"):
            keys = {"adapter__from": start, "train__epochs": 2, "train__micro_batch_tokens": budget}
            run = tunecli.train(make_config(rows, **tiny.PLAIN_SGD, **keys) | {"method": method}, quiet=True)
            assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=2e-4)
        return run

    return run


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_a_loss_on_pairs(compare, name):
    method, formula = PAIR_LOSSES[name]

    def loss_of(batch, score):
        sides = [(*score(row["prompt"], row["chosen"]), *score(row["prompt"], row["rejected"])) for row in batch]
        return torch.stack([formula(c, r, c_ratio - r_ratio) for c, c_ratio, r, r_ratio in sides]).mean()

    compare(tiny.pair_rows(8), method, loss_of)


def test_kto(compare):
    rows = tiny.feedback_rows(8)

    def loss_of(batch, score):
        drift = [score(row["prompt"], rows[rows.index(row) - 1]["completion"])[1] for row in batch]
        baseline = torch.stack(drift).mean().detach().clamp(min=0)
        rewards = [0.1 * (score(row["prompt"], row["completion"])[1] - baseline) for row in batch]
        values = [r.sigmoid() if row["label"] else 2 * (-r).sigmoid() for row, r in zip(batch, rewards, strict=True)]
        return torch.stack([(1 if row["label"] else 2) - v for row, v in zip(batch, values, strict=True)]).mean()

    run = compare(rows, {"name": "kto", "undesirable_weight": 2}, loss_of)
    assert max(line["kl"] for line in tiny.step_lines(run)) > 0


def test_kto_trains_the_final_answer_of_a_chat_resumes_and_evaluates(make_config):
    def chat(row):
        contents = ["why", "no", row["prompt"], row["completion"]]
        turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]
        return {"messages": turns, "label": str(row["label"]).upper()}

    rows = tiny.feedback_rows(12)
    whole, stopped = (make_config(list(map(chat, rows)), "kto", data__eval=0.3, train__epochs=2) for _ in range(2))
    (example,) = tunecli.check(whole, show=1, quiet=True)["examples"]
    assert (example["label"], example["sequences"][0]["trained"]) == (0, [rows[0]["completion"] + "<|im_end|>"])
    stop_at(stopped, 1)
    assert_same_run(tunecli.train(whole, quiet=True)["output"], (run := resume(stopped))["output"])
    loss = tunecli.evaluate(run["output"], quiet=True)["metrics"]["loss"]
    assert (loss["base"], loss["tuned"]) == pytest.approx((0.5, run["eval_after"]["loss"]))
