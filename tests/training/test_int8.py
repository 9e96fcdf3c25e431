"""`train.precision: int8`, beside the exact path and stock peft."""

import pytest
import torch
from transformers import AutoTokenizer

import tunecli
from tests import oracle, tiny
from tunecli.inference.cached_decoder import CachedDecoder
from tunecli.starter import suggestions
from tunecli.training import int8

pytestmark = pytest.mark.needs("the native kernels", tiny.HAS_KERNELS)
SGD = {"train__optimizer": "sgd", "train__learning_rate": 0.05, "train__max_steps": 1, "train__warmup": 0}


def updates(run):
    """B starts at zero, so after one step of SGD it is the gradient's multiple."""
    tensors = oracle.saved_tensors(run["output"])
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "lora_B" in name])


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("sft", {}),
        ("sft", {"adapter__type": "qlora"}),
        ("sft", {"adapter__type": "dora", "train__activation_checkpointing": True}),
        ("orpo", {}),
        ("classify", {}),
    ],
)
def test_the_gradient_is_near_the_exact_one_and_the_run_says_how_near(train, model_of, method, keys):
    keys, notices = SGD | keys | {"model": model_of("bert" if method == "classify" else "llama")}, tiny.Notices()
    exact = train(None, method, **keys | {"train__precision": "auto"})
    rounded = train(None, method, listeners=[notices], **keys | {"train__precision": "int8"})
    assert 0.99 < torch.cosine_similarity(updates(exact), updates(rounded), dim=0) < 1
    assert updates(rounded).norm().item() == pytest.approx(updates(exact).norm().item(), rel=0.03)
    assert 0.99 < rounded["int8_cosine"] <= 1 and exact["int8_cosine"] is None
    assert notices.mention(f"{rounded['int8_cosine']:.3f}") and "int8" in rounded["fast_paths"]


def test_a_low_cosine_is_a_warning(train, monkeypatch):
    monkeypatch.setattr(int8, "_LOWEST_COSINE", 1.1)
    assert any("may cost quality" in each for each in train(train__precision="int8")["warnings"])


def test_the_reference_is_rounded_as_the_model_is(train):
    run = train(None, "dpo", train__precision="int8", train__learning_rate=1e-30)
    assert [line["loss"] for line in tiny.step_lines(run)] == pytest.approx([0.693147] * 2, abs=1e-3)


def test_the_held_out_loss_is_that_of_stock_peft_on_the_unchanged_base(train, model, tmp_path, monkeypatch):
    monkeypatch.setattr("tunecli.models.devices.cpu_precision", lambda _: "fp32")
    rows, tokenizer = tiny.answer_rows(6, seed=1), AutoTokenizer.from_pretrained(model)
    run = train(train__precision="int8", data__eval=str(tiny.write_rows(tmp_path / "held-out.jsonl", rows)))
    stock = oracle.load_tuned(model, run["output"])
    loss = -torch.cat(
        [oracle.answer_logprobs(stock, tokenizer, row["prompt"], row["completion"]) for row in rows]
    ).mean()
    assert run["eval_after"]["loss"] == pytest.approx(loss.item(), rel=2e-6)
    assert tunecli.evaluate(run["output"], quiet=True)["metrics"]["loss"]["tuned"] == pytest.approx(
        loss.item(), rel=2e-6
    )
    tunecli.merge_adapter(run["output"], output=tmp_path / "merged", quiet=True)


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_answers_are_generated_as_the_run_was_trained(train, precision, monkeypatch):
    run, seen, logits = train(train__precision=precision), set(), CachedDecoder._logits
    monkeypatch.setattr(
        CachedDecoder, "_logits", lambda own, *rest: seen.add(own._scorer.ops.in_int8) or logits(own, *rest)
    )
    tunecli.predict(run["output"], "the big cat", max_new_tokens=3, quiet=True)
    assert seen == {precision == "int8"}


def test_a_resumed_run_has_the_same_bits(make_config):
    class Crash(Exception):
        pass

    class Crashing:
        def on_step_end(self, event):
            if event.step == 2:
                raise Crash

    whole, cut = (make_config(tiny.answer_rows(12), train__precision="int8", train__save_every=1) for _ in range(2))
    with pytest.raises(Crash):
        tunecli.train(cut, [Crashing()], quiet=True)
    runs = tunecli.train(whole, quiet=True), tunecli.train(cut, resume=True, quiet=True)
    assert torch.equal(*map(updates, runs))

    moved = make_config(tiny.answer_rows(12), train__precision="int8", train__save_every=1)
    with pytest.raises(Crash):
        tunecli.train(moved, [Crashing()], quiet=True)
    assert "int8" not in tunecli.train(moved, overrides=["train.precision=auto"], resume=True, quiet=True)["fast_paths"]


@pytest.mark.parametrize(
    ("method", "keys", "reason"),
    [
        ("sft", {"train__fast": False}, "train.fast is false"),
        ("sft", {"adapter__type": "full"}, "has none"),
        ("classify", {"adapter__type": "head"}, "would change nothing"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(train, model_of, method, keys, reason):
    with pytest.raises(tunecli.UserError, match=reason):
        train(
            None, method, model=model_of("bert" if method == "classify" else "llama"), train__precision="int8", **keys
        )


def test_it_is_refused_without_the_kernels(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(tunecli.UserError, match="needs the native kernels"):
        train(train__precision="int8")


def test_init_mentions_it_for_a_long_run_only(model, tmp_path, monkeypatch):
    def written():
        tunecli.init(rows, model=str(model), output=tmp_path / "tune.yaml", overwrite=True, quiet=True)
        return (tmp_path / "tune.yaml").read_text()

    rows, target = tiny.write_rows(tmp_path / "rows.jsonl", tiny.answer_rows(20)), int8.int8_target(torch.device("cpu"))
    assert "int8" not in written()
    monkeypatch.setattr(suggestions, "_LONG_RUN", 1e6)
    assert ("precision: auto  # exact; int8" in written()) == (
        target.multiplier != "amx" and not torch.cuda.is_available()
    )
