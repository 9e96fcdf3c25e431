"""LoRA and DoRA layers as one autograd function that keeps only the input and the low-rank activations.

The parameters stay peft's own, so the files are stock PEFT. Layers that read the same input, such as q, k and v, go
through together: one matmul serves all their A matrices, and their input gradients add up in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tunecli.kernels.blocks import before_norm
from tunecli.kernels.ops import Activation, Ops, activate
from tunecli.kernels.weights import is_frozen_linear

ADAPTER = "default"


def can_fuse(module: nn.Module) -> bool:
    """Tells whether this is a frozen linear layer, bare or under one plain LoRA or DoRA adapter."""
    if not isinstance(module, LoraLayer):
        return is_frozen_linear(module)
    variant = module.lora_variant.get(ADAPTER)
    return (
        type(module).__name__ in ("Linear", "Linear4bit", "Linear8bitLt")
        and is_frozen_linear(module.base_layer)
        and list(module.lora_A) == [ADAPTER]
        and not module.lora_bias[ADAPTER]
        and (variant is None or type(variant).__name__ == "DoraLinearVariant")
    )


def dora_norms(weight: Tensor, squared_rows: Tensor, a: Tensor, scaled_b: Tensor) -> Tensor:
    """Computes the row norms of W + BA without forming it: |W|² + 2 B·(W Aᵀ) + B·(B A Aᵀ)."""
    cross = (weight @ a.to(weight.dtype).T).float()
    squares = squared_rows + ((2 * cross + scaled_b @ (a @ a.T)) * scaled_b).sum(1)
    return squares.clamp_min(1e-24).sqrt()  # an all-zero row must not give 0 / 0


@dataclass(frozen=True)
class Update:
    """An adapter's weights as the matmuls need them, made once per optimizer step."""

    a: Tensor  # [rank, inputs], in the activations' type
    b: Tensor  # [outputs, rank], with the adapter's scale
    norms: Tensor | None  # DoRA: [outputs], a constant to the gradient, as in the paper
    gain: Tensor | None  # DoRA: magnitude / norm - 1, since bf16 can't tell 1.001 from 1


class Projection:
    """One linear layer, with or without an adapter."""

    def __init__(self, module: Any) -> None:
        self.lora = module if isinstance(module, LoraLayer) else None
        self.base = module.base_layer if self.lora else module
        self.cast: tuple[Tensor, Tensor] | None = None  # A, and B with its scale, in the activations' type
        self.narrow: Tensor | None = None  # for decoding: a copy of the base in int8, or an exact one in bf16
        self._update: Update | None = None
        self._squared_rows: Tensor | None = None

    def clear_cache(self) -> None:
        """Drops the cast weights, after the adapter's have changed."""
        self.cast = self._update = None

    @property
    def parameters(self) -> list[Tensor]:
        """Returns A, B and, for DoRA, the magnitude; nothing without an active adapter."""
        if self.lora is None or self.lora.disable_adapters:
            return []
        holders = (self.lora.lora_A, self.lora.lora_B, self.lora.lora_magnitude_vector)
        return [holder[ADAPTER].weight for holder in holders if ADAPTER in holder]

    @property
    def scale(self) -> float:
        return self.lora.scaling[ADAPTER] if self.lora else 0.0

    @property
    def dropout(self) -> nn.Dropout | None:
        dropout = self.lora.lora_dropout[ADAPTER] if self.lora and not self.lora.disable_adapters else None
        return dropout if isinstance(dropout, nn.Dropout) and dropout.training else None

    def update(self, ops: Ops, dtype: torch.dtype) -> Update | None:
        if self.lora is None or self.lora.disable_adapters:
            return None
        if self._update is None:
            if self.cast is None:
                cast_adapters([self], dtype)
            assert self.cast is not None
            (a, b, *magnitude), norms, gain = (parameter.detach() for parameter in self.parameters), None, None
            if magnitude:
                weight = ops.weight(self.base, dtype)
                if self._squared_rows is None:
                    self._squared_rows = weight.float().square().sum(1)
                norms = dora_norms(weight, self._squared_rows, a, b * self.scale)
                gain = (magnitude[0] / norms - 1).to(dtype)
            self._update = Update(*self.cast, norms, gain)
        return self._update


def cast_adapters(projections: Sequence[Projection], dtype: torch.dtype) -> None:
    """Casts the adapters of many layers in a few launches."""
    downs, ups = ([each.parameters[place].detach() for each in projections] for place in (0, 1))
    weights = copies = [*downs, *torch._foreach_mul(ups, [each.scale for each in projections])]
    if any(weight.dtype != dtype for weight in weights):
        torch._foreach_copy_(copies := [torch.empty_like(weight, dtype=dtype) for weight in weights], weights)
    for projection, a, b in zip(projections, copies, copies[len(downs) :], strict=False):
        projection.cast = a, b


