"""LoRA and DoRA layers as one autograd function that keeps only the input and the low-rank activations.

The parameters stay peft's own, so the files are stock PEFT. Layers that read the same input, such as q, k and v, go
through together: one matmul serves all their A matrices, and their input gradients add up in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tunecli.fast.weights import dense_weight, is_frozen_linear

ADAPTER = "default"


def can_fuse(module: nn.Module) -> bool:
    """Whether this is a frozen linear layer, bare or under one plain LoRA or DoRA adapter."""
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
    """The row norms of W + BA without forming it: |W|² + 2 B·(W Aᵀ) + B·(B A Aᵀ)."""
    cross = (weight @ a.to(weight.dtype).T).float()
    squares = squared_rows + ((2 * cross + scaled_b @ (a @ a.T)) * scaled_b).sum(1)
    return squares.clamp_min(1e-24).sqrt()  # an all-zero row must not give 0 / 0


@dataclass(frozen=True)
class _Update:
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
        self._update: _Update | None = None
        self._squared_rows: Tensor | None = None

    def forget(self) -> None:
        """Call after the adapter's weights have changed."""
        self._update = None

    @property
    def parameters(self) -> list[Tensor]:
        """A, B and, for DoRA, the magnitude; nothing without an active adapter."""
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

    def update(self, dtype: torch.dtype) -> _Update | None:
        if self.lora is None or self.lora.disable_adapters:
            return None
        if self._update is None:
            a, b, *magnitude = (parameter.detach() for parameter in self.parameters)
            b, norms, gain = b * self.scale, None, None
            if magnitude:
                weight = dense_weight(self.base, dtype)
                if self._squared_rows is None:
                    self._squared_rows = weight.float().square().sum(1)
                norms = dora_norms(weight, self._squared_rows, a, b)
                gain = (magnitude[0] / norms - 1).to(dtype)
            self._update = _Update(a.to(dtype), b.to(dtype), norms, gain)
        return self._update


def project(x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    """Each projection of `x`."""
    if any(projection.dropout for projection in projections):
        return [_project_with_dropout(x, projection) for projection in projections]
    return _Project.apply(_Pass(projections, x.dtype), x, *_parameters(projections))


def project_gated(gate: Tensor, up: Tensor, projection: Projection) -> Tensor:
    """The projection of `silu(gate) * up`. The product is recomputed in the backward pass instead of kept."""
    if projection.dropout:
        return _project_with_dropout(nn.functional.silu(gate) * up, projection)
    return _ProjectGated.apply(_Pass([projection], up.dtype), gate, up, *projection.parameters)


def _parameters(projections: Sequence[Projection]) -> list[Tensor]:
    return [parameter for projection in projections for parameter in projection.parameters]


def _project_with_dropout(x: Tensor, projection: Projection) -> Tensor:
    def frozen(rows: Tensor) -> Tensor:
        return _Project.apply(_Pass([Projection(projection.base)], x.dtype), rows)[0]

    def adapted(rows: Tensor) -> Tensor:
        return _Project.apply(_Pass([projection], x.dtype), rows, *projection.parameters)[0]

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

    def __init__(self, projections: Sequence[Projection], dtype: torch.dtype) -> None:
        self.layers = [(projection, projection.update(dtype)) for projection in projections]
        self.downs = [update.a for _, update in self.layers if update]

    def _stacked_a(self) -> Tensor:
        return torch.cat(self.downs) if len(self.downs) > 1 else self.downs[0]

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and what the backward pass needs beside `x`."""
        lows = iter((x @ self._stacked_a().T).split([len(a) for a in self.downs], 1) if self.downs else ())
        outputs, kept = [], []
        for projection, update in self.layers:
            output = x @ dense_weight(projection.base, x.dtype).T
            if update:
                kept.append(next(lows).contiguous())
                output.addmm_(kept[-1], update.b.T)
                if update.gain is not None:
                    kept.append(output)
                    output = torch.addcmul(output, output, update.gain)
            outputs.append(output if projection.base.bias is None else output.add_(projection.base.bias))
        return outputs, kept

    def backward(
        self, d_outputs: Sequence[Tensor], x: Tensor, kept: Sequence[Tensor], needs_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `x` and of the parameters."""
        saved = iter(kept)
        d_x, d_lows, d_others = None, [], []
        for (projection, update), d_output in zip(self.layers, d_outputs, strict=True):
            if update:
                low, d_magnitude = next(saved), []
                if update.gain is not None and update.norms is not None:
                    d_magnitude = [(d_output * next(saved)).sum(0).float() / update.norms]
                    d_output = torch.addcmul(d_output, d_output, update.gain)
                d_lows.append(d_output @ update.b)
                d_others.append([(low.T @ d_output).T.float().mul_(projection.scale), *d_magnitude])
            if needs_input:
                weight = dense_weight(projection.base, x.dtype)
                d_x = d_output @ weight if d_x is None else d_x.addmm_(d_output, weight)
        if not d_lows:
            return d_x, []
        d_low = torch.cat(d_lows, 1) if len(d_lows) > 1 else d_lows[0]
        if d_x is not None:
            d_x.addmm_(d_low, self._stacked_a())
        d_downs = (d_low.T @ x).float().split([len(a) for a in self.downs])
        return d_x, [gradient for d_a, rest in zip(d_downs, d_others, strict=True) for gradient in (d_a, *rest)]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maths: _Pass, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = maths.forward(_rows(x))
        ctx.maths = maths
        ctx.save_for_backward(x, *kept)
        # Detached, so that autograd doesn't take them for views, which a model may not change in place.
        return tuple(output.view(*x.shape[:-1], output.shape[-1]).detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = ctx.saved_tensors
        d_x, d_parameters = ctx.maths.backward(list(map(_rows, d_outputs)), _rows(x), kept, ctx.needs_input_grad[1])
        return None, None if d_x is None else d_x.view(x.shape), *d_parameters


class _ProjectGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maths: _Pass, gate: Tensor, up: Tensor, *parameters: Tensor) -> Tensor:
        (output,), kept = maths.forward(_rows(nn.functional.silu(gate).mul_(up)))
        ctx.maths = maths
        ctx.save_for_backward(gate, up, *kept)
        return output.view(*up.shape[:-1], output.shape[-1]).detach()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, *kept = ctx.saved_tensors
        activated = nn.functional.silu(gate)
        d_product, d_parameters = ctx.maths.backward([_rows(d_output)], _rows(activated * up), kept, True)
        d_product = d_product.view(up.shape)
        d_up = activated.mul_(d_product)
        return None, torch.ops.aten.silu_backward(d_product.mul_(up), gate), d_up, *d_parameters
