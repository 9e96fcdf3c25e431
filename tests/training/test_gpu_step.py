"""Whole steps on tensors without values, which count what a GPU would be asked for, and refuse a stray CPU tensor."""

from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Gemma2Config, Gemma3TextConfig, LlamaConfig, Qwen3Config

import tunecli
from tunecli.config.schema import TrainSettings
from tunecli.data.examples import TokenSequence
from tunecli.scoring.scorer import Scorer
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.training import step
from tunecli.training.memory import plan_memory

pytestmark = pytest.mark.needs("triton", find_spec("triton") is not None)
GIB, T4_FREE = 2**30, 14.5 * 2**30  # of its 15 GiB, once CUDA has started
SMALL = {"num_hidden_layers": 2, "vocab_size": 1000}


@pytest.fixture(scope="module")
def counting():
    from benchmarking import counting

    return counting


def plan(footprint, length, free):
    steps = SimpleNamespace(examples=SimpleNamespace(column=lambda name: np.array([length])))
    return plan_memory(footprint, steps, TrainSettings(), torch.device("cuda"), free, is_coupled=False)


def test_the_counter_sees_waits_strays_and_bytes(counting):
    with counting.Counter() as counter:
        x = torch.ones(1000).to("meta")
        (x * 2 + 1).sum().item(), x.tolist()
        with pytest.raises(RuntimeError, match="left on the CPU"):
            x[torch.tensor([1])]
    assert (counter.waits, counter.launches, counter.peak_bytes) == (3, 5, 12_000)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LlamaConfig, {"micro_batch_tokens": 300}),
        (LlamaConfig, {"method": "dpo", "adapter": "qlora", "micro_batch_tokens": 600}),
        (Qwen3Config, {"method": "orpo", "adapter": "dora", "is_t4": True, "checkpointing": "offload"}),
        (Gemma3TextConfig, {"shared": 100}),
        (Gemma2Config, {"method": "simpo"}),
    ],
)
def test_a_step_waits_once(counting, model, options):
    counter, _ = counting.count_tunecli(counting.Case(3, 256, model=model(**SMALL, sliding_window=128), **options))
    assert counter.waits == 1


@pytest.mark.slow
def test_an_8b_step_takes_half_the_launches_and_the_planned_memory(counting):
    case = counting.Case(8, 512)
    plain, (ours, footprint) = counting.count_plain(case), counting.count_tunecli(case)
    assert ours.launches <= plain.launches / 2
    assert ours.peak_bytes <= footprint.total_bytes(8 * 512, False) <= 1.2 * ours.peak_bytes


@pytest.mark.slow
def test_8b_qlora_at_2048_tokens_fits_a_t4(counting):
    counter, footprint = counting.count_tunecli(counting.Case(1, 2048, "qlora", is_t4=True, checkpointing=True))
    assert plan(footprint, 2048, T4_FREE).checkpointing is True
    assert counter.peak_bytes <= footprint.total_bytes(2048, True) <= min(1.2 * counter.peak_bytes, T4_FREE)

    # Longer rows are offloaded, if the host has the room.
    assert plan(replace(footprint, host_bytes=12 * GIB), 12_000, T4_FREE).checkpointing == "offload"
    with pytest.raises(tunecli.UserError, match=r"data\.max_length"):
        plan(replace(footprint, host_bytes=GIB), 12_000, T4_FREE)


def test_offloading_frees_what_the_plan_expects(counting):
    model = LlamaConfig(num_hidden_layers=6, vocab_size=1000)
    (kept, footprint), (offloaded, _) = (
        counting.count_tunecli(counting.Case(1, 16384, checkpointing=each, model=model)) for each in (True, "offload")
    )
    planned = footprint.total_bytes(16384, True) - footprint.total_bytes(16384, "offload")
    assert kept.peak_bytes - offloaded.peak_bytes >= planned > 0


def test_offloading_is_refused_where_it_would_free_nothing(train):
    with pytest.raises(tunecli.UserError, match="is for CUDA"):
        train(train__activation_checkpointing="offload")


@pytest.mark.parametrize(("shared", "tokens"), [(2, 400), (20, 340)])
def test_a_gpu_shares_prefixes_only_where_that_pays(counting, shared, tokens):
    case = counting.Case(4, 101, model=LlamaConfig(**SMALL), shared=shared)
    scorer = TokenScorer(counting.build_model(case), case.dtype)
    scorer.use(counting.UncheckedOps(counting.Counter(), has_flash=True), fused=False)
    sequences = [TokenSequence(np.r_[:shared, [200 + row] * (101 - shared)], np.arange(101) > 0) for row in range(4)]
    scorer.hidden_states(sequences, [np.arange(1)] * 4)
    assert scorer.computed_tokens == tokens


def test_the_next_batch_is_prepared_before_the_wait(train, monkeypatch):
    order = []

    def noting(name, function):
        return lambda *arguments: (order.append(name), function(*arguments))[1]

    monkeypatch.setattr(Scorer, "_token_inputs", noting("copy", Scorer._token_inputs))
    monkeypatch.setattr(step, "fetch", noting("wait", step.fetch))
    train(data__eval="none", train__batch_size=3)
    assert order[-5:] == ["copy", "wait", "copy", "wait", "wait"]


def test_the_first_of_two_passes_forks_the_devices_own_generator(monkeypatch):
    """Or dropout would draw anew in the second, and the cached gradients would belong to another pass."""
    forked = []
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: "state")
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: forked.append((state, device.type)))
    batcher = SimpleNamespace(scorer=SimpleNamespace(device=torch.device("mps")), forward_all=lambda *_: [])
    step._first_pass(batcher, [], None, None)
    assert forked == [("state", "mps")]
