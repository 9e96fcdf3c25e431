"""The last layer leaves out the tokens that nothing reads, and the gradient stays that of the model's own pass."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import oracle, tiny
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.kernels import packing
from tunecli.kernels.cpu import ops as native
from tunecli.kernels.cpu.ops import NativeOps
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
    (plain, fast), projected, trees = scorers(oracle.load_base(model_of(architecture))), [], []
    project, tree_of = NativeOps.project, native.tree_of
    monkeypatch.setattr(
        NativeOps, "project", lambda ops, x, own: projected.append((len(x), len(own.bs))) or project(ops, x, own)
    )
    monkeypatch.setattr(native, "tree_of", lambda *given: trees.append(tree_of(*given)) or trees[-1])
    assert (gradient(fast) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()
    assert projected[-5:] == [(8, 1), (106, 2), (8, 1), (8, 2), (8, 1)]  # q, k and v, o, gate and up, down
    positions, horizons = trees[-1][:2]
    assert (horizons < positions).sum() == 8


def test_the_first_layer_has_no_gradient_for_the_frozen_embeddings(model, monkeypatch):
    (_, fast), asked, backward = scorers(oracle.load_base(model), Ops()), [], Ops.project_backward
    monkeypatch.setattr(Ops, "project_backward", lambda *given: asked.append(given[-1]) or backward(*given))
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
