"""The Triton kernels beside their twins in fp64: on the card if there is one, and else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import oracle, tiny
from tests.kernels import modelled_flash  # noqa: F401
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.kernels.gpu.ops import GpuOps, attention_paths
from tunecli.kernels.ops import Ops
from tunecli.scoring.token_scorer import TokenScorer

pytestmark = [
    pytest.mark.needs("triton", find_spec("triton") is not None),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),  # the interpreter is NumPy
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_SM80 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3} | ({torch.bfloat16: 8e-3} if HAS_SM80 else {})  # it has no bf16
SHAPES = [(1, 2), (7, 38), (67, 128), (3, 2050), (2, 5376)]
SHARED_MEMORY = {"75": 65_536, "80": 166_912, "89": 101_376, "90": 232_448}  # for a block, in bytes


@pytest.fixture
def ops():
    from tunecli.kernels.gpu.triton_ops import TritonOps

    return TritonOps()


@pytest.fixture(params=TOLERANCES, ids=str)
def draw(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(DEVICE, request.param)


def assert_agree(ours, expected):
    for actual, exact in zip(ours, expected, strict=True):
        assert actual.shape == exact.shape
        assert (actual.double() - exact).norm() <= TOLERANCES[ours[0].dtype] * exact.norm()


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize(("rows", "width"), SHAPES[1:])
def test_the_norm(ops, draw, rows, width, offset):
    x, weight, d_output = draw(rows, 2, width).transpose(0, 1), draw(width), draw(2, rows, width)
    output, inverse_rms = ops.rms_norm(x, weight, 0.1, offset)
    wide = x.double().requires_grad_()
    expected = torch.nn.functional.rms_norm(wide, [width], weight.double() + offset, 0.1)
    ours = output, ops.rms_norm_backward(d_output, x, weight, inverse_rms, offset)
    assert_agree(ours, [expected, *torch.autograd.grad(expected, wide, d_output.double())])


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize(("rows", "width"), SHAPES[:3])
def test_rotary(ops, draw, rows, heads, width, direction):
    inputs = draw(rows, heads, width), draw(rows, 1, width), draw(rows, 1, width)
    assert_agree([ops.rotary(*inputs, direction)], [Ops().rotary(*(each.double() for each in inputs), direction)])


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("spread", [1, 200])
@pytest.mark.parametrize("shape", SHAPES[1:4])
def test_gated_activations(ops, draw, shape, spread, activation):
    gate, up, d_product = spread * draw(*shape), draw(*reversed(shape)).T, draw(*shape)
    wide = [each.double().requires_grad_() for each in (gate, up)]
    product = Ops().glu(*wide, activation)
    expected = product, *torch.autograd.grad(product, wide, d_product.double()), product
    assert_agree([ops.glu(gate, up, activation), *ops.glu_backward(d_product, gate, up, activation)], expected)


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_exponentials(ops, draw, shape):
    logits, floors = 9 * draw(*shape) - 30, 9 * draw(shape[0], 1).float() - 10
    logits[:, 1] = logits[0] = -torch.inf
    scaled = 0.5 * logits.double()
    peaks = scaled.amax(1, keepdim=True).maximum(floors)
    factors = (scaled - peaks).exp()
    assert_agree(ops.exponentiate(logits, 0.5, floors), [factors, peaks, factors.sum(1, keepdim=True)])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_is_passed_on_so_that_its_step_is_skipped(ops, draw, fault):
    x, y = draw(2, 5, 40)
    x[3, 3] = fault
    results = (
        ops.rms_norm(x, y[0], 1e-6)[0],
        ops.glu(x, y, "silu"),
        ops.exponentiate(x.clone(), 1.0, y[:, :1].float())[2],
    )
    assert not any(result.isfinite().all() for result in results)


@pytest.mark.parametrize("fault", ["wrong", "broken", "broken later"])
def test_a_faulty_kernel_falls_back_alone(ops, draw, fault, monkeypatch):
    calls, notices, launch = [], [], ops.launch

    def faulty(kernel, programs, *arguments, **constants):
        calls.append(kernel.fn.__name__)
        if calls[-1] == "glu" and fault != "wrong" and len(calls) > (fault == "broken later"):
            raise RuntimeError("Failed to find C compiler")
        launch(kernel, programs, *arguments, **constants)
        if calls[-1] == "glu" and fault == "wrong":
            arguments[2][..., -1] = 0

    monkeypatch.setattr(ops, "launch", faulty)
    guarded, (gate, up) = GpuOps([], ops, notices.append), draw(2, 7, 38)
    for _ in range(2):
        assert torch.equal(guarded.glu(gate, up, "silu"), Ops().glu(gate, up, "silu"))
    guarded.rms_norm(gate, up[0], 1e-6)
    assert calls == ["glu"] * (1 + (fault == "broken later")) + ["rms_norm"] * 2  # its check, and then itself
    assert len(notices) == 1 and notices[0].startswith("Triton's glu is off")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_a_model_on_all_of_a_gpus_kernels_has_the_plain_gradient(
    ops, model_of, tmp_path, architecture, dtype, tolerance
):
    base, rng = model_of(architecture), np.random.default_rng(0)
    adapter, start = oracle.make_adapter(base, tmp_path), rng.integers(3, 250, 20)
    rows = [np.r_[start[:kept], rng.integers(3, 250, 9)] for kept in (20, 20, 5, 0)]
    plain, model = oracle.load_tuned(base, adapter), oracle.load_tuned(base, adapter).to(DEVICE)
    for weight in (each for each in model.parameters() if not each.requires_grad):
        weight.data = weight.data.to(dtype)
    loss = sum(
        plain(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) for ids in (torch.tensor(row)[None] for row in rows)
    )

    scorer, notices = TokenScorer(model, dtype), tiny.Notices()
    paths = attention_paths(has_flash=HAS_SM80 or DEVICE == "cpu")
    scorer.enable_fast_paths(100, Events([notices]), guarded := GpuOps(paths, ops, pytest.fail))
    assert scorer.fast_paths == ["chunked head", "packing", "fused layers"], notices
    scorer.checkpoint_activations(offload=True)
    ours = -sum(each.total for each in scorer([TokenSequence(row, np.arange(len(row)) > 0) for row in rows]))
    expected, actual = (
        torch.cat(
            [
                each.flatten().cpu()
                for each in torch.autograd.grad(total, [p for p in owner.parameters() if p.requires_grad])
            ]
        )
        for total, owner in ((loss, plain), (ours, model))
    )
    assert ours.item() == pytest.approx(loss.item(), rel=tolerance)
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert len({name for name, _ in guarded._works if name.startswith("Triton")}) == 6


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile for this card")
def test_every_kernel_compiles_for_every_card_within_its_shared_memory(tmp_path):
    from tunecli.kernels.gpu import triton_kernels

    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *SHARED_MEMORY]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = {name for name, each in vars(triton_kernels).items() if hasattr(each, "fn") and name[0] != "_"}
    for card, limit in SHARED_MEMORY.items():
        shared = json.loads(done.stdout)[card]
        assert set(shared) == kernels and max(shared.values()) <= limit