def project(ops: Ops, x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    if any(projection.dropout for projection in projections):
        return [_project_with_dropout(ops, x, projection) for projection in projections]
    parameters = (parameter for projection in projections for parameter in projection.parameters)
    return _Project.apply(_Pass(ops, projections, x.dtype), x, *parameters)


def project_gated(ops: Ops, gate: Tensor, up: Tensor, activation: Activation, projection: Projection) -> Tensor:
    """Projects `activation(gate) * up`. The product is recomputed in the backward pass instead of kept."""
    if projection.dropout:
        return _project_with_dropout(ops, activate(gate, activation) * up, projection)
    return _ProjectGated.apply(_Pass(ops, [projection], up.dtype), activation, gate, up, *projection.parameters)


def _project_with_dropout(ops: Ops, x: Tensor, projection: Projection) -> Tensor:
    def frozen(rows: Tensor) -> Tensor:
        return _Project.apply(_Pass(ops, [Projection(projection.base)], x.dtype), rows)[0]

    def adapted(rows: Tensor) -> Tensor:
        return _Project.apply(_Pass(ops, [projection], x.dtype), rows, *projection.parameters)[0]

    if projection.dropout is None:
        return adapted(x)
    dropped = projection.dropout(x)
    a, b, *magnitude = projection.parameters
    if not magnitude:
        return frozen(x) + dropped @ a.to(x.dtype).T @ (b * projection.scale).to(x.dtype).T
    # peft's DoRA applies everything but the bare base layer to the dropped input.
    output = adapted(dropped) + frozen(x - dropped)
    return output if projection.base.bias is None else output - projection.base.bias.to(x.dtype)


class _Pass:
    """The forward and backward maths of projections that share an input, on [tokens, width] tensors."""

    def __init__(self, ops: Ops, projections: Sequence[Projection], dtype: torch.dtype) -> None:
        self.ops = ops
        self.layers = [(projection, projection.update(ops, dtype)) for projection in projections]
        downs = [update.a for _, update in self.layers if update]
        self.ranks = [a.shape[0] for a in downs]
        self.stacked_a = torch.cat(downs) if len(downs) > 1 else next(iter(downs), None)

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs, and what the backward pass needs beside `x`."""
        lows = iter(() if self.stacked_a is None else self.ops.multiply(x, self.stacked_a.T).split(self.ranks, 1))
        outputs, kept, operand = [], [], self.ops.operand(x)
        for projection, update in self.layers:
            terms = [(operand, self.ops.weight(projection.base, x.dtype).T)]
            if update:
                kept.append(next(lows))
                terms.append((kept[-1], update.b.T))
            output = self.ops.add_products(terms)
            if update and update.gain is not None:
                kept.append(output)
                output = torch.addcmul(output, output, update.gain, out=self.ops.activations(output, output.shape[1]))
            outputs.append(output if projection.base.bias is None else output.add_(projection.base.bias))
        return outputs, kept

    def backward(
        self, d_outputs: Sequence[Tensor], kept: Sequence[Tensor], needs_input: bool
    ) -> tuple[Tensor | None, Callable[[Tensor], list[Tensor]]]:
        """Returns the gradient of `x`, and a function from `x`, which may need recomputing, to the parameters'."""
        saved = iter(kept)
        d_bases, d_lows, d_others = [], [], []
        for (projection, update), d_output in zip(self.layers, d_outputs, strict=True):
            if update:
                low, d_magnitude = next(saved), []
                if update.gain is not None and update.norms is not None:
                    d_magnitude = [(d_output * next(saved)).sum(0).float() / update.norms]
                    d_output = torch.addcmul(d_output, d_output, update.gain)
                d_lows.append(self.ops.multiply(d_output, update.b))
                d_others.append([self.ops.weight_gradient(d_output, low, projection.scale), *d_magnitude])
            d_bases.append((d_output, projection.base))
        # Lazily, for QLoRA.
        terms = ((self.ops.operand(d_base), self.ops.weight(base, d_base.dtype)) for d_base, base in d_bases)
        if self.stacked_a is None:
            return self.ops.add_products(terms) if needs_input else None, lambda x: []
        d_low = torch.cat(d_lows, 1) if len(d_lows) > 1 else d_lows[0]
        d_x = self.ops.add_products(chain(terms, [(d_low, self.stacked_a)])) if needs_input else None

        def d_parameters(x: Tensor) -> list[Tensor]:
            d_downs = self.ops.weight_gradient(d_low, x, 1.0).split(self.ranks)
            return [gradient for d_a, rest in zip(d_downs, d_others, strict=True) for gradient in (d_a, *rest)]

        return d_x, d_parameters


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maths: _Pass, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = maths.forward(_rows(x))
        ctx.maths, (source, ctx.norm) = maths, before_norm(x)
        ctx.save_for_backward(source.detach(), *kept)
        # Detached, so that autograd doesn't take them for views, which a model may not change in place.
        return tuple(output.view(*x.shape[:-1], output.shape[-1]).detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = ctx.saved_tensors
        d_x, d_parameters = ctx.maths.backward(list(map(_rows, d_outputs)), kept, ctx.needs_input_grad[1])
        x = ctx.maths.ops.rms_norm(x, *ctx.norm)[0] if ctx.norm else x
        return None, None if d_x is None else d_x.view(x.shape), *d_parameters(_rows(x))


class _ProjectGated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, maths: _Pass, activation: Activation, gate: Tensor, up: Tensor, *parameters: Tensor
    ) -> Tensor:
        (output,), kept = maths.forward(_rows(maths.ops.glu(gate, up, activation)))
        ctx.maths, ctx.activation = maths, activation
        ctx.save_for_backward(gate, up, *kept)
        return output.view(*up.shape[:-1], output.shape[-1]).detach()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, *kept = ctx.saved_tensors
        d_product, d_parameters = ctx.maths.backward([_rows(d_output)], kept, True)
        d_gate, d_up, product = ctx.maths.ops.glu_backward(d_product.view(up.shape), gate, up, ctx.activation)
        return None, None, d_gate, d_up, *d_parameters(_rows(product))
