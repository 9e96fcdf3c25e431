"""Runs a hybrid's convolution and recurrent layers on a forest, with their state starting anew in each sequence.

Such a mixer gets the forest's paths as the rows of a batch, padded on the right, where it is blind. Only what carries
state is repeated for a shared start: the mixer's linear layers still take each token once.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunecli.kernels.device import to_device
from tunecli.kernels.forest import Forest, Indices, Window
from tunecli.kernels.tiled_attention import BLOCK

# Both in multiples of the forest's tokens, which is what memory is planned for.
_MOST_KEPT = 2  # for the backward pass; beyond it, mixers are recomputed
_MOST_AT_ONCE = 4


class Mixers:
    """Gives one model's mixers their forward passes over forests. A pass without a forest gets their own."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._forest: Any = None
        self._replaced: list[tuple[nn.Module, Any]] = []
        for layer in layers:
            if mixers := list(_find_mixers(layer)):
                self._wrap(layer, self._layer)
                for mixer in mixers:
                    self._wrap(mixer, partial(self._mixer, mixer))

    def __bool__(self) -> bool:
        return bool(self._replaced)

    def detach(self) -> None:
        while self._replaced:
            module, earlier = self._replaced.pop()
            del module.forward
            if earlier:
                module.forward = earlier

    def _wrap(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._replaced.append((module, vars(module).get("forward")))
        module.forward = partial(wrapper, module.forward)

    def _layer(self, forward: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        """Notes the forest, which not every layer hands on. Checkpointing repeats this too, with the right one."""
        self._forest = options.get("forest")
        try:
            return forward(*inputs, **options)
        finally:
            self._forest = None

    def _mixer(self, mixer: nn.Module, forward: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        if self._forest is None:
            return forward(*inputs, **options)
        options.pop("forest", None)
        plans = self._forest.plans
        if _Paths not in plans:
            device = next(each.device for each in (*inputs, *options.values()) if isinstance(each, Tensor))
            plans[_Paths] = _Paths(self._forest.forest, device)
        return plans[_Paths].run(mixer, forward, inputs, options)


def _find_mixers(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules that hold a convolution over the tokens, as every recurrent layer in use does."""
    for child in module.children():
        if any(isinstance(getattr(part, "base_layer", part), nn.Conv1d) for part in child.children()):
            yield child
        else:
            yield from _find_mixers(child)


class _Paths:
    """Holds the paths from a forest's roots to its leaves, in batches of like length."""

    def __init__(self, forest: Forest, device: torch.device) -> None:
        leaves = {path[-1]: path for path in forest.paths if forest.subtree_ends[path[-1]] == path[-1] + 1}
        groups: list[list[Indices]] = []
        for path in sorted(leaves.values(), key=len, reverse=True):
            longest, rows = (len(groups[-1][0]), len(groups[-1]) + 1) if groups else (0, 0)
            is_alike = 0 <= longest - len(path) <= max(longest // 4, BLOCK)
            if not is_alike or rows * longest > _MOST_AT_ONCE * len(forest):
                groups.append([])
            groups[-1].append(path)
        tables = [np.stack([np.pad(path, (0, len(rows[0]) - len(path)), "edge") for path in rows]) for rows in groups]
        self._batches = [_Batch(table, len(forest), device) for table in tables]
        slots = np.concatenate([table.ravel() for table in tables])
        tokens, firsts = np.unique(slots, return_index=True)
        sources = np.zeros(len(forest), np.int64)  # nothing reads the forest's own padding
        sources[tokens] = firsts
        self._sources = to_device(sources, device)
        self._recomputes = len(slots) > _MOST_KEPT * len(forest)

    def run(self, *call: Any) -> Any:
        if self._recomputes and torch.is_grad_enabled():
            outputs = [checkpoint(batch.run, *call, use_reentrant=False) for batch in self._batches]
        else:
            outputs = [batch.run(*call) for batch in self._batches]
        return tuple(map(self._joined, *outputs)) if isinstance(outputs[0], tuple) else self._joined(*outputs)

    def _joined(self, *parts: Any) -> Tensor | None:
        if parts[0] is None:
            return None
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self._sources)[None]


class _Batch:
    def __init__(self, table: Indices, forest_size: int, device: torch.device) -> None:
        """`table` is [rows, slots]: the forest's token in each slot."""
        self._shape, self._forest_size = table.shape, forest_size
        _, distinct, copies = np.unique(table.ravel(), return_index=True, return_inverse=True)
        indices = table.ravel(), np.pad(distinct, (0, -len(distinct) % BLOCK)), copies
        self._tokens, self._distinct, self._copies = (to_device(each, device) for each in indices)

    def run(self, mixer: nn.Module, forward: Callable[..., Any], inputs: tuple[Any, ...], options: Any) -> Any:
        with ExitStack() as hooks:
            for child in mixer.children():
                if hasattr(child, "in_features") and len(self._distinct) < len(self._tokens):
                    self._take_tokens_once(child, hooks)
            return forward(*map(self._as_rows, inputs), **{name: self._as_rows(each) for name, each in options.items()})

    def _as_rows(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument.shape[:2] == (1, self._forest_size):
            return argument[0].index_select(0, self._tokens).unflatten(0, self._shape)
        return None if isinstance(argument, Window) else argument

    def _take_tokens_once(self, linear: nn.Module, hooks: ExitStack) -> None:
        is_thinned = False

        def thin(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            nonlocal is_thinned
            is_thinned = len(inputs) == 1 and inputs[0].shape[:-1] == self._shape
            return inputs[0].flatten(0, 1).index_select(0, self._distinct)[None] if is_thinned else None

        def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return output[0].index_select(0, self._copies).unflatten(0, self._shape) if is_thinned else output

        hooks.enter_context(linear.register_forward_pre_hook(thin))
        hooks.enter_context(linear.register_forward_hook(spread))
