"""Loads the two models that a finished run stands for: where it started, and what it became."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from accelerate.utils import release_memory
from torch import Tensor, nn

from tunecli.config import Config
from tunecli.data.dataset.store import ExampleSet
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.methods import Task, create_method
from tunecli.models.adapters import load_adapter
from tunecli.models.devices import dtype_of, fastest_precision, find_device
from tunecli.models.versions import versions
from tunecli.models.weights import build_skeleton, load_weights
from tunecli.runs.rows import training_rows
from tunecli.runs.targets import Target, find_target
from tunecli.scoring.feature_cache import FeatureCache
from tunecli.scoring.scorer import Scorer
from tunecli.tasks.loading import open_model

_LACKS = {
    "generation": "{name} is for {task}, and generates no text. Use `tunecli predict` or `tunecli eval`, without the "
    "options for generated answers.",
    "pictures": "{name} takes only text, and no picture. Leave the picture out, or use a vision model.",
    "prompt_name": "--prompt-name is for embedding models, and {name} is not one. Leave it out.",
    "top_labels": "--top-labels is for classifiers, and {name} is not one. Leave it out.",
}


class SharedWeights:
    """Lets models that are loaded one after another keep one copy of each tensor that they have alike."""

    def __init__(self) -> None:
        self._seen: defaultdict[Hashable, list[Tensor]] = defaultdict(list)

    def share(self, model: nn.Module) -> None:
        for weight in model.parameters():
            values = weight.data
            alike = self._seen[values.shape, values.dtype, values.device, *values.flatten()[:8].tolist()]
            if (same := next((each for each in alike if torch.equal(each, values)), None)) is None:
                alike.append(values)
            else:
                weight.data = same


class TrainedModel:
    def __init__(self, target: Target, shared: SharedWeights | None = None, task: Task | None = None) -> None:
        """With `shared` it is loaded once and stays, as in a server. `task` is for a model that has no run."""
        self._shared, self._resident = shared, cast(Scorer | None, None)
        self.target, config = target, target.config
        asked = create_method(config).task if target.record else task
        base = open_model(config.model, target.folder.path if target.folder else None, asked)
        method = config.method if target.record else base.default_method
        self.config = config.with_values({"method": method, "data": base.resolve_data(config.data)})
        self.base, self.encoder = base.restore(target)
        self._features: FeatureCache | None = None
        try:
            self.device = find_device(config.train.device)
        except UserError:  # trained on another machine
            self.device = find_device("auto")
        # As it was trained, unless that would crawl here.
        fastest, precision = fastest_precision(self.device), config.train.precision
        if precision == "auto" and self.base.config.dtype in (torch.float32, None):
            precision = "fp32"  # not a run: measure it as it is stored
        is_slow_here = self.device.type == "cpu" and precision not in ("fp32", fastest)
        self.dtype: torch.dtype = dtype_of(fastest if is_slow_here else precision, self.device)

    @property
    def generates(self) -> bool:
        return "generation" in self.base.features

    def require(self, **features: object) -> None:
        """Refuses each of `TaskModel.features` that is asked for, and that the task lacks."""
        for feature, is_asked in features.items():
            if is_asked and feature not in self.base.features:
                raise UserError(_LACKS[feature].format(name=self.target.name, task=self.base.task.name))

    @cached_property
    def training_rows(self) -> ExampleSet | None:
        return training_rows(self.target, self.encoder)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        bits = self.config.adapter.quantized_bits or 8 * dtype.itemsize
        return build_skeleton(self.base).num_parameters() * bits // 8

    def load_scorer(self, longest: int, events: Events, *, tuned: bool) -> Scorer:
        """Loads the tuned model or its start, for sequences of up to `longest` tokens. Drop any other scorer first."""
        if self._resident is not None:
            return self._resident
        release_memory()
        # A server never stops meeting new pictures.
        self._features = self._features or (
            FeatureCache() if self._shared else FeatureCache.of(self.config.train, events)
        )
        self.base = self.base.for_inputs(self.encoder, self._features)
        scorer = self.base.create_scorer(self._load(tuned), self.dtype)
        if self._shared:
            self._shared.share(scorer)
            self._resident = scorer
        if self.config.train.fast:
            scorer.enable_fast_paths(min(longest, self.base.max_length or longest), events, are_proven=self._was_probed)
            scorer.uses_int8 = self.config.train.precision == "int8" and isinstance(scorer.ops, NativeOps)
        return scorer

    @property
    def _was_probed(self) -> bool:
        """Tells whether training's probe passed every fast path, on a CPU and with the same libraries."""
        record = self.target.record
        is_alike = self.device.type == self.config.train.device == "cpu" and not self.base.uses_pictures
        if not (record and record.native_kernels and is_alike and self.target.adapter):
            return False
        return {"chunked head", "packing", "fused layers"} <= set(record.fast_paths) and record.versions == versions()

    def _load(self, tuned: bool) -> Any:
        target, folder = self.target, self.target.folder
        if tuned and folder and not target.adapter:
            whole = open_model(self.base.settings.in_folder(folder.path)).for_inputs(self.encoder)
            return load_weights(whole, self.dtype, self.device).requires_grad_(False)
        target.check_base()
        bits = self.config.adapter.quantized_bits
        model = load_weights(self.base, self.dtype, self.device, bits).requires_grad_(False)
        adapter = target.adapter if tuned else target.start
        return load_adapter(model, adapter) if adapter else model


def open_frozen(name: str, config: Config, place: str, task: Task | None = None) -> TrainedModel:
    """Opens a model that a run learns from, without its weights."""
    try:
        target = find_target(name)
        values = {"train.fast": config.train.fast, "model.trust_remote_code": config.model.trust_remote_code}
        return TrainedModel(replace(target, config=target.config.with_values(values)), SharedWeights(), task)
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
