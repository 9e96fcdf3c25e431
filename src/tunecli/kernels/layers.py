"""Gives one model's modules their fused forward passes, and takes them away again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.activations import GELUTanh

from tunecli.kernels.blocks import MLP, Attention, Layout, Parts, input_names, linear_layers, possible_layouts
from tunecli.kernels.cpu.blocks import Unsuited
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.cpu.training import run_attention, run_linears, run_mlp
from tunecli.kernels.last_layer import every_token, on_rows
from tunecli.kernels.linear import Projection, can_fuse, cast_adapters, project, project_gated
from tunecli.kernels.ops import Activation, Ops, activate
from tunecli.kernels.recognition import recognise

_NO_BLOCKS = nn.Linear, nn.ModuleDict, nn.ParameterDict, nn.Identity  # which are most of an adapted model's modules


class FusedLayers:
    def __init__(self, model: nn.Module, language_model: nn.Module, ops: Ops, last: nn.Module | None = None) -> None:
        """Replaces the forward passes of the model's adapted layers, and of its language model's blocks.

        In the `last` layer, all but keys and values is worked out for the tokens that the forest wants.
        """
        self.layouts: dict[nn.Module, Layout | None] = {}  # found in each block's first pass; None keeps its own
        self.native: dict[nn.Module, Any] = {}  # while a pass decodes: what runs a block in one call
        self._ops = ops
        self._projections: dict[nn.Module, Projection] = {}
        self._possible: dict[nn.Module, list[Layout]] = {}
        self._replaced: list[nn.Module] = []
        self._wanted: Callable[[], Tensor | None] = every_token  # but while the last layer runs
        blocks = set(language_model.modules())
        for module in model.modules():
            if "forward" in vars(module):
                continue
            if isinstance(module, LoraLayer) and can_fuse(module):
                module.forward = partial(_linear, ops, self.projection(module))
            elif type(module) is GELUTanh and module not in blocks:
                module.forward = partial(_tower_gelu, ops)
            elif (
                module in blocks and not isinstance(module, _NO_BLOCKS) and (layouts := list(possible_layouts(module)))
            ):
                linears = linear_layers(module)
                if not all(map(can_fuse, linears.values())):
                    continue
                parts = _FusedParts(module, ops, {name: self.projection(each) for name, each in linears.items()})
                self._possible[module] = layouts
                module.forward = partial(self._block, parts, input_names(module))
            else:
                continue
            self._replaced.append(module)
        if last is not None and "forward" not in vars(last):
            last.forward = partial(self._last_layer, last.forward)
            self._replaced.append(last)

    def detach(self) -> None:
        while self._replaced:
            del self._replaced.pop().forward

    def recast(self) -> None:
        """Casts anew the adapters that are in use, after their weights have changed."""
        in_use = defaultdict(list)
        for projection in self._projections.values():
            if projection.cast and projection.parameters:
                in_use[projection.cast[0].dtype].append(projection)
            projection.clear_cache()
        for dtype, projections in in_use.items():
            cast_adapters(projections, dtype)

    def projection(self, module: nn.Module) -> Projection:
        return self._projections.setdefault(module, Projection(module))

    def _last_layer(self, forward: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        self._wanted = getattr(options.get("forest"), "skip_to_wanted", every_token)
        try:
            return forward(*inputs, **options)
        finally:
            self._wanted = every_token

    def _block(self, parts: "_FusedParts", names: list[str], /, *inputs: Any, **named: Any) -> Any:
        module, options = parts.module, dict(zip(names, inputs, strict=False)) | named
        x = options.pop(names[0])
        if (native := self.native.get(module)) and (output := native(x, options)) is not None:
            return output
        if "forest" in options or not isinstance(self._possible[module][0], Attention):
            if isinstance(layout := self._layout(module, x, options), Attention):
                return self._attention(parts, layout, x, options)
            if isinstance(layout, MLP):
                return on_rows(partial(self._mlp, parts, layout), x, self._wanted())
            if layout:
                return layout(parts, x)
        return type(module).forward(module, *inputs, **named)

    def _layout(self, module: nn.Module, x: Tensor, options: dict[str, Any]) -> Layout | None:
        if module not in self.layouts:
            self.layouts[module] = recognise(module, self._possible.get(module, []), x, options)
        return self.layouts[module]

    def _attention(self, parts: "_FusedParts", layout: Attention, x: Tensor, options: dict[str, Any]) -> Any:
        module = parts.module
        if isinstance(self._ops, NativeOps) and self._wanted is every_token:
            for name in layout.norms:  # which the kernel runs without calling them
                if (weight := getattr(norm := getattr(module, name), "weight", None)) is not None:
                    self._layout(norm, weight, {})
            with suppress(Unsuited):
                return run_attention(self._ops, x, parts.of(layout), module, self.layouts, options), None
        return layout(parts, x, **options, wanted=self._wanted)

    def _mlp(self, parts: "_FusedParts", layout: MLP, x: Tensor) -> Tensor:
        if isinstance(self._ops, NativeOps):
            with suppress(Unsuited):
                return run_mlp(self._ops, x, parts.of(layout), layout)
        return layout(parts, x)


class _FusedParts(Parts):
    def __init__(self, module: nn.Module, ops: Ops, projections: dict[str, Projection]) -> None:
        super().__init__(module, ops)
        self._projections = projections

    def of(self, layout: MLP | Attention) -> list[Projection]:
        return [self._projections[name] for name in (*layout.inputs, layout.output)]

    def project(self, x: Tensor, names: Sequence[str]) -> Sequence[Tensor]:
        return _project(self.ops, x, [self._projections[name] for name in names])

    def project_gated(self, gate: Tensor, up: Tensor, activation: Activation, name: str) -> Tensor:
        return project_gated(self.ops, gate, up, activation, self._projections[name])


def _project(ops: Ops, x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    if isinstance(ops, NativeOps):
        with suppress(Unsuited):
            return run_linears(ops, x, projections)
    return project(ops, x, projections)


def _linear(ops: Ops, projection: Projection, x: Tensor) -> Tensor:
    return _project(ops, x, [projection])[0]


def _tower_gelu(ops: Ops, x: Tensor) -> Tensor:
    """Spares a frozen tower torch's GELU, which on a CPU takes a seventh of its time."""
    return activate(x, "gelu_tanh") if x.requires_grad else ops.gelu(x)
