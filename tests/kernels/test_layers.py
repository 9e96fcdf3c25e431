import numpy as np
import pytest
import torch

from tests import oracle
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.files import cache_root
from tunecli.kernels.blocks import _rotated
from tunecli.kernels.cpu.check import checked_ops
from tunecli.kernels.layers import FusedLayers
from tunecli.kernels.logprobs import LogitTransform, chunked_logprobs, plain_logprobs
from tunecli.kernels.ops import Ops
from tunecli.scoring.token_scorer import TokenScorer


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_adapter_dropout_is_pefts(model_of, tmp_path, architecture, dora):
    base = model_of(architecture)
    scorer = TokenScorer(
        oracle.load_tuned(base, oracle.make_adapter(base, tmp_path, lora_dropout=0.3, use_dora=dora)), torch.float32
    )
    scorer.set_dropout(True)

    def gradients():
        torch.manual_seed(0)
        logits = scorer.model(input_ids=torch.arange(10, 30)[None]).logits
        return torch.autograd.grad(logits.square().mean(), [p for p in scorer.parameters() if p.requires_grad])

    plain = gradients()
    FusedLayers(scorer.transformer, scorer.language_model, scorer.ops)
    torch.testing.assert_close(gradients(), plain, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.25), LogitTransform(2.0, 5.0)])
@pytest.mark.parametrize("vocabulary", [1025, 3000])
@pytest.mark.parametrize("native", [False, True])
def test_the_chunked_head_over_many_blocks(transform, vocabulary, native):
    ops = checked_ops(torch.float32, cache_root() / "kernels", print) if native else Ops()
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, vocabulary).requires_grad_(False), (8 * torch.randn(2100, 16)).requires_grad_()
    targets, weights = torch.randint(vocabulary, (2100,)), torch.randn(2100)
    targets[::2], targets[1] = head(hidden).argmax(-1)[::2], vocabulary - 1
    ours = chunked_logprobs(ops, hidden, targets, head, transform)
    theirs = plain_logprobs(transform(head(hidden)), targets)
    torch.testing.assert_close(ours[0], theirs[0])
    assert ours[1][::2].all() and not ours[1][theirs[0] < -9].any()
    torch.testing.assert_close(*(torch.autograd.grad(each[0] @ weights, hidden) for each in (ours, theirs)))


def test_rotary_turns_back_when_a_heads_halves_have_different_angles():
    """Positions on several axes can give them, which no text does."""
    torch.manual_seed(0)
    x, (cos, sin) = torch.randn(3, 2, 6, dtype=torch.float64, requires_grad=True), torch.randn(2, 3, 1, 4).double()
    assert torch.autograd.gradcheck(lambda states: _rotated(Ops(), cos, sin, states), x)


def kept_bytes(scorer, length):
    """What the forward pass saves for the backward pass, beside the weights."""
    weights, kept = {parameter.untyped_storage().data_ptr() for parameter in scorer.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scorer([TokenSequence(np.arange(length + 1, dtype=np.int32) % 300, np.arange(length + 1) > 0)])
    return sum(storage.nbytes() for pointer, storage in kept.items() if pointer not in weights)


def test_what_is_kept_is_little_linear_in_length_and_no_dequantised_weight(model, tmp_path):
    adapter, kept = oracle.make_adapter(model, tmp_path), {}
    # For each token and layer: two norms' inputs and outputs, q, k and v, attention's output, gate and up, seven
    # adapters' low ranks and a few scales. Then the last norm's input, the head's derivative and the rotary angles.
    numbers = 2 * (4 * 64 + (64 + 32 + 32) + 64 + 2 * 128 + 7 * 4 + 8) + 2 * 64 + 2 * 16
    for bits in (None, 4):
        scorer = TokenScorer(oracle.load_tuned(model, adapter, bits), torch.float32)
        scorer.enable_fast_paths(1025, Events())
        kept[bits] = kept_bytes(scorer, 256)
        assert kept[bits] <= 256 * 4 * numbers
        assert kept_bytes(scorer, 1024) == 4 * kept[bits]
    assert kept[4] == kept[None]


def test_a_norms_output_is_a_tensor_like_any_other(model, tmp_path):
    scorer = TokenScorer(oracle.load_tuned(model, oracle.make_adapter(model, tmp_path)), torch.float32)
    scorer.enable_fast_paths(100, Events())
    sizes = []

    def watch(_, __, output):
        sizes.append(output.norm())
        output.register_hook(lambda gradient: sizes.append(gradient.norm()))

    scorer.transformer.model.layers[0].post_attention_layernorm.register_forward_hook(watch)
    scorer([TokenSequence(np.arange(33, dtype=np.int32), np.arange(33) > 0)])[0].total.backward()
    assert len(sizes) == 2 and all(sizes)
