import math

import pytest
import torch

import tunecli
from tests import tiny
from tunecli.methods import Scores
from tunecli.methods.orpo import ORPO


@pytest.mark.parametrize("chosen", [0.0, -1e-8, -1e4])
@pytest.mark.parametrize("rejected", [0.0, -1e-8, -1e4])
def test_orpo_is_finite_for_certain_and_impossible_answers(chosen, rejected):
    logprobs = torch.tensor([[chosen] * 3, [rejected] * 3], requires_grad=True)
    loss = sum(ORPO().measure(None, [Scores(side, side > 0) for side in logprobs])["loss"].parts.values())
    loss.backward()
    assert loss.isfinite()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dpo_after_sft_starts_at_ln_2_whatever_the_dropout(train, precision):
    sft = train(adapter__dropout=0.3, train__learning_rate=0.02)
    keys = {"adapter__from": sft["output"], "adapter__dropout": 0.3, "train__precision": precision}
    # With a rate of zero, the later steps show the stored references to be the SFT model's too.
    dpo = train(method="dpo", train__learning_rate=0, **keys)
    assert [line["loss"] for line in tiny.step_lines(dpo)] == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert any("dropout is off" in warning for warning in dpo["warnings"])


def test_eval_of_a_continued_run_takes_its_start_as_the_base(train):
    sft = train(train__learning_rate=0.02)
    dpo = train(method="dpo", adapter__from=sft["output"], data__eval=0.25, train__learning_rate=0.01)
    metrics = tunecli.evaluate(dpo["output"], quiet=True)["metrics"]
    assert metrics["loss"]["base"] == pytest.approx(math.log(2))
    for name, value in dpo["eval_after"].items():
        assert metrics[name]["tuned"] == pytest.approx(value, abs=1e-5)
    assert metrics["preference_accuracy"]["base"] == dpo["eval_before"]["preference_accuracy"]
