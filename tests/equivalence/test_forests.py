"""Any forest gives the loss and gradient of its sequences run one at a time."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import oracle, tiny
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.kernels.gpu.ops import GpuOps, attention_paths
from tunecli.kernels.ops import Ops
from tunecli.scoring.token_scorer import TokenScorer


@st.composite
def forests(draw):
    """Each sequence keeps some of an earlier one and adds to it: nothing, a token, or more than a tile."""
    rng, sequences = np.random.default_rng(draw(st.integers(0, 999))), [[]]
    for _ in range(draw(st.integers(1, 6))):
        earlier = draw(st.sampled_from(sequences))
        kept = earlier[: draw(st.sampled_from([0, 1, len(earlier) // 2, len(earlier)]))]
        added = max(2 - len(kept), draw(st.sampled_from([0, 1, 5, 31, 70, 170])))
        sequences.append((kept + rng.integers(3, 300, added).tolist())[:400])
    return sequences[1:]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    @functools.cache
    def make(architecture, window):
        folder = tmp_path_factory.mktemp("forests")
        base = tiny.make_model(folder / "base", architecture, **({"sliding_window": window} if window else {}))
        adapter = oracle.make_adapter(base, folder / "adapter", use_dora=architecture == "qwen3")
        plain, native, in_torch, gpu = (TokenScorer(oracle.load_tuned(base, adapter), torch.float32) for _ in range(4))
        padded = GpuOps(attention_paths(has_flash=False), None, pytest.fail)
        for fast, ops in ((native, None), (in_torch, Ops()), (gpu, padded)):
            fast.enable_fast_paths(400, Events(), ops)
            assert fast.fast_paths == ["chunked head", "packing", "fused layers"]
        assert native.has_native_kernels == tiny.HAS_KERNELS
        return plain, native, in_torch, gpu

    return make


@pytest.mark.parametrize(
    ("architecture", "window"), [("llama", None), ("qwen3", None), ("mistral", 3), ("mistral", 100), ("gemma2", 40)]
)
@settings(max_examples=15)
@given(forest=forests())
@example(forest=[[5, 6, 7], [5, 6, 7]])
@example(forest=[[5, 6, 7, 8, 9], [5, 6, 7]])
@example(forest=[[5, 6]])
@example(forest=[[5, 6, 7], [8, 6, 7]])
def test_loss_and_gradient(twins, architecture, window, forest):
    rng, sequences = np.random.default_rng(0), []
    for ids in forest:
        trained = rng.random(len(ids)) < 0.5
        trained[0], trained[rng.integers(1, len(ids))] = False, True
        sequences.append(TokenSequence(np.array(ids, np.int32), trained))
    results = []
    for scorer in twins(architecture, window):
        scores = scorer(sequences)
        loss = sum((index + 1) * score.total for index, score in enumerate(scores))
        gradients = torch.autograd.grad(
            loss, [parameter for parameter in scorer.parameters() if parameter.requires_grad]
        )
        results.append((torch.cat([score.logprobs for score in scores]), torch.cat([g.flatten() for g in gradients])))
    plain_logprobs, plain_gradient = results[0]
    for fast_logprobs, fast_gradient in results[1:]:
        torch.testing.assert_close(fast_logprobs, plain_logprobs, rtol=1e-5, atol=1e-5)
        assert (fast_gradient - plain_gradient).norm() < 1e-4 * plain_gradient.norm()
