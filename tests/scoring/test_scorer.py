import copy

import numpy as np
import pytest
import torch

from tests import oracle, tiny
from tunecli.data.examples import TokenSequence
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.kernels import mixers
from tunecli.scoring.token_scorer import TokenScorer


def sequence(*ids):
    return TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) > 0)


def probed(model, dtype=torch.float32):
    scorer, notices = TokenScorer(model.to(dtype).requires_grad_(False), dtype), tiny.Notices()
    scorer.enable_fast_paths(100, Events([notices]))
    return scorer, notices


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_sequences_scores_do_not_depend_on_its_neighbour(model_of, architecture, dropout):
    scorer, _ = probed(oracle.load_base(model_of(architecture)))
    scorer.set_dropout(dropout)
    watched = sequence(*range(50, 70))
    first, second = (scorer([sequence(*range(start, start + 9)), watched])[1].logprobs for start in (5, 20))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_finds_a_leak_too_faint_for_a_comparison(model_of, dtype, monkeypatch):
    model = oracle.load_base(model_of("lfm2"))
    model.model.layers[0].conv.out_proj.weight.data *= 1e-6
    assert probed(copy.deepcopy(model), dtype)[0].packs
    monkeypatch.setattr(mixers, "_find_mixers", lambda _: [])  # as if it were of an unknown kind
    scorer, notices = probed(model, dtype)
    assert not scorer.packs
    assert notices.mention("carries state")


def test_a_model_that_bends_its_logits_in_its_own_way_takes_the_plain_path(model):
    def bend(module, inputs, output):
        output.logits = output.logits.abs()

    bent = oracle.load_base(model)
    bent.register_forward_hook(bend)
    scorer, notices = probed(bent)
    assert scorer.fast_paths == []
    assert notices.mention("more to its logits")


@pytest.mark.parametrize(
    "activation",
    [torch.nn.Tanh(), torch.nn.GELU(), torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-100, 100))],
    ids=["other", "nearly the same", "the same but for large inputs"],
)
def test_a_layer_unlike_its_fused_twin_falls_back_alone(model, activation):
    changed = oracle.load_base(model)
    changed.model.layers[0].mlp.act_fn = activation
    scorer, notices = probed(changed)
    assert scorer.fast_paths == ["chunked head", "packing", "fused layers"] and not notices
    assert [module for module, layout in scorer._fused.layouts.items() if not layout] == [changed.model.layers[0].mlp]


def test_a_difference_that_only_the_whole_model_shows_turns_fusion_off(model):
    changed = oracle.load_base(model)
    changed.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    scorer, notices = probed(changed)
    assert scorer.fast_paths == ["chunked head", "packing"]
    assert notices.mention("Fused layers are off")


def test_the_fast_paths_leave_other_instances_alone(model):
    probed(oracle.load_base(model))
    other = oracle.load_base(model)
    assert other.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in other.modules())


def test_a_model_that_overflows_fp16_is_told_from_one_that_fails_the_probe(model):
    loud = oracle.load_base(model)
    loud.model.layers[0].mlp.down_proj.weight.data *= 1e7
    with pytest.raises(UserError, match="overflow fp16"):
        probed(loud, torch.float16)
