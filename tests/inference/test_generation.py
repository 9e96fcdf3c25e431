import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tunecli.events import Events
from tunecli.inference import generation
from tunecli.inference.generation import Decoding, build_trie, generate
from tunecli.scoring.token_scorer import TokenScorer

STOPS = list(range(3, 250, 12))  # so many that answers end at all sorts of lengths


@functools.cache
def load(folder, fast=True):
    """The model twice: plain, and as a scorer."""
    plain, other = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager") for _ in range(2))
    scorer = TokenScorer(other.requires_grad_(False), torch.float32)
    if fast:
        scorer.enable_fast_paths(100, Events())
    return plain, scorer


def prompts(count, shared):
    rng = random.Random(0)
    start = rng.choices(range(250), k=shared)
    rows = [start + rng.choices(range(250), k=rng.randint(1, 9)) for _ in range(count - 2)]
    return [np.array(row, np.int32) for row in (*rows, rows[0], start or [5])]  # a repeat, and the bare start


@torch.no_grad()
def one_at_a_time(model, prompt, most):
    """Without a cache or a batch."""
    ids, logprob = prompt.tolist(), 0.0
    for _ in range(most):
        best = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1).max(0)
        logprob += best.values.item()
        if best.indices.item() in STOPS:
            return ids[len(prompt) :], True, logprob
        ids.append(best.indices.item())
    return ids[len(prompt) :], False, logprob


def assert_equal_one_at_a_time(plain, scorer, rows, most):
    answers = generate(scorer, rows, Decoding(STOPS, most), Events())
    ids, stopped, logprobs = zip(*(one_at_a_time(plain, row, most) for row in rows), strict=True)
    assert [(answer.ids, answer.stopped) for answer in answers] == list(zip(ids, stopped, strict=True))
    assert [answer.logprob for answer in answers] == pytest.approx(logprobs, abs=1e-3)
    return answers


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_batched_generation_equals_one_at_a_time(name, model_of):
    plain, scorer = load(model_of(name))
    assert scorer.decodes_forests == (name not in ("lfm2", "mamba"))
    assert_equal_one_at_a_time(plain, scorer, prompts(8, shared=12), 8)


@pytest.mark.parametrize(("shared", "fast"), [(0, True), (40, True), (3, False)])
def test_long_answers_in_several_batches(model, shared, fast, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_ROWS", 9)
    answers = assert_equal_one_at_a_time(*load(model, fast), prompts(14, shared), 40)
    lengths = {len(answer.ids) for answer in answers}
    assert len(lengths) > 4
    assert max(lengths) > 32  # the cache has had to grow


def test_an_adapter_is_applied_and_a_shared_start_is_computed_once(model):
    def adapted():
        torch.manual_seed(0)
        settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_dora=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings).requires_grad_(False).eval()

    scorer, embedded = TokenScorer(adapted(), torch.float32), []
    scorer.enable_fast_paths(400, Events())
    scorer.transformer.get_input_embeddings().register_forward_hook(lambda _, ids, __: embedded.append(ids[0].numel()))
    assert_equal_one_at_a_time(adapted(), scorer, prompts(6, shared=150), 3)
    assert sum(embedded) < 2 * 150


@pytest.mark.parametrize("name", ["llama", "lfm2", "mamba"])
def test_the_models_own_pass_reads_each_token_once(name, model_of):
    (_, scorer), embedded = load(model_of(name), False), []
    embeddings = scorer.transformer.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, ids, __: embedded.append(ids[0].numel())):
        generate(scorer, [np.arange(10, dtype=np.int32)], Decoding((), 4), Events())
    assert embedded == [10, 1, 1, 1]


def test_answers_end_at_the_models_own_limit(tmp_path):
    _, scorer = load(tiny.make_model(tmp_path, "gpt2", n_positions=20))
    rows = prompts(8, shared=8)
    answers = generate(scorer, rows, Decoding((), 50, max_length=20), Events())
    assert [len(row) + len(answer.ids) for row, answer in zip(rows, answers, strict=True)] == [20] * 8


def test_sampling_follows_the_tempered_distribution_whatever_the_batch(model, monkeypatch):
    plain, scorer = load(model)
    rows, decoding = [np.array([7, 8, 9], np.int32)] * 1000, Decoding((), 1, temperature=0.3, top_k=4)
    logits, tokens = plain(torch.tensor([[7, 8, 9]])).logits[0, -1].detach().topk(4)
    drawn = [answer.ids[0] for answer in generate(scorer, rows, decoding, Events())]
    assert set(drawn) == set(tokens.tolist())
    assert [drawn.count(token) / 1000 for token in tokens] == pytest.approx((logits / 0.3).softmax(0), abs=0.05)
    rows, decoding = prompts(6, shared=2), replace(decoding, max_new_tokens=6, temperature=1)
    together = [answer.ids for answer in generate(scorer, rows, decoding, Events())]
    monkeypatch.setattr(generation, "_MOST_ROWS", 1)
    assert [answer.ids for answer in generate(scorer, rows, decoding, Events())] == together


def test_held_answers_are_allowed_ones_with_the_models_own_probability(model):
    plain, scorer = load(model)
    allowed, rows = [[10, 11, 3], [10, 3], [12, 13, 14, 3], [20, 3]], prompts(12, shared=0)
    answers = generate(scorer, rows, Decoding([3], 4, allowed=build_trie(allowed)), Events())
    assert len({tuple(answer.ids) for answer in answers}) > 1
    for row, answer in zip(rows, answers, strict=True):
        assert [*answer.ids, 3] in allowed
        ids = torch.tensor([[*row, *answer.ids, 3]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(row), -100)
        assert answer.logprob == pytest.approx(-plain(ids, labels=labels).loss.item() * (len(answer.ids) + 1), abs=1e-3)
