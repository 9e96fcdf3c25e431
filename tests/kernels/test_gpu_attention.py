"""Each of a GPU's attention paths, on the card if there is one, and else on the CPU and on tensors without values."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.kernels import modelled_flash  # noqa: F401
from tests.kernels.textbook import JOINED, SEQUENCES, attend, textbook_attention
from tunecli.kernels.attention import ForestAttention
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.gpu import flash, padded
from tunecli.kernels.gpu.flash import FlashAttention
from tunecli.kernels.gpu.ops import GpuOps, attention_paths
from tunecli.kernels.gpu.padded import MatmulAttention, SdpaAttention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_FLASH = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 0)
needs_flash = pytest.mark.skipif(not HAS_FLASH, reason="needs sm80")
FORESTS = {
    "apart": Forest.of(SEQUENCES, shares=False),
    "nested": Forest.of(SEQUENCES),
    "one long prompt": Forest.of([np.r_[:300, 1000 + row : 1002 + 2 * row] for row in range(7)]),
    "one token": Forest.of([np.arange(1)]),
}
PATHS = {
    "flash": [FlashAttention(shared=False), FlashAttention(shared=True)],
    "sdpa": [SdpaAttention(holds_scores=False)],
    "sdpa as on mps": [SdpaAttention(holds_scores=True)],
    "matmul": [MatmulAttention()],
}


class Unchecked(GpuOps):
    def check(self, compare):
        pass


def draw(forest, heads=4, key_heads=2, width=16, value_width=None, sinks=False, dtype=torch.float16, device=DEVICE):
    generator, sizes = torch.Generator().manual_seed(0), (width, width, *[value_width or width] * 2)
    shapes = [(len(forest), *each) for each in zip((heads, key_heads, key_heads, heads), sizes, strict=True)]
    if device == "meta":
        *states, d_output = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
        return states, d_output
    *states, d_output = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    return states + [torch.randn(heads, generator=generator).to(device, dtype)] * sinks, d_output


def assert_agree(ours, expected, tolerance=2e-3):  # a few roundings to fp16
    for actual, exact in zip(ours, expected, strict=True):
        assert actual.shape == exact.shape
        assert (actual.cpu().double() - exact).norm() <= tolerance * max(exact.norm(), 1)


@pytest.mark.parametrize("window", [Window(), Window(1), Window(45), Window(40, chunked=True)], ids=str)
@pytest.mark.parametrize("forest", FORESTS)
@pytest.mark.parametrize("path", [pytest.param("flash", marks=needs_flash), *list(PATHS)[1:]])
def test_every_path_alone(path, forest, window, monkeypatch):
    for module in (flash, padded):  # so that the long prompt takes several calls
        monkeypatch.setattr(module, "_MOST_KEYS", 0)
    forest = FORESTS[forest]
    states, d_output = draw(forest)
    ours = attend(Unchecked(PATHS[path], None, pytest.fail), forest, states, d_output, window)
    assert_agree(ours, textbook_attention(forest, states, d_output, window))


@pytest.mark.parametrize(
    ("path", "window", "softcap", "shape"),
    [
        pytest.param("flash", Window(45), None, {"sinks": True}, marks=needs_flash),
        ("sdpa", Window(two_way=JOINED), None, {}),
        ("sdpa", Window(7, two_way=JOINED), None, {}),
        ("sdpa", Window(), None, {"width": 512, "heads": 1, "key_heads": 1}),
        ("sdpa", Window(), None, {"width": 24, "value_width": 16}),
        ("sdpa", Window(), None, {"dtype": torch.float32, "key_heads": 4}),
        ("matmul", Window(45), 1.5, {"sinks": True}),
    ],
)
def test_each_kind_of_layer_takes_the_fastest_path_that_can_run_it(path, window, softcap, shape, monkeypatch):
    forest, used = FORESTS["nested"], []
    states, d_output = draw(forest, **shape)
    # A CPU is slow in fp16, so there the paths' own checks run only with sinks, which no other test gives them.
    kind = GpuOps if DEVICE == "cuda" or (path == "flash" and "sinks" in shape) else Unchecked
    ops = kind(paths := attention_paths(has_flash=HAS_FLASH), None, pytest.fail)
    ours = attend(ops, forest, states, d_output, window, softcap)
    assert_agree(ours, textbook_attention(forest, states, d_output, window, softcap))
    for each in paths:
        monkeypatch.setattr(each, "forward", spy(each, used))
    attend(ops, forest, states, d_output, window, softcap)
    assert used == [PATHS[path][-1].name]


def spy(path, used):
    def forward(*arguments, own=path.forward):
        used.append(path.name)
        return own(*arguments)

    return forward


@needs_flash
def test_a_path_that_is_wrong_only_on_long_sequences_is_found_and_falls_back_alone(monkeypatch):
    paths, notices, used = attention_paths(has_flash=True)[:3], [], []

    def wrong(d_output, saved, spec, own=paths[1].backward):
        gradients = own(d_output, saved, spec)
        gradients[1][512:] = 0
        return gradients

    monkeypatch.setattr(paths[1], "backward", wrong)
    ops = GpuOps(paths, None, notices.append)
    attend(ops, FORESTS["one token"], *draw(FORESTS["one token"]), Window())
    assert notices == [f"{paths[1].name} is off, and a slower kernel runs instead: its results differ from torch's."]
    for each in paths:
        monkeypatch.setattr(each, "forward", spy(each, used))
    for forest in (FORESTS["apart"], FORESTS["nested"]):
        attend(ops, forest, *draw(forest), Window())
    assert used == ["Flash attention", "SDPA"]


@needs_flash
@pytest.mark.parametrize(("part", "call"), [("forward", 2), ("forward", 3), ("backward", 1), ("backward", 2)])
@pytest.mark.parametrize("failing", [1, 2])
def test_a_failure_in_the_middle_of_a_pass_loses_nothing(part, call, failing, monkeypatch):
    """Two checkpointed layers: the third call of `forward` is in the backward pass."""
    forest, paths, notices, calls = FORESTS["nested"], attention_paths(has_flash=True)[1:], [], []
    states, d_output = draw(forest)

    def gradients(ops):
        query, key, value = inputs = [each.clone().requires_grad_() for each in states]
        for _ in range(2):
            query = checkpoint(ForestAttention(forest, ops), query, key, value, Window(), 0.15, use_reentrant=False)
        return [query, *torch.autograd.grad(query, inputs, d_output)]

    def failing_from_then(own):
        def run(*arguments):
            calls.append(own)
            if len(calls) >= call:
                raise RuntimeError("no kernel image\nis available")
            return own(*arguments)

        return run

    expected = [each.cpu().double() for each in gradients(Unchecked(paths, None, pytest.fail))]
    for path in paths[:failing]:
        monkeypatch.setattr(path, part, failing_from_then(getattr(path, part)))
    assert_agree(gradients(Unchecked(paths, None, notices.append)), expected, 4e-3)
    assert notices == [
        f"{each.name} is off, and a slower kernel runs instead: no kernel image." for each in paths[:failing]
    ]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("MPS backend out of memory")])
def test_running_out_of_memory_is_left_to_the_step(monkeypatch, error):
    def full(*arguments):
        raise error

    monkeypatch.setattr(path := MatmulAttention(), "forward", full)
    with pytest.raises(type(error), match=str(error)):
        attend(GpuOps([path], None, pytest.fail), FORESTS["nested"], *draw(FORESTS["nested"]), Window())


HEADS = {  # queries, keys, width, window
    "llama 3": (32, 8, 128, None),
    "qwen3": (16, 8, 128, None),
    "gemma 3": (8, 4, 256, 1024),
    "gemma 4": (8, 2, 512, None),
}


@pytest.mark.parametrize("tokens", [32, 64, 2048, 32768])
@pytest.mark.parametrize(
    ("path", "model"),
    [(path, model) for path in ("flash", "sdpa", "matmul") for model in HEADS if (path, model) != ("flash", "gemma 4")],
)
def test_real_shapes_run_without_waiting_in_few_launches_and_little_memory(path, model, tokens):
    pytest.importorskip("triton")
    from benchmarking.counting import Counter

    (heads, key_heads, width, window), half = HEADS[model], tokens // 2
    sequences = [np.r_[:half, tokens * row : tokens * row + half // 4] for row in range(1, 5)]
    # The last resort on a single long row is in the other forest already, and takes seconds to count.
    for forest in [Forest.of(sequences), Forest.of([np.arange(tokens)])][: 1 if path == "matmul" else 2]:
        states, d_output = draw(forest, heads, key_heads, width, device="meta")
        with Counter() as counter:
            results = attend(Unchecked(PATHS[path], None, pytest.fail), forest, states, d_output, Window(window))
        assert [(each.shape, each.dtype) for each in results] == [
            (each.shape, each.dtype) for each in (d_output, *states)
        ]
        assert counter.waits == 0
        scores = tokens * min(tokens, 2 * (window or tokens)) * heads
        assert counter.launches < (120 + 60 * scores / 2**26 if path == "matmul" else 120)
        assert counter.peak_bytes < 24 * d_output.nbytes + (2**32 if path == "matmul" else 2**24 + tokens**2)
