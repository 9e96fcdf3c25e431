import copy
import functools
import random
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, LlamaConfig, TopKLogitsWarper, TopPLogitsWarper

from tests import tiny
from tunecli.events import Events
from tunecli.inference import cached_decoder, engine
from tunecli.inference.cached_decoder import CachedDecoder
from tunecli.inference.engine import generate
from tunecli.inference.request import Decoding, Request, build_trie
from tunecli.inference.sampling import sample
from tunecli.kernels.logprobs import LogitTransform
from tunecli.kernels.ops import Ops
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
    assert scorer.decodes_natively is (True if scorer.decodes_forests and tiny.HAS_KERNELS else None)


@pytest.mark.parametrize(("shared", "fast"), [(0, True), (40, True), (3, False)])
def test_long_answers_in_several_batches(model, shared, fast, monkeypatch):
    monkeypatch.setattr(engine, "MOST_ROWS", 9)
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
    monkeypatch.setattr(engine, "MOST_ROWS", 1)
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


def counting_tokens(scorer):
    counts = []
    hook = scorer.transformer.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.append(ids[0].numel())
    )
    return counts, hook


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt2", "lfm2"])
def test_requests_join_and_leave_at_any_step(name, model_of, in_torch):
    """Later prompts continue earlier ones by a little or by a lot, repeat them, or stop short of them."""
    plain, scorer = load(model_of(name))
    if in_torch:
        scorer = TokenScorer(copy.deepcopy(plain).requires_grad_(False), torch.float32)
        scorer.enable_fast_paths(100, Events(), Ops())
    rng, machine, requests = random.Random(1), engine.Engine(scorer, Events()), []
    for _ in range(14):
        earlier = rng.choice(requests) if requests else None
        start = [*earlier.prompt, *earlier.answer.ids][: rng.choice([1, 9, 40, 40])] if earlier else []
        prompt = np.array(start + rng.choices(range(250), k=rng.choice([0, 2, 25]) if start else 20))
        requests.append(Request(prompt, Decoding(STOPS, 7)))
        machine.submit(requests[-1])
        machine.submit(dropped := Request(prompt[:5], Decoding((), 50)))
        for _ in range(rng.randint(0, 3)):
            machine.step()
        machine.cancel(dropped)
    machine.run([])
    for request in requests:
        ids, stopped, logprob = one_at_a_time(plain, request.prompt, 7)
        assert (request.answer.ids, request.answer.stopped) == (ids, stopped)
        assert request.answer.logprob == pytest.approx(logprob, abs=1e-3)


def test_a_shared_start_is_stored_once_and_a_later_turn_computes_only_what_is_new(model):
    machine, decoding = engine.Engine(scorer := load(model)[1], Events()), Decoding((), 5)
    machine.run(samples := [Request(np.arange(100), decoding) for _ in range(8)])
    assert machine._decoder.cached_tokens == 0 and np.count_nonzero(machine._decoder._cache._users) == 1 + 100 + 8 * 4
    counts, hook = counting_tokens(scorer)
    with hook:
        machine.run([Request(np.r_[:100, samples[0].answer.ids, 7, 8], decoding)])
    assert counts == [3, 1, 1, 1, 1]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_full_cache_sets_answers_aside_and_they_come_out_the_same(model_of, name, monkeypatch):
    scorer, rng = load(model_of(name))[1], np.random.default_rng(0)
    rows, decoding = list(rng.integers(0, 250, (12, 20))), Decoding((), 15, temperature=1)
    expected = [answer.ids for answer in generate(scorer, rows, decoding, Events())]
    monkeypatch.setattr(engine, "cache_capacity", lambda scorer: 120)
    monkeypatch.setattr(engine, "_RESERVED_TOKENS", 2)
    machine, set_aside = engine.Engine(scorer, Events()), set()
    machine.waiting += (requests := [Request(row, decoding, number) for number, row in enumerate(rows)])
    while not machine.is_idle:
        machine.step()
        set_aside |= {request for request in machine.waiting if request.answer.ids}
        assert machine._decoder.cached_tokens <= 120 or len(machine.running) == 1
    assert set_aside and [request.answer.ids for request in requests] == expected


