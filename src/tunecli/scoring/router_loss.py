"""A mixture's load-balancing loss (Fedus et al., 2021), as transformers gives it for a step's sequences in one batch.

It multiplies how often each expert is chosen by its mean probability. Only the probabilities have a gradient, so once
the whole step's choices are counted, the loss is a sum over its micro-batches.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.config import Config
from tunecli.data.examples import Example, TokenSequence
from tunecli.distributed.processes import Processes
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.models.experts import experts_per_token
from tunecli.models.structure import is_within, language_model, routers, unadapted_name, unwrapped
from tunecli.scoring.scorer import Scorer


def router_loss_weight(skeleton: Any, config: Config, events: Events) -> float:
    """Resolves `train.router_loss` for the adapted model."""
    model, asked = unwrapped(skeleton), config.train.router_loss
    text = model.config.get_text_config()
    if asked != "auto":
        if asked and not _has_balancing_loss(model):
            place = config.where("train", "router_loss")
            raise UserError(f"{place}: transformers has no balancing loss for {text.model_type}. Remove the key.")
        return asked
    names = [unadapted_name(name) for name in (*routers(model), *_recorded_routers(model))]
    if not any(is_within(name, names) for name, parameter in model.named_parameters() if parameter.requires_grad):
        return 0.0
    if not _has_balancing_loss(model):
        events.warn(f"The router trains without a balancing loss, since transformers has none for {text.model_type}.")
        return 0.0
    keys = ("router_aux_loss_coef", "aux_loss_coef")
    return next((float(getattr(each, key) or 0) for each in (model, text) for key in keys if hasattr(each, key)), 0.0)


def _recorded_routers(model: Any) -> dict[str, int]:
    """Returns the modules that `output_router_logits` records, by name, with the logits' place in their output."""
    recorders = (getattr(language_model(model), "_can_record_outputs", None) or {}).get("router_logits", [])
    return {
        name: recorder.index
        for recorder in (recorders if isinstance(recorders, list) else [recorders])
        for name, module in model.named_modules()
        if isinstance(module, getattr(recorder, "target_class", None) or ())
        and f".{(recorder.layer_name or '').strip('.')}." in f"..{name}."
    }


def _has_balancing_loss(model: Any) -> bool:
    """Tells whether the model's own code has such a loss, and it is this one."""
    logits, top_k = torch.arange(15.0).sin().view(3, 5), 2
    load = _load(logits, torch.ones(3), top_k)
    with suppress(AttributeError, TypeError, RuntimeError):
        code: Any = inspect.getmodule(language_model(model))
        own = code.load_balancing_loss_func((logits,), num_experts=5, top_k=top_k)
        return bool(_recorded_routers(model)) and torch.allclose(own, _loss(load, load))
    return False


def _load(logits: Tensor, repeats: Tensor, top_k: int) -> Tensor:
    """Returns [2, experts]: how often each is chosen, and its summed probability. A token counts `repeats` times."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
    return torch.stack([repeats @ chosen, repeats @ probabilities])


def _loss(step: Tensor, part: Tensor) -> Tensor:
    """Returns the share of the step's loss that comes from one part of its load."""
    choices, tokens = step[0], step[1].sum().round()  # each token's probabilities add up to 1
    return len(choices) * (choices / tokens) @ (part[1] / tokens)


class RouterLoss:
    """Computes the loss of one step. It counts the sequences that are marked `whole`, each for itself."""

    def __init__(self, scorer: Scorer, weight: float) -> None:
        model = scorer.transformer
        self._scorer, self._weight, self._top_k = scorer, weight, experts_per_token(model)
        self._routers = {model.get_submodule(name): index for name, index in _recorded_routers(model).items()}
        self._parts: list[Tensor] = []
        self.load: Tensor | None = None  # the whole step's, once it is known

    @staticmethod
    def mark(example: Example) -> Example:
        """Makes every token of the row count. Another row's answer, which feedback scores too, doesn't."""
        sequences = (each if each is example.mismatched else replace(each, whole=True) for each in example.sequences)
        return replace(example, sequences=tuple(sequences))

    @property
    def value(self) -> Tensor:
        assert self.load is not None
        return _loss(self.load, self.load)

    @contextmanager
    def counting(self, processes: Processes) -> Iterator[None]:
        """Surrounds a first pass without gradients, which a step needs unless it is one micro-batch."""
        self._parts = []
        yield
        parts = processes.gather_or_stop([part.cpu() if processes.size > 1 else part for part in self._parts])
        self.load = torch.stack([part for shard in parts for part in shard]).sum(0).to(self._scorer.device)

    def score(self, sequences: Sequence[TokenSequence]) -> tuple[list[Any], list[Tensor]]:
        """Runs the scorer, and returns its outputs and, unless gradients are off, their share of the weighted loss."""
        logits, forests = defaultdict[nn.Module, list[Tensor]](list), []

        # The hooks only keep tensors, since activation checkpointing runs each layer again without them.
        def keep_logits(index: int, router: nn.Module, _: Any, output: Any) -> None:
            logits[router].append(output[index] if isinstance(output, tuple) else output)

        def keep_forest(_: nn.Module, __: Any, options: dict[str, Any]) -> None:
            forests.extend([options["forest"].forest] if "forest" in options else [])

        with ExitStack() as hooks:
            backbone = language_model(self._scorer.model)
            hooks.enter_context(backbone.register_forward_pre_hook(keep_forest, with_kwargs=True))
            for router, index in self._routers.items():
                hooks.enter_context(router.register_forward_hook(partial(keep_logits, index)))
            outputs = self._scorer(sequences)
        repeats = self._scorer.tensor(self._repeats(sequences, forests)).float()
        layers = [torch.cat([call.flatten(0, -2) for call in calls]) for calls in logits.values()]
        if {len(layer) for layer in layers} != {len(repeats)}:
            raise TunecliError("This model's routers don't see each token once. Set train.router_loss: 0.")
        part = torch.stack([_load(layer, repeats, self._top_k) for layer in layers]).sum(0)
        if not torch.is_grad_enabled():
            self._parts.append(part)
            return outputs, []
        if self.load is None:
            self.load = part.detach()
        return outputs, [self._weight * _loss(self.load, part)]

    def _repeats(self, sequences: Sequence[TokenSequence], forests: Sequence[Any]) -> Any:
        """Returns, for each token that went through the model, how many of the counted sequences hold it."""
        if forests:
            (forest,) = forests
            repeats = np.zeros(len(forest))
            for sequence, path in zip(sequences, forest.paths, strict=True):
                repeats[path] += sequence.whole
            return repeats
        padded = max(map(len, sequences)) if self._scorer.batches else None
        return np.concatenate([(np.arange(padded or len(each)) < len(each)) * each.whole for each in sequences])
