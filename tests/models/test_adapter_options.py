"""rsLoRA, LoRA+, PiSSA, per-module ranks and modules trained in full, against peft."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, resume, stop_at

ROWS = tiny.answer_rows(8)


def loss_on(model, base, rows):
    tokenizer = AutoTokenizer.from_pretrained(base)
    return -torch.cat([oracle.answer_logprobs(model, tokenizer, r["prompt"], r["completion"]) for r in rows]).mean()


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("fast", [True, False])
def test_pissa_trains_as_pefts_and_loads_on_the_unchanged_base(train, model, rslora, fast):
    options = {"r": 4, "lora_alpha": 6, "rank_pattern": {"k_proj": 2}, "use_rslora": rslora}
    config = LoraConfig(target_modules="all-linear", init_lora_weights="pissa", **options)
    theirs = get_peft_model(oracle.load_base(model), config).eval()
    expected = oracle.descend(theirs, [ROWS[:4], ROWS[4:]], lambda batch: loss_on(theirs, model, batch))
    keys = {"adapter": {"init": "pissa", "rank": 4, "alpha": 6, "ranks": {"k_proj": 2}, "rslora": rslora}}
    run = train(ROWS, train__fast=fast, **keys, **tiny.PLAIN_SGD)
    assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=1e-4)
    ours = oracle.load_tuned(model, run["output"])
    assert loss_on(ours, model, ROWS).item() == pytest.approx(loss_on(theirs, model, ROWS).item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["lora", "qdora"])
def test_pissa_resumes_exactly_and_merges(make_config, tmp_path, kind):
    whole, stopped = (make_config(adapter__init="pissa", adapter__type=kind, train__epochs=2) for _ in range(2))
    stop_at(stopped, 2)
    assert_same_run(tunecli.train(whole, quiet=True)["output"], resume(stopped)["output"])
    assert tunecli.merge_adapter(whole["output"], tmp_path / "merged", quiet=True)["gap"]["kl_divergence"] < 1e-6


def test_lora_plus_multiplies_the_step_of_b_alone(train, model, tmp_path):
    start = oracle.make_adapter(model, tmp_path / "start")
    keys = tiny.PLAIN_SGD | {"adapter__from": start, "train__max_steps": 1}
    before = oracle.saved_tensors(start)
    plain, plus = (oracle.saved_tensors(train(adapter__lora_plus=ratio, **keys)["output"]) for ratio in (1, 8))
    for name, tensor in before.items():
        torch.testing.assert_close(plus[name] - tensor, (plain[name] - tensor) * (8 if "lora_B" in name else 1))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("modules", [["norm", "input_layernorm", "k_proj"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_modules_in_full_learn_load_and_merge(train, tmp_path, modules, is_tied):
    base, data = tiny.make_model(tmp_path / "base", tie_word_embeddings=is_tied), tmp_path / "rows.jsonl"
    run = train(model=base, adapter__full_modules=modules, data__eval=tiny.write_rows(data, ROWS), **tiny.PLAIN_SGD)
    tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)
    for model in (oracle.load_tuned(base, run["output"]), merged := oracle.load_base(tmp_path / "merged")):
        assert loss_on(model, base, ROWS).item() == pytest.approx(run["eval_after"]["loss"], rel=1e-4)
    assert tunecli.evaluate(run["output"], quiet=True)["metrics"]["loss"]["tuned"] == pytest.approx(
        run["eval_after"]["loss"]
    )
    before = oracle.load_base(base).state_dict()
    for name, tensor in merged.state_dict().items():
        if name.split(".")[-2] in modules:
            assert not torch.equal(tensor, before[name]), name


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ({"ranks": {"q_prj": 2}}, "Did you mean 'q_proj'"),
        ({"ranks": {"k_proj": 2}, "targets": ["q_proj"]}, "'k_proj' has no adapter"),
        ({"full_modules": ["nrom"]}, "Did you mean 'norm'"),
        ({"full_modules": ["mlp"], "type": "qlora"}, "is quantised"),
        ({"init": "pissa", "rank": 48}, "at least as wide as the rank"),
    ],
)
def test_a_setting_that_can_not_work_is_refused(make_config, adapter, message):
    with pytest.raises(tunecli.UserError, match=message):
        tunecli.check(make_config(adapter=adapter), quiet=True)
