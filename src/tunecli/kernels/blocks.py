"""The layouts of norms, MLPs and attention modules that have a fused forward pass."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from tunecli.kernels.forest import Window
from tunecli.kernels.last_layer import every_token, on_rows
from tunecli.kernels.ops import Activation, Ops

# What an attention module may take. One that names more, such as keys to share, does more than return its output.
_ATTENTION_INPUTS = {"hidden_states", "position_embeddings", "attention_mask", "position_ids", "cache", "use_cache"}
_ATTENTION_INPUTS |= {"past_key_values"}  # the cache's name in transformers 5.17


class Parts:
    """Runs a module's linear layers, by name. These are the plain calls; the fused ones override them."""

    def __init__(self, module: Any, ops: Ops) -> None:
        self.module, self.ops = module, ops

    def project(self, x: Tensor, names: Sequence[str]) -> Sequence[Tensor]:
        return [getattr(self.module, name)(x) for name in names]

    def project_gated(self, gate: Tensor, up: Tensor, activation: Activation, name: str) -> Tensor:
        return getattr(self.module, name)(self.ops.glu(gate, up, activation))


@dataclass(frozen=True)
class Norm:
    epsilon: float
    offset: float  # added to the weight: 1 in Gemma

    def __call__(self, parts: Parts, x: Tensor) -> Tensor:
        weight = getattr(parts.module, "weight", None)
        weight = x.new_ones(x.shape[-1]) if weight is None else weight
        output = _RMSNorm.apply(parts.ops, x, weight, self.epsilon, self.offset)
        if output.is_cpu and torch.is_grad_enabled():  # on a GPU, the launches would cost more than the memory
            vars(output)["made_by_norm"] = x, x._version, (weight, self.epsilon, self.offset)
        return output


def before_norm(x: Tensor) -> tuple[Tensor, tuple[Tensor, float, float] | None]:
    """Returns the input and the settings of the norm that made `x`, which then needn't be kept, or else `x` alone."""
    source, version, settings = vars(x).get("made_by_norm", (x, None, None))
    return (source, settings) if settings and (x._version, source._version) == (0, version) else (x, None)


@dataclass(frozen=True)
class MLP:
    inputs: tuple[str, ...]  # the gate's layer and the other, or one that joins them
    output: str
    activation: Activation

    def __call__(self, parts: Parts, x: Tensor) -> Tensor:
        halves = parts.project(x, self.inputs)
        gate, up = halves if len(halves) == 2 else (half.contiguous() for half in halves[0].chunk(2, -1))
        return parts.project_gated(gate, up, self.activation, self.output)


@dataclass(frozen=True)
class Attention:
    inputs: tuple[str, ...]  # the layers for queries, keys and values, or one that joins them
    output: str
    norms: tuple[str, ...]  # of queries and keys
    norms_each_head: bool
    angles: Literal["repeated", "once"] | None  # how the model gives those that both halves of a head turn by
    softcap: float | None

    def __call__(
        self,
        parts: Parts,
        hidden_states: Tensor,
        *,
        forest: Any,
        attention_mask: Window,
        position_embeddings: Any = None,
        wanted: Callable[[], Tensor | None] = every_token,
        **_: Any,
    ) -> tuple[Tensor, None]:
        module, tokens, gate, rows = parts.module, hidden_states.shape[1], None, wanted()
        states, width = self._projected(parts, hidden_states, rows), getattr(module, self.output).in_features
        if len(states) == 1:
            rest = (states[0].shape[-1] - width) // 2
            states = [each.contiguous() for each in states[0].split([width, rest, rest], -1)]
        query, key, value = states
        if query.shape[-1] == 2 * width:  # each head's query comes with a gate for its output
            query, gate = (half.contiguous() for half in query.view(tokens, -1, 2, module.head_dim).unbind(2))
        if self.norms and not self.norms_each_head:
            query, key = self._normalised(module, query, key)
        query, key, value = (each.view(tokens, -1, module.head_dim) for each in (query, key, value))
        if self.norms and self.norms_each_head:
            query, key = self._normalised(module, query, key)
        if self.angles:
            cos, sin = (each.view(tokens, 1, -1) for each in position_embeddings)
            if self.angles == "once":
                cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
            query, key = _rotated(parts.ops, cos, sin, query, key)
        options = attention_mask, module.scaling, self.softcap, getattr(module, "sinks", None)
        mixed = forest(query, key, value, *options) if rows is None else forest(query, key, value, *options, rows)
        mixed = mixed if gate is None else mixed * gate.sigmoid()
        return on_rows(lambda x: parts.project(x, [self.output])[0], mixed.reshape(1, tokens, -1), rows), None

    def _projected(self, parts: Parts, x: Tensor, rows: Tensor | None) -> Sequence[Tensor]:
        if rows is None or len(self.inputs) == 1:
            return parts.project(x, self.inputs)
        query = on_rows(lambda some: parts.project(some, self.inputs[:1])[0], x, rows)
        return [query, *parts.project(x, self.inputs[1:])]

    def _normalised(self, module: nn.Module, *states: Tensor) -> list[Tensor]:
        return [getattr(module, name)(each) for name, each in zip(self.norms, states, strict=True)]


