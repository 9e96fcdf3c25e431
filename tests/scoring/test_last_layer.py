"""The last layer leaves out the tokens that nothing reads, and the gradient stays that of the model's own pass."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import oracle, tiny
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.kernels import linear, packing
from tunecli.kernels.cpu import attention, training
from tunecli.kernels.ops import Ops
from tunecli.scoring.token_scorer import TokenScorer

SEQUENCES = [TokenSequence(np.r_[5:95, start : start + 9].astype(np.int32), np.arange(99) > 94) for start in (20, 40)]


def gradient(scorer):
    total = sum(scores.total for scores in scorer(SEQUENCES))
    return torch.cat(
        [each.flatten() for each in torch.autograd.grad(total, [p for p in scorer.parameters() if p.requires_grad])]
    )


def scorers(model, ops=None):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    plain = TokenScorer(get_peft_model(model, config), torch.float32)
    (fast := copy.deepcopy(plain)).enable_fast_paths(100, Events(), ops)
    assert "fused layers" in fast.fast_paths
    return plain, fast


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_decoder(model_of, architecture, checkpoints, monkeypatch):
    (plain, fast), rows, glu = scorers(oracle.load_base(model_of(architecture)), Ops()), [], Ops.glu
    if checkpoints:
        fast.checkpoint_activations()
    monkeypatch.setattr(Ops, "glu", lambda ops, gate, *rest: rows.append(gate.shape[1]) or glu(ops, gate, *rest))
    assert (gradient(fast) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()
    assert rows[:2] == [128, 32]


@pytest.mark.skipif(not tiny.HAS_KERNELS, reason="needs the native kernels")
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2"])
def test_only_scored_tokens_have_queries_and_attend(model_of, architecture, monkeypatch):
    (plain, fast), blocks, trees = scorers(oracle.load_base(model_of(architecture))), [], []
    run, tree = training._run, attention._tree

    def noted(ops, kernel, x, projections, *rest):
        blocks.append((kernel.removeprefix("train_"), x.shape[1], len(projections)))
        return run(ops, kernel, x, projections, *rest)

    monkeypatch.setattr(training, "_run", noted)
    monkeypatch.setattr(attention, "_tree", lambda *given: trees.append(tree(*given)) or trees[-1])
    assert (gradient(fast) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()
    assert blocks[:2] == [("attention", 106, 4), ("mlp", 106, 3)]
    assert blocks[2:] == [("linears", 8, 1), ("linears", 106, 2), ("linears", 8, 1), ("mlp", 8, 3)]  # q, k and v, o
    positions, horizons = trees[-1][:2]
    assert (horizons < positions).sum() == 8


@pytest.mark.parametrize("is_native", [False, *[True] * tiny.HAS_KERNELS])
def test_the_first_layer_has_no_gradient_for_the_frozen_embeddings(model, is_native, monkeypatch):
    (_, fast), asked = scorers(oracle.load_base(model), None if is_native else Ops()), []
    backward = (maths := training._Block if is_native else linear._Pass).backward
    monkeypatch.setattr(maths, "backward", lambda *given: asked.append(given[-1]) or backward(*given))
    gradient(fast)
    assert asked == [True] * (len(asked) - 1) + [False]


def test_a_layer_that_runs_twice_leaves_nothing_out(model):
    looped = oracle.load_base(model)
    looped.model.layers[0] = looped.model.layers[-1]
    plain, fast = scorers(looped)
    assert (gradient(fast) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()


@pytest.mark.parametrize("reads_all", [False, True])
def test_an_encoder_whose_head_reads_first_tokens(train, model_of, monkeypatch, reads_all):
    def read_all(module, inputs):  # too faintly for a comparison of values
        return (inputs[0] + 1e-7 * inputs[0][:, 1:2],) if reads_all and type(module).__name__ == "BertPooler" else None

    keys, fills, scattered = {"model": model_of("bert"), "train__optimizer": "sgd"}, [], packing.scattered
    monkeypatch.setattr(packing, "scattered", lambda *given: fills.append(given[-1]) or scattered(*given))
    with torch.nn.modules.module.register_module_forward_pre_hook(read_all):
        fast, plain = (train(None, "classify", train__fast=is_fast, **keys) for is_fast in (True, False))
    assert (0.0 in fills) != reads_all and "packing" in fast["fast_paths"]
    assert tiny.losses_and_norms(fast) == pytest.approx(tiny.losses_and_norms(plain), rel=1e-4)
