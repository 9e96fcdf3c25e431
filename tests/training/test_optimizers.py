"""Each optimizer and schedule, against torch's own, and across a stop."""

import pytest
import torch

import tunecli
from tests import tiny
from tests.stopping import assert_same_run, resume, stop_at
from tunecli.config.optimizers import OPTIMIZERS


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_resumes_exactly(make_config, name):
    # At this rank, 8-bit AdamW quantises its state.
    keys = {"train__optimizer": name, "train__max_steps": 4, "train__learning_rate": 0.01, "adapter__rank": 64}
    whole, stopped = make_config(**keys), make_config(**keys)
    stop_at(stopped, 2)
    assert_same_run(tunecli.train(whole, quiet=True)["output"], resume(stopped)["output"])


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("step", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)),
        ("cosine-restarts", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3)),
    ],
)
def test_a_schedule_is_torchs_across_a_stop(make_config, name, scheduler):
    config = make_config(train__schedule=name, train__max_steps=9, train__warmup=0, train__learning_rate=0.01)
    stop_at(config, 4)
    theirs = scheduler(optimizer := torch.optim.SGD([torch.zeros(1)], lr=0.01))
    for line in tiny.step_lines(resume(config)):
        assert line["learning_rate"] == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
