"""`embed`, against sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

import tunecli
from tests import oracle, tiny
from tests.stopping import assert_same_run, resume, stop_at

TEXTS = ["Red cat", " the green bird sees a small house " * 9]
PROMPTS = {"query": "why: ", "document": "Answer: "}


def sentence_model(folder, base, mode="mean", dense=False, include_prompt=True, **options):
    bare = {"modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}}
    transformer = modules.Transformer(str(base), max_seq_length=40, module_output_name="token_embeddings", **bare)
    pooling = modules.Pooling(64, pooling_mode=mode, include_prompt=include_prompt)
    rest = [modules.Dense(64, 8), modules.Normalize()] if dense else []
    model = SentenceTransformer(modules=[transformer, pooling, *rest], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model.eval()


def vectors(run, **options):
    return np.array([row["output"] for row in tunecli.predict(run, TEXTS, quiet=True, **options)])


@pytest.mark.parametrize(("architecture", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_two_steps_equal_sentence_transformers_at_any_micro_batch(train, model_of, tmp_path, architecture, mode):
    model = sentence_model(tmp_path / "base", model_of(architecture), mode, prompts=PROMPTS, include_prompt=False)
    rows = [row | {"negative": f"no {row['anchor']}"} for row in tiny.anchor_rows(8)]
    prompts = {"anchor": PROMPTS["query"], "positive": PROMPTS["document"], "negative": PROMPTS["document"]}

    def loss_of(batch):
        columns = [model.preprocess([row[name] for row in batch], prompt=prompt) for name, prompt in prompts.items()]
        return losses.MultipleNegativesRankingLoss(model)(columns, None)

    expected = oracle.descend(model, [rows[:4], rows[4:]], loss_of)
    for budget in (1, "auto"):
        keys = {"model": tmp_path / "base", "adapter__type": "full", "train__micro_batch_tokens": budget}
        run = train(rows, "embed", **tiny.PLAIN_SGD, **keys)
        assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=2e-4)
    assert "packing" in run["fast_paths"]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "cls", "dense": True},
        {"mode": ("weightedmean", "max", "mean_sqrt_len_tokens"), "prompts": PROMPTS, "default_prompt_name": "query"},
        {"prompts": PROMPTS, "include_prompt": False},
    ],
)
def test_the_bases_pooling_and_prompts_are_kept(train, model_of, tmp_path, options):
    base = sentence_model(tmp_path / "base", model_of("bert"), **options)
    run = train(None, "embed", model=tmp_path / "base", train__learning_rate=0.01)["output"]
    tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)
    merged = SentenceTransformer(str(tmp_path / "merged"))
    for name in (None, *options.get("prompts", ())):
        before, after = base.encode(TEXTS, prompt_name=name), merged.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose(vectors(run, prompt_name=name, base=True), before, atol=1e-4)
        np.testing.assert_allclose(vectors(run, prompt_name=name), after, atol=1e-4)
        assert np.abs(after - before).max() > 0.01


@pytest.mark.parametrize(("architecture", "kind"), [("mpnet", "qlora"), ("llama", "dora"), ("sentences", "full")])
def test_any_base_merges_into_a_sentence_transformers_folder(train, model_of, tmp_path, architecture, kind):
    run = train(None, "embed", model=model_of(architecture), adapter__type=kind, train__learning_rate=0.003)["output"]
    tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)
    np.testing.assert_allclose(SentenceTransformer(str(tmp_path / "merged")).encode(TEXTS), vectors(run), atol=1e-4)


@pytest.mark.parametrize(
    "rows",
    [
        [{"anchor": "a cat", "positive": "yes"}, {"anchor": "a dog", "positive": "yes", "negative": "yes"}],
        [{"anchor": "a cat", "positive": "yes"}, {"anchor": "a cat", "positive": "no"}],
        [{"anchor": "a cat", "positive": "a dog"}, {"anchor": "a dog", "positive": "a cat"}],
        [{"anchor": "a cat", "positive": "yes", "group": 1}, {"anchor": "a dog", "positive": "no", "group": 1}],
    ],
)
def test_a_duplicate_is_never_its_own_negative(train, model_of, rows):
    assert tiny.losses_and_norms(train(rows, "embed", model=model_of("sentences"))) == [0, 0]


def test_recall_and_mrr_agree_with_sentence_transformers(train, model_of, tmp_path):
    rows = tiny.anchor_rows(30, seed=1)
    run = train(None, "embed", model=model_of("sentences"), data__eval=tiny.write_rows(tmp_path / "test.jsonl", rows))
    result = tunecli.evaluate(run["output"], quiet=True)
    queries, corpus = ({str(index): row[name] for index, row in enumerate(rows)} for name in ("anchor", "positive"))
    evaluator = InformationRetrievalEvaluator(queries, corpus, {key: {key} for key in queries}, mrr_at_k=[30])
    theirs = evaluator(SentenceTransformer(str(model_of("sentences"))))
    names = {"mrr": "mrr@30", **{f"recall_at_{count}": f"recall@{count}" for count in (1, 5, 10)}}
    for ours, name in names.items():
        assert result["metrics"][ours]["base"] == pytest.approx(theirs[f"cosine_{name}"])
        assert result["metrics"][ours]["verdict"]
    assert result["metrics"]["loss"]["tuned"] == pytest.approx(run["eval_after"]["loss"], rel=1e-4)
    assert result["metrics"]["mrr"]["tuned"] == pytest.approx(run["eval_after"]["mrr"])
    tunecli.write_report(run["output"], output=tmp_path / "report.html", quiet=True)
    assert "mrr" in (tmp_path / "report.html").read_text()


def test_it_resumes_exactly_with_dropout_across_micro_batches(make_config, model_of):
    keys = {"model": model_of("sentences"), "adapter__dropout": 0.2, "train__micro_batch_tokens": 40}
    whole, stopped = (make_config(None, "embed", train__epochs=2, **keys) for _ in range(2))
    stop_at(stopped, 2)
    assert_same_run(tunecli.train(whole, quiet=True)["output"], resume(stopped)["output"])
