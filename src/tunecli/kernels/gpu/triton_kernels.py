"""Kernels that sweep once over contiguous rows, computing in fp32. `triton_ops.py` launches them.

Loop bounds are constants, since older interpreters take no others. Offsets are 64 bits wide.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _tile(rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """Returns this program's rows and columns, and which of their pairs exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> Any:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    inverse_rms: tl.tensor,
    rows: int,
    epsilon: float,
    offset: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists = _tile(rows, WIDTH, ROWS, COLUMNS)
    values, gain = _load(x + row * WIDTH + column, exists), _load(weight + column, column < WIDTH) + offset
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    tl.store(output + row * WIDTH + column, values * inverse * gain, exists)
    tl.store(inverse_rms + row, inverse, row < rows)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    d_output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    inverse_rms: tl.tensor,
    d_x: tl.tensor,
    rows: int,
    offset: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists = _tile(rows, WIDTH, ROWS, COLUMNS)
    values, inverse = _load(x + row * WIDTH + column, exists), _load(inverse_rms + row, row < rows)
    d_unit = _load(d_output + row * WIDTH + column, exists) * (_load(weight + column, column < WIDTH) + offset)
    along_x = tl.sum(d_unit * values, 1)[:, None] * inverse * inverse / WIDTH
    tl.store(d_x + row * WIDTH + column, (d_unit - values * along_x) * inverse, exists)


@triton.jit(do_not_specialize=["rows", "heads"])
def rotary(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    rows: int,
    heads: int,
    direction: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token, and WIDTH is half of it."""
    row, column, exists = _tile(rows, WIDTH, ROWS, COLUMNS)
    place, angle = row * 2 * WIDTH + column, row // heads * 2 * WIDTH + column
    first, second = _load(x + place, exists), _load(x + place + WIDTH, exists)
    turned = first * _load(cos + angle, exists) - direction * second * _load(sin + angle, exists)
    tl.store(output + place, turned, exists)
    turned = second * _load(cos + angle + WIDTH, exists) + direction * first * _load(sin + angle + WIDTH, exists)
    tl.store(output + place + WIDTH, turned, exists)


@triton.jit
def _activate(x: tl.tensor, IS_GELU: tl.constexpr) -> Any:
    """Returns the activation and its slope. Both kinds are x times the sigmoid of a polynomial."""
    linear: tl.constexpr = 1.5957691216057308 if IS_GELU else 1.0
    cubic: tl.constexpr = 0.07135481627260025 if IS_GELU else 0.0
    share = tl.sigmoid(x * (linear + cubic * x * x))
    return x * share, share + x * share * (1 - share) * (linear + 3 * cubic * x * x)


@triton.jit
def glu(
    gate: tl.tensor, up: tl.tensor, product: tl.tensor, count: tl.int64, IS_GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    activated, _ = _activate(_load(gate + place, place < count), IS_GELU)
    tl.store(product + place, activated * _load(up + place, place < count), place < count)


@triton.jit
def glu_backward(
    gradient: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    d_up: tl.tensor,
    product: tl.tensor,
    count: tl.int64,
    IS_GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`gradient` comes as the product's, and leaves as the gate's."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = place < count
    activated, slope = _activate(_load(gate + place, exists), IS_GELU)
    d_product, other = _load(gradient + place, exists), _load(up + place, exists)
    tl.store(gradient + place, d_product * other * slope, exists)
    tl.store(d_up + place, d_product * activated, exists)
    tl.store(product + place, activated * other, exists)


@triton.jit
def exponentiate(
    logits: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes a row, and its second sweep finds that in the cache."""
    row = tl.program_id(0).to(tl.int64)
    highest = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH, float("-inf")).to(tl.float32)
        highest = tl.maximum(highest, values * scale)
    peak, mass = tl.maximum(tl.max(highest, 0), tl.load(floors + row)), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH, float("-inf")).to(tl.float32)
        factors = tl.exp(values * scale - peak)
        tl.store(logits + row * WIDTH + column, factors, column < WIDTH)
        mass += factors
    tl.store(peaks + row, peak)
    tl.store(masses + row, tl.sum(mass, 0))
