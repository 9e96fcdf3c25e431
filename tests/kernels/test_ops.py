"""torch's ops, and each build of the native ones that this CPU can run, beside textbook formulas in fp64."""

import copy
import functools
import os
from pathlib import Path
from unittest.mock import Mock

import bitsandbytes
import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.nn import functional

from tests import oracle, tiny
from tests.kernels.textbook import JOINED, SEQUENCES, attend, exact, textbook_attention
from tunecli.config.schema import ModelSettings
from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.files import cache_root
from tunecli.inference.cached_decoder import CachedDecoder
from tunecli.inference.request import Decoding, Request
from tunecli.kernels.cached_attention import CachedPass, Pool
from tunecli.kernels.cpu.blocks import Unsuited
from tunecli.kernels.cpu.build import Target
from tunecli.kernels.cpu.four_bit import four_bit_of
from tunecli.kernels.cpu.library import targets, usable_instructions
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.layers import _project
from tunecli.kernels.linear import Projection
from tunecli.kernels.ops import Ops
from tunecli.models.adapters import load_adapter
from tunecli.models.weights import load_weights
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.loading import open_model

TYPES = (torch.float32, torch.bfloat16)
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 8e-3}  # a few roundings
TARGETS = [target for dtype in TYPES for target in targets(dtype, usable_instructions()) if tiny.HAS_KERNELS]
# Builds that no CPU has, in which a model of some instructions stands for them.
MODELLED = {
    Target("bf16", False, "amx", True): ["modelled_instructions.h", "modelled_tiles.h"],
    Target("bf16", False, "bf16", True): ["modelled_instructions.h"],
    Target("bf16", False, "bf16", False): ["modelled_instructions.h"],
}
WIDTHS = [2, 16, 38, 576]


def name_of(build):
    return "-".join(map(str, build)) if isinstance(build, Target) else str(build)


@pytest.fixture(scope="module", params=[*TYPES, *TARGETS, *[*MODELLED] * tiny.HAS_KERNELS], ids=name_of)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def ops(build):
    with pytest.MonkeyPatch.context() as patch:
        if build in MODELLED:
            models = (f"-include '{Path(__file__).with_name(name)}'" for name in MODELLED[build])
            patch.setenv("CXX", " ".join([os.environ.get("CXX") or tiny.COMPILER, *models]))
        return NativeOps(build, cache_root() / "kernels") if isinstance(build, Target) else Ops()


@pytest.fixture
def draw(build, ops):
    """Random tensors of the build's type, with threads enough to cut every kernel's work up unevenly."""
    threads, generator = torch.get_num_threads(), torch.Generator().manual_seed(0)
    torch.set_num_threads(3 if isinstance(build, Target) else threads)
    yield lambda *shape: torch.randn(shape, generator=generator).to(getattr(ops, "dtype", build))
    torch.set_num_threads(threads)