Layout = Norm | MLP | Attention


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if hasattr(child, "in_features")}


def input_names(module: nn.Module) -> list[str]:
    return _input_names(type(module).forward)


@cache
def _input_names(forward: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(forward).parameters
    return [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD][1:]


def possible_layouts(module: nn.Module) -> Iterator[Layout]:
    """Yields the layouts that a module's parts allow. Only running it tells which one it has, if any."""
    weights, linears, inputs = dict(module.named_parameters(recurse=False)), linear_layers(module), input_names(module)
    if any(weight.ndim != 1 for weight in weights.values()):
        return
    if len(inputs) == 1 and len(linears) in (2, 3):
        for names, activation in itertools.product(itertools.permutations(linears), get_args(Activation)):
            yield MLP(names[:-1], names[-1], activation)
    elif len(inputs) == 1 and not linears and not any(weight.requires_grad for weight in module.parameters()):
        epsilons = [value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
        yield from itertools.starmap(Norm, itertools.product(epsilons, (0.0, 1.0)))
    elif inputs[:1] == ["hidden_states"] and _ATTENTION_INPUTS.issuperset(inputs):
        yield from _attention_layouts(module, set(linears))


def _attention_layouts(module: nn.Module, linears: set[str]) -> Iterator[Attention]:
    inputs = ("qkv_proj",) if "qkv_proj" in linears else ("q_proj", "k_proj", "v_proj")
    if not linears.issuperset(inputs) or len(linears) != len(inputs) + 1:
        return
    (output,) = linears.difference(inputs)
    norms = [name for start in "qk" for name, _ in module.named_children() if name[0] == start and "norm" in name]
    for each_head in (True, False) if norms else (True,):
        for softcap in dict.fromkeys([None, getattr(module, "attn_logit_softcapping", None)]):
            for angles in ("repeated", "once", None):
                yield Attention(inputs, output, tuple(norms), each_head, angles, softcap)


def _rotated(ops: Ops, cos: Tensor, sin: Tensor, *states: Tensor) -> Sequence[Tensor]:
    """Turns as much of each head as there are angles for."""
    if (width := cos.shape[-1]) == states[0].shape[-1]:
        return _Rotary.apply(ops, cos, sin, *states)
    turning, still = zip(*(each.split([width, each.shape[-1] - width], -1) for each in states), strict=True)
    turned = _Rotary.apply(ops, cos, sin, *(each.contiguous() for each in turning))
    return [torch.cat(pair, -1) for pair in zip(turned, still, strict=True)]


# These two have hand-written backward passes, which sweep over memory less often and keep less.
class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        output, inverse_rms = ops.rms_norm(x, weight, epsilon, offset)
        ctx.ops, ctx.offset = ops, offset
        ctx.save_for_backward(x, weight, inverse_rms)
        return output.detach()  # not a view, which a model may not change in place

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ops.rms_norm_backward(d_output, *ctx.saved_tensors, ctx.offset), None, None, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, cos: Tensor, sin: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        ctx.ops = ops
        ctx.save_for_backward(cos, sin)
        return tuple(ops.rotary(each, cos, sin, 1) for each in states)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The halves of the sines change places: with positions on several axes, they need not be equal.
        sin = sin.roll(sin.shape[-1] // 2, -1)
        return None, None, None, *(ctx.ops.rotary(each, cos, sin, -1) for each in d_outputs)