@pytest.mark.needs("a C++ compiler", tiny.HAS_KERNELS)
def test_a_native_step_that_differs_gives_way_to_its_twin(model):
    plain, notices = load(model)[0], tiny.Notices()
    scorer = TokenScorer(copy.deepcopy(plain).requires_grad_(False), torch.float32)
    scorer.enable_fast_paths(100, Events())
    machine = engine.Engine(scorer, Events([notices]))
    machine._decoder._native = SimpleNamespace(blocks={scorer.transformer.model.layers[0].mlp: lambda x, _: x})
    machine.run([request := Request(np.arange(9), Decoding(STOPS, 6))])
    assert request.answer.ids == one_at_a_time(plain, np.arange(9), 6)[0]
    assert notices.mention("Native decoding is off") and scorer.decodes_natively is False


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (None, 0.6), (None, 0.9999), (20, 0.7), (3, None)])
def test_draws_follow_the_distribution_that_transformers_would_sample(top_k, top_p):
    logits, count = 3 * torch.randn(1, 1500, generator=torch.Generator().manual_seed(0)), 4000
    expected = logits / 0.8
    for warper in [TopKLogitsWarper(top_k)] if top_k else []:
        expected = warper(None, expected)
    expected = (TopPLogitsWarper(top_p)(None, expected) if top_p else expected).softmax(-1)[0].double()
    decoding = Decoding((), 1, temperature=0.8, top_k=top_k, top_p=top_p)
    requests = [Request(np.arange(1), decoding, number) for number in range(count)]
    greedy = Request(np.arange(1), Decoding((), 1))
    (*drawn, best), logprobs, _ = zip(*sample(logits.expand(count + 1, -1), [*requests, greedy]), strict=True)
    assert best == logits.argmax() and logprobs[:9] == pytest.approx(logits.log_softmax(-1)[0, drawn[:9]].tolist())
    seen, is_common = torch.tensor(drawn).bincount(minlength=1500), expected * count >= 10
    assert not seen[expected == 0].any()
    bins = [
        torch.cat([each[is_common], each[~is_common].sum()[None]]) for each in (seen, count * expected / expected.sum())
    ]
    assert chisquare(*(each[bins[1] > 0] for each in bins)).pvalue > 0.01


@pytest.mark.needs("triton", find_spec("triton") is not None)
def test_a_gpu_decodes_in_a_few_fixed_shapes_without_waiting():
    from benchmarking import counting

    case = counting.Case(1, 1, model=LlamaConfig(num_hidden_layers=1, vocab_size=1000))
    scorer, counter = TokenScorer(counting.build_model(case).requires_grad_(False), case.dtype), counting.Counter()
    scorer.use(counting.UncheckedOps(counter, has_flash=True), fused=True)
    scorer.transform, decoder = LogitTransform(), CachedDecoder(scorer, 0, Events())
    requests = [Request(np.r_[:20, [row] * row], Decoding((), 9)) for row in range(8)]
    with torch.no_grad(), counter:
        decoder.start(requests)
        counts, _ = counting_tokens(scorer)
        for rows in range(8, 0, -1):
            for request in requests[:rows]:
                request.add(5, 0.0)
            assert decoder.advance(requests[:rows]).shape == (rows, 1000)
    assert counts == [8, 8, 8, 8, 4, 4, 2, 1] and counter.waits == 0


def test_a_long_prompt_takes_turns_with_running_answers_and_can_be_cancelled_half_read(model, monkeypatch):
    monkeypatch.setattr(engine, "_SHARED_CPU_TOKENS", 40)
    (plain, scorer), prompt = load(model), np.random.default_rng(0).integers(0, 250, 130)
    machine, (counts, hook) = engine.Engine(scorer, Events(), is_shared=True), counting_tokens(scorer)
    machine.waiting += [
        short := Request(prompt[-3:], Decoding((), 30)),
        dropped := Request(prompt[1:], Decoding((), 5)),
    ]
    with hook:
        for _ in range(3):
            machine.step()
        machine.cancel(dropped)
        machine.submit(long := Request(prompt, Decoding(STOPS, 5)))
        while not long.answer.tokens:
            machine.step()
    assert max(counts) <= 64 and len(short.answer.ids) == 6  # a piece is padded to a multiple of 32
    machine.run([])
    assert long.answer.ids == one_at_a_time(plain, prompt, 5)[0] and machine._decoder.cached_tokens == 0


@pytest.mark.needs("the native kernels", tiny.HAS_KERNELS)
def test_weights_that_bf16_holds_are_read_in_it_to_the_same_bits(tmp_path, model, monkeypatch):
    def answer(folder):
        loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        (scorer := TokenScorer(loaded, torch.float32)).enable_fast_paths(100, Events())
        (only,) = generate(scorer, [np.arange(9)], Decoding((), 40), Events())
        return only, scorer.fused_layers.projection(scorer.transformer.get_output_embeddings()).narrow is not None

    narrowed = answer(half := tiny.make_model(tmp_path, dtype="bfloat16"))
    assert (narrowed[1], answer(model)[1]) == (True, False)
    monkeypatch.setattr(cached_decoder, "free_memory", lambda device: 0)
    assert answer(half) == (narrowed[0], False)
