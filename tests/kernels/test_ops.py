"""torch's ops, and each build of the native ones that this CPU can run, beside textbook formulas in fp64."""

import os
from pathlib import Path

import bitsandbytes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tests import oracle, tiny
from tests.kernels.textbook import JOINED, SEQUENCES, attend, exact, textbook_attention
from tunecli.config.schema import ModelSettings
from tunecli.events import Events
from tunecli.files import cache_root
from tunecli.inference.cached_decoder import CachedDecoder
from tunecli.inference.request import Decoding, Request
from tunecli.kernels.cached_attention import CachedPass, Pool
from tunecli.kernels.cpu.library import Target, targets, usable_instructions
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.ops import Ops
from tunecli.models.adapters import load_adapter
from tunecli.models.weights import load_weights
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.loading import open_model

TYPES = (torch.float32, torch.bfloat16)
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 8e-3}  # a few roundings
TARGETS = [target for dtype in TYPES for target in targets(dtype, usable_instructions()) if tiny.HAS_KERNELS]
MODELLED_AMX = Target(torch.bfloat16, False, "amx")
WIDTHS = [2, 16, 38, 576]


def name_of(build):
    return "-".join(map(str, vars(build).values())) if isinstance(build, Target) else str(build)


@pytest.fixture(scope="module", params=[*TYPES, *TARGETS, *[MODELLED_AMX] * tiny.HAS_KERNELS], ids=name_of)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def ops(build):
    with pytest.MonkeyPatch.context() as patch:
        if build == MODELLED_AMX:
            model = Path(__file__).with_name("modelled_tiles.h")
            patch.setenv("CXX", f"{os.environ.get('CXX') or tiny.COMPILER} -include '{model}'")
        return NativeOps(build, cache_root() / "kernels") if isinstance(build, Target) else Ops()


@pytest.fixture
def draw(build):
    """Random tensors of the build's type, with threads enough to cut every kernel's work up unevenly."""
    threads, generator = torch.get_num_threads(), torch.Generator().manual_seed(0)
    torch.set_num_threads(3 if isinstance(build, Target) else threads)
    yield lambda *shape: torch.randn(shape, generator=generator).to(getattr(build, "dtype", build))
    torch.set_num_threads(threads)


def assert_agree(ours, theirs, dtype):
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.shape == expected.shape
        assert (actual.double() - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("rows", "columns", "depths"),
    [(32, 16, [16]), (1056, 80, [48, 16]), (16, 208, [1568, 32, 16]), (7, 16, [16, 4]), (32, 16, [16, 8])],
)
@pytest.mark.parametrize("transposed", ["", "left", "right"])
def test_products(ops, draw, rows, columns, depths, transposed):
    terms = [
        (
            draw(depth, rows).T if transposed == "left" else draw(rows, depth + 16)[:, 16:],
            draw(columns, depth).T if transposed == "right" else draw(depth, columns),
        )
        for depth in depths
    ]
    total = ops.add_products(iter(terms))
    left, right = terms[0]
    assert_agree([ops.weight_gradient(left.T, right, 1.5)], [1.5 * left.double() @ right.double()], total.dtype)
    assert_agree([total], [sum(left.double() @ right.double() for left, right in terms)], total.dtype)


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(3, 64), (700, 192), (64, 48)])
def test_a_4bit_weight_is_bitsandbytes_to_the_bit(ops, draw, shape, kind, nested):
    dense, layer = draw(*shape), bitsandbytes.nn.Linear4bit(*reversed(shape))
    layer.weight = bitsandbytes.nn.Params4bit(dense, quant_type=kind, compress_statistics=nested).to("cpu")
    expected = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(ops.weight(layer, dense.dtype), expected)


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("width", WIDTHS[1:])
def test_the_norm(ops, draw, width, offset):
    x, weight, d_output = draw(3, 70, width), draw(width), draw(3, 70, width)
    output, inverse_rms = ops.rms_norm(x, weight, 0.1, offset)
    wide = exact(x)[0]
    expected = functional.rms_norm(wide, [width], weight.double() + offset, 0.1)
    ours = output, ops.rms_norm_backward(d_output, x, weight, inverse_rms, offset)
    assert_agree(ours, [expected, *torch.autograd.grad(expected, wide, d_output.double())], x.dtype)


