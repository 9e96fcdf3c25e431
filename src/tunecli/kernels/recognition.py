"""Finds a module's layout by running its own forward pass beside each possible one.

Both run on a copy of the module with cheap stand-ins for its weights and layers, in fp32 on the CPU, so the trial is
exact however the model is stored. Its inputs and positions range widely enough to show what a few real tokens don't,
such as clipping or a scale at long positions.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from tunecli.kernels.blocks import Layout, Parts, linear_layers
from tunecli.kernels.forest import Window
from tunecli.kernels.ops import Ops

_TOKENS = 16
_TOLERANCE = 1e-5

Draw = Callable[..., Tensor]


@torch.no_grad()
def recognise(module: nn.Module, layouts: Iterable[Layout], x: Tensor, options: dict[str, Any]) -> Layout | None:
    """Returns the layout that computes what the module does, for inputs like these."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    # A module may fail in any way on stand-ins, and so may a layout on a module that it doesn't fit.
    with torch.autocast("cpu", enabled=False), suppress(Exception):
        stand_in = _stand_in(module, draw)
        rows = draw(_TOKENS, x.shape[-1]) * torch.logspace(-5, 3, _TOKENS, dtype=torch.float32)[:, None]
        x, options = rows if x.ndim == 2 else rows[None], _trial_options(options, draw)
        expected = type(module).forward(stand_in, x.clone(), **options)
        for layout in layouts:
            with suppress(Exception):
                if _agree(layout(Parts(stand_in, Ops()), x, **options), expected):
                    return layout
    return None


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple):
        return isinstance(theirs, tuple) and theirs[1:] == ours[1:] and _agree(ours[0], theirs[0])
    return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) < _TOLERANCE * ours.norm(dim=-1)).all())


def _stand_in(module: nn.Module, draw: Draw) -> Any:
    twin: Any = copy.copy(module)
    twin._parameters = {name: None if each is None else draw(*each.shape) for name, each in module._parameters.items()}
    twin._modules = dict(module._modules)
    linears = linear_layers(module)
    for index, (name, child) in enumerate(module.named_children()):
        if name in linears:
            twin._modules[name] = _Linear(child, draw)
        elif "norm" in name or any(True for _ in child.parameters()):
            # It shows which axis it is applied along, and to what.
            twin._modules[name] = lambda x, phase=index: x.cumsum(-1) * (torch.arange(x.shape[-1]) + phase).cos()
    return twin


class _Linear:
    """Stands in for a linear layer of any size: each output is a multiple of one input."""

    def __init__(self, layer: Any, draw: Draw) -> None:
        self.in_features, self._factors = layer.in_features, draw(layer.out_features)
        self._columns = (self._factors.abs() * 1e6).long() % layer.in_features

    def __call__(self, x: Tensor) -> Tensor:
        assert x.shape[-1] == self.in_features
        return x[..., self._columns] * self._factors


class _Forest:
    """Stands in for attention, with a sum in which each of its arguments shows."""

    positions = 3 ** torch.arange(_TOKENS)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: Window, *options: Any) -> Tensor:
        scale, softcap, sinks = options
        others = (key + value * (2 + (softcap or 0) + (window.size or 0))).repeat(1, query.shape[1] // key.shape[1], 1)
        return (query * scale + others) * (1 if sinks is None else sinks[:, None])


def _trial_options(options: dict[str, Any], draw: Draw) -> dict[str, Any]:
    if not options:
        return {}
    trial = options | {"forest": _Forest(), "attention_mask": Window(1)}
    if "position_ids" in options:
        trial["position_ids"] = _Forest.positions[None]
    if (angles := options.get("position_embeddings")) is not None:
        cos, sin = angles
        trial["position_embeddings"] = tuple(draw(*each.shape[:-2], _TOKENS, each.shape[-1]) for each in (cos, sin))
    return trial
