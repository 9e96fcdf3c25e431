"""The preference losses agree with TRL's on the same tokens."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests import oracle, tiny

# Plain strings that split between tokens, so that both tools see the same ones.
ROWS = [{**row, "chosen": f" {row['chosen']}", "rejected": f" {row['rejected']}"} for row in tiny.pair_rows(4)]


def trl_losses(trainer_class, config_class, base, tmp_path, rows=ROWS, options=(), **models):
    config = config_class(
        output_dir=tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(ROWS),
        max_steps=3,
        optim="sgd",
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        beta=0.3,
        **dict(options),
    )
    trainer = trainer_class(
        model=oracle.load_base(base),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(base),
        **models,
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def our_losses(train, base, method, rows=ROWS, **keys):
    settings = {"adapter__type": "full", "data__chat": False, "train__max_steps": 3, "method__beta": 0.3}
    return [
        line["loss"] for line in tiny.step_lines(train(rows, method, model=base, **tiny.PLAIN_SGD, **settings, **keys))
    ]


def test_dpo(train, model, tmp_path):
    expected = trl_losses(DPOTrainer, DPOConfig, model, tmp_path, ref_model=oracle.load_base(model))
    assert expected[-1] < 0.6
    assert our_losses(train, model, "dpo") == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"loss_type": "ipo"}, {"method__loss": "ipo"}),
        ({"loss_type": "hinge"}, {"method__loss": "hinge"}),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}, {"method__sft_weight": 0.5}),
    ],
)
def test_dpos_options(train, model, tmp_path, theirs, ours):
    expected = trl_losses(DPOTrainer, DPOConfig, model, tmp_path, options=theirs, ref_model=oracle.load_base(model))
    assert our_losses(train, model, "dpo", **ours) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_simpo(train, model, tmp_path):
    expected = trl_losses(CPOTrainer, CPOConfig, model, tmp_path, options={"loss_type": "simpo", "cpo_alpha": 0})
    assert our_losses(train, model, "simpo") == pytest.approx(expected, rel=1e-4)


def test_kto(train, model, tmp_path):
    rows = [row | {"completion": f" {row['completion']}"} for row in tiny.feedback_rows(4)]
    expected = trl_losses(KTOTrainer, KTOConfig, model, tmp_path, rows, ref_model=oracle.load_base(model))
    rows = Dataset.from_list(rows).shuffle(seed=42).to_list()  # as TRL does before it takes each row's neighbour
    assert our_losses(train, model, "kto", rows) == pytest.approx(expected, rel=1e-4)


def test_orpo(train, model, tmp_path):
    expected = trl_losses(ORPOTrainer, ORPOConfig, model, tmp_path)
    assert our_losses(train, model, "orpo", method__nll_on_prompt=True) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("x", [-200.0, -3.0, 0.0, 1e-3, 50.0])
def test_logsigmoid_and_its_gradient_are_torchs(x):
    from tunecli.methods import logsigmoid

    point = torch.tensor(x, requires_grad=True)
    ours, theirs = logsigmoid(point), torch.nn.functional.logsigmoid(point)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, point), torch.autograd.grad(theirs, point))