@pytest.mark.parametrize("width", WIDTHS)
def test_rotary_and_its_way_back(ops, draw, width):
    x, d_output = draw(2, 70, 3, width)
    cos, sin = draw(2, 70, 1, width // 2).repeat(1, 1, 1, 2)
    wide = exact(x)[0]
    first, second = wide.chunk(2, -1)
    expected = wide * cos + torch.cat([-second, first], -1) * sin
    ours = ops.rotary(x, cos, sin, 1), ops.rotary(d_output, cos, sin, -1)
    assert_agree(ours, [expected, *torch.autograd.grad(expected, wide, d_output.double())], x.dtype)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("spread", [1, 200])
@pytest.mark.parametrize("width", WIDTHS)
def test_gated_activations(ops, draw, width, spread, activation):
    gate, up, d_product = spread * draw(70, width), draw(70, width), draw(70, width)
    wide = exact(gate, up)
    activated = functional.silu(wide[0]) if activation == "silu" else functional.gelu(wide[0], approximate="tanh")
    product = activated * wide[1]
    expected = product, *torch.autograd.grad(product, wide, d_product.double()), product
    ours = ops.glu(gate, up, activation), *ops.glu_backward(d_product, gate, up, activation)
    assert_agree(ours, expected, up.dtype)
    assert_agree([ops.gelu(gate)], [torch.nn.functional.gelu(wide[0], approximate="tanh")], up.dtype)


@pytest.mark.parametrize("width", WIDTHS)
def test_exponentials(ops, draw, width):
    logits, floors = 9 * draw(70, width) - 30, 9 * draw(70, 1).float() - 10
    logits[:, 1] = logits[0] = -torch.inf
    scaled = 0.5 * logits.double()
    peaks = scaled.amax(1, keepdim=True).maximum(floors)
    factors = (scaled - peaks).exp()
    assert_agree(ops.exponentiate(logits, 0.5, floors), [factors, peaks, factors.sum(1, keepdim=True)], logits.dtype)


FOREST = Forest.of(SEQUENCES).padded(32)


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "window", "has_sinks", "softcap"),
    [
        (6, 2, 64, Window(), False, None),
        (1, 1, 20, Window(2), False, None),
        (3, 3, 96, Window(45), False, None),
        (2, 1, 256, Window(), False, None),
        (4, 2, 20, Window(45), True, None),
        (2, 1, 32, Window(45), False, 50.0),
        (2, 1, 32, Window(), True, 1.5),
        (2, 1, 32, Window(40, chunked=True), False, None),
        (2, 1, 32, Window(two_way=JOINED), False, None),
        (2, 1, 32, Window(7, two_way=JOINED), False, None),
    ],
)
def test_attention(ops, draw, heads, key_heads, width, window, has_sinks, softcap):
    *states, d_output = (draw(len(FOREST), count, width) for count in (heads, key_heads, key_heads, heads))
    states += [draw(heads)] * has_sinks
    expected = textbook_attention(FOREST, states, d_output, window, softcap)
    ours = attend(ops, FOREST, states, d_output, window, softcap)
    assert_agree(ours, expected, d_output.dtype)
    assert all(
        map(torch.equal, ours, attend(ops, FOREST, states, d_output, window, softcap))
    )  # or a resumed run would drift


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_is_passed_on_so_that_its_step_is_skipped(ops, draw, fault):
    x, y = draw(2, len(FOREST), 1, 32)
    x[40, 0, 3] = fault
    results = [
        ops.multiply(x[:, 0], y[:, 0].T),
        ops.rms_norm(x, y[0, 0], 1e-6)[0],
        ops.glu(x, y, "silu"),
        ops.glu(x, y, "gelu_tanh"),
        ops.exponentiate(x[:, 0].clone(), 1.0, torch.zeros(len(x), 1))[2],
        *attend(ops, FOREST, [x, y, y], y, Window()),
        attend(ops, FOREST, [y, y, x], y, Window(), 5.0)[0],
    ]
    assert not any(result.isfinite().all() for result in results)


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "window", "has_sinks", "softcap"),
    [
        (6, 2, 64, Window(), False, None),
        (3, 3, 20, Window(45), True, 1.5),
        (2, 1, 512, Window(40, chunked=True), False, None),
    ],
)
def test_attention_to_a_cache(ops, draw, heads, key_heads, width, window, has_sinks, softcap, monkeypatch):
    monkeypatch.setattr("tunecli.kernels.cached_attention._MOST_GATHERED", 300_000)  # a few rows at a time
    forest, pool = Forest.of(SEQUENCES), Pool()
    states = [draw(len(forest), count, width) for count in (heads, key_heads, key_heads)] + [draw(heads)] * has_sinks
    pool.size, slots, owners = len(forest), np.random.default_rng(0).permutation(len(forest)), forest.positions * 0
    for row, path in enumerate(forest.paths):
        owners[path] = row
    table = np.stack([np.pad(slots[path], (0, 150 - len(path))) for path in forest.paths])
    step = CachedPass(pool, ops, table, owners, forest.positions, torch.device("cpu"))
    expected = textbook_attention(forest, states, states[0], window, softcap)
    assert_agree([step(*states[:3], window, 0.15, softcap, *states[3:])], expected[:1], states[0].dtype)


@pytest.mark.parametrize(("architecture", "kind"), [("qwen2", "dora"), ("qwen3", "lora"), ("gemma2", "qlora")])
def test_native_blocks_decode_as_their_twins_do_and_a_row_alone_to_the_bit(ops, build, tmp_path, architecture, kind):
    if not ops.is_native:
        pytest.skip("the twin itself")
    shape = {"hidden_size": 64, "intermediate_size": 128} if kind == "qlora" else {"intermediate_size": 50}
    base, bits = tiny.make_model(tmp_path / "base", architecture, **shape), 4 if kind == "qlora" else None
    adapter = oracle.make_adapter(base, tmp_path / "adapter", bits, use_dora=kind == "dora")
    model = load_weights(open_model(ModelSettings(name=str(base))), build.dtype, torch.device("cpu"), bits)
    scorer, prompts = (
        TokenScorer(load_adapter(model, adapter), build.dtype),
        [np.arange(row, 3 * row + 4) for row in range(7)],
    )
    scorer.enable_fast_paths(100, Events(), ops)

    @torch.no_grad()
    def logits(is_native, rows):
        scorer.decodes_natively = is_native
        decoder, requests = CachedDecoder(scorer, 0, Events()), [Request(each, Decoding((), 9)) for each in prompts]
        decoder.start(requests)
        for request in requests:
            request.add(5, 0.0)
        found = decoder.advance(requests[rows])
        assert not is_native or len(decoder._native.blocks) == len(scorer.fused_layers.layouts) + 1
        return found

    together, twin = logits(True, slice(None)), logits(False, slice(None))
    assert (together - twin).norm() < 4 * TOLERANCES[build.dtype] * twin.norm()
    assert torch.equal(logits(True, slice(2, 3)), together[2:3])
