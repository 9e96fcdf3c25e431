"""Gives one model's modules their fused forward passes, and takes them away again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tunecli.kernels.attention import ForestAttention, Window
from tunecli.kernels.linear import Projection, can_fuse, project, project_gated
from tunecli.kernels.ops import Ops

# Families whose norm, MLP and attention are Llama's. They go by name, because a look-alike can differ in ways that a
# short probe doesn't show, such as clipping or a scale at long positions. Other models get fused adapters alone.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite")


class FusedLayers:
    def __init__(self, model: nn.Module, ops: Ops, *, attention: bool) -> None:
        """Replaces the forward passes. `attention` includes attention modules, for a model that runs on forests."""
        self._ops = ops
        self._projections: dict[nn.Module, Projection] = {}
        self._replaced: list[nn.Module] = []
        for module in model.modules():
            if "forward" not in vars(module) and (forward := self._fused_forward(module, attention)):
                module.forward = forward
                self._replaced.append(module)

    def detach(self) -> None:
        while self._replaced:
            del self._replaced.pop().forward

    def clear_cache(self) -> None:
        for projection in self._projections.values():
            projection.clear_cache()

    def _fused_forward(self, module: Any, attention: bool) -> Callable[..., Any] | None:
        if isinstance(module, LoraLayer):
            projections = self._project(module)
            return partial(_linear, self._ops, projections) if projections else None
        role = _role(module)
        if role == "RMSNorm" and not module.weight.requires_grad:
            return partial(_norm, self._ops, module)
        if role == "MLP" and module.config.hidden_act == "silu":
            projections = self._project(module.gate_proj, module.up_proj, module.down_proj)
            return partial(_mlp, self._ops, projections) if projections else None
        if role == "Attention" and attention:
            projections = self._project(module.q_proj, module.k_proj, module.v_proj, module.o_proj)
            return partial(_attention, self._ops, module, projections) if projections else None
        return None

    def _project(self, *modules: nn.Module) -> list[Projection]:
        if not all(map(can_fuse, modules)):
            return []
        return [self._projections.setdefault(module, Projection(module)) for module in modules]


def _role(module: nn.Module) -> str | None:
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return None
    return next((kind.__name__[len(family) :] for family in _FAMILIES if kind.__name__.startswith(family)), None)


def _linear(ops: Ops, projections: list[Projection], x: Tensor) -> Tensor:
    return project(ops, x, projections)[0]


def _norm(ops: Ops, module: Any, x: Tensor) -> Tensor:
    return _RMSNorm.apply(ops, x, module.weight, module.variance_epsilon)


def _mlp(ops: Ops, projections: list[Projection], x: Tensor) -> Tensor:
    gate, up = project(ops, x, projections[:2])
    return project_gated(ops, gate, up, projections[2])


def _attention(
    ops: Ops,
    module: Any,
    projections: list[Projection],
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Window,
    *,
    forest: ForestAttention,
    **_: Any,
) -> tuple[Tensor, None]:
    tokens = hidden_states.shape[1]
    query, key, value = (x.view(tokens, -1, module.head_dim) for x in project(ops, hidden_states, projections[:3]))
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (angles.view(tokens, 1, -1) for angles in position_embeddings)
    query, key = (_Rotary.apply(ops, states, cos, sin) for states in (query, key))
    mixed = forest(query, key, value, attention_mask, module.scaling)
    return project(ops, mixed.reshape(1, tokens, -1), projections[3:])[0], None


# These two have hand-written backward passes, which sweep over memory less often and keep less.
class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, inverse_rms = ops.rms_norm(x, weight, epsilon)
        ctx.ops = ops
        ctx.save_for_backward(x, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ops.rms_norm_backward(d_output, *ctx.saved_tensors), None, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(cos, sin)
        return ops.rotary(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ops.rotary(d_output, *ctx.saved_tensors, -1), None, None
