"""Loads the two models that a finished run stands for: where it started, and what it became."""

from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import release_memory

from tunecli.api.encoders import create_encoder
from tunecli.api.prompt_format import restore_prompts
from tunecli.api.targets import Target
from tunecli.config.schema import MethodSettings
from tunecli.data.encoder import Encoder
from tunecli.errors import UserError
from tunecli.evaluation.generation import Decoding
from tunecli.events import Events
from tunecli.methods import create_method
from tunecli.models.adapters import load_adapter
from tunecli.models.base import open_base
from tunecli.models.devices import DTYPES, fastest_precision, find_device
from tunecli.models.loading import load_weights
from tunecli.models.probe import enable_fast_paths
from tunecli.models.scorer import Scorer
from tunecli.models.task_scorers import create_scorer


class TargetModels:
    def __init__(self, target: Target) -> None:
        self.target = target
        config = target.config
        asked = create_method(config).task if target.record else None
        self.base = open_base(config.model, target.folder.path if target.folder else None, asked)
        self.task = self.base.task
        if target.record is None and not self.task.generates:
            config.method = MethodSettings(
                name=self.task.name, **({"regression": True} if self.task.regression else {})
            )
        self.row_encoder = create_encoder(config, self.base, target.today)
        restore_prompts(target, self.row_encoder)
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

    @property
    def encoder(self) -> Encoder:
        """For all that generates text."""
        if not isinstance(self.row_encoder, Encoder):
            raise UserError(
                f"{self.target.name} is for {self.task.name}, and generates no text. Use `tunecli predict` or "
                "`tunecli eval`, without the options for generated answers."
            )
        return self.row_encoder

    def load_start(self) -> Any:
        model, folder = self._load_base(), self.target.folder
        return load_adapter(model, folder.start) if folder and folder.start else model

    def load_tuned(self) -> Any:
        if self.target.adapter:
            return load_adapter(self._load_base(), self.target.adapter)
        if self.target.folder is None:
            return self._load_base()
        settings = self.base.settings.model_copy(update={"name": str(self.target.folder.path), "revision": None})
        tuned = open_base(settings) if self.task.has_head else replace(self.base, settings=settings)
        return load_weights(tuned, self.dtype, self.device).requires_grad_(False)

    def load_scorer(self, longest: int, events: Events, *, tuned: bool) -> Scorer:
        """`longest` is the most tokens that one sequence will have. Let go of any other scorer first."""
        release_memory()
        scorer = create_scorer(self.load_tuned() if tuned else self.load_start(), self.base, self.dtype)
        if self.target.config.train.fast:
            enable_fast_paths(scorer, min(longest, self.base.max_length or longest), events)
        return scorer

    def decoding(self, max_new_tokens: int, temperature: float) -> Decoding:
        encoder, stop_ids = self.encoder, set(self.base.stop_ids)
        if encoder.wraps_prompts:  # a model that tunecli didn't train may not know its template's
            stop = encoder.chat.template.turn_end.stop
            stop_ids.update(number for token, number in encoder.vocabulary.added.items() if token == stop)
        return Decoding(
            stop_ids,
            max_new_tokens,
            self.base.max_length,
            temperature,
            self.base.generation.top_k,
            self.base.generation.top_p,
            self.target.config.train.seed,
        )

    def _load_base(self) -> Any:
        self.target.check_base()
        bits = self.target.config.adapter.quantized_bits
        return load_weights(self.base, self.dtype, self.device, bits).requires_grad_(False)
