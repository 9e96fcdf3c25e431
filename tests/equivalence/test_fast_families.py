"""Each family on the fast paths, beside transformers and peft on one sequence at a time."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from tests import families, oracle, tiny
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.inference.engine import generate
from tunecli.inference.request import Decoding
from tunecli.kernels.attention import ForestAttention
from tunecli.kernels.forest import Forest
from tunecli.kernels.gpu.ops import GpuOps, attention_paths
from tunecli.kernels.ops import Ops
from tunecli.models.structure import language_model, other_parts
from tunecli.scoring.token_scorer import TokenScorer

_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SHAPE |= {"num_key_value_heads": 1}
_MAMBA = {"mamba_d_state": 4, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
OTHERS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "olmo2": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    # These two are Llama's as far as a probe's few tokens go.
    "olmo": {"clip_qkv": 30.0},
    "ministral3": {"max_position_embeddings": 128, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
}
# The blocks that run fused, where that isn't all three kinds.
FUSED = dict.fromkeys(["qwen3_vl_moe", "qwen3_moe", "gpt_oss"], ("Attention", "Norm"))
FUSED |= dict.fromkeys(["gemma4", "gemma4_moe", "llama4", "ministral3"], ("MLP", "Norm")) | {"olmo": ("MLP",)}


def tuned(folder):
    model = oracle.load_base(folder)
    text = set(language_model(model).modules())
    targets = [
        path
        for path, module in model.named_modules()
        if module in text and type(module) is torch.nn.Linear and not path.endswith(("dt_proj", "mamba.out_proj"))
    ]
    return inject_adapter_in_model(
        LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False), model
    ).eval()


def fast(model):
    scorer, notices = TokenScorer(model, torch.float32), tiny.Notices()
    scorer.enable_fast_paths(100, Events([notices]))
    assert scorer.fast_paths == ["chunked head", "packing", "fused layers"], notices
    return scorer


def gradient(model, outputs):
    loss = sum((index + 1) * output.sum() for index, output in enumerate(outputs))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


def assert_same(model, ours, theirs, their_gradient):
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs), rtol=1e-4, atol=1e-4)
    assert (gradient(model, ours) - their_gradient).norm() < 1e-4 * their_gradient.norm()


@pytest.mark.parametrize("name", [*families.FAMILIES, *OTHERS])
def test_scores_gradients_and_greedy_answers(name, family_of, tmp_path):
    folder = tiny.make_model(tmp_path, name, **_SHAPE | OTHERS[name]) if name in OTHERS else family_of(name)
    model, rng = tuned(folder), np.random.default_rng(0)
    start, *ends = (rng.integers(3, 250, length, np.int32) for length in (44, 3, 9, 1, 5, 6))
    rows = [*(np.r_[start, end] for end in ends[:4]), start[:20], np.r_[start[:7], ends[4]], ends[4]]
    tensors = [torch.from_numpy(row).long()[None] for row in rows]
    logprobs = [model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[:, 1:].T)[:, 0] for ids in tensors]
    expected = gradient(model, logprobs)
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    answers = [model.generate(input_ids=ids, **options)[0, -4:].tolist() for ids in tensors[3:6]]

    scorer, sequences = fast(model), [TokenSequence(row, np.arange(len(row)) > 0) for row in rows]
    kinds = {type(layout).__name__ for layout in scorer._fused.layouts.values() if layout}
    assert kinds == set(FUSED.get(name, ["Attention", "MLP", "Norm"]))
    in_towers = [each for part in other_parts(model).values() for each in part.modules()]
    assert {type(each).__name__ for each in in_towers if "forward" in vars(each)} <= {"GELUTanh"}
    assert [answer.ids for answer in generate(scorer, rows[3:6], Decoding((), 4), Events())] == answers
    assert scorer.decodes_natively is not False
    assert_same(model, [scores.logprobs for scores in scorer(sequences)], logprobs, expected)
    scorer.checkpoint_activations()
    passes = scorer(sequences[:5]) + scorer(sequences[5:])  # both are recomputed after the second has run
    assert_same(model, [scores.logprobs for scores in passes], logprobs, expected)


def assert_forest_equals_rows(model, rows, name, extra):
    """`extra` gives the model's input of that name for some ids and their positions."""

    def inputs(ids, positions):
        ids, positions = torch.from_numpy(ids)[None], torch.from_numpy(positions)[None]
        return {"input_ids": ids, "position_ids": positions, name: extra(ids, positions)}

    mix = torch.randn(32, 3)
    expected = [model.base_model(**inputs(row, np.arange(len(row))))[0][0] @ mix for row in rows]
    their_gradient, scorer, forest = gradient(model, expected), fast(model), Forest.of(rows).padded(32)
    for ops in (scorer.ops, Ops(), GpuOps(attention_paths(has_flash=False), None, pytest.fail)):
        hidden = scorer.run_backbone(**inputs(forest.ids, forest.positions), forest=ForestAttention(forest, ops))
        assert_same(model, [hidden[path] @ mix for path in forest.paths], expected, their_gradient)


PICTURED = [np.r_[5:9, 100:130, 9, end, 140:144, 11] for end in (20, 21)] + [np.r_[5:9, 150:157, 9], np.r_[6:9]]


@pytest.mark.parametrize(
    ("name", "types", "text"),
    [("gemma3", "token_type_ids", {}), ("gemma4", "mm_token_type_ids", {"use_bidirectional_attention": "vision"})],
)
def test_picture_tokens_see_each_other_in_the_layers_where_the_model_has_them(name, types, text, tmp_path):
    assert_forest_equals_rows(
        tuned(families.make(name, tmp_path, text_config=text)), PICTURED, types, lambda ids, _: (ids >= 100).long()
    )


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_positions_on_three_axes(name, family_of):
    def axes(ids, positions):
        return torch.stack([positions, positions // 3, ids % 7])

    assert_forest_equals_rows(tuned(family_of(name)), PICTURED, "position_ids", axes)