def assert_agree(ours, theirs, dtype):
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.shape == expected.shape
        assert (actual.double() - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("rows", "columns", "depths"),
    [
        (32, 16, [16]),
        (1056, 80, [48, 16]),
        (1001, 160, [34, 2]),  # tall, with rows of whole cache lines in either type
        (16, 208, [1568, 32, 16]),
        (7, 16, [16, 4]),
        (32, 16, [16, 8]),
        (1100, 333, [70, 6]),
        (13, 5, [9]),
        (40, 70, [4] * 11),
    ],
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


@pytest.mark.parametrize("ranks", [[16], [8, 0, 4], [3, 5], [0, 0]])
@pytest.mark.parametrize("tokens", [5, 37, 200])
@pytest.mark.parametrize("is_dora", [False, True])
def test_layers_that_share_an_input(ops, draw, tokens, ranks, is_dora):
    x, widths = draw(tokens, 96).requires_grad_(), [300, 38, 70][: len(ranks)]
    layers = torch.nn.ModuleList(torch.nn.Linear(96, width, bias=width != 38) for width in widths).requires_grad_(False)
    if adapted := {str(place): rank for place, rank in enumerate(ranks) if rank}:
        inject_adapter_in_model(LoraConfig(target_modules=[*adapted], rank_pattern=adapted, use_dora=is_dora), layers)
    for name, weight in layers.named_parameters():
        drawn = weight.data + draw(*weight.shape) / 8
        weight.data = drawn.to(x.dtype).to(torch.float32 if "lora" in name else x.dtype)
    wide, d_outputs = copy.deepcopy(layers).double(), [draw(tokens, width) for width in widths]

    def with_gradients(outputs, x, layers):
        wanted = [x, *(weight for weight in layers.parameters() if weight.requires_grad)]
        return [*outputs, *torch.autograd.grad(outputs, wanted, [each.to(x.dtype) for each in d_outputs])]

    ours, (wide_x,) = with_gradients(_project(ops, x, list(map(Projection, layers))), x, layers), exact(x)
    assert_agree(ours, with_gradients([layer(wide_x) for layer in wide], wide_x, wide), x.dtype)


@pytest.fixture
def int8(ops, build):
    if not ops.is_native:
        pytest.skip("only the native kernels have int8")
    ops.in_int8 = True
    yield ops
    ops.in_int8 = False


@pytest.mark.parametrize(
    ("rows", "columns", "depths"),
    [(1, 16, [64]), (37, 333, [70, 576]), (1100, 24, [300]), (30, 70, [3200, 2000, 10])],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_products_in_int8(int8, draw, rows, columns, depths, is_transposed):
    found, expected = [], []
    for _ in range(1 + 256 // (rows * columns)):  # a few numbers' error varies widely from draw to draw
        terms = [(draw(rows, each), draw(columns, each).T if is_transposed else draw(each, columns)) for each in depths]
        expected.append(sum(left.double() @ right.double() for left, right in terms))
        found.append(int8.add_products((int8.operand(left), right) for left, right in terms).clone())
    found, expected = torch.cat(found), torch.cat(expected)
    assert 0.005 < (found - expected).norm() / expected.norm() < 0.02  # that of rounding to 8 bits


def test_int8_keeps_the_small_activations_beside_an_outlier(int8, draw):
    x, weight = draw(64, 512), draw(512, 64)
    x[:, 7], weight[7] = 100, 0
    # Rounded as it is, with a scale of 100 / 127, a row would be wrong by 0.16 of the result from this half alone.
    error = int8.multiply(int8.operand(x), weight) - x.double() @ weight.double()
    outliers_share = error.mean(0)  # the weight's rounding times the outlier, which is the same in every row
    assert (error - outliers_share).norm() < 0.04 * (x.double() @ weight.double()).norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_do_not_overflow_on_the_largest_bytes(int8, draw, sign):
    """One number in 64 turns into 64 equal ones, which all become the largest byte."""
    x, weight = draw(2, 64, 256) * 0
    x[:, ::64], weight[:, ::64] = 1, sign
    assert torch.allclose(int8.multiply(int8.operand(x), weight.T).float(), torch.tensor(4.0 * sign), rtol=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_do_not_overflow_where_a_row_meets_itself(int8, draw, sign):
    """Every product then has one sign. These rows turn into anything from one large number to 64."""
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6)
    turned = torch.cat([torch.eye(64) + torch.eye(64)[0], torch.ones(64, 64).tril(), draw(64, 64).float().tril()])
    x = (turned @ hadamard).to(int8.dtype)
    found = int8.multiply(int8.operand(x), sign * x.T).diagonal()
    assert torch.allclose(found.float(), sign * x.float().square().sum(1), rtol=0.04, atol=0)


def test_in_int8_a_row_depends_on_no_other_and_a_fault_is_passed_on(int8, draw):
    x, weight = draw(40, 300), draw(300, 50)
    alone = int8.multiply(int8.operand(x[9:10]), weight)
    x[3], x[4, 299], x[5, 0], x[8], x[10, 70] = 0, torch.nan, torch.inf, 1e4 * x[8], 1e3
    together = int8.multiply(int8.operand(x), weight)
    assert torch.equal(together[9:10], alone) and not together[3].any()
    assert (~together.isfinite()).all(1).nonzero().flatten().tolist() == [4, 5]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(3, 64), (700, 192), (64, 48)])
def test_a_4bit_weight_is_bitsandbytes_to_the_bit(ops, draw, shape, kind, nested):
    dense, layer = draw(*shape), bitsandbytes.nn.Linear4bit(*reversed(shape))
    layer.weight = bitsandbytes.nn.Params4bit(dense, quant_type=kind, compress_statistics=nested).to("cpu")
    expected = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(ops.weight(layer, dense.dtype), expected)
    assert (four_bit_of(layer, dense.dtype) is None) == (shape[1] == 48)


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


FOREST = Forest.of(SEQUENCES)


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


def native_scorer(ops, folder, architecture, kind, in_int8):
    if not ops.is_native:
        pytest.skip("the twin itself")
    shape = {"hidden_size": 64, "intermediate_size": 128} if kind == "qlora" else {"intermediate_size": 50}
    base, bits = tiny.make_model(folder / "base", architecture, **shape), 4 if kind == "qlora" else None
    adapter = oracle.make_adapter(base, folder / "adapter", bits, use_dora=kind == "dora")
    model = load_weights(open_model(ModelSettings(name=str(base))), ops.dtype, torch.device("cpu"), bits)
    scorer = TokenScorer(load_adapter(model, adapter, dropout=0.0), ops.dtype)
    scorer.enable_fast_paths(100, Events(), ops)
    scorer.uses_int8 = in_int8
    return scorer


BLOCKS = pytest.mark.parametrize(("architecture", "kind"), [("qwen2", "dora"), ("qwen3", "lora"), ("gemma2", "qlora")])


@BLOCKS
@pytest.mark.parametrize("in_int8", [False, True])
def test_native_blocks_train_as_their_twins_do(ops, draw, tmp_path, monkeypatch, architecture, kind, in_int8):
    scorer = native_scorer(ops, tmp_path, architecture, kind, in_int8)
    sequences = [TokenSequence(each.astype(np.int32) % 300, np.arange(len(each)) > 0) for each in SEQUENCES[:3]]
    calls, call = [], ops.library.call
    monkeypatch.setattr(ops.library, "call", lambda name, *given: calls.append(name) or call(name, *given))

    @scorer.in_int8()
    def gradients():
        total = sum(scores.total for scores in scorer(sequences))
        return torch.autograd.grad(total, [weight for weight in scorer.parameters() if weight.requires_grad])

    ours = gradients()
    assert {"train_attention", "train_mlp"} <= set(calls) or ops.library.target.multiplier == "amx"
    assert all(map(torch.equal, ours, gradients()))  # or a resumed run would drift
    monkeypatch.setattr("tunecli.kernels.cpu.training._run", Mock(side_effect=Unsuited))
    for actual, twin in zip(ours, gradients(), strict=True):
        assert (actual - twin).norm() <= (0.04 if in_int8 else 4 * TOLERANCES[ops.dtype]) * twin.norm()


@BLOCKS
@pytest.mark.parametrize("in_int8", [False, True])
def test_native_blocks_decode_as_their_twins_do_and_a_row_alone_to_the_bit(ops, tmp_path, architecture, kind, in_int8):
    scorer = native_scorer(ops, tmp_path, architecture, kind, in_int8).requires_grad_(False)
    prompts = [np.arange(row, 3 * row + 4) for row in range(7)]

    @torch.no_grad()
    @scorer.in_int8()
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
    assert (together - twin).norm() < (0.04 if in_int8 else 4 * TOLERANCES[ops.dtype]) * twin.norm()
    assert not in_int8 or scorer.fused_layers.projection(scorer.transformer.lm_head).narrow.dtype == torch.int32
    assert torch.equal(logits(True, slice(2, 3)), together[2:3])
