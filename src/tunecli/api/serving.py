"""Loads the two models that a finished run stands for: where it started, and what it became."""

from dataclasses import replace
from typing import Any

import torch

from tunecli.api.preparation import create_encoder
from tunecli.api.targets import Target
from tunecli.errors import UserError
from tunecli.models.adapters import load_adapter
from tunecli.models.base import open_base
from tunecli.models.devices import DTYPES, fastest_precision, find_device
from tunecli.models.loading import load_weights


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

    def _load_base(self) -> Any:
        bits = self.target.config.adapter.quantized_bits
        return load_weights(self.base, self.dtype, self.device, bits).requires_grad_(False)
