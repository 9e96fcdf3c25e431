"""Loads the two models that a finished run stands for: where it started, and what it became."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import release_memory

from tunecli.api.preparation import create_encoder
from tunecli.api.targets import Target
from tunecli.errors import UserError
from tunecli.evaluation.generation import Decoding, build_trie
from tunecli.evaluation.questions import label_tokens
from tunecli.events import Events
from tunecli.models.adapters import load_adapter
from tunecli.models.base import open_base
from tunecli.models.devices import DTYPES, fastest_precision, find_device
from tunecli.models.loading import load_weights
from tunecli.models.probe import enable_fast_paths
from tunecli.models.scorer import Scorer


class TargetModels:
    def __init__(self, target: Target) -> None:
        self.target = target
        config = target.config
        self.base = open_base(config.model, trained_in=target.folder.path if target.folder else None)
        self.encoder = create_encoder(config, self.base, target.today)
        try:
            self.device = find_device(config.train.device)
        except UserError:  # trained on another machine
            self.device = find_device("auto")
        # As it was trained, unless that would crawl here.
        fastest, precision = fastest_precision(self.device), config.train.precision
        if precision == "auto" and self.base.config.dtype in (torch.float32, None):
            precision = "fp32"  # not a run: measure it as it is stored
        is_slow_here = self.device.type == "cpu" and precision not in ("fp32", fastest)
        self.dtype: torch.dtype = DTYPES[fastest if precision == "auto" or is_slow_here else precision]

    def load_start(self) -> Any:
        model, folder = self._load_base(), self.target.folder
        return load_adapter(model, folder.start) if folder and folder.start else model

    def load_tuned(self) -> Any:
        if self.target.adapter:
            return load_adapter(self._load_base(), self.target.adapter)
        if self.target.folder is None:
            return self._load_base()
        settings = self.base.settings.model_copy(update={"name": str(self.target.folder.path), "revision": None})
        return load_weights(replace(self.base, settings=settings), self.dtype, self.device).requires_grad_(False)

    def load_scorer(self, longest: int, events: Events, *, tuned: bool) -> Scorer:
        """`longest` is the most tokens that one sequence will have. Let go of any other scorer first."""
        release_memory()
        scorer = Scorer(self.load_tuned() if tuned else self.load_start(), self.dtype)
        if self.target.config.train.fast:
            enable_fast_paths(scorer, min(longest, self.base.max_length or longest), events)
        return scorer

    def decoding(self, max_new_tokens: int, temperature: float, labels: Sequence[str] | None = None) -> Decoding:
        """With `labels`, every answer is one of them."""
        stop_ids, encoder = set(self.base.stop_ids), self.encoder
        if encoder.wraps_prompts:  # a model that tunecli didn't train may not know its template's
            stop = encoder.chat.template.turn_end.stop
            stop_ids.update(number for token, number in encoder.vocabulary.added.items() if token == stop)
        allowed = label_tokens(labels or (), encoder)
        stop_ids.update(label[-1] for label in allowed)
        return Decoding(
            stop_ids,
            max([max_new_tokens, *map(len, allowed)]),
            self.base.max_length,
            temperature,
            self.base.generation.top_k,
            self.base.generation.top_p,
            self.target.config.train.seed,
            build_trie(allowed) or None,
        )

    def _load_base(self) -> Any:
        bits = self.target.config.adapter.quantized_bits
        return load_weights(self.base, self.dtype, self.device, bits).requires_grad_(False)
