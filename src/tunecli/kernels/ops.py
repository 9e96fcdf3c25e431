"""All the arithmetic of the fast paths, in torch, for any device. A back end overrides what it does faster."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tunecli.kernels.cached_attention import CachedPass, gathered_attention
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.logprobs import LogitTransform, chunked_logprobs
from tunecli.kernels.tiled_attention import BLOCK, TiledAttention, plan_tiles
from tunecli.kernels.weights import dense_weight

_LOG2_E = math.log2(math.e)

Term = tuple[Any, Tensor]  # the left one may come from `Ops.operand`
Activation = Literal["silu", "gelu_tanh"]


def activate(x: Tensor, activation: Activation) -> Tensor:
    return nn.functional.silu(x) if activation == "silu" else nn.functional.gelu(x, approximate="tanh")


class AttentionSpec(NamedTuple):
    forest: Forest
    plans: dict[Any, Any]  # what a back end works out about the forest in one layer, and reuses in the others
    window: Window
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [heads]: a score that takes its share of each softmax, and has no value
    wanted: Tensor | None = None  # the only tokens whose output is read, so that a back end may skimp on the others


class Ops:
    """Implements each op in torch. `attend` and `logprobs` are differentiable; the rest serve hand-written passes."""

    is_native = False
    in_int8 = False  # whether frozen layers multiply in 8-bit integers for now, which only native kernels can
    token_multiple = BLOCK  # that a forest is padded to
    least_saving = 0.0  # the share of a pass's tokens that shared prefixes must save, or else nothing is shared
    cpu_logits = 2**20  # how many the head holds at once on a CPU: what stays in its cache

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Runs attention over a forest, with [tokens, heads, width] in and out."""
        if spec.window not in spec.plans:
            spec.plans[spec.window] = plan_tiles(spec.forest.padded(BLOCK), spec.window, value)
        extra = -len(query) % BLOCK
        states = (nn.functional.pad(each, (0, 0, 0, 0, 0, extra)) if extra else each for each in (query, key, value))
        return TiledAttention.apply(*states, spec.sinks, spec.plans[spec.window], spec.scale, spec.softcap)[
            : len(query)
        ]

    def attend_cached(self, query: Tensor, keys: Tensor, values: Tensor, step: CachedPass, *options: Any) -> Tensor:
        """Attends to a pool's keys and values. `options` are the window, the scale, the soft cap and the sinks."""
        return gathered_attention(query, keys, values, step, *options)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, head: nn.Module, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        """Runs the head: returns each target's log-probability, and whether it was the first choice."""
        return chunked_logprobs(self, hidden, targets, head, transform)

    def activations(self, like: Tensor, width: int) -> Tensor:
        """Returns an empty tensor of `like`'s shape, with `width` as its last dimension."""
        return like.new_empty(*like.shape[:-1], width)

    def weight(self, layer: nn.Module, dtype: torch.dtype) -> Tensor:
        return dense_weight(layer, dtype)

    def operand(self, x: Tensor) -> Any:
        """Returns rows in the form in which they are multiplied with frozen weights."""
        return x

    def multiply(self, left: Any, right: Tensor) -> Tensor:
        return torch.mm(left, right)

    def add_products(self, terms: Iterable[Term]) -> Tensor:
        """Sums `left @ right` over pairs of matrices, with a row for each token."""
        terms = iter(terms)
        left, right = next(terms)
        total = torch.mm(left, right, out=self.activations(left, right.shape[1]))
        for left, right in terms:
            total.addmm_(left, right)
        return total

    def weight_gradient(self, d_output: Tensor, x: Tensor, scale: float) -> Tensor:
        """Returns `scale * d_output.T @ x` in fp32."""
        is_tall = d_output.shape[1] > x.shape[1]  # a CPU is faster with the narrow side first
        gradient = (self.multiply(x.T, d_output).T if is_tall else self.multiply(d_output.T, x)).float()
        return gradient if scale == 1 else gradient.mul_(scale)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        """Returns the normalised rows times `weight + offset`, and each one's inverse RMS."""
        wide = x.to(torch.float32, copy=True)
        inverse_rms = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        inverse_rms.add_(epsilon).rsqrt_()
        if offset:  # in half precision, the sum would lose most of a small weight
            return wide.mul_(inverse_rms).mul_(weight.float() + offset).to(x.dtype), inverse_rms
        return wide.mul_(inverse_rms).to(x.dtype).mul_(weight), inverse_rms

    def rms_norm_backward(
        self, d_output: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: float = 0.0
    ) -> Tensor:
        d_unit, wide = (d_output * (weight.float() + offset if offset else weight)).float(), x.float()
        along_x = torch.linalg.vecdot(d_unit, wide)[..., None].mul_(inverse_rms.square()).div_(x.shape[-1])
        return d_unit.addcmul_(wide, along_x, value=-1).mul_(inverse_rms).to(x.dtype)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        """Rotates [tokens, heads, width] by angles of [tokens, 1, width], half with half; -1 rotates back."""
        half = x.shape[-1] // 2
        rotated = x * cos
        rotated[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
        rotated[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
        return rotated

    def gelu(self, x: Tensor) -> Tensor:
        """Applies GELU in its tanh form."""
        return activate(x, "gelu_tanh")

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return activate(gate, activation).mul_(up)

    def glu_backward(
        self, d_product: Tensor, gate: Tensor, up: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of `gate` and `up`, and the product once more. Overwrites `d_product`."""
        activated = activate(gate, activation)
        product, d_up, d_activated = activated * up, activated.mul_(d_product), d_product.mul_(up)
        if activation == "silu":
            return torch.ops.aten.silu_backward(d_activated, gate), d_up, product
        return torch.ops.aten.gelu_backward(d_activated, gate, approximate="tanh"), d_up, product

    def exponentiate(self, logits: Tensor, scale: float, floors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `exp(scale * logits - peaks)`, the peaks, and each row's sum. Overwrites `logits`.

        A row's peak is its largest scaled logit, or its floor if higher. Floors, peaks and sums are fp32 of [rows, 1].
        """
        wide = logits.float() if scale == 1 else logits.float().mul_(scale)
        peaks = torch.maximum(floors, wide.amax(1, keepdim=True))
        factors = wide.sub_(peaks).mul_(_LOG2_E).exp2_()  # on AMD CPUs, a third of the time of exp_
        return factors, peaks, factors.sum(1, keepdim=True)
